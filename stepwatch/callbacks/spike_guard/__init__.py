"""Reports spikes, and stops a run that has diverged."""

import math
from collections.abc import Sequence
from typing import Any

from stepwatch.callbacks.arguments import as_names, positive
from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.callbacks.excused import SKIP_MARK, without_excused
from stepwatch.callbacks.missing_keys import LOSS, MissingKeys
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import GuardError, warn
from stepwatch.core.hooks import early, hook, late
from stepwatch.core.progress import Event
from stepwatch.core.schedule import at_least_one
from stepwatch.core.state import Row, State
from stepwatch.curves.instability import (
    PATIENCE,
    SHORTEST_SPAN,
    SIGMAS,
    TOLERANCE,
    WINDOW,
    Divergence,
    Rise,
    Spikes,
)


class DivergenceError(GuardError):
    """A value rose and did not come back.

    Attributes:
        key: Which one.
        level: The median of its last values. It is infinite if they are not finite.
        best: Its lowest earlier median, or else its first value, or `None` if it had none.
    """


class SpikeGuard(Callback):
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

    Examples:
        >>> callback = SpikeGuard(["grad/l2"], tolerance=0.5)
    """

    def __init__(
        self,
        keys: str | Sequence[str] = (),
        *,
        stop_on: str | Sequence[str] = LOSS,
        window: int = WINDOW,
        sigmas: float = SIGMAS,
        patience: int = PATIENCE,
        tolerance: float = TOLERANCE,
    ) -> None:
        super().__init__()
        self._stop_on = as_names("stop_on", stop_on)
        self._keys = sorted({LOSS, *as_names("keys", keys), *self._stop_on})
        self._window = at_least_one("window", window, SHORTEST_SPAN)
        self._patience = at_least_one("patience", patience, SHORTEST_SPAN)
        self._sigmas = positive("sigmas", sigmas)
        self._tolerance = positive("tolerance", tolerance)
        self._forget()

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

    def declare(self) -> Declaration:
        settings = (
            f"{self._keys}, stop_on={list(self._stop_on)}, window={self._window}, "
            f"sigmas={self._sigmas}, patience={self._patience}, tolerance={self._tolerance}"
        )
        keys = [f"{prefix}/{key}" for key in self._keys for prefix in ("spike", "spike/score")]
        return Declaration(settings=settings, keys=keys, replicated=True)

    @early
    def on_run_start(self, state: State) -> None:
        self._forget()
        self._missing, self._had_batch = MissingKeys(self, state, self._keys), False
        drop_at_end(state, self, "_missing")

    @early
    def on_progress(self, state: State, event: Event) -> None:
        self._missing.see_event(event)
        self._had_batch |= event.name == "item_end"

    def _forget(self) -> None:
        self._spikes = {key: Spikes(self._window, self._sigmas) for key in self._keys}
        limits = self._window, self._patience, self._tolerance
        self._divergence = {key: Divergence(*limits) for key in self._stop_on}

    @late
    def on_before_report(self, state: State, rows: list[Row]) -> None:
        for row in rows:
            for key, spikes in self._spikes.items():
                if math.isfinite(row.get(key, math.nan)):
                    if spikes.add(row[key]):
                        row[f"spike/{key}"] = 1.0
                    row[f"spike/score/{key}"] = spikes.score

    @hook(priority=2, managed=False)  # After a guard that knows a cause.
    def on_report(self, state: State, rows: list[Row]) -> None:
        self._missing.see_rows(rows)
        errors = [
            _diverged(key, rise, int(row["step"]))
            for row in (without_excused(state, row) for row in rows if SKIP_MARK not in row)
            for key, divergence in self._divergence.items()
            if key in row and (rise := divergence.add(row[key]))
        ]
        if errors:
            raise errors[0]

    @early
    def on_run_end(self, state: State) -> None:
        if not (state.progress.training and state.progress.steps):
            return
        for key, divergence in self._divergence.items():
            if rise := divergence.at_end():
                raise _diverged(key, rise, state.progress.steps)
        unseen = [key for key, spikes in self._spikes.items() if not spikes.count]
        for key in unseen if state.ranks.rank == 0 and self._had_batch else ():
            if key not in self._missing.warned:
                warn(f"SpikeGuard never saw a finite value of {key}. {self._missing.cause(key)}")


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
