"""Rows in a Weights & Biases run."""

import os
import pickle
from typing import Any, NamedTuple

from stepwatch.compat.extras import needs_extra
from stepwatch.sinks.background import BackgroundSink, Rows, stand_in

with needs_extra("wandb", "wandb"):
    import wandb

__all__ = ["WandbSink"]

_RESERVED_KEYS = {"", "_step", "_timestamp", "_runtime", "_wandb"}


class WandbSink(BackgroundSink):
    """Logs rows to a run that you have opened, with `step` as their x-axis.

    Args:
        run: The run. By default it is `wandb.run`, at the first write.
        max_queued_values: Beyond this many waiting values, the oldest rows are dropped, loudly.
        close_timeout: How many seconds `close` waits for a tracker that accepts nothing.

    Example:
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

    def _destination(self) -> "_History":
        if (run := self._open_run()) is not None:
            return _History(run)
        if self._pickled_run is not None and self._pickled_run.pid != os.getpid():
            return _History(pickle.loads(self._pickled_run.data))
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


class _PickledRun(NamedTuple):
    pid: int
    data: bytes


class _History:
    def __init__(self, run: wandb.Run) -> None:
        self._run = run
        self._names = {"step": "step"}

    def send(self, rows: Rows, wall_time: float) -> None:
        for row in rows:
            # W&B drops a row whose step= goes back, so the step travels as a value.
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
