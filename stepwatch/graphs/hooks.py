"""Runs callbacks' hooks inside a region, and refuses those that a replay would get wrong."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from itertools import zip_longest
from typing import Any

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from stepwatch.compat.metrics import forget_result, set_update_count
from stepwatch.core.callback import Callback
from stepwatch.core.errors import CaptureError
from stepwatch.graphs import attributes
from stepwatch.graphs.effects import Assignments, Traced, Tracer
from stepwatch.graphs.hazards import Line, calling_lines, refusal, watching_for_hazards
from stepwatch.graphs.reads import Reads
from stepwatch.run.metric_states import metrics_of, share_group_states, tensor_states
from stepwatch.run.reports.metric_values import can_wait
from stepwatch.run.run import Run
from stepwatch.run.state import RunState

_REBINDS = (
    "rebinds {} to a new tensor, while a replay goes on with the old one. Change it in place, "
    "with add_ or copy_"
)
_PYTHON_STATE = (
    "changes {}, which is Python state that a replay leaves as it is. Keep it in a tensor of "
    "fixed size, or change it in on_train_step_end"
)
_EARLY_SETUP = (
    "changes {} in Python, where a schedule cannot undo it: in a graph, a hook runs at every step. "
    "Set it up in on_train_start, and change it in place"
)
_ASSIGNS = {
    "data": (
        "assigns to a tensor's .data, while a replay goes on with the old memory. Change it in "
        "place, with mul_ or copy_"
    ),
    "grad": (
        "assigns to a .grad, where a schedule cannot undo it: in a graph, a hook runs at every "
        "step. Change it in place, with mul_ or copy_"
    ),
}
_DRAWS = (
    "draws random numbers ({}), where a schedule cannot undo it: in a graph, a hook runs at every "
    "step, and later draws such as dropout's would change. Draw them in on_train_step_end, or "
    "drop the schedule"
)
_POSITION = (
    "reads state.{}, which a replay would not read again. Use every= or at=, or read it in "
    "on_train_step_end"
)
_VARIES = (
    "runs {} in one step and {} in the next, and a replay would always repeat one. Keep numbers "
    "that change in tensors, or use them in on_train_step_end"
)
_LOGS_METRIC = (
    "logs a Metric. Update it here, and log it from on_train_step_end or on_epoch_end, or make it "
    "an Accumulator"
)


class CapturedHooks:
    """The hooks that run inside one region.

    Attributes:
        read_batch: Whether one of them has looked at `state.batch`.
        found: Why the latest warm-up step could not be replayed.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.read_batch = False
        self.found: CaptureError | None = None
        self._rounds = 0
        self._capturing = False
        self._who = ""
        self._traces: dict[tuple[int, str, int], list[Traced]] = {}
        self._called: list[tuple[Callback, str]] = []
        self._updates: Counter[int] = Counter()
        self._pinned: list[tuple[Callback, Metric, dict[str, Tensor]]] = []
        self._reads: dict[tuple[int, str, int], Reads] = {}
        self._older: list[attributes.Entry] = []

    def begin_round(self, *, capturing: bool) -> None:
        if capturing:
            self._older = [e for each, _ in self._called for e in self._state_of(each).values()]
        self._rounds += 1
        self._capturing, self.found, self._called = capturing, None, []
        self._updates.clear()
        self._reads.clear()

    def call(
        self, callback: Callback, hook: str, function: Callable[..., None], arguments: Any
    ) -> None:
        run = self._run
        if hook == "watch":
            hook = getattr(function, "__name__", hook)
        else:
            arguments = (_WatchedState(run, self),)
        key = id(callback), hook, sum(c is callback and h == hook for c, h in self._called)
        self._who = f"{type(callback).__name__}.{hook}"
        self._called.append((callback, hook))
        share_group_states(callback)
        counts = [(metric, metric.update_count) for _, metric in metrics_of(callback)]
        before = self._state_of(callback)
        flag = run.capture.flag(callback._schedule)
        due = callback._schedule.due(run.progress.steps + 1)
        tracer = Tracer(flag)
        if self._capturing and key not in self._reads:
            self._reads[key] = Reads(callback, hook, run.model, run.setup.optimizers)
        with (
            self._reads[key].recording(before) if self._capturing else nullcontext(),
            tracer,
            Assignments(tracer) as assignments,
            watching_for_hazards(run.device, self.report),
        ):
            function(*arguments)
        tracer.undo_unless_due()
        for metric, count in counts:
            self._updates[id(metric)] += metric.update_count - count
            if self._capturing or not due:
                set_update_count(metric, count)
        self._refuse_lasting_effects(tracer, assignments, scheduled=flag is not None, due=due)
        if self._rounds > 1 or not due:  # The first step may set things up, if it is due.
            self._compare_state(before, callback, hook)
        if self._rounds > 1:
            self._compare_trace(key, tracer.trace)

    def report(self, cause: str, lines: list[Line] | None = None) -> None:
        error = refusal(self._who, cause, calling_lines() if lines is None else lines)
        if self._capturing or cause is _LOGS_METRIC:
            raise error
        self.found = self.found or error

    def after_capture(self) -> None:
        for reads in self._reads.values():
            reads.freeze(self._older)
        self._older = []
        callbacks = {id(callback): callback for callback, _ in self._called}.values()
        self._pinned = [(c, m, tensor_states(m)) for c in callbacks for _, m in metrics_of(c)]

    def held(self) -> list[tuple[str, Any]]:
        return [each for reads in self._reads.values() for each in reads.held().items()]

    def before_replay(self) -> None:
        for reads in self._reads.values():
            reads.check()
        # torchmetrics assigns new tensors in reset() and load_state_dict().
        for _, metric, states in self._pinned:
            for name, captured_state in states.items():
                if (state := getattr(metric, name)) is not captured_state:
                    vars(metric)[name] = captured_state.copy_(state)

    def after_replay(self) -> None:
        for callback, metric, _ in self._pinned:
            if callback._schedule.due(self._run.progress.steps + 1):
                set_update_count(metric, metric.update_count + self._updates[id(metric)])
                forget_result(metric)

    def _state_of(self, callback: Callback) -> attributes.Snapshot:
        return attributes.snapshot(callback) | attributes.model_snapshot(self._run.model)

    def _refuse_lasting_effects(
        self, tracer: Tracer, assignments: Assignments, *, scheduled: bool, due: bool
    ) -> None:
        found = [
            (_ASSIGNS[field], lines)
            for field, lines in assignments.lasting()
            if scheduled or field == "data"
        ]
        found += [(_DRAWS.format(name), lines) for name, lines in tracer.draws if scheduled]
        for cause, lines in found:
            if not due:  # This warm-up step is already not that of an eager run.
                raise refusal(self._who, cause, lines)
            self.report(cause, lines)

    def _compare_state(self, before: attributes.Snapshot, callback: Callback, hook: str) -> None:
        for path, entry in attributes.changes(before, self._state_of(callback)):
            is_tensor = isinstance(entry.value, Tensor)
            if is_tensor and not path.startswith("self"):
                continue  # A forward pass may leave tensors on the model, as weight_norm does.
            lines = attributes.lines_touching(entry, callback, hook)
            if self._rounds > 1:
                return self.report((_REBINDS if is_tensor else _PYTHON_STATE).format(path), lines)
            # A collection only finds out which of its metrics can share their state.
            if not any(isinstance(holder, MetricCollection) for holder, _ in entry.holders):
                raise refusal(self._who, _EARLY_SETUP.format(path), lines)
        return None

    def _compare_trace(self, key: tuple[int, str, int], trace: list[Traced]) -> None:
        earlier, self._traces[key] = self._traces.get(key, trace), trace
        for old, new in zip_longest(earlier, trace, fillvalue=Traced("nothing", [])):
            if old.operation != new.operation:
                self.report(_VARIES.format(old.operation, new.operation), new.lines or old.lines)
                return


class _WatchedState(RunState):
    _hooks: CapturedHooks

    def __init__(self, run: Run, hooks: CapturedHooks) -> None:
        vars(self).update(vars(run.state), _hooks=hooks)

    @property
    def step(self) -> int:
        self._hooks.report(_POSITION.format("step"))
        return super().step

    @property
    def epoch(self) -> int:
        self._hooks.report(_POSITION.format("epoch"))
        return super().epoch

    @property
    def batch(self) -> Any:
        self._hooks.read_batch = True
        return super().batch

    def log(self, key: str, value: Any, weight: Any = 1, **options: Any) -> None:
        if isinstance(value, Metric | MetricCollection) and not can_wait(value):
            self._hooks.report(_LOGS_METRIC)
        super().log(key, value, weight, **options)
