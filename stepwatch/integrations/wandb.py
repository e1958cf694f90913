"""Rows in a Weights & Biases run."""

from __future__ import annotations  # A host's logger may bring a wandb that has no `wandb.Run`.

import os
import pickle
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from stepwatch.compat.extras import needs_extra
from stepwatch.compat.patches import wrap_method
from stepwatch.core.errors import WarnOnce
from stepwatch.core.state import Row
from stepwatch.sinks.background import BackgroundSink, Rows, stand_in

with needs_extra("wandb", "wandb"):
    import wandb

__all__ = ["WandbSink"]

_RESERVED_KEYS = {"", "_step", "_timestamp", "_runtime", "_wandb"}
_STEP_PASSED = (
    "stepwatch's rows have moved W&B's own step past that of your log(..., step=), which W&B would "
    "drop. Such values are now logged with their step as the value {axis!r}: plot them against "
    "that. Log {{**values, {axis!r}: step}} with no step= to have all of them on that axis."
)


class WandbSink(BackgroundSink):
    """Logs rows to a run that you have opened, with `step` as their x-axis.

    Args:
        run: The run. By default it is `wandb.run`, at the first write.
        **options: Beyond `max_queued_values` waiting values (1,000,000), the oldest rows are
            dropped, loudly. `close_timeout` is how many seconds `close` waits for a tracker
            that accepts nothing (120).

    Examples:
        >>> with wandb.init(project="lm"):  # doctest: +SKIP
        ...     train(unit, loader, callbacks=[TNTAdapter(sinks=[WandbSink()])])
    """

    def __init__(self, run: wandb.Run | None = None, **options: Any) -> None:
        super().__init__(**options)
        if run is not None and not hasattr(run, "define_metric"):
            raise TypeError(
                f"WandbSink takes the run that wandb.init() returns, not {run!r}. "
                "For a Lightning logger, pass logger.experiment."
            )
        self._run = run
        self._run_id = None if run is None else run.id
        self._pickled_run: _PickledRun | None = None

    def _open_run(self) -> wandb.Run | None:
        if self._run is None and wandb.run is not None and self._run_id in (None, wandb.run.id):
            return wandb.run
        return self._run

    def _destination(self) -> RunHistory:
        if (run := self._open_run()) is not None:
            return RunHistory(run)
        if self._pickled_run is not None and self._pickled_run.pid != os.getpid():
            return RunHistory(pickle.loads(self._pickled_run.data))
        raise RuntimeError(
            "no W&B run is open. Call wandb.init() on rank 0 before the training starts, "
            "and finish the run after it ends."
        )

    def __getstate__(self) -> dict[str, Any]:
        # The run stays packed until it is needed: W&B refuses to unpickle it in its own process.
        state = {**super().__getstate__(), "_run": None}
        if (run := self._open_run()) is not None:
            state["_pickled_run"] = _PickledRun(os.getpid(), pickle.dumps(run))
        return state


def ways_to_log(run: wandb.Run) -> list[Any]:
    """Return the objects whose `log` writes to this run."""
    return [run, wandb] if wandb.run is run else [run]


def keep_users_values(run: wandb.Run, axis: str) -> None:
    """For the rest of this run, save from being dropped what is logged at a step that we passed.

    Each of our rows takes one of W&B's steps, and nothing can give that back.
    """
    if "_stepwatch" in vars(run) or run.settings.mode in ("disabled", "shared"):  # No steps there.
        return
    vars(run)["_stepwatch"] = True
    warn, turn = WarnOnce(), threading.RLock()

    def log(original: Callable[..., None], data: Any, step: Any = None, commit: Any = None) -> None:
        with turn:
            if step is not None and step < run.step:
                warn(_STEP_PASSED.format(axis=axis))
                data, step = {axis: step, **data}, None
            original(data, step, commit)

    for owner in ways_to_log(run):
        wrap_method(ExitStack(), owner, "log", log)


class _PickledRun(NamedTuple):
    pid: int
    data: bytes


class RunHistory:
    """Logs rows with their step as a value, since W&B drops a row whose `step=` goes back."""

    def __init__(self, run: wandb.Run) -> None:
        keep_users_values(run, "step")
        self._run = run
        self._names = {"step": "step"}

    def send(self, rows: Rows, wall_time: float) -> None:
        for row in rows:
            self.log(row)

    def log(self, row: Row) -> None:
        self._run.log({self._declare(key): value for key, value in row.items()})

    def release(self) -> None:
        """The run is the user's to finish."""

    def _declare(self, key: str) -> str:
        if key not in self._names:
            name = key
            if "*" in key or key in _RESERVED_KEYS:  # define_metric reads * as a glob.
                name = stand_in(key, acceptable=key.replace("*", "_"))
            self._run.define_metric(name, step_metric="step")
            self._names[key] = name
        return self._names[key]
