"""What the checks are given."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np

from stepwatch.cli.keys import (
    gradient_norm_key,
    is_evaluation_loss,
    layer_of_gradient_norm,
    loss_key,
    spiking_key,
    tells_of_a_game,
)
from stepwatch.cli.series import Series, StoredSeries, join
from stepwatch.cli.text import natural_order, plural
from stepwatch.cli.verdicts.verdict import CannotCheck, GuardRecord
from stepwatch.curves.instability import SHORTEST_SPAN, WINDOW, find_spikes, median

OVERFLOWS, SKIPPED_STEPS = "nonfinite/overflows", "nonfinite/skipped_steps"
SKIPPED_SPIKES, SKIP_MARK = "skip/count", "skip/step"
MOST_OVERFLOWS_IN_A_ROW = 16  # Steps in which a scaler halves its first scale down to 1.
FEWEST_EVALUATIONS = 4
NOISE_WIDTHS, LEAST_FALL, PLAIN_FALL = 3.0, 0.01, 0.1

_SHARE_LEFT, _NO_LOSS, _SMALL_LOSS = 0.01, 1e-4, 0.1


class Evidence:
    """A log's series, and which of them are its training loss and its gradient norm.

    Attributes:
        logged: All values, by key.
        dropped: The steps that `SkipSpikes` dropped.
        series: As `logged`, but the loss and the norms lack those steps, which changed no weight.
    """

    def __init__(self, series: Mapping[str, StoredSeries], record: GuardRecord | None) -> None:
        self.logged, self.series, self.record = series, dict(series), record
        self.counts = {key: each.size for key, each in series.items()}
        self.loss_key, self.norm_key = loss_key(self.counts), gradient_norm_key(self.counts)
        self.evaluation_keys = sorted(filter(is_evaluation_loss, series), key=natural_order)
        self.dropped = join(series[SKIP_MARK].pieces() if SKIP_MARK in series else ()).steps
        for key in series if len(self.dropped) else ():
            if key in (self.loss_key, self.norm_key) or layer_of_gradient_norm(key):
                rest = series[key].without(self.dropped)
                self.series[key] = rest if rest.size else series[key]

    def fullest(self, keys: Iterable[str]) -> str | None:
        """The one of `keys` that has the most values."""
        return max(keys, key=self.counts.__getitem__, default=None)

    def finite(self, key: str | None, what: str, fewest: int) -> Series:
        """The finite values of `key`, of which the check that asks needs `fewest`."""
        if key is None:
            raise CannotCheck(f"no {what}")
        if (count := self.series[key].finite_size) < fewest:
            raise CannotCheck(f"{key} has {plural(count, 'finite value')}, and it takes {fewest}")
        return self.series[key].finite()

    def rises(self, key: str) -> Iterator[np.ndarray]:
        """The steps at which a running count went up, in pieces."""
        highest = 0.0
        for steps, values in self.series[key].finite_pieces() if key in self.series else ():
            counts = np.maximum.accumulate(np.append(highest, values))
            highest = counts[-1]
            yield steps[np.diff(counts) > 0]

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
                found[key] = _spikes_in(self.series[key])
        for flag in self.series:
            if watched := spiking_key(flag, self.series):
                marked = [steps[values > 0] for steps, values in self.series[flag].pieces()]
                found[watched] = np.union1d(np.concatenate(marked), found.get(watched, marked[0]))
        applied = {key: np.setdiff1d(steps, self.dropped) for key, steps in found.items()}
        return {key: steps for key, steps in applied.items() if len(steps)}


def _spikes_in(series: StoredSeries) -> np.ndarray:
    found, before = [np.empty(0, np.int64)], np.empty(0)
    for steps, values in series.finite_pieces():
        values = np.append(before, values)
        places = np.array(find_spikes(values), np.int64) - len(before)
        found.append(steps[places[places >= 0]])
        before = values[-WINDOW:]
    return np.concatenate(found)


def level(values: np.ndarray) -> float:
    return float(median(values))


def opening(values: np.ndarray) -> float:
    """The level of the first values that are not 0."""
    first = values[values != 0][: min(SHORTEST_SPAN, len(values) // 4 + 1)]
    return level(first) if len(first) else 0.0


def lacks_start(steps: np.ndarray) -> bool:
    return bool(steps[0] > max(steps[-1] / 10, steps[1] - steps[0]))


def is_converged(loss: np.ndarray) -> bool:
    """Whether it ends so near 0 that its moves, and its gradients, no longer matter."""
    first, last = loss[:SHORTEST_SPAN].max(), level(loss[-min(SHORTEST_SPAN, len(loss) // 4 + 1) :])
    return bool(0 <= last < min(max(_SHARE_LEFT * first, _NO_LOSS), _SMALL_LOSS))
