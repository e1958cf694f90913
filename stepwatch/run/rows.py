"""The rows that are being logged to, and their way to the sinks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stepwatch.core.capture import Capture
from stepwatch.core.progress import Progress
from stepwatch.core.state import Row
from stepwatch.distributed.ranks import Ranks
from stepwatch.run import termination
from stepwatch.run.binding import Callbacks
from stepwatch.run.dispatch import Dispatcher, outside_inference_mode
from stepwatch.run.reports.pending_row import Logged, PendingRow
from stepwatch.run.reports.reporter import Label, Reporter


@dataclass(eq=False)
class Rows:
    """Queues each row when its step or pass ends, and reports the queued ones.

    Attributes:
        step: What has been logged in the step in progress.
        passes: And in each open pass.
    """

    _progress: Progress
    _capture: Capture
    _ranks: Ranks
    _callbacks: Callbacks
    _dispatcher: Dispatcher
    _reporter: Reporter

    def __post_init__(self) -> None:
        self.step = PendingRow(self._capture.device, self._capture)
        self.passes: list[PendingRow] = []
        self._between_steps: PendingRow | None = None

    @property
    def current(self) -> PendingRow:
        return self.step if self._progress.phase == "train" else self.passes[-1]

    def between_steps(self) -> PendingRow:
        """Return the row for what `sw.log` is given outside steps and evaluations."""
        self._between_steps = self._between_steps or PendingRow(self._capture.device)
        return self._between_steps

    @contextmanager
    def own(self, label: Label | None = None) -> Iterator[PendingRow]:
        """For hooks that belong to no step and no pass."""
        row = PendingRow(self._capture.device)
        try:
            yield row
        finally:
            self._queue_between_steps()
            self._reporter.queue(self._progress.steps, row.take(self._progress.steps), label)

    def label(self, moment: str) -> Label | None:
        """Name a row of the open pass, if its place among the rows may differ between ranks."""
        if not self._reporter.uneven:
            return None
        current = self._progress.passes[-1]
        return Label(f"{moment} of {current.scope}", whole=current.phase == "train")

    def queue(self, step: int, row: PendingRow, audit: Logged, label: Label | None = None) -> None:
        self._queue_between_steps()
        self._reporter.queue(step, [audit, *row.take(step)], label)

    @outside_inference_mode()
    @termination.held
    def report(self, occasion: str = "the report") -> None:
        if self._reporter.uneven and self._ranks.alone:  # The rows wait for the next.
            return
        termination.follow()
        self._dispatcher.notify("report")
        rows, error = self._reporter.collect(f"{occasion} after step {self._progress.steps}")
        self.deliver(rows)
        if error is not None:
            raise error

    def deliver(self, rows: list[Row]) -> None:
        if not rows:
            return
        try:
            self._dispatcher.call("on_before_report", None, rows)
            for row in rows if self._callbacks.managed("on_before_report") else ():
                row |= {key: float(value) for key, value in row.items() if key != "step"}
        finally:
            self._reporter.write(rows)
        self._dispatcher.call("on_report", None, rows)

    def _queue_between_steps(self) -> None:
        row, self._between_steps, step = self._between_steps, None, self._progress.steps
        if row is not None:
            self._reporter.queue(step, row.take(step), Label("sw.log", whole=False))
