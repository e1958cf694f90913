"""One key's values, with their steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

MOST_VALUES = 2**18  # Of one key, in memory at a time.
_WHOLE_ENDS = 256  # Rules look at the first few values, and at the last few hundred.


class Series(NamedTuple):
    """`steps` (int64) rise strictly. `values` (float64) may be NaN or infinite."""

    steps: np.ndarray
    values: np.ndarray

    def pick(self, which: np.ndarray | slice) -> "Series":
        return Series(self.steps[which], self.values[which])

    def finite(self) -> "Series":
        return self.pick(np.isfinite(self.values))


_EMPTY = Series(np.empty(0, np.int64), np.empty(0))


def join(pieces: Iterable[Series]) -> Series:
    return Series(*map(np.concatenate, zip(_EMPTY, *pieces, strict=True)))


class StoredSeries:
    """A series of any length, which is read a piece at a time.

    Whatever counts steps or names one goes through the pieces. Levels may come from `finite()`.

    Attributes:
        pieces: Yields all values, in order, in pieces of 1 to `MOST_VALUES`.
        last: The last step and its value, as a series.
        extremes: The lowest and the highest finite value, likewise.
    """

    def __init__(self, pieces: Callable[[], Iterator[Series]]) -> None:
        self.pieces = pieces
        self.size = self.finite_size = 0
        self.last = self.extremes = _EMPTY
        for piece in pieces():
            self.last, finite = piece.pick(np.array([-1])), piece.finite()
            self.size += len(piece.steps)
            self.finite_size += len(finite.steps)
            if len(values := (both := join([self.extremes, finite])).values):
                self.extremes = both.pick(np.unique([values.argmin(), values.argmax()]))

    @property
    def stride(self) -> int:
        """How many values each of `finite()` stands for."""
        return math.ceil(self.finite_size / MOST_VALUES) or 1

    def finite(self) -> Series:
        """All finite values, or an even sample of too many, with their ends and `extremes`."""
        if self.stride == 1:
            return join(self.finite_pieces())
        # A fixed place in each stride would see only one phase of a periodic curve.
        starts = np.arange(0, self.finite_size, self.stride)
        chosen = starts + np.random.default_rng(0).integers(self.stride, size=len(starts))
        sample, done = [], 0
        for piece in self.finite_pieces():
            keep = np.isin(piece.steps, self.extremes.steps)
            keep[chosen[slice(*chosen.searchsorted([done, done + len(keep)]))] - done] = True
            keep[: max(0, _WHOLE_ENDS - done)] = True
            keep[max(0, self.finite_size - _WHOLE_ENDS - done) :] = True
            sample.append(piece.pick(keep))
            done += len(keep)
        return join(sample)

    def finite_pieces(self) -> Iterator[Series]:
        return (piece for piece in map(Series.finite, self.pieces()) if len(piece.steps))

    def finite_items(self) -> Iterator[tuple[int, float]]:
        for steps, values in self.finite_pieces():
            yield from zip(steps.data, values.data, strict=True)

    def without(self, steps: np.ndarray) -> "StoredSeries":
        def pieces() -> Iterator[Series]:
            kept = (piece.pick(~np.isin(piece.steps, steps)) for piece in self.pieces())
            return (piece for piece in kept if len(piece.steps))

        return StoredSeries(pieces)

    def at(self, steps: np.ndarray | Sequence[int]) -> Series:
        """The values at those of `steps` that have one."""
        return join(piece.pick(np.isin(piece.steps, steps)) for piece in self.pieces())
