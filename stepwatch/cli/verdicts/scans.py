"""Finding and counting steps among all values of a series, a piece at a time."""

import hashlib
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.cli import series
from stepwatch.cli.series import Series
from stepwatch.cli.text import name_steps

OfValues = Callable[[np.ndarray], np.ndarray]


class Tally:
    """Counts rising steps, and keeps the first `MOST_VALUES`. Equal ones have one `digest`."""

    def __init__(self, parts: Iterable[np.ndarray] = ()) -> None:
        self.steps, self.count, self.last = array("q"), 0, -1
        self._hash = hashlib.sha256()
        for steps in parts:
            self.add(steps)

    def add(self, steps: np.ndarray) -> None:
        if len(steps):
            self.steps.frombytes(steps[: series.MOST_VALUES - len(self.steps)].tobytes())
            self.count, self.last = self.count + len(steps), int(steps[-1])
            self._hash.update(steps.tobytes())

    @property
    def digest(self) -> bytes:
        return self._hash.digest()

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        return name_steps(self.steps, self.count)


class Stretch(NamedTuple):
    """`size` values in a row, from step `first` to `last`. It `opens` a series, or `lasts` it."""

    first: int
    last: int
    size: int
    opens: bool
    lasts: bool = False


def stretches(pieces: Iterable[Series], passes: OfValues) -> Iterator[Stretch]:
    """Each unbroken stretch of values that pass."""
    held, is_open, done = None, False, 0
    for steps, values in pieces:
        marks = passes(values)
        edges = iter(np.flatnonzero(np.diff(marks, prepend=False, append=False)).data)
        for start, end in zip(edges, edges, strict=True):
            if held and is_open and start == 0:
                held = held._replace(last=int(steps[end - 1]), size=held.size + end)
                continue
            if held:
                yield held
            held = Stretch(int(steps[start]), int(steps[end - 1]), end - start, done + start == 0)
        is_open, done = bool(marks[-1]), done + len(steps)
    if held:
        yield held._replace(lasts=is_open)


def stretch_at_end(pieces: Iterable[Series], passes: OfValues) -> Stretch | None:
    return next((each for each in stretches(pieces, passes) if each.lasts), None)


def turning_step(pieces: Iterable[Series], score: OfValues, until: float = math.inf) -> int:
    """The step from which on the scores have the highest sum, up to the step `until`."""
    total, lowest, turn = 0, math.inf, 0
    for steps, values in pieces:
        if len(scores := score(values[steps <= until])):
            before = total + np.cumsum(scores) - scores
            place = len(before) - 1 - before[::-1].argmin()
            if before[place] <= lowest:
                lowest, turn = before[place], int(steps[place])
            total += scores.sum()
    return turn
