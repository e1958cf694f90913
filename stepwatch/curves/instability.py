"""Spikes and lasting divergence in a series of values."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

WINDOW, SIGMAS, PATIENCE, TOLERANCE = 1000, 7.0, 100, 0.2
SHORTEST_SPAN = 10
FEWEST_FOR_A_SPIKE = 20

_ROUNDING = 1e-6  # Of a flat curve, whose standard deviation says nothing.
_NOISE_WIDTHS, _DIP_WIDTHS = 4.0, 2.0
_LEAST_SHARE_OF_FALL, _MOST_SHARE_OF_FALL = 0.01, 0.1
_TIMES_THE_FIRST = 4.0
_WANDER_WIDTHS, _WANDER_DEPTHS = 3.0, 5.0


class Spikes:
    """Counts the finite values that lie `sigmas` standard deviations from the preceding ones."""

    def __init__(self, window: int, sigmas: float) -> None:
        self._sigmas = sigmas
        self._preceding: deque[float] = deque(maxlen=window)
        self.count = self.spikes = 0

    @property
    def score(self) -> float:
        return 100 * self.spikes / self.count

    def add(self, value: float) -> bool:
        """Take the next finite value, and say whether it is a spike."""
        is_ready = len(self._preceding) >= min(FEWEST_FOR_A_SPIKE, self._preceding.maxlen or 0)
        spike = is_ready and _stands_out(value, _array(self._preceding), self._sigmas)
        self._preceding.append(value)
        self.count += 1
        self.spikes += spike
        return spike

    def state_dict(self) -> dict[str, Any]:
        return {"preceding": list(self._preceding), "count": self.count, "spikes": self.spikes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._preceding.clear()
        self._preceding.extend(state["preceding"])
        self.count, self.spikes = state["count"], state["spikes"]


def find_spikes(values: np.ndarray) -> list[int]:
    """The places in a whole finite series at which `Spikes` with the defaults finds one."""
    block, found = WINDOW // 10, []
    for start in range(0, len(values), block):
        suspects = np.arange(max(start, FEWEST_FOR_A_SPIKE), min(start + block, len(values)))
        if start >= WINDOW:
            # The block's windows share nine tenths of their values, which bounds their spread.
            shared = values[start + block - WINDOW : start]
            unit = float(np.abs(shared).max()) or 1.0
            distances = np.abs(values[suspects] / unit - (shared / unit).mean())
            suspects = suspects[distances > 0.9 * SIGMAS * (shared / unit).std()]
        for index in suspects.tolist():
            if _stands_out(float(values[index]), values[max(0, index - WINDOW) : index], SIGMAS):
                found.append(index)
    return found


def _stands_out(value: float, preceding: np.ndarray, sigmas: float) -> bool:
    unit = float(np.abs(preceding).max()) or 1.0  # Squares must neither overflow nor vanish.
    preceding = preceding / unit
    distance = abs(value / unit - float(preceding.mean()))
    return distance > _ROUNDING and distance >= sigmas * float(preceding.std())


class Rise(NamedTuple):
    """The last `span` values have a median of `level`, where there once was one of `best`."""

    span: int
    level: float
    best: float | None


class Divergence:
    """Tells when a series that should fall has risen, stays up, and is not coming back.

    The rise is measured from the lowest median of any earlier stretch in the window, which a slow
    climb cannot drag along as it does a running mean. It has to exceed the tolerance, the noise,
    and a share of all that the series has fallen, so that a wobble near 0 is none. The noise is
    that from before the rise, or a blow-up would excuse the plateau that it settles on.

    A series that rises at once has no such stretch, and is compared with its first value. One that
    begins with both signs has no level to take a share of, and may wander around 0. One that begins
    below 0 and never falls, as a policy's loss with costs, may climb up to 0.
    """

    def __init__(self, window: int, patience: int, tolerance: float) -> None:
        self._patience, self._tolerance = patience, tolerance
        self._values: deque[float] = deque(maxlen=max(window, patience) + patience)
        self._opening: list[float] = []

    def take(self, value: float) -> None:
        """Take the next value without judging it."""
        if value != 0 and math.isfinite(value) and self._opening and not any(self._opening):
            # Leading zeros, as in a warm-up, are no level to return to: the series begins here.
            self._values.clear()
            self._opening.clear()
        self._values.append(value if math.isfinite(value) else math.inf)
        if len(self._opening) < self._patience and math.isfinite(value):
            self._opening.append(value)

    def add(self, value: float) -> Rise | None:
        self.take(value)
        # A young run is judged on fewer values, and so has to rise further.
        young = len(self._values) < (self._values.maxlen or 0)
        span = min(max(len(self._values) // 4, SHORTEST_SPAN), self._patience)
        span = span if young else self._patience
        rise = self._rise(span, self._patience / span)
        if rise and self._is_falling_back(rise):
            # The window waits, so that the level to return to outlasts a fall of any length.
            del self._values[-span]
            rise = None
        if rise is None and len(self._values) >= self._patience:
            rise = self._rise_from_first(span, may_recover=True)
        return rise

    def at_end(self) -> Rise | None:
        """Judge shorter stretches too, since no recovery can follow."""
        if self._values and not self._opening:
            return Rise(len(self._values), math.inf, None)
        spans = range(SHORTEST_SPAN, self._patience, SHORTEST_SPAN)
        rises = (self._rise(span, math.sqrt(self._patience / span)) for span in reversed(spans))
        lasting = (rise for rise in rises if rise and not self._is_falling_back(rise))
        return next(lasting, None) or self._rise_from_first(SHORTEST_SPAN)

    def is_back_at(self, best: float, span: int) -> bool:
        """Whether the last `span` values have come down to the level that a rise began from."""
        rise = float(median(_array(self._values)[-span:])) - best
        fall = float(median(_array(self._opening))) - best
        return rise <= max(self._tolerance * abs(best), _wobble(best, fall, 1.0))

    def state_dict(self) -> dict[str, Any]:
        # As text, because some hosts keep their state in JSON, which has no infinity.
        values = [value if value < math.inf else "inf" for value in self._values]
        return {"values": values, "opening": list(self._opening)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values.clear()
        self._values.extend(map(float, state["values"]))
        self._opening = list(state["opening"])

    def _rise(self, span: int, caution: float) -> Rise | None:
        values = _array(self._values)
        recent, earlier = values[-span:], values[:-span]
        earlier = earlier[np.isfinite(earlier)]
        if len(earlier) < SHORTEST_SPAN:
            lost = len(values) >= self._patience and np.isinf(values[-self._patience :]).all()
            return Rise(self._patience, math.inf, None) if lost else None
        size = min(span, len(earlier))
        levels = median(earlier[len(earlier) % size :].reshape(-1, size))
        best = float(levels.min())
        floor = float(np.sort(recent)[span // 5])  # Four in five values are at least this.
        rise = floor - best
        if rise <= self._tolerance * caution * abs(best):
            return None
        if rise <= _wobble(best, float(median(_array(self._opening))) - best, caution):
            return None
        # The last stretches that are as high belong to the rise, and their scatter is no noise.
        risen = int(np.argmax(levels[::-1] < floor))
        earlier = earlier[: len(earlier) - risen * size]
        start = self._opening[:SHORTEST_SPAN]
        if min(start) < 0 < max(start) and _is_wandering(floor, best, earlier, caution):
            return None
        noise = noise_of(earlier, lag=min(span, len(earlier) // 4))
        level, first = float(median(recent)), float(median(_array(start)))
        margin = max(self._tolerance * abs(first), _DIP_WIDTHS * noise)
        # A level that was held for a whole span is no passing dip, however slight.
        least_fall = max(margin / 10, _DIP_WIDTHS * noise) if size == self._patience else margin
        has_fallen, has_climbed = best < first - least_fall, best > first + margin
        if first < 0 and not has_fallen and (has_climbed or not _is_leap(values, best, level)):
            rise = min(rise, floor)  # Only what is above 0 counts.
        if rise <= _NOISE_WIDTHS * noise * math.sqrt(caution):
            return None
        return Rise(span, level, best)

    def _is_falling_back(self, rise: Rise) -> bool:
        recent = _array(self._values)[-rise.span :]
        return rise.best is not None and is_recovering(recent, rise.best)

    def _rise_from_first(self, span: int, *, may_recover: bool = False) -> Rise | None:
        """One value may be low by chance, so all later ones must be far above it."""
        since = _array(self._values)[SHORTEST_SPAN:]
        if len(since) < SHORTEST_SPAN or not self._opening or (first := self._opening[0]) <= 0:
            return None
        lowest, level = float(since.min()), float(median(since[-span:]))
        if lowest <= first * max(_TIMES_THE_FIRST, 1 + self._tolerance) or math.isinf(level):
            return None
        # Values that scatter over decades may have begun with an even lower one.
        caution = max(1, self._patience / len(since))
        if math.log(lowest / first) <= caution * math.log(level / lowest):
            return None
        if may_recover and is_recovering(since[-self._patience :], first):
            return None
        return Rise(min(span, len(since)), level, first)


def _wobble(best: float, fall: float, caution: float) -> float:
    """How far a converged series may rise: about halfway back on a log scale, within limits."""
    if fall <= 0:
        return 0.0
    share = max(math.sqrt(abs(best) / fall), _LEAST_SHARE_OF_FALL) * caution
    return min(share, _MOST_SHARE_OF_FALL) * fall


def _is_wandering(value: float, best: float, earlier: np.ndarray, caution: float) -> bool:
    """Whether a rise from `best` to `value` is in keeping with the earlier moves around 0."""
    lowest, low, high = np.quantile(earlier, [0, 0.25, 0.75])
    usual = value - best <= _WANDER_WIDTHS * math.sqrt(caution) * (high - low)
    # A climb widens the quartiles as it goes, but not the depth below 0.
    return bool(usual and value <= _WANDER_DEPTHS * caution * -lowest)


def _is_leap(values: np.ndarray, best: float, level: float) -> bool:
    """Whether the values stayed near `best` for a while, and then had no stretch on the way up."""
    stretches = median(values[len(values) % SHORTEST_SPAN :].reshape(-1, SHORTEST_SPAN))
    last_low = max(np.flatnonzero(stretches < 0.75 * best + 0.25 * level), default=0)
    return bool(last_low and (stretches[last_low + 1 :] >= 0.25 * best + 0.75 * level).all())


def _array(values: Iterable[float]) -> np.ndarray:
    return np.fromiter(values, np.float64)


def median(values: np.ndarray) -> Any:
    """Along the last axis. It is always one of the values, so infinities do no harm."""
    return np.sort(values)[..., values.shape[-1] // 2]


def noise_of(values: np.ndarray, lag: int) -> float:
    """Estimate a standard deviation that ignores a steady trend and rare outliers."""
    low, high = np.quantile(values[lag:] - values[:-lag], [0.1, 0.9])
    return float(high - low) / (2.563 * math.sqrt(2))  # Exact for independent normal values.


def is_recovering(recent: np.ndarray, best: float) -> bool:
    """Whether the last third has given back a tenth of the rise, and not by chance."""
    *before, last = np.array_split(recent, 3)
    level = float(median(last))
    return any(
        level - best < 0.9 * (float(median(part)) - best) and level < np.sort(part)[len(part) // 4]
        for part in before
    )
