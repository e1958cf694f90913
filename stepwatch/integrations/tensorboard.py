"""Rows as TensorBoard scalars."""

import os
from functools import cached_property
from typing import Any

from stepwatch.compat.extras import needs_extra, open_file_writer
from stepwatch.sinks.background import BackgroundSink, Rows
from stepwatch.sinks.series import LastSteps

with needs_extra("tensorboard", "tensorboard"):
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

__all__ = ["TensorBoardSink"]


class TensorBoardSink(BackgroundSink):
    """Writes each key as a TensorBoard scalar, at its row's step.

    Args:
        log_dir: A directory for event files, or a `SummaryWriter` of yours, which stays open.
        **options: Beyond `max_queued_values` waiting values (1,000,000), the oldest rows are
            dropped, loudly. `close_timeout` is how many seconds `close` waits for a disk that
            accepts nothing (120).

    Examples:
        >>> sinks = [TensorBoardSink("runs/baseline")]
    """

    def __init__(self, log_dir: str | os.PathLike | SummaryWriter, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(log_dir, str | os.PathLike | SummaryWriter) or not log_dir:
            raise TypeError(
                "TensorBoardSink takes a directory or a torch.utils.tensorboard.SummaryWriter, "
                f"not {log_dir!r}. For a Lightning logger, pass logger.log_dir."
            )
        self._writer = log_dir if isinstance(log_dir, SummaryWriter) else None
        folder = log_dir.log_dir if isinstance(log_dir, SummaryWriter) else log_dir
        self._log_dir = os.fspath(folder)

    def write(self, rows: Rows) -> None:
        """Queue rows. An evaluation of earlier weights is logged as `<key>/revisited`."""
        super().write(self._last_steps.keep(rows))

    @cached_property
    def _last_steps(self) -> LastSteps:
        return LastSteps()

    def _on_run_start(self, training: bool) -> None:
        self._last_steps.training = training

    def _destination(self) -> "_EventFile":
        return _EventFile(self._log_dir, self._writer)

    def __getstate__(self) -> dict[str, Any]:
        # A writer cannot be pickled, so the copy starts a file of its own in the same directory.
        return {**super().__getstate__(), "_writer": None}


class _EventFile:
    def __init__(self, log_dir: str, users_writer: SummaryWriter | None) -> None:
        self._log_dir = log_dir
        self._writer = users_writer
        self._owns_writer = users_writer is None

    def send(self, rows: Rows, wall_time: float) -> None:
        if self._writer is None:
            self._writer = SummaryWriter(self._log_dir)
        # One event a row: add_scalar would make an event, and a write to the file, for each value.
        events = open_file_writer(self._writer)
        for row in rows:
            values = [Summary.Value(tag=key, simple_value=row[key]) for key in row if key != "step"]
            events.add_summary(Summary(value=values), row["step"], wall_time)
        self._writer.flush()

    def release(self) -> None:
        if self._owns_writer and self._writer is not None:
            self._writer.close()
