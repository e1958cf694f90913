"""The shapes of a loss that has gone wrong, as against one that spikes or is reweighted."""

import math
from collections import deque
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from stepwatch.curves.instability import SHORTEST_SPAN, is_recovering, median

TOO_FAST = "Lower the learning rate, warm it up or clip the gradients"

_EARLY = 16  # Steps.
_OPENING, _RECENT, _OUTLINE = 5, 48, 128
_HIGH, _LEAP = 3.0, 10.0  # Times the level at which it began.
_LASTING = 5  # High values, for a leap to be more than a few bad batches.
_PATIENCE, _STRETCHES = 14, 4


class Trouble(NamedTuple):
    """What has happened since `step`, and what to do about it."""

    step: int
    evidence: str
    advice: str


class LossCurve:
    """Keeps the first and the latest values, and an even sample of all.

    Attributes:
        began: The highest of the first values, short of any leap among them.
        sign: Of the first value. All are multiplied by it.
        leap: The step at which it leapt far above that, unless it has got well below it since.
    """

    def __init__(self) -> None:
        self.began, self.peak, self.count, self.leap = 0.0, 0.0, 0, 0
        self.sign, self.has_both_signs = 1, False
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._outline: list[float] = []
        self._stride, self._since_leap, self._highs = 1, 0, 0

    @property
    def first(self) -> float:
        return self._outline[0]

    @property
    def latest(self) -> float:
        return min(list(self._recent)[-3:])

    @property
    def level(self) -> float:
        return float(median(np.array(self._recent)[-SHORTEST_SPAN:]))

    @property
    def vast(self) -> float:
        """Above this, a loss has gone wrong in any kind of training."""
        return 1000 * max(self.first, 1)

    def add(self, value: float, step: int) -> None:
        """Take the next finite value. Leading zeros, as in a warm-up, are no level."""
        if not (value or self.count):
            return
        if not self.count and value < 0:
            self.sign = -1
        value *= self.sign
        self.has_both_signs |= value < 0
        if not self.count or (self.count < _OPENING and value < _HIGH * self.began):
            self.began = max(self.began, value)
        self._follow_leap(value, step)
        self._recent.append(value)
        if self.count % self._stride == 0:
            self._outline.append(value)
        if len(self._outline) > _OUTLINE:
            self._outline, self._stride = self._outline[::2], 2 * self._stride
        self.count += 1

    def trouble(self, first_step: int, signs: Container[str], *, at_end: bool) -> Trouble | None:
        """Asks far more of a loop that may make its own data, whose loss can rightly grow.

        Args:
            signs: Has `"dataset"` if the loop reads one, and `"acts"` if it acts in an environment.
        """
        # A run that goes on without its first losses begins low, at no level to compare with.
        is_plain, acts = "dataset" in signs and first_step == 1, "acts" in signs
        if self.sign > 0 and self._has_blown_up(at_end=at_end):
            is_early = self.leap < first_step + _EARLY and self.peak > 10
            if is_plain or (is_early and not acts) or self.peak > self.vast:
                return Trouble(
                    self.leap,
                    f"The loss began at {self.began:.3g}, blew up at step {self.leap} to as much "
                    f"as {self.peak:.3g}, and is still at {self.level:.3g}.",
                    f"{TOO_FAST}.",
                )
        elif (at_end or self.count % 4 == 0) and self._runs_away(is_plain, acts, at_end):
            return Trouble(
                first_step,
                f"The loss has run away ever faster since step {first_step}, from "
                f"{self.sign * self.first:.3g} to {self.sign * self.latest:.3g}.",
                "Check its sign, the update's and maximize=, or else lower the learning rate.",
            )
        return None

    def _runs_away(self, is_plain: bool, acts: bool, at_end: bool) -> bool:
        if at_end and self.latest / 1000 > self.vast:
            return True
        if (level := self.level) <= self.began:
            return False
        if level > self.vast:
            return self._has_climbed(1, math.inf)
        if self.sign < 0:  # A reward is rightly maximized, but has a bound.
            return level > (30 if is_plain else 100) and not acts and self._has_climbed(30, 0.2)
        if is_plain:
            return self._has_climbed(1.3 if at_end else 30, 0.4)
        return at_end and not acts and self._has_climbed(30, 0.2)

    def _has_blown_up(self, *, at_end: bool) -> bool:
        """Whether it has leapt, and has settled no lower than it began."""
        if not self.leap or self._highs < _LASTING or self._since_leap < _PATIENCE:
            return False
        recent = np.array(self._recent)[-max(SHORTEST_SPAN, self._since_leap // 2) :]
        if recent.min() > _LEAP * self.began and not is_recovering(recent, self.began):
            return True
        # A network that a leap has killed ends at the loss of guessing, which is where it began.
        is_due = self._since_leap >= (2 * _PATIENCE if at_end else 2 * _RECENT)
        if not is_due or median(recent) < 0.9 * self.began:
            return False
        return at_end or not is_recovering(recent, 0.0)

    def _has_climbed(self, factor: float, scatter: float) -> bool:
        """Whether it has risen by `factor` from the very start, ever faster, and without a dip.

        A term whose weight is annealed, or a task that gets harder, is resisted by the training.

        Args:
            scatter: The most by which neighbours usually differ, as a share of their level.
        """
        values = np.array(self._outline)
        if len(values) < _STRETCHES * _OPENING or values.min() <= 0:
            return False
        stretches = values[len(values) % _STRETCHES :].reshape(_STRETCHES, -1)
        moves, levels = np.diff(np.log(values)), median(stretches)
        noise = float(median(np.abs(moves - moves.mean())))
        rises, opening = np.diff(levels), float(median(values[:_OPENING]))
        dip = max(opening - levels[0], -rises.min())
        if noise > scatter or dip > noise * opening:
            return False
        # A curriculum rises in stairs, between which it is flat.
        late = np.convolve(moves[-len(moves) // 3 :], np.ones(2), "valid")
        if not 0 < 0.4 * late.mean() < median(late) or rises[-2] <= noise * opening:
            return False
        is_clear = self.level > factor * self.began and stretches[-1].min() > stretches[0].max()
        return bool(is_clear and (rises[-1] > 1.3 * rises[0] or self.level > 30 * self.began))

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"_recent": list(self._recent), "_outline": list(self._outline)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        recent = deque(state["_recent"], maxlen=_RECENT)
        vars(self).update(state, _recent=recent, _outline=list(state["_outline"]))

    def _follow_leap(self, value: float, step: int) -> None:
        if self.leap:
            self._since_leap, self.peak = self._since_leap + 1, max(self.peak, value)
            self._highs += value > _HIGH * self.began
            is_over = self._highs < _LASTING and self._since_leap > _PATIENCE
            if is_over or (self._since_leap > SHORTEST_SPAN and self.level < 0.75 * self.began):
                self.leap = 0
        elif self._recent and value > _LEAP * self.began and value > _LEAP * self.level:
            self.leap, self.peak, self._since_leap, self._highs = step, value, 0, 1
            if self.count < SHORTEST_SPAN:  # It was on its way up already.
                self.began = min(self.began, 1.5 * self.first)
