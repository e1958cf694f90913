"""Logging a torchmetrics `Metric`."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

from stepwatch.compat import metrics as compat
from stepwatch.core.capture import Capture
from stepwatch.core.errors import listed, warn
from stepwatch.core.state import Finish, Row
from stepwatch.distributed.ranks import Ranks
from stepwatch.metrics import RatioOfSums, TensorStatistics
from stepwatch.metrics.accumulator import Accumulator, Partials
from stepwatch.run.metric_states import reset_in_place

_EACH_RANK = (
    "Under sw.watch, ranks need not share a pass, so {!r} is the mean of the values that each rank "
    "computes from its own batches. For the value of all batches, log an Accumulator, or use "
    "LoopAdapter."
)
_GUESSED_GROUP = (
    "state.log({!r}): torchmetrics lets {} share one state, as theirs were equal after the first "
    "update. If that was chance, their values are wrong. Give the MetricCollection "
    "compute_groups=False, or list the groups."
)


def can_wait(metric: Any) -> bool:
    """Whether the report can merge and compute it. If not, it is computed when it is logged."""
    return (
        _computes_late(metric.__class__)
        and compat.syncs_as_usual(metric)
        and None not in compat.reductions_of(metric).values()
        and list not in map(type, compat.defaults_of(metric).values())
        and all(map(can_wait, compat.children_of(metric).values()))
    )


@functools.cache
def _computes_late(kind: type) -> bool:
    if not issubclass(kind, RatioOfSums | TensorStatistics):
        return issubclass(kind, Accumulator)
    # Their subclasses may count on being computed at once.
    methods = (getattr(kind, name) for name in ("compute", "reset", "has_data"))
    return all(each.__module__.startswith(("stepwatch.", "torchmetrics.")) for each in methods)


def named_values(
    key: str, suffix: str, metric: Accumulator, finish: Finish | None, merged: Partials, step: int
) -> Row:
    """At a report: compute an accumulator on the merged states, and name its values."""
    metric = metric.with_states(merged)
    if finish is None and not metric.has_data():
        return {}
    result = metric.compute() if finish is None else finish(metric, step)
    if type(result) is dict and set(map(type, result.values())) <= {float}:  # Maybe thousands.
        return {f"{key}/{name}{suffix}": value for name, value in result.items()}
    return {name + suffix: float(value) for name, value in _scalars(key, result)}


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
    updated = any(map(compat.has_updates, members))
    purpose = f"state.log({key!r}) of a Metric"
    ((everywhere, anywhere),) = ranks.meet(purpose, updated)
    if not anywhere:
        return []
    if not everywhere:
        _shape_empty_lists(members, ranks, purpose)
    if isinstance(metric, MetricCollection) and any(each.update_count > 1 for each in members):
        for names in compat.guessed_groups(metric):
            warn(_GUESSED_GROUP.format(key, listed(names)))
    weight = metric.has_data() if isinstance(metric, Accumulator) else 1
    for member in members:
        compat.forget_result(member)
        if ranks.size > 1:
            compat.set_syncing(member, not ranks.alone)
    if ranks.size > 1 and ranks.alone:
        warn(_EACH_RANK.format(key))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was called before the ``update`` method.*")
        values = [(name, _kept(v), weight) for name, v in _scalars(key, metric.compute())]
    reset_in_place(metric)
    return values


def _shape_empty_lists(members: list[Metric], ranks: Ranks, purpose: str) -> None:
    """torchmetrics sends an empty list as a flat float tensor, on which gloo may abort the job."""
    lists = [
        (member, state)
        for member in members
        for name, reduce in compat.reductions_of(member).items()
        if reduce is dim_zero_cat and isinstance(state := vars(member).get(name), list)
    ]
    if lists:
        forms = [(state[0].shape[1:], state[0].dtype) if state else None for _, state in lists]
        every = [theirs for theirs, _ in ranks.distinct(forms, purpose)]
        for (member, state), *theirs in zip(lists, *every, strict=True):
            if not state and (form := next(filter(None, theirs), None)):
                state.append(torch.empty(0, *form[0], dtype=form[1], device=member.device))


def _kept(value: Any) -> Any:
    return value.reshape(()).clone() if isinstance(value, Tensor) else value


def _scalars(key: str, result: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Mapping):
        for name, value in result.items():
            yield from _scalars(f"{key}/{name}", value)
    elif isinstance(result, tuple | list) or (isinstance(result, Tensor) and result.numel() != 1):
        for index, value in enumerate(result):
            yield from _scalars(f"{key}/{index}", value)
    else:
        yield key, result
