"""The parts of a run, and what each is given of the others."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.compat.tensors import wide_device
from stepwatch.core.callback import Callback
from stepwatch.core.capture import Capture
from stepwatch.core.errors import WarnOnce
from stepwatch.core.progress import Progress
from stepwatch.core.state import State
from stepwatch.distributed.devices import main_device
from stepwatch.distributed.gradient_pass import GradientPass
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.names import unwrapped
from stepwatch.distributed.ranks import Ranks
from stepwatch.loss.correction import Corrector
from stepwatch.loss.grad_scaler import Scaler
from stepwatch.loss.scaler import LossScaler
from stepwatch.loss.scaler_search import ScalerSearch
from stepwatch.run import active
from stepwatch.run.binding import Bound, Callbacks
from stepwatch.run.clipping import Clipping
from stepwatch.run.device_skips import DeviceSkips
from stepwatch.run.dispatch import Dispatcher
from stepwatch.run.gradients import GradientTracker, StepEvents
from stepwatch.run.metric_states import MetricStates
from stepwatch.run.reports.reporter import Reporter
from stepwatch.run.results import Results
from stepwatch.run.resumption import Resumption
from stepwatch.run.rows import Rows
from stepwatch.run.setup import Settings, Setup
from stepwatch.run.skipping import Skipping
from stepwatch.run.watchers import Watchers
from stepwatch.taps.delivery import Delivery
from stepwatch.taps.taps import Taps


class Assembly(StepEvents):
    """Until `attach` it needs nothing of the model, and can only report and fail.

    Attributes:
        applying: The optimizer whose step the callbacks are being told of.
        apart: Whether some ranks have left the others to train on, under DDP's `join()`.
        own_passes: Whether other ranks may not share a pass, which then takes no collective.
        ending: Whether the last rows are on their way to the sinks.
        last_state: What a checkpoint after the run gets.
        cleanup: Undoes everything that was attached for this run.
    """

    state: State

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self.settings, self.setup = settings, setup
        self.callbacks = Callbacks(settings.callbacks)
        self.model = setup.partition.model if setup.partition else unwrapped(setup.model)
        self.main_device = main_device(setup.model, setup.device)
        self.device = wide_device(self.main_device)
        self.progress = Progress(setup.optimizers, training=setup.training)
        self.capture = Capture(self.device)
        self.grad_scaler = Scaler(setup.scaler, setup.optimizers)
        self.cleanup, self.warn_once = ExitStack(), WarnOnce()
        self.dispatcher = Dispatcher(self.progress, self.capture, settings.shield)
        ways = {"distributed": setup.distributed, "gives_up": settings.shield is not None}
        self.ranks = Ranks(self.progress, self.dispatcher.notify, **ways)
        self.dispatcher.ranks = self.ranks
        self.cleanup.callback(self.ranks.close)
        self.reporter = Reporter(self.ranks, setup.sinks, training=setup.training)
        self.own_passes = setup.inferred and self.ranks.size > 1
        self.dispatcher.own_passes = self.reporter.uneven = self.own_passes
        parts = self.ranks, self.callbacks, self.dispatcher, self.reporter
        self.rows = Rows(self.progress, self.capture, *parts)
        self.reduced_gradients: dict[Tensor, Tensor] = {}
        self.applying: Optimizer | None = None
        self.started = self.apart = self.ending = False
        self.resumed = Resumption()
        self.last_state: dict[str, Any] | None = None

    def attach(self) -> None:
        settings, setup, callbacks = self.settings, self.setup, self.callbacks
        progress, capture, cleanup, ranks = self.progress, self.capture, self.cleanup, self.ranks
        active.runs.append(self)
        cleanup.callback(active.runs.remove, self)
        declared = settings.layouts, settings.data_parallel_group, setup.gradients, setup.partition
        inventory = Inventory(setup.model, setup.optimizers, ranks, *declared, cleanup)
        inventory.survey({*callbacks.settings(), f"report_every={settings.report_every}"})
        self.inventory, notify = inventory, self.dispatcher.notify
        self.metric_states = MetricStates(callbacks.named, self.model, self.main_device)
        step = progress, capture, inventory
        listeners = self.on_result, lambda: self.tracker.before_backward()
        self.loss = LossScaler(*step, self.grad_scaler, cleanup, self.warn_once, *listeners)
        self.gradient_pass = GradientPass(*step, callbacks.summary_readers())
        self.corrector = Corrector(
            *step, self.loss, self.gradient_pass, self.warn_once, setup.inferred
        )
        scalers = self.loss, self.corrector, self.grad_scaler
        warn = self.warn_once if settings.shield else None
        self.tracker: GradientTracker = GradientTracker(self, *step, *scalers, warn)
        self.tracker.attach(cleanup)
        if progress.training and not self.grad_scaler.given:
            ScalerSearch(self.grad_scaler, progress.optimizers, inventory).attach(cleanup)
        if settings.callbacks and progress.training:
            self.tracker.passes.watch_entry(cleanup)
        outputs_are_read = bool(callbacks.readers("outputs", "on_microbatch_end"))
        self.results = Results(progress, self.loss, outputs_are_read, self.on_result, notify)
        self.delivery = Delivery(progress, capture, self.model, settings.graphs, self.warn_once)
        self.taps = Taps(self.delivery, inventory, cleanup)
        self.watchers = Watchers(self.taps, self.loss, self.dispatcher, self.rows.step)
        self.skipping = Skipping(callbacks, *step)
        self.device_skips = DeviceSkips(progress, self.device)
        cleanup.callback(self.device_skips.after_step)
        self.reads_gradients = any(not c._schedule.never for c in callbacks.readers("gradients"))
        self.clipping = Clipping(
            self,
            *step,
            self.loss,
            self.grad_scaler,
            self.tracker,
            self.gradient_pass,
            self.dispatcher,
            callbacks,
            self.warn_once,
            self.reads_gradients,
        )
        self._bind_hooks()

    def arm(self) -> None:
        """Switch to fixed storage and flags on the device, ahead of a graph's warm-up."""
        self.capture.arm(callback._schedule for callback in self.settings.callbacks)

    def close(self) -> None:
        self.progress.closed = True
        while self.progress.passes:
            self.progress.leave()
        active.take_recorded()
        self.cleanup.close()

    def _bind_hooks(self) -> None:
        hooks = dict(self.callbacks.hooks)
        del hooks["on_progress"]  # It waits until the callbacks have started.
        # A skip is settled once everyone who may ask for one has had a turn.
        ready = hooks["on_gradients_ready"] = list(hooks["on_gradients_ready"])
        asking = [n for n, bound in enumerate(ready, 1) if bound.managed or bound.priority <= 0]
        settle = Bound(
            Callback(),
            "on_gradients_ready",
            lambda _: self.skipping.settle(),
            managed=False,
            read_only=True,
        )
        ready.insert(max(asking, default=0), settle)
        for hook, bounds in hooks.items():
            self.dispatcher.bind(hook, bounds)
