"""Reports spikes, and stops a run that has diverged."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from stepwatch.callbacks.row_guard import RowGuard
from stepwatch.callbacks.spike_guard.curves import SHORTEST_SPAN, Divergence, Rise, Spikes
from stepwatch.core.arguments import as_names, positive
from stepwatch.core.callback import Row
from stepwatch.core.errors import GuardError, listed
from stepwatch.core.schedule import at_least_one

_LOSS = "train/loss"


class DivergenceError(GuardError):
    """A value rose and did not come back.

    Attributes:
        key: Which one.
        level: The median of its last values. It is infinite if they are not finite.
        best: Its lowest earlier median, or else its first value, or `None` if it had none.
    """


class SpikeGuard(RowGuard):
    """Marks spikes in the rows, and raises `DivergenceError` only for a rise that lasts.

    A spike is OLMo 2's: a value at least `sigmas` standard deviations, up or down, from the mean
    of the preceding `window` values. The guard reads reported rows, and nothing on the device.

    | Key | Value |
    |---|---|
    | `spike/<key>` | 1, in the row of a spike and no other. |
    | `spike/score/<key>` | The percentage of the finite values so far that were spikes. |

    Args:
        keys: What to watch for spikes, beside `train/loss`.
        stop_on: The keys whose lasting rise stops the run. They are watched for spikes too. With
            `[]` the guard only reports.
        window: How many preceding values a value is compared with.
        sigmas: How far from their mean a spike is.
        patience: For how many values a rise must last. A young run gets fewer, down to 10.
        tolerance: The share of its best level by which a key may rise for good.

    Example:
        >>> callback = SpikeGuard(["grad/l2"], tolerance=0.5)
    """

    def __init__(
        self,
        keys: str | Sequence[str] = (),
        *,
        stop_on: str | Sequence[str] = _LOSS,
        window: int = 1000,
        sigmas: float = 7.0,
        patience: int = 100,
        tolerance: float = 0.2,
    ) -> None:
        super().__init__()
        self._stop_on = as_names("stop_on", stop_on)
        self._keys = sorted({_LOSS, *as_names("keys", keys), *self._stop_on})
        self._window = _enough("window", window)
        self._patience = _enough("patience", patience)
        self._sigmas = positive("sigmas", sigmas)
        self._tolerance = positive("tolerance", tolerance)
        self._start()

    def state_dict(self) -> dict[str, Any]:
        return {
            "spikes": {key: each.state_dict() for key, each in self._spikes.items()},
            "divergence": {key: each.state_dict() for key, each in self._divergence.items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key in self._spikes.keys() & state_dict["spikes"].keys():
            self._spikes[key].load_state_dict(state_dict["spikes"][key])
        for key in self._divergence.keys() & state_dict["divergence"].keys():
            self._divergence[key].load_state_dict(state_dict["divergence"][key])

    def _settings(self) -> str:
        return (
            f"{self._keys}, stop_on={list(self._stop_on)}, window={self._window}, "
            f"sigmas={self._sigmas}, patience={self._patience}, tolerance={self._tolerance}"
        )

    def _claims(self) -> Iterable[str]:
        return [f"{prefix}/{key}" for key in self._keys for prefix in ("spike", "spike/score")]

    def _start(self) -> None:
        self._spikes = {key: Spikes(self._window, self._sigmas) for key in self._keys}
        self._divergence = {
            key: Divergence(self._window, self._patience, self._tolerance) for key in self._stop_on
        }

    def _annotate(self, rows: list[Row]) -> None:
        for row in rows:
            for key, spikes in self._spikes.items():
                if math.isfinite(row.get(key, math.nan)):
                    if spikes.add(row[key]):
                        row[f"spike/{key}"] = 1.0
                    row[f"spike/score/{key}"] = spikes.score

    def _judge(self, rows: list[Row]) -> GuardError | None:
        errors = [
            _diverged(key, rise, int(row["step"]))
            for row in map(self._without_excused, rows)
            for key, divergence in self._divergence.items()
            if key in row and (rise := divergence.add(row[key]))
        ]
        return errors[0] if errors else None

    def _on_run_end(self) -> None:
        run = self._run
        if not (run.setup.training and run.step):
            return
        for key, divergence in self._divergence.items():
            if rise := divergence.at_end():
                raise _diverged(key, rise, run.step)
        unseen = [key for key, spikes in self._spikes.items() if not spikes.count]
        if unseen and run.ranks.rank == 0:
            warnings.warn(
                f"SpikeGuard never saw a finite value of {listed(unseen)}. Check the spelling, and "
                f"that a callback logs it: {_LOSS} comes from MicrobatchLoss.",
                stacklevel=2,
            )


def _enough(name: str, value: int) -> int:
    if (count := at_least_one(name, value)) < SHORTEST_SPAN:
        raise ValueError(f"{name} must be {SHORTEST_SPAN} or more, not {value!r}.")
    return count


def _diverged(key: str, rise: Rise, step: int) -> DivergenceError:
    state = f"around {rise.level:.4g}" if math.isfinite(rise.level) else "NaN or infinite"
    before = "" if rise.best is None else f", up from {rise.best:.4g}"
    return DivergenceError(
        f"{key} has diverged by step {step}: its last {rise.span} values are {state}{before}, and "
        "it has not recovered.\nGo back to a checkpoint from before the rise, lower the learning "
        "rate, or check the data. If the rise is intended, raise SpikeGuard's tolerance.",
        step=step,
        key=key,
        level=rise.level,
        best=rise.best,
    )
