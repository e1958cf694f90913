"""Tensor statistics as ordinary torchmetrics metrics."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.metrics import GrowingMetric
from stepwatch.metrics import catalogue
from stepwatch.metrics.grouped import GroupedStatistics, OpenSlices
from stepwatch.metrics.pieces import WHOLE, Piece, Place, as_real, fit_mask
from stepwatch.metrics.plan import StatisticPlan
from stepwatch.metrics.statistic import Statistic

_MORE_ROWS = Place(columns="all")


class TensorStatistics(GroupedStatistics, GrowingMetric):
    """Statistics of one long tensor, to which each update and each rank adds rows.

    `compute` returns a dict by statistic, with NaN for a value that cannot be had.

    Args:
        stats: Names of built-in statistics, or instances of `Statistic`.
        **kwargs: Those of a torchmetrics `Metric`.

    Examples:
        >>> metric = TensorStatistics(["l2", "max"])
        >>> metric.update(torch.tensor([3.0]))
        >>> metric.update(torch.tensor([4.0, 9.0]), mask=torch.tensor([True, False]))
        >>> {name: value.item() for name, value in metric.compute().items()}
        {'l2': 5.0, 'max': 4.0}
    """

    def __init__(self, stats: catalogue.Choices, **kwargs: Any) -> None:
        statistics = catalogue.choose(stats)
        for statistic in statistics:
            if isinstance(statistic, catalogue.ReplicaDrift | catalogue.UpdateRatio):
                raise ValueError(f"{statistic.name} compares tensors of a run: use TensorStats.")
            StatisticPlan(statistic).rehearse()
        super().__init__(statistics, **kwargs)

    def update(self, tensor: Tensor, mask: Tensor | None = None) -> None:  # type: ignore[override]
        """Add rows. `mask` has the tensor's leading dimensions, and is false for padding."""
        mask = None if mask is None else fit_mask(mask, tensor.shape)
        super().update([Piece(_plain(tensor), place=_MORE_ROWS, mask=mask)])

    def compute(self) -> Any:
        return {
            name: torch.tensor(values.get(None, math.nan), dtype=torch.float64, device=self.device)
            for name, values in super().compute().items()
        }

    def state_dict(  # type: ignore[override]
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The keys are those of 0.1.0: a distributed checkpoint loads only the keys found here."""
        return self._in_parts(super().state_dict(destination, prefix, keep_vars), prefix)

    def merge_state(self, incoming_state: Any) -> None:
        if isinstance(incoming_state, type(self)):  # It may have further statistics.
            incoming_state = incoming_state._in_parts(incoming_state.metric_state)
        super().merge_state(incoming_state)

    def _in_parts(self, states: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        if (summary := states.pop(prefix + self._summary.name, None)) is not None:
            states |= {prefix + name: summary[:, at] for name, at in self._stored_parts.items()}
        return states

    def fit_states(self, states: Mapping[str, Any]) -> dict[str, Any]:
        # The state of columns is made by the first update, which gives their number.
        self._add_columns([int(n.rpartition("_")[2]) for n in states if n.startswith("open_")])
        return self._from_stored(states)

    def _check_mergeable(self, state: dict[str, Any]) -> None:
        fixed = [name for key, (name, _) in self._names.items() if not isinstance(key, OpenSlices)]
        if self._summary.name not in state:
            fixed = [name for name in (*fixed, *self._stored_parts) if name != self._summary.name]
        if not all(name in state for name in fixed):
            raise ValueError(
                "This state comes from a metric with other statistics, and cannot be merged. Give "
                f"both the same: {', '.join(statistic.name for statistic in self.statistics)}."
            )

    def _make_room_for_ranks(self, gather: Callable[[Tensor], list[Tensor]]) -> None:
        if any(plan.dim == 0 for plan in self._plans):
            widths = [0, *(key.size for key in self._names if isinstance(key, OpenSlices))]
            self._add_columns(torch.cat(gather(torch.tensor(widths, device=self.device))).tolist())

    def _add_columns(self, widths: Iterable[int]) -> None:
        for plan, width in itertools.product(self._plans, filter(None, widths)):
            if plan.dim == 0:
                key = OpenSlices(plan.key, None, _MORE_ROWS.columns, width)
                self._make_state(key, plan.sliced, width)


class SingleStatistic(TensorStatistics):
    """One statistic, computed as a scalar."""

    def __init__(self, statistic: Statistic, **kwargs: Any) -> None:
        super().__init__([statistic], **kwargs)

    def compute(self) -> Tensor:
        (value,) = super().compute().values()
        return value


Statistic._metric_class = SingleStatistic


class GradientStatistics(TensorStatistics):
    """`l2`, `mean`, `absmax`, `zero_fraction` and `nonfinite` over many tensors, in one pass.

    Ranks are taken to hold different tensors, as those of `state.gradients` are. For copies, such
    as each `.grad` under DDP, pass `sync_on_compute=False`.

    Examples:
        >>> metric = GradientStatistics()
        >>> metric.update([torch.tensor([3.0]), None, torch.tensor([0.0, -4.0])])
        >>> metric.compute()["l2"].item()
        5.0
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(catalogue.GRADIENT_STATISTICS, **kwargs)

    def update(self, gradients: Tensor | Iterable[Tensor | None]) -> None:  # type: ignore[override]
        """Add a tensor or several. `None`, the gradient of an unused parameter, is left out."""
        tensors = [gradients] if isinstance(gradients, Tensor) else gradients
        # torch 2.11 cannot compile the default for `place`.
        pieces = [Piece(_plain(one), place=WHOLE) for one in tensors if one is not None]
        GroupedStatistics.update(self, pieces)


def _plain(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "device_mesh"):
        raise TypeError(
            "This metric takes plain tensors. For a DTensor, use the TensorStats callback, or "
            "pass tensor.to_local() on the ranks that hold different parts."
        )
    return as_real(tensor)
