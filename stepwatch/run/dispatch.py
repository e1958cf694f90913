"""Calls the callbacks' hooks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from stepwatch.core.callback import HOOKS
from stepwatch.core.capture import Capture
from stepwatch.core.errors import GuardError
from stepwatch.core.progress import Event, Progress
from stepwatch.core.state import State
from stepwatch.distributed.ranks import Ranks
from stepwatch.run.binding import Bound
from stepwatch.run.reports.pending_row import PendingRow
from stepwatch.run.shield import Shield

Stages = Sequence[list[Bound]]

_CAPTURED = ("on_microbatch_end", "on_gradients_ready", "watch")
_SCHEDULED = (*_CAPTURED, "on_microbatch_start", "on_train_step_end")
_OF_PASSES = ("on_epoch_start", "on_microbatch_start", "on_epoch_end")
# A row is completed and judged even if a managed hook before has raised.
_COMPLETED = ("on_train_step_end", "on_epoch_end", "on_before_report", "on_report")


class Dispatcher:
    """Runs one hook of all callbacks, in stages that are either managed or not.

    Attributes:
        running: The hook that is running.
        row: The row that it logs to.
        due: The flag that masks it in a graph.
    """

    state: State
    ranks: Ranks
    own_passes = False

    def __init__(self, progress: Progress, capture: Capture, shield: Shield | None) -> None:
        self._progress, self._capture, self._shield = progress, capture, shield
        self.running: Bound | None = None
        self.row: PendingRow | None = None
        self.due: Tensor | None = None
        self._stages: dict[str, Stages] = dict.fromkeys(HOOKS, ())
        self._listeners: list[Bound] = []
        self._by_event: dict[str, Stages] = {}

    def bind(self, hook: str, bounds: list[Bound]) -> None:
        if hook == "on_progress":
            self._listeners, self._by_event = bounds, {}
        else:
            self._stages[hook] = _in_stages(bounds)

    def notify(self, name: str, detail: Any = None) -> None:
        if name not in self._by_event:
            told = (each for each in self._listeners if each.events is None or name in each.events)
            self._by_event[name] = _in_stages(told)
        if stages := self._by_event[name]:
            self.call("on_progress", None, Event(name, detail), stages=stages)

    def call(
        self,
        hook: str,
        row: PendingRow | None,
        *arguments: Any,
        managed: bool = True,
        stages: Stages = (),
    ) -> None:
        if not (stages := stages or self._stages[hook]):
            return
        apart = self.own_passes and (hook in _OF_PASSES or self._progress.phase != "train")
        if apart and not self.ranks.alone:
            with self.ranks.by_itself():
                self.call(hook, row, *arguments, managed=managed, stages=stages)
            return
        left, arguments = iter(stages), (self.state, *arguments)
        try:
            for stage in left:
                if not stage[0].managed:
                    self._call_unmanaged(stage, row, arguments)
                elif managed:
                    self.call_managed(stage, row, arguments)
        except BaseException:
            for stage in left if hook in _COMPLETED else ():
                if not stage[0].managed:
                    self._call_unmanaged(stage, row, arguments)
            raise

    def call_managed(self, stage: list[Bound], row: PendingRow | None, arguments: Any) -> None:
        """A guard that trips lets the other callbacks have their turn first."""
        progress, capture, hook = self._progress, self._capture, stage[0].hook
        outer = self.running, self.row, self.due
        call_in_graph = capture.call_hook if hook in _CAPTURED else None
        scheduled = hook in _SCHEDULED and progress.phase == "train"
        tripped: list[GuardError] = []
        for bound in stage:
            schedule = bound.callback._schedule
            if scheduled and not capture.wants(schedule):
                continue
            self.running, self.row, self.due = bound, row, capture.flag(schedule)
            progress.summarized &= bound.read_only
            try:
                with outside_inference_mode():
                    if call_in_graph:
                        call_in_graph(bound.callback, hook, bound.function, arguments)
                    else:
                        bound.function(*arguments)
            except GuardError as error:
                if error is self.ranks.raised:
                    raise
                if self._stops(error):
                    tripped.append(error)
            finally:
                self.running, self.row, self.due = outer
        if tripped:
            first = min(tripped, key=lambda error: (error.step, type(error).__name__, str(error)))
            self.ranks.trip(first, f"{hook} of step {progress.step} ({progress.phase})")

    def _call_unmanaged(self, stage: list[Bound], row: PendingRow | None, arguments: Any) -> None:
        outer, verdicts = (self.running, self.row, self.due), []
        self.row, self.due = row, None
        try:
            for bound in stage:
                self.running = bound
                if not bound.read_only:
                    self._progress.summarized = False
                try:
                    bound.function(*arguments)
                except GuardError as error:
                    if self._stops(error):
                        verdicts.append(error)
                        if bound.hook != "on_report":
                            raise
        finally:
            self.running, self.row, self.due = outer
        if verdicts:  # The earliest step's wins, as it would with report_every=1.
            raise min(verdicts, key=lambda error: error.step or 0)

    def _stops(self, error: GuardError) -> bool:
        """Fill in what the error lacks, and return whether it is more than a finding."""
        if getattr(error, "step", None) is None:
            error.step = self._progress.step
        vars(error).setdefault("rank", None)
        vars(error).setdefault("details", {})
        return not (self._shield and self._shield.excuses(error))


def _in_stages(bounds: Iterable[Bound]) -> Stages:
    return [list(stage) for _, stage in groupby(bounds, lambda bound: bound.managed)]


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Keep state that is made during evaluation writable during training."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
