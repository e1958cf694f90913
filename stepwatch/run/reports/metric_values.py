"""Logging a torchmetrics `Metric`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.wrappers.abstract import WrapperMetric

from stepwatch.core.capture import Capture
from stepwatch.distributed.ranks import Ranks
from stepwatch.metrics.accumulator import Accumulator
from stepwatch.run.metric_states import reset_in_place


def compute_and_reset(
    key: str, metric: Metric | MetricCollection, ranks: Ranks, capture: Capture
) -> list[tuple[str, Any, Any]]:
    """Return keys, values and weights. A metric that no rank has updated gives none."""
    if capture.active:
        raise RuntimeError(
            f"state.log({key!r}) was given a Metric inside a captured graph. Update it there, and "
            "log it from on_train_step_end or on_epoch_end."
        )
    members = [module for module in metric.modules() if isinstance(module, Metric)]
    updated = any(map(_has_updates, members))
    purpose = f"state.log({key!r}) of a Metric"
    by_rank = [theirs for (theirs,) in ranks.meet(purpose, updated)]
    if not any(by_rank):
        return []
    if not all(by_rank):
        _shape_empty_lists(members, ranks, purpose)
    weight = metric.has_data() if isinstance(metric, Accumulator) else 1
    for member in members:
        member._computed = None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was called before the ``update`` method.*")
        values = [(name, value, weight) for name, value in _scalars(key, metric.compute())]
    reset_in_place(metric)
    return values


def _has_updates(metric: Metric) -> bool:
    if isinstance(metric, WrapperMetric):  # It does not count its updates, and may start at 1.
        return bool(vars(metric).get("_num_vals_seen"))  # As `Running` counts.
    return metric.update_called


def _shape_empty_lists(members: list[Metric], ranks: Ranks, purpose: str) -> None:
    """torchmetrics sends an empty list as a flat float tensor, on which gloo may abort the job."""
    lists = [
        (member, state)
        for member in members
        for name, reduce in member._reductions.items()
        if reduce is dim_zero_cat and isinstance(state := vars(member).get(name), list)
    ]
    if lists:
        forms = [(state[0].shape[1:], state[0].dtype) if state else None for _, state in lists]
        for (member, state), *theirs in zip(lists, *ranks.gather(purpose, forms), strict=True):
            if not state and (form := next(filter(None, theirs), None)):
                state.append(torch.empty(0, *form[0], dtype=form[1], device=member.device))


def _scalars(key: str, result: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Tensor) and result.numel() == 1:
        yield key, result.reshape(()).clone()
    elif isinstance(result, Mapping):
        for name, value in result.items():
            yield from _scalars(f"{key}/{name}", value)
    elif isinstance(result, tuple | list | torch.Tensor):
        for index, value in enumerate(result):
            yield from _scalars(f"{key}/{index}", value)
    else:
        yield key, result
