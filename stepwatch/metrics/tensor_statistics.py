"""Tensor statistics as ordinary torchmetrics metrics."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from stepwatch.metrics.catalogue import (
    GRADIENT_STATISTICS,
    ReplicaDrift,
    StatisticChoice,
    UpdateRatio,
    choose,
)
from stepwatch.metrics.grouped import GroupedStatistics, OpenSlices
from stepwatch.metrics.pieces import WHOLE, Piece, Place, as_real, fit_mask
from stepwatch.metrics.plan import Recipe
from stepwatch.metrics.statistic import Statistic

_MORE_ROWS = Place(columns="all")


class TensorStatistics(GroupedStatistics):
    """Statistics of one long tensor, to which each update and each rank adds rows.

    `compute` returns a dict by statistic, with NaN for a value that cannot be had.

    Args:
        stats: Names of built-in statistics, or instances of `Statistic`.

    Example:
        >>> metric = TensorStatistics(["l2", "max"])
        >>> metric.update(torch.tensor([3.0]))
        >>> metric.update(torch.tensor([4.0, 9.0]), mask=torch.tensor([True, False]))
        >>> {name: value.item() for name, value in metric.compute().items()}
        {'l2': 5.0, 'max': 4.0}
    """

    def __init__(self, stats: StatisticChoice | Iterable[StatisticChoice], **kwargs: Any) -> None:
        statistics = choose(stats)
        for statistic in statistics:
            if isinstance(statistic, ReplicaDrift | UpdateRatio):
                raise ValueError(f"{statistic.name} compares tensors of a run: use TensorStats.")
            Recipe(statistic).rehearse()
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

    # The state of columns is made by the first update, which gives their number. A checkpoint,
    # another metric or another rank may therefore have a state that this one lacks.

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self._make_room_for([name.removeprefix(prefix) for name in state_dict])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        fixed = [name for key, (name, _) in self._cells.items() if not isinstance(key, OpenSlices)]
        if not all(name in incoming_state for name in fixed):
            raise ValueError(
                "This state comes from a metric with other statistics, and cannot be merged. Give "
                f"both the same: {', '.join(statistic.name for statistic in self.statistics)}."
            )
        self._make_room_for(incoming_state)
        super()._reduce_states(self._defaults | incoming_state)

    def _sync_dist(
        self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None
    ) -> None:
        if any(recipe.dim == 0 for recipe in self._recipes):
            widths = [0, *(key.size for key in self._cells if isinstance(key, OpenSlices))]
            group = process_group or self.process_group
            gathered = dist_sync_fn(torch.tensor(widths, device=self.device), group=group)
            self._add_columns(torch.cat(gathered).tolist())
            self._cache = self._defaults | (self._cache or {})
            self._reductions = dict(sorted(self._reductions.items()))  # One order on all ranks.
        super()._sync_dist(dist_sync_fn, process_group)

    def _make_room_for(self, names: Iterable[str]) -> None:
        self._add_columns([int(n.rpartition("_")[2]) for n in names if n.startswith("open_")])

    def _add_columns(self, widths: Iterable[int]) -> None:
        for recipe, width in itertools.product(self._recipes, filter(None, widths)):
            if recipe.dim == 0:
                key = OpenSlices(recipe.key, None, _MORE_ROWS.columns, width)
                self._cell(key, recipe.sliced, width)


class SingleStatistic(TensorStatistics):
    """One statistic, computed as a scalar."""

    def __init__(self, statistic: Statistic, **kwargs: Any) -> None:
        super().__init__([statistic], **kwargs)

    def compute(self) -> Tensor:
        (value,) = super().compute().values()
        return value


class GradientStatistics(TensorStatistics):
    """`l2`, `mean`, `absmax`, `zero_fraction` and `nonfinite` over many tensors, in one pass.

    Ranks are taken to hold different tensors. For copies, as under DDP, pass
    `sync_on_compute=False`, or let the `GradientStats` callback work out the sharding.

    Example:
        >>> metric = GradientStatistics()
        >>> metric.update([torch.tensor([3.0]), None, torch.tensor([0.0, -4.0])])
        >>> metric.compute()["l2"].item()
        5.0
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(GRADIENT_STATISTICS, **kwargs)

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
