"""Collects the callbacks' cells when a row ends, and shows them the rows at a report."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from stepwatch.core.builtin import BuiltIn, Cells
from stepwatch.core.callback import Row
from stepwatch.core.progress import Pass
from stepwatch.loss.misuse import raise_findings
from stepwatch.metrics.grouped import Cell
from stepwatch.run.dispatch import outside_inference_mode
from stepwatch.run.reports.logbook import Logbook, finish_means

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class Publisher:
    """Stands between the callbacks and the run's `Reporter`.

    Attributes:
        step_logbook: What has been logged in the step in progress.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.step_logbook = Logbook(run.device, run.capture)
        finishers = {name: callback._finish for name, callback in run.dispatcher.built_ins.items()}
        audit = partial(raise_findings, warn=run.warn_once)
        run.reporter.finishers = {"audit": audit, **finishers, "log": finish_means}

    def post_step(self) -> None:
        loss = self._run.loss
        weighted = loss.weighted and loss.scaling is not None
        audit = loss.audit.take(weighted=weighted, plain=loss.any_plain)
        self._post(self._run.step + 1, self.step_logbook, audit, lambda c: c._post_step())

    def post_pass(self, current: Pass) -> None:
        audit = self._run.loss.audit.take(weighted=False, plain=False)
        self._post(self._run.step, current.logbook, audit, lambda c: c._post_pass(current))

    def call_with_own_row(self, hook: str) -> None:
        logbook = Logbook(self._run.device)
        try:
            self._run.dispatcher.public(hook, logbook)
        finally:
            self._post(self._run.step, logbook, (), lambda _: {})

    @outside_inference_mode()
    def report(self, occasion: str = "the report") -> None:
        run = self._run
        run.dispatcher.private("_before_report")
        rows, error = run.reporter.collect(f"{occasion} after step {run.step}")
        self.deliver(rows)
        if error is not None:
            raise error

    def deliver(self, rows: list[Row]) -> None:
        if not rows:
            return
        dispatcher = self._run.dispatcher
        dispatcher.private("_annotate", rows)
        self._run.reporter.write(rows)
        try:
            dispatcher.public("on_report", None, lambda: ([dict(row) for row in rows],))
        finally:
            dispatcher.private("_on_rows", rows)

    def _post(
        self,
        step: int,
        logbook: Logbook,
        audit: Iterable[tuple[Hashable, Cell]],
        cells_of: Callable[[BuiltIn], Cells],
    ) -> None:
        run = self._run
        by_owner = {name: cells_of(c).items() for name, c in run.dispatcher.built_ins.items()}
        owners = {"audit": audit, **by_owner, "log": logbook.take()}
        run.reporter.post(step, [(owner, *cell) for owner, cs in owners.items() for cell in cs])
