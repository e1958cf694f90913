"""The base of every metric here: state that stays where it was allocated, and merges later."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from stepwatch.compat import metrics as compat
from stepwatch.compat.tensors import foreach_copy_, widen
from stepwatch.compat.trees import map_tensors
from stepwatch.metrics.reductions import Bundle, Stack, maxima, sums

_STACKED = Bundle((Stack,))


class Partial(NamedTuple):
    """One rank's float64 copy of a state, and how it merges with those of the others.

    Attributes:
        labels: Names for the rows of `values`, if ranks may have different rows.
    """

    merge: Bundle
    values: Tensor
    labels: tuple[Any, ...] | None = None


class SparsePartial(Partial):
    """One that is left out of a report if it is all zeros."""


Partials = dict[Hashable, Partial]


def _to_merge(state: Tensor, reduce: Any) -> Partial:
    """Only a `dist_reduce_fx` that we do not know needs each rank's state."""
    if reduce is dim_zero_sum:
        return Partial(sums(1), state)
    if reduce is dim_zero_mean:
        return Partial(sums(1), torch.stack([state, torch.ones_like(state)]))
    if reduce is dim_zero_max or reduce is dim_zero_min:
        return Partial(maxima(1), state if reduce is dim_zero_max else -state)
    return Partial(_STACKED, state[None])


def _from_merged(merged: Partial, reduce: Any) -> Tensor:
    if reduce is dim_zero_sum or reduce is dim_zero_max:
        return merged.values
    if merged.merge == _STACKED:
        return reduce(merged.values)
    if reduce is dim_zero_mean:
        return merged.values[0] / merged.values[1]
    return -merged.values


class Accumulator(compat.InPlaceMetric):
    """A `Metric` that a CUDA graph can capture, and that is logged with no read from the device.

    `state.log(key, accumulator)` copies its states and resets them. `compute` runs at the next
    report, on those copies, merged over ranks and on the CPU. An assignment to a state is a copy
    into its storage, so its shape is fixed. With a list state, it is computed when it is logged.

    Examples:
        >>> class Peak(Accumulator):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.add_state("peak", torch.zeros(()), dist_reduce_fx="max")
        ...
        ...     def update(self, values):
        ...         self.peak = self.peak.maximum(values.abs().max())
        ...
        ...     def compute(self):
        ...         return self.peak
        >>> Peak()(torch.tensor([2.0, -3.0])).item()
        3.0
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self._counts_updates:
            self._add_wide_state("_updates", torch.zeros(()), "sum")

    def add_state(
        self, name: str, default: Any, dist_reduce_fx: Any = None, persistent: bool = False
    ) -> None:
        with torch.inference_mode(False):
            super().add_state(name, map_tensors(torch.clone, default), dist_reduce_fx, persistent)

    def has_data(self) -> Tensor | bool:
        """Whether `compute` has anything to go by. By default, whether it was updated."""
        return vars(self)["_updates"] > 0

    def reset(self) -> None:
        super().reset()
        for child in compat.children_of(self).values():
            child.reset()

    def take(self) -> Partials:
        """Return copies of the states, with those of accumulators inside this one, and reset."""
        taken: Partials = {}
        if reductions := compat.reductions_of(self):
            for name, state in self._take_states().items():
                taken[name] = _to_merge(state, reductions[name])
        once: dict[int, Partials] = {}  # A child may go by two names.
        for name, child in compat.children_of(self).items():
            if (own := once.get(id(child))) is None:
                own = once[id(child)] = child.take()
            for key, partial in own.items():
                taken[name, key] = partial
        return taken

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        """Return a copy to compute on, whose states are what all ranks' `take` add up to."""
        if children := compat.children_of(self):
            shares: dict[str, Partials] = {name: {} for name in children}
            for key, partial in merged.items():
                if isinstance(key, tuple) and key[0] in shares:
                    shares[key[0]][key[1]] = partial
            for name, child in children.items():
                children[name] = child.with_states(shares[name])
        copy = compat.unsynced_copy(self, children)
        for name, default in compat.defaults_of(self).items():
            values = _from_merged(merged[name], compat.reductions_of(self)[name])
            vars(copy)[name] = values if values.dtype is default.dtype else values.to(default.dtype)
        return copy

    def _take_states(self, but: str = "") -> dict[str, Tensor]:
        copies, states, starts = {}, [], []
        for name, default in compat.defaults_of(self).items():
            if name != but:
                states.append(state := vars(self)[name])
                starts.append(default)
                copies[name] = state.clone() if state.dtype is torch.float64 else widen(state)
        if states:
            foreach_copy_(states, starts)
        return copies

    def _add_wide_state(self, name: str, start: Tensor, merge: str | Callable[..., Tensor]) -> None:
        vars(self).pop(name, None)
        self.add_state(name, widen(start).to(self.device), merge, persistent=True)

    @property
    def _counts_updates(self) -> bool:
        return type(self).has_data is Accumulator.has_data

    def _as_called(self, update: Callable[..., None]) -> Callable[..., None]:
        # A gradient must not flow into a state, which would keep each step's graph alive.
        @torch.no_grad()
        def counted(*args: Any, **kwargs: Any) -> None:
            vars(self)["_updates"].add_(1)  # On the device, where a graph's replays count too.
            update(*args, **kwargs)

        return counted if self._counts_updates else super()._as_called(update)


class StepAccumulator(Accumulator):
    """An accumulator that is logged in each step that updates it.

    The run leaves it alone: it is not moved, checkpointed, or kept apart for each phase. Its
    `compute` returns a dict that leaves out what cannot be had.
    """

    def has_data(self) -> bool:
        return True
