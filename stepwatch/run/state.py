"""The `State` of a real run: what each of its calls does, and where it is allowed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection

from stepwatch.compat.autograd import BACKWARD_ENTRY
from stepwatch.compat.patches import wrap_method
from stepwatch.core.errors import listed
from stepwatch.core.schedule import Schedule, at_least_one
from stepwatch.core.state import State
from stepwatch.distributed.gradient_summary import GradientSummary, check_columns
from stepwatch.distributed.gradients import GradientParts, lay_out
from stepwatch.metrics.accumulator import Accumulator
from stepwatch.run import failure
from stepwatch.run.backward_summary import BackwardSummary
from stepwatch.run.binding import Bound
from stepwatch.run.open_schedule import OpenSchedule
from stepwatch.run.reports.metric_values import can_wait, compute_and_reset, named_values
from stepwatch.run.reports.pending_row import Logged, check_key, loader_suffix
from stepwatch.run.run import Run
from stepwatch.run.scheduler_search import SchedulerSearch
from stepwatch.run.skipping import BEFORE_THE_OPTIMIZER


class RunState(State):
    _run: Run
    _search: SchedulerSearch
    _waiting: dict[str, Accumulator]  # Those found able to wait for a report, by key.

    def __init__(self, run: Run) -> None:
        vars(self).update(
            _run=run,
            _waiting={},
            _search=SchedulerSearch(run.progress, run.cleanup),
            model=run.model,
            wrapped_model=run.setup.model,
            device=run.device,
            main_device=run.main_device,
            callbacks=tuple(run.settings.callbacks),
            declarations=tuple(run.callbacks.declared.values()),
            ranks=run.ranks,
            progress=run.progress,
            graph=run.capture,
            cleanup=run.cleanup,
        )

    def attach(self) -> None:
        vars(self).update(inventory=self._run.inventory, losses=self._run.loss)

    @property
    def scaler(self) -> GradScaler | None:  # type: ignore[override]
        return self._run.grad_scaler.current

    @property
    def schedulers(self) -> list[LRScheduler]:
        return self._search.find()

    @property
    def schedule(self) -> Schedule:
        return self._in("state.schedule").callback._schedule

    @property
    def gradients(self) -> GradientParts:
        run = self._run
        if run.applying is not None:
            return GradientParts(run.inventory, {})
        self._reading("state.gradients")
        return GradientParts(run.inventory, run.reduced_gradients)

    def summarize_gradients(self, *columns: str, as_stored: bool = False) -> GradientSummary:
        run, what = self._run, "state.summarize_gradients()"
        applying = run.applying is not None
        running = self._in(what) if applying else self._reading(what)
        check_columns(columns, what)
        reduced = {} if applying or as_stored else run.reduced_gradients
        if run.inventory.dtensors and not as_stored:
            lay_out(run.inventory, reduced)
        # A graph undoes what a managed hook writes in a step that is not due.
        shared = running.read_only and run.dispatcher.due is None
        reader = running.callback._schedule, frozenset(columns)
        found = run.gradient_pass.summary(reader, reduced, shared=shared, alone=applying)
        # Which other columns there are is a matter of chance.
        return found if found.columns == reader[1] else found._replace(columns=reader[1])

    def summarize_backward(self, column: str) -> BackwardSummary:
        run, what = self._run, "state.summarize_backward()"
        owner = type(self._in(what, "on_run_start").callback).__name__
        check_columns([column], what)
        step = run.progress, run.capture, run.inventory
        summary = BackwardSummary(owner, column, *step, run.warn_once)
        if run.progress.training:
            wrap_method(run.cleanup, torch.autograd, BACKWARD_ENTRY, summary.run_backward)
        return summary

    def log(
        self, key: str, value: Any, weight: Any = 1, *, exact: bool = False, finish: Any = None
    ) -> None:
        run = self._run
        running, row, due = run.dispatcher.running, run.dispatcher.row, run.dispatcher.due
        if running is None or row is None:
            raise RuntimeError(
                f"state.log({key!r}) has no row to go to. Call it from a hook other than "
                "on_report, on_exception, on_progress and on_before_report, which can add to its "
                "rows itself."
            )
        check_key(key, "state.log")
        callback, suffix = running.callback, "" if exact else loader_suffix(key, self.loader)
        if isinstance(value, Accumulator) and (self._waiting.get(key) is value or can_wait(value)):
            self._waiting[key] = value
            values = partial(named_values, key, suffix, value, finish)
            schedule = callback._schedule if due is not None else None
            name = run.callbacks.kinds[id(callback)], key
            row.logged.append(Logged(name, value.take(), values, schedule))
            return
        if finish is not None:
            raise TypeError(f"state.log({key!r}): finish= is for an Accumulator that can wait.")
        entries = [(key, value, weight)]
        if isinstance(value, Metric | MetricCollection):
            entries = compute_and_reset(key, value, run.ranks, run.capture)
        for own, value, weight in entries:
            run.callbacks.reserve(own + suffix, callback)
            row.add(own + suffix, value, weight, due)

    def watch(self, source: str, function: Any, match: Any = None, *, modules: Any = None) -> Any:
        if (bound := self._in("state.watch()")).managed or bound.hook != "on_gradients_ready":
            self._in("state.watch()", "on_run_start")
        return self._run.watchers.add(bound, source, function, match, modules)

    def skip_step(self, condition: bool | Tensor = True, *, on_device: bool = False) -> None:
        bound = self._in("state.skip_step()", *BEFORE_THE_OPTIMIZER)
        if on_device:
            self._in("state.skip_step(on_device=True)", "on_gradients_ready")
            if not isinstance(condition, Tensor) or condition.numel() != 1:
                raise TypeError("state.skip_step(on_device=True) takes a tensor with one element.")
            if self._run.device_skips.ask(condition, self._run.dispatcher.due):
                return
        self._run.skipping.ask(bound, condition, as_fused=on_device)

    def extend_schedule(self, count: int) -> None:
        schedule, progress = self._in("state.extend_schedule()").callback._schedule, self.progress
        if not isinstance(schedule, OpenSchedule) or self.graph.in_region:
            raise RuntimeError(
                "state.extend_schedule() belongs outside any graph, in a callback whose declare() "
                "returns sw.Declaration(extends_schedule=True)."
            )
        has_begun = progress.microbatches > 0 or progress.ready
        schedule.add(progress.steps + 1 + has_begun, at_least_one("count", count))
        self.graph.advance(progress.steps + 1)

    def report(self) -> None:
        self._in("state.report()")
        if self._run.dispatcher.row is None or self.graph.active:
            raise RuntimeError("state.report() belongs in a hook that can log, outside any graph.")
        self._run.rows.report("state.report()")

    def wind_down(self, error: BaseException, patience: float) -> None:
        failure.wind_down_within(self._run, error, patience)

    def warn_once(self, message: str, *, topic: str | None = None) -> None:
        self._run.warn_once(message, topic=topic)

    def _reading(self, what: str) -> Bound:
        running = self._in(what, "on_gradients_ready")
        if running.managed and self._run.inventory.unsurveyed:
            self.warn_once(
                "With several ranks or CUDA graphs, state.gradients leaves out parameters that "
                "did not exist at the start. Make them part of the model before the run begins."
            )
        return running

    def _in(self, what: str, *hooks: str) -> Bound:
        running = self._run.dispatcher.running
        if running is None or (hooks and running.hook not in hooks):
            where = listed(list(hooks), word="or") or "a hook"
            found = f"not in {running.hook}" if running else "and no hook is running"
            raise RuntimeError(f"{what} belongs in {where}, {found}.")
        return running
