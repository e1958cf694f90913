"""The one interface through which any trainer runs callbacks."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from stepwatch.compat.modules import unwrap_optimizer
from stepwatch.core.callback import Callback
from stepwatch.core.progress import Phase, Plan
from stepwatch.core.state import State
from stepwatch.distributed.gradient_source import GradientSource
from stepwatch.distributed.partition import Partition, Portion
from stepwatch.distributed.stand_in import StandInOptimizer
from stepwatch.graphs.graph import graph_for
from stepwatch.graphs.region import Region
from stepwatch.graphs.step import GraphedStep
from stepwatch.integrations import options
from stepwatch.metrics.layouts import Layout
from stepwatch.run import checkpoint, lifecycle
from stepwatch.run.batches import batches_of
from stepwatch.run.reports.reporter import Sink
from stepwatch.run.run import Run
from stepwatch.run.setup import Setup
from stepwatch.run.shield import Shield
from stepwatch.sinks.console import ConsoleSink
from stepwatch.taps.graph_plan import GraphPlan

__all__ = ["GradientSource", "Host", "Partition", "Plan", "Portion", "Position", "StandInOptimizer"]

Batch = TypeVar("Batch")

_PHASES = get_args(Phase)


class Position(NamedTuple):
    """How far a trainer has got, for a run to which no state was loaded.

    Attributes:
        step: How many steps are done.
        epoch: How many epochs are done.
        counter: Returns the trainer's own count of steps. While that stays what it was at the end
            of the last run, the next one goes on from that run's state.
        exact: Whether `step` holds even then.
        warning: Is given if training begins with no state to go on from.
    """

    step: int
    epoch: int
    counter: Callable[[], int]
    exact: bool = False
    warning: str = ""


class Host:
    """Takes a trainer's events, for one run after another. Its arguments are every adapter's.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        report_every: How many steps' rows wait on the device before they reach the sinks.
        sinks: By default the host's own loggers, or else the console.
        layouts: Declarations, by glob, for tensors whose sharding cannot be inferred.
        data_parallel_group: The ranks that see different batches, and whose gradients are
            averaged, where no DDP or FSDP wrapper tells.
        graphs: Which parts of the model the host captures in CUDA graphs.
        failure_file: Where to write the error and the last rows, as JSON, if the run fails.

    Examples:
        >>> import stepwatch as sw
        >>> model, sink = nn.Linear(2, 1), sw.MemorySink()
        >>> optimizer, host = torch.optim.SGD(model.parameters(), lr=0.1), Host(sinks=[sink])
        >>> state = host.start(model, [optimizer])
        >>> for batch in host.batches([torch.ones(3, 2)]):
        ...     sw.weighted_loss(model(batch).sum(), len(batch)).backward()
        ...     optimizer.step()
        >>> host.finish()
        >>> sink.rows[0]["train/weight"]
        3.0
    """

    _infers_passes = False
    _exit_patience = lifecycle.PATIENCE

    def __init__(
        self,
        callbacks: Sequence[Callback] | None = None,
        *,
        report_every: int = 10,
        sinks: Sequence[Sink] | None = None,
        layouts: Mapping[str, Layout] | None = None,
        data_parallel_group: ProcessGroup | None = None,
        graphs: GraphPlan | None = None,
        failure_file: str | os.PathLike[str] | None = None,
    ) -> None:
        given = callbacks, report_every, layouts, data_parallel_group, graphs, failure_file
        self._settings = options.checked(*given)
        self._sinks = None if sinks is None else options.checked_sinks(sinks)
        self._loaded: checkpoint.Checkpoint | None = None  # For the next run.
        self._last_state: checkpoint.Checkpoint | None = None  # Of the last run.
        self._last_count = 0
        self._run: Run | None = None
        self._count: Callable[[], int] | None = None

    @property
    def callbacks(self) -> Sequence[Callback]:
        """Those that were given, or the defaults."""
        return self._settings.callbacks

    @property
    def sinks(self) -> Sequence[Sink]:
        """Those that the user gave, if any."""
        return self._sinks or ()

    @property
    def running(self) -> bool:
        """Whether a run has started, and not ended."""
        return self._run is not None and self._run.started and not self._run.progress.closed

    @property
    def state(self) -> State | None:
        """What the callbacks see, from `prepare` or `start` to the end of the run."""
        return None if self._run is None or self._run.progress.closed else self._run.state

    @property
    def wants_outputs(self) -> bool:
        """Whether any callback can read what `supply` is given."""
        return bool(self._running().callbacks.readers("outputs"))

    def prepare(
        self, model: nn.Module, *, device: torch.device | None = None, world_size: int | None = None
    ) -> None:
        """Let guards follow a long setup ahead of `start`, through `notify("setup", place)`."""
        self.fail(RuntimeError("The run was interrupted, and another one has begun."))
        distributed = options.spans_ranks(world_size)
        self._run = Run(self._settings, Setup(model, device=device, distributed=distributed))
        lifecycle.start_early(self._run)

    def start(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer] = (),
        *,
        training: bool | None = None,
        scaler: GradScaler | None = None,
        gradients: GradientSource | None = None,
        partition: Partition | None = None,
        device: torch.device | None = None,
        world_size: int | None = None,
        loggers: Sequence[Sink] = (),
        mirrors: Sequence[Sink] = (),
        position: Position | None = None,
    ) -> State:
        """Start a run.

        Args:
            model: With its wrappers.
            optimizers: None of them, for a run that only evaluates or predicts.
            training: By default, whether there is an optimizer.
            scaler: The `GradScaler`, if the trainer has one.
            gradients: Where they are, if not in `.grad`.
            partition: This rank's part of a model that the trainer has split by its own means.
            device: Where the training runs, if the parameters do not tell.
            world_size: By the trainer's count. It must be 1, or that of the process group.
            loggers: The sinks, unless the user has given some.
            mirrors: Sinks that get the rows in any case.
            position: How far the trainer has got, in case it resumes without our state.
        """
        if self._run is not None and self.state and not self.running:
            lifecycle.end_early(self._run)
        self.fail(RuntimeError("The run was interrupted, and another one has begun."))
        training = bool(optimizers) if training is None else training
        if optimizers and gradients is None:
            options.refuse_hidden_engine(model)
        distributed = options.spans_ranks(world_size)
        sinks = (loggers or [ConsoleSink()]) if self._sinks is None else self._sinks
        own, source = list(map(unwrap_optimizer, optimizers)), gradients or GradientSource()
        setup = Setup(model, own, scaler, device, training, distributed, [*sinks, *mirrors], source)
        setup.inferred, setup.partition = self._infers_passes, partition
        saved = self._state_to_start_from(position, training=training)
        self._loaded = self._last_state = None
        self._run = Run(self._settings, setup)
        lifecycle.start(self._run, saved)
        return self._run.state

    def begin_pass(
        self,
        phase: Phase,
        loader: Any = None,
        name: str | None = None,
        *,
        finished_epochs: int | None = None,
        may_be_empty: bool = True,
        goes_on: bool = False,
    ) -> bool:
        """Begin a pass unless it is open already, and return whether it is new.

        Args:
            phase: `"train"`, `"eval"` or `"predict"`.
            loader: What callbacks get as `state.dataloader`.
            name: Tells several loaders apart in the keys.
            finished_epochs: By the trainer's count. It tells if a resumed epoch goes on.
            may_be_empty: False if no resume could explain a loader without a batch.
            goes_on: Whether the trainer resumes an evaluation that a checkpoint was taken in.
        """
        run = self._running(phase)
        if run.progress.passes and (run.state.phase, run.state.loader) == (phase, name):
            return False
        run.resumed.fresh &= may_be_empty
        if finished_epochs is not None and finished_epochs >= run.progress.epochs:
            run.end_resumed_epoch()
        run.begin_pass(phase, loader, name, may_go_on=goes_on)
        return True

    def end_pass(self, phase: Phase) -> None:
        """End the open pass of this phase, or the epoch that a checkpoint was taken in, if any."""
        run = self._running(phase)
        if run.progress.passes and run.progress.phase == phase:
            run.end_pass()
        elif phase == "train":
            run.end_resumed_epoch()

    def batches(
        self, loader: Iterable[Batch], phase: Phase = "train", name: str | None = None
    ) -> Iterator[Batch]:
        """Yield a loader's batches, and make all calls for the pass and its microbatches."""
        return batches_of(self._running(phase), loader, phase, name)

    def begin_microbatch(
        self,
        batch: Any,
        *,
        closes_epoch: bool | None = None,
        optimizers: Iterable[Optimizer] | None = None,
        same_step: bool = False,
    ) -> None:
        """Say that the loader gave a batch.

        Args:
            batch: What callbacks get as `state.batch`.
            closes_epoch: Whether the trainer will step early because it is the epoch's last.
            optimizers: The trainer's, if it can replace them during a run, or add to their end.
            same_step: End the last microbatch, but not its step, even if an optimizer has stepped.
                It is for optimizers that take turns over several microbatches. The step then ends
                at `end_microbatch`, or at a backward pass once every optimizer has stepped.
        """
        if not (run := self._running()).progress.passes:
            raise RuntimeError("begin_microbatch() belongs between begin_pass() and end_pass().")
        run.begin_microbatch(batch, closes_epoch, same_step=same_step)
        if optimizers is not None:
            run.tracker.follow(list(map(unwrap_optimizer, optimizers)))

    def supply(
        self, outputs: Any = None, loss: Tensor | float | None = None, *, returned: Any = None
    ) -> None:
        """Give the microbatch its outputs and its undivided mean loss, or what a step returned."""
        results = self._running().results
        results.supply(outputs, loss)
        results.supply_returned(returned)

    def weigh(self, loss: Tensor, divisor: float | Tensor = 1) -> Tensor:
        """Return the loss for a trainer that will divide it by `divisor` and call `backward`."""
        return self._running().loss.weigh_returned(loss, divisor)

    @contextmanager
    def dividing(self, loss: Tensor | None, divisor: float) -> Iterator[None]:
        """Go around a backward pass of `loss / divisor` that the user's code asks for.

        Args:
            loss: `None` if it may not be the microbatch's mean loss.
            divisor: What the trainer divides it by, such as the number of microbatches.
        """
        run = self._running()
        run.loss.host_divisor = divisor
        try:
            yield
        finally:
            run.loss.host_divisor = 1
        if loss is not None and not self._infers_passes:
            run.results.supply_differentiated(loss)

    def gradients_moved(self) -> None:
        """Say that the trainer has reduced or moved `.grad` after a backward pass."""
        run = self._running()
        run.tracker.resume(run.progress.stepped, after_backward=True)

    def gradients_ready(self, *, announced: bool = True, stepping: Optimizer | None = None) -> None:
        """Before each update's clipping.

        Args:
            announced: False if the user's code may have clipped by now.
            stepping: The optimizer that will step next, if there are several.
        """
        own = None if stepping is None else unwrap_optimizer(stepping)
        self._running().gradients_ready(announced=announced, stepping=own)

    def end_microbatch(self) -> None:
        """The trainer is done with the batch, and has stepped if it was going to."""
        self._running().end_item()

    def cancel_microbatch(self, *, arrived: bool = False) -> None:
        """Take back `begin_microbatch`. With `arrived`, guards still count the batch."""
        if arrived:
            self._running().progress.passes[-1].microbatch = None
        else:
            self._running().cancel_microbatch()

    def cancel_step(self) -> None:
        """Say that the trainer will take no step with the microbatches since its last one."""
        self._running().cancel_step()

    def notify(self, event: str, detail: Any = None) -> None:
        """Tell `on_progress` where the trainer is. Outside a run it does nothing."""
        if self._run is not None and self.state:
            self._run.dispatcher.notify(event, detail)

    def all_ranks_at(self, moment: str) -> bool:
        """Return whether all ranks name this moment within seconds. Those that do, agree on it."""
        return self._running().ranks.mailbox.unanimous_anew(moment, lifecycle.PATIENCE)

    def report(self) -> None:
        """Report now, for a trainer that is about to read the values. All ranks must call it."""
        self._running().settle()
        self._running().rows.report()

    def finish(self, *, idle: bool = False, plan: Plan | None = None) -> None:
        """End the run, if there is one. `idle` says that the trainer was told to take no step."""
        if (run := self._run) is not None and self.running:
            run.progress.idle, run.progress.plan = idle, plan
            self._end(lifecycle.finish)
        else:
            self._end(Run.close)

    def fail(self, error: BaseException) -> None:
        """End the run, if there is one, with the rows so far. It does not raise `error`."""
        self._end(lambda run: lifecycle.fail(run, error))

    def exit(self, error: SystemExit) -> None:
        """At `sys.exit(0)`: `finish` if all ranks are ending, and else end as `fail` does."""
        self._end(lambda run: lifecycle.exit_cleanly(run, error, self._exit_patience))

    def state_dict(self) -> dict[str, Any]:
        """Report, and return the state of all ranks. During a run, every rank must call it."""
        if self.running:
            return lifecycle.save(self._running())
        if not self.state:
            self._end(Run.close)
        saved = self._loaded or self._last_state or checkpoint.at_position(0, 0)
        return checkpoint.check_loadable(checkpoint.complete(saved))

    def load_state_dict(self, state_dict: dict[str, Any] | None) -> None:
        """Have the next run, or one that has had no pass yet, go on from this. `None` undoes it."""
        saved = None if state_dict is None else checkpoint.check_format(state_dict)
        if saved is None or not self.running:
            self._loaded = saved
            return
        run = self._running()
        if run.progress.passes or run.progress.steps or run.progress.epochs:
            raise RuntimeError("load_state_dict() must come before the first loop.epoch().")
        checkpoint.load_position(run, saved)
        checkpoint.load_callbacks(run, saved)

    def graphed(
        self, step: Callable[..., Any], warmup: int, new_graph: Callable[..., Any] = graph_for
    ) -> Callable[..., Any]:
        """As `LoopAdapter.graphed`."""
        steps: dict[Run, GraphedStep] = {}

        def graphed_step(*args: Any, **kwargs: Any) -> Any:
            run = self._running()
            if run not in steps:  # A graph writes into the storage of one run.
                steps[run] = GraphedStep(run, step, warmup, new_graph(run.device))
                run.cleanup.callback(steps.clear)
            return steps[run](*args, **kwargs)

        return graphed_step

    def graph_region(self) -> Region:
        """As `LoopAdapter.graph_region`."""
        return Region(self._running())

    def _use_shield(self, shield: Shield) -> None:
        """For `sw.watch` and `stepwatch run`: keep the faults of later runs' hooks from the job."""
        self._settings = replace(self._settings, shield=shield)

    def _running(self, phase: Phase = "train") -> Run:
        if phase not in _PHASES:
            raise ValueError(f"phase must be 'train', 'eval' or 'predict', not {phase!r}.")
        if self._run is None or not self.running:
            raise RuntimeError(
                "The run has not begun, or is over. It lasts from a Host's start() to its "
                "finish(). In a plain loop, it is the `with` block."
            )
        return self._run

    def _state_to_start_from(self, at: Position | None, *, training: bool) -> Any:
        self._count = at and at.counter
        if self._loaded is not None or at is None or not at.counter():
            return self._loaded
        if self._last_state is not None and at.counter() == self._last_count:
            return self._last_state | ({"step": at.step} if at.exact else {})
        if not training:
            self._count = None  # A guess is nothing to go on from.
        elif at.warning:
            warnings.warn(at.warning, stacklevel=3)
        return checkpoint.at_position(at.step, at.epoch)

    def _end(self, how: Callable[[Run], None]) -> None:
        if (run := self._run) is None:
            return
        try:
            if not run.progress.closed:
                how(run)
        finally:
            if run.started:
                self._last_state = run.last_state
                self._last_count = self._count() if self._count else 0
            self._run = self._count = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None, "_count": None}
