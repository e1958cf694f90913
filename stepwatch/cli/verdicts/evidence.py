"""What the checks are given."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from stepwatch.cli.keys import gradient_norm_key, loss_key, spiking_key, tells_of_a_game
from stepwatch.cli.series import Series
from stepwatch.cli.text import plural
from stepwatch.cli.verdicts.verdict import CannotCheck, GuardRecord
from stepwatch.curves.instability import SHORTEST_SPAN, find_spikes, median

OVERFLOWS, SKIPPED_STEPS = "nonfinite/overflows", "nonfinite/skipped_steps"

_SHARE_LEFT, _NO_LOSS, _SMALL_LOSS = 0.01, 1e-4, 0.1


class Evidence:
    """A log's series, and which of them are its training loss and its gradient norm."""

    def __init__(self, series: Mapping[str, Series], record: GuardRecord | None) -> None:
        self.series, self.record = series, record
        self.counts = {key: len(each.steps) for key, each in series.items()}
        self.loss_key, self.norm_key = loss_key(self.counts), gradient_norm_key(self.counts)

    def finite(self, key: str | None, what: str, fewest: int) -> Series:
        """The finite values of `key`, of which the check that asks needs `fewest`."""
        if key is None:
            raise CannotCheck(f"no {what}")
        series = self.series[key].finite()
        if (count := len(series.steps)) < fewest:
            raise CannotCheck(f"{key} has {plural(count, 'finite value')}, and it takes {fewest}")
        return series

    def rises(self, key: str) -> list[int]:
        """The steps at which a running count went up."""
        if key not in self.series:
            return []
        steps, values = self.series[key].finite()
        return steps[np.diff(np.maximum.accumulate(np.append(0, values))) > 0].tolist()

    @cached_property
    def why_loss_need_not_fall(self) -> str | None:
        said = self.record.unchecked.get("not_learning", "") if self.record else ""
        if said.endswith("take turns."):
            return "optimizers take turns, so the loss need not fall"
        key = next(filter(tells_of_a_game, self.series), None)
        return key and f"{key} tells of a GAN or of rewards, so the loss need not fall"

    @cached_property
    def spikes(self) -> dict[str, np.ndarray]:
        """Their steps by key: those that SpikeGuard marked, or else would have."""
        found = {}
        for key in filter(None, [self.loss_key, self.norm_key]):
            if f"spike/score/{key}" not in self.series:
                steps, values = self.series[key].finite()
                found[key] = steps[find_spikes(values)]
        for flag in self.series:
            if watched := spiking_key(flag, self.series):
                steps, values = self.series[flag]
                found[watched] = np.union1d(steps[values > 0], found.get(watched, steps[:0]))
        return {key: steps for key, steps in found.items() if len(steps)}


def level(values: np.ndarray) -> float:
    return float(median(values))


def opening(values: np.ndarray) -> float:
    """The level of the first values that are not 0."""
    first = values[values != 0][: min(SHORTEST_SPAN, len(values) // 4 + 1)]
    return level(first) if len(first) else 0.0


def is_converged(loss: np.ndarray) -> bool:
    """Whether it ends so near 0 that its moves, and its gradients, no longer matter."""
    first, last = loss[:SHORTEST_SPAN].max(), level(loss[-min(SHORTEST_SPAN, len(loss) // 4 + 1) :])
    return bool(0 <= last < min(max(_SHARE_LEFT * first, _NO_LOSS), _SMALL_LOSS))


def stretches(passes: np.ndarray) -> np.ndarray:
    """A row for each unbroken stretch of true values: its first place, and that after its last."""
    return np.flatnonzero(np.diff(passes, prepend=False, append=False)).reshape(-1, 2)


def count_at_end(passes: np.ndarray) -> int:
    """How many true values in a row end `passes`."""
    return int(np.argmin(np.append(passes[::-1], False)))
