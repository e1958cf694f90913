"""What a statistic may ask for: reductions whose partial results can be merged in any order.

Each kind has an identity and a fold. The same fold merges chunks, tensors, microbatches and ranks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

SAMPLE_SIZE = 4096

Positions = Callable[[], Tensor]
N = TypeVar("N", Tensor, float)


class Reduction:
    """A request to reduce `values`: all of them, or each row (`dim=-1`) or column (`dim=0`)."""

    identity: ClassVar[tuple[float, ...]]

    def __init__(self, values: Tensor, dim: int | None = None) -> None:
        if dim not in (None, -1, 0):
            raise ValueError(f"dim must be -1 (each row), 0 (each column) or None, not {dim!r}.")
        self.values = values
        self.dim = dim

    def partial(self, mask: Tensor | None, positions: Positions) -> Tensor:
        """Return the state of these values alone, with its fields in the last dimension."""
        values = self._lay_out(self.values.to(torch.float64))
        keep = None if mask is None else self._lay_out(mask.expand_as(self.values))
        return self._reduce_last(values, keep, lambda: self._lay_out(positions()))

    def _lay_out(self, tensor: Tensor) -> Tensor:
        return tensor.flatten() if self.dim is None else tensor.movedim(self.dim, -1)

    def _reduce_last(self, values: Tensor, keep: Tensor | None, positions: Positions) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        """Merge states that are stacked along the first dimension."""
        raise NotImplementedError

    @staticmethod
    def result(state: Tensor) -> Any:
        """Return what the statistic gets to see of a finished state."""
        return state[..., 0]


def _masked(values: Tensor, keep: Tensor | None, filler: float) -> Tensor:
    return values if keep is None else torch.where(keep, values, filler)


def _count(values: Tensor, keep: Tensor | None) -> Tensor:
    if keep is None:
        return values.new_full((*values.shape[:-1], 1), values.shape[-1])
    return keep.sum(-1, keepdim=True, dtype=torch.float64)


class Sum(Reduction):
    """The sum of the values.

    Args:
        values: A tensor that is computed from the piece, element by element.
        dim: In `slices`, -1 reduces each row and 0 each column.
    """

    identity = (0.0,)

    def _reduce_last(self, values: Tensor, keep: Tensor | None, positions: Positions) -> Tensor:
        return _masked(values, keep, 0.0).sum(-1, keepdim=True)

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        return states.sum(0)


class Count(Sum):
    """How many values there are. The arguments are those of `Sum`."""

    def _reduce_last(self, values: Tensor, keep: Tensor | None, positions: Positions) -> Tensor:
        return _count(values, keep)


class Max(Reduction):
    """The largest value, or NaN if there is one. The arguments are those of `Sum`."""

    identity = (-math.inf,)

    def _reduce_last(self, values: Tensor, keep: Tensor | None, positions: Positions) -> Tensor:
        return _masked(values, keep, -math.inf).amax(-1, keepdim=True)

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        return states.amax(0)


class Min(Max):
    """The smallest value, or NaN if there is one. The arguments are those of `Sum`."""

    def _reduce_last(self, values: Tensor, keep: Tensor | None, positions: Positions) -> Tensor:
        return super()._reduce_last(-values, keep, positions)

    @staticmethod
    def result(state: Tensor) -> Tensor:
        return -state[..., 0]


class Stack(Reduction):
    """Keeps the ranks' states side by side, for a metric that merges them in a way of its own."""

    identity = (0.0,)

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        return states.flatten(0, 1)


class ArgMax(Reduction):
    """Of rows `(value, rank, extra)`, the one with the highest value, and then the lowest rank."""

    identity = (-math.inf, 0.0, 0.0)

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        values, ranks, _ = states.split(1, -1)
        first = ranks.masked_fill(values < values.amax(0), math.inf).argmin(0, keepdim=True)
        return states.take_along_dim(first, 0)[0]


class CentralMoments(NamedTuple):
    mean: Tensor
    variance: Tensor
    third: Tensor
    fourth: Tensor


class Moments(Reduction):
    """The `mean`, and the central moments `variance`, `third` and `fourth` of the population.

    They stay accurate when the mean dwarfs the spread, as sums of powers would not. The
    arguments are those of `Sum`.
    """

    identity = (0.0,) * 5

    def _reduce_last(self, values: Tensor, keep: Tensor | None, positions: Positions) -> Tensor:
        count = _count(values, keep)
        mean = _masked(values, keep, 0.0).sum(-1, keepdim=True) / count.clamp(min=1)
        gap = _masked(values - mean, keep, 0.0)
        square = gap * gap
        powers = [power.sum(-1, keepdim=True) for power in (square, square * gap, square * square)]
        return torch.cat([count, mean, *powers], -1)

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        count, mean, second, third, fourth = states.unbind(-1)
        total = count.sum(0)
        joint_mean = (count * mean).sum(0) / total.clamp(min=1)
        gap = torch.where(count > 0, mean - joint_mean, 0.0)
        powers = Moments.shifted(count, gap, second, third, fourth)
        return torch.stack([total, joint_mean, *(power.sum(0) for power in powers)], -1)

    @staticmethod
    def shifted(count: N, gap: N, second: N, third: N, fourth: N) -> tuple[N, N, N]:
        """Turn sums of powers about the mean into those about a point that is `gap` below it."""
        square = gap * gap  # A float's ** raises where it overflows.
        own = count * square
        return (
            second + own,
            third + gap * (3 * second + own),
            fourth + 4 * gap * third + square * (6 * second + own),
        )

    @staticmethod
    def result(state: Tensor) -> CentralMoments:
        count, mean, second, third, fourth = state.unbind(-1)
        return CentralMoments(mean, second / count, third / count, fourth / count)


class SoftmaxEntropy(Reduction):
    """The entropy, in nats, of the softmax of the values."""

    # The peak, and with gap = value - peak: the sums of exp(gap) and of gap * exp(gap).
    identity = (-math.inf, 0.0, 0.0)

    def _reduce_last(self, values: Tensor, keep: Tensor | None, positions: Positions) -> Tensor:
        logits = _masked(values, keep, -math.inf).movedim(-1, 0)
        return self._merge(logits, 1.0, 0.0)

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        return SoftmaxEntropy._merge(*states.unbind(-1))

    @staticmethod
    def _merge(peaks: Tensor, mass: Tensor | float, moment: Tensor | float) -> Tensor:
        peak = peaks.amax(0)
        absent = peaks == -math.inf
        gap = torch.where(absent, 0.0, peaks - peak)
        scale = torch.where(absent, 0.0, gap.exp())
        mass, moment = (scale * mass).sum(0), (scale * (moment + mass * gap)).sum(0)
        return torch.stack([peak, mass, moment], -1)

    @staticmethod
    def result(state: Tensor) -> Tensor:
        _, mass, moment = state.unbind(-1)
        return mass.log() - moment / mass


class Sample(Reduction):
    """Up to 4,096 of the values, chosen by a hash of their positions. No random number is drawn."""

    # Priorities, then values. The lowest priorities stay.
    identity = (math.inf,) * SAMPLE_SIZE + (0.0,) * SAMPLE_SIZE

    def __init__(self, values: Tensor) -> None:
        super().__init__(values)

    def _reduce_last(self, values: Tensor, keep: Tensor | None, positions: Positions) -> Tensor:
        padding = (0, max(0, SAMPLE_SIZE - len(values)))
        priorities = _masked(_scramble(positions()), keep, math.inf)
        return self._lowest(
            torch.nn.functional.pad(priorities, padding, value=math.inf),
            torch.nn.functional.pad(values, padding),
        )

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        priorities, values = (half.movedim(0, -2).flatten(-2) for half in states.chunk(2, -1))
        return Sample._lowest(priorities, values)

    @staticmethod
    def _lowest(priorities: Tensor, values: Tensor) -> Tensor:
        lowest, chosen = priorities.topk(SAMPLE_SIZE, largest=False)
        return torch.cat([lowest, values.gather(-1, chosen)], -1)

    @staticmethod
    def result(state: Tensor) -> Tensor:
        priorities, values = state.chunk(2, -1)
        return values[priorities.isfinite()]


def _scramble(positions: Tensor) -> Tensor:
    """Hash int64 positions to 52 bits, which float64 holds exactly. The products wrap around."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        positions = (positions ^ (positions >> 29)) * multiplier
    return (positions >> 12).to(torch.float64)


@dataclass(frozen=True)
class Bundle:
    """Several kinds of reduction whose states lie side by side in one tensor."""

    kinds: tuple[type[Reduction], ...]

    def identity(self, rows: int, device: torch.device) -> Tensor:
        # Filled on the device: a copy from the host cannot be captured in a graph.
        runs = _identity_runs(self)
        state = torch.zeros(rows, runs[-1][0].stop, dtype=torch.float64, device=device)
        for fields, value in runs:
            if value:
                state[:, fields].fill_(value)
        return state

    def fold(self, states: Tensor) -> Tensor:
        folded = [kind.fold(part) for kind, part in self.split(states)]
        return folded[0] if len(folded) == 1 else torch.cat(folded, -1)

    def split(self, state: Tensor) -> Iterable[tuple[type[Reduction], Tensor]]:
        """Part the fields by how they merge. If all merge alike, any shape will do."""
        kinds, widths = _merging_runs(self)
        return zip(kinds, [state] if len(kinds) == 1 else state.split(widths, -1), strict=True)

    def results(self, state: Tensor) -> list[Any]:
        parts = state.split([len(kind.identity) for kind in self.kinds], -1)
        return [kind.result(part) for kind, part in zip(self.kinds, parts, strict=True)]


@functools.cache
def _merging_runs(bundle: Bundle) -> tuple[list[type[Reduction]], list[int]]:
    """Sums or maxima that lie side by side merge in one operation."""
    kinds: list[type[Reduction]] = []
    widths: list[int] = []
    for kind in bundle.kinds:
        if not (kinds and kind.fold is kinds[-1].fold and kind.fold in (Sum.fold, Max.fold)):
            kinds.append(kind)
            widths.append(0)
        widths[-1] += len(kind.identity)
    return kinds, widths


@functools.cache
def _identity_runs(bundle: Bundle) -> list[tuple[slice, float]]:
    runs, stop = [], 0
    fields = (field for kind in bundle.kinds for field in kind.identity)
    for value, same in itertools.groupby(fields):
        start, stop = stop, stop + len(list(same))
        runs.append((slice(start, stop), value))
    return runs


@functools.cache
def sums(width: int) -> Bundle:
    return Bundle((Sum,) * width)


@functools.cache
def maxima(width: int) -> Bundle:
    return Bundle((Max,) * width)
