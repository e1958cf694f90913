"""One run: it takes an adapter's events, and gives callbacks their hooks in a fixed order."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from stepwatch.core.capture import Capture
from stepwatch.core.progress import Microbatch, Pass, Phase
from stepwatch.core.state import State
from stepwatch.distributed.names import unwrapped
from stepwatch.distributed.ranks import Ranks
from stepwatch.distributed.survey import survey
from stepwatch.loss import misuse
from stepwatch.loss.scaler import LossBook
from stepwatch.metrics.accumulator import wide_device
from stepwatch.run import active, checkpoint
from stepwatch.run.dispatch import Dispatcher, outside_inference_mode
from stepwatch.run.failure import wind_down
from stepwatch.run.gradients import Gradients
from stepwatch.run.intake import Intake
from stepwatch.run.metric_states import TRAIN, MetricStates
from stepwatch.run.padding import describe_repeats
from stepwatch.run.reports.logbook import Logbook
from stepwatch.run.reports.publisher import Publisher
from stepwatch.run.reports.reporter import Reporter
from stepwatch.run.setup import Settings, Setup
from stepwatch.taps.taps import Taps


class Run:
    """The state of one run. An adapter calls, in this nesting:

        start
          begin_pass
            [begin_fetch]
            begin_microbatch, [loss.weigh_returned], [intake.supply], [gradients_ready], end_item
          end_pass
        finish, or fail at any point

    An evaluation pass may begin inside a training pass.

    Attributes:
        step: How many steps are finished.
        window_microbatches: How many microbatches the step in progress has begun.
        ready: Whether its gradients are final.
        resumed_epoch: What a checkpoint says of the epoch that it was taken in, until that goes on.
        last_state: What a checkpoint after the run gets.
        cleanup: Undoes everything that was attached for this run.
    """

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self.settings, self.setup = settings, setup
        self.model = unwrapped(setup.model)
        self.device = wide_device(setup.main_device())
        self.step = self.epoch = self.window_microbatches = 0
        self.ready = self.resumed = self.started = self.closed = False
        self.resumed_epoch: dict[str, Any] | None = None
        self.last_state: checkpoint.Checkpoint | None = None
        self.passes: list[Pass] = []
        self.state = State(self)
        self.cleanup = ExitStack()
        self.capture = Capture(self.device)
        self.dispatcher = Dispatcher(self, settings.callbacks)
        self.intake = Intake(self)
        self._last_phase: Phase = "train" if setup.training else "eval"
        self._warned: set[str] = set()

    @outside_inference_mode()
    def start(self, saved: checkpoint.Checkpoint | None = None) -> None:
        self.ranks = Ranks(self.setup.distributed)
        self.cleanup.callback(self.ranks.close)
        self.reporter = Reporter(self.ranks, self.setup.sinks)
        self.publisher = Publisher(self)
        active.runs.append(self)
        self.cleanup.callback(active.runs.remove, self)
        with self.failing():
            self._attach()
            if saved is not None:
                checkpoint.load(self, saved)
            self.started = True
            if self.setup.training:
                self.publisher.call_with_own_row("on_train_start")
                self.metric_states.adopt()

    def _attach(self) -> None:
        built_ins = self.dispatcher.built_ins
        self.inventory, self.topology = survey(self)
        self.metric_states = MetricStates(
            self.dispatcher.named, self.model, self.setup.main_device()
        )
        self.loss = LossBook(self)
        self.gradients = Gradients(self)
        self.gradients.attach()
        self.taps = Taps(self)
        for callback in built_ins.values():
            callback._run = self
            self.cleanup.callback(vars(callback).pop, "_run", None)
        self.dispatcher.private("_start")
        readers = self.dispatcher.listeners("on_gradients_ready")
        readers = [*readers, *(c for c in built_ins.values() if c._needs_gradients)]
        self.reads_gradients = any(not callback._schedule.never for callback in readers)
        if self.settings.graphs is not None and self.settings.graphs.enabled:
            self.arm()

    def arm(self) -> None:
        """Switch to fixed storage and flags on the device, ahead of a graph's warm-up."""
        self.capture.arm(callback._schedule for callback in self.settings.callbacks)

    @property
    def phase(self) -> Phase:
        if self.passes:
            return self.passes[-1].phase
        return "train" if self.setup.training else self._last_phase

    @property
    def microbatch(self) -> Microbatch | None:
        return self.passes[-1].microbatch if self.passes else None

    @property
    def in_step(self) -> bool:
        begun = self.microbatch is not None and self.window_microbatches > 0
        return self.phase == "train" and (self.ready or begun)

    @outside_inference_mode()
    def begin_pass(self, phase: Phase, loader: Any = None, name: str | None = None) -> None:
        """Begin an epoch, or go on with the training epoch that a checkpoint was taken in."""
        self.settle()
        current = Pass(phase, loader, name, Logbook(self.device))
        goes_on = phase == "train" and self.resumed_epoch is not None
        if phase == "train":
            current.follows_resume, self.resumed = self.resumed, False
            current.earlier = self.resumed_epoch["microbatches"] if self.resumed_epoch else 0
            self.resumed_epoch = None
            self.epoch += not goes_on
        self.passes.append(current)
        self._last_phase = phase
        self._switch_metrics()
        self.dispatcher.private("_on_pass_start", current)
        if phase != "train":
            self.dispatcher.public("on_epoch_start", current.logbook)
        elif not goes_on:
            self.publisher.call_with_own_row("on_epoch_start")
        self.metric_states.adopt()

    def end_resumed_epoch(self) -> None:
        """End the epoch that a checkpoint was taken in, when the host begins a new one instead."""
        if self.resumed_epoch is not None:
            self.begin_pass("train")
            self.end_pass()

    def end_abandoned(self, *, training_too: bool = True) -> None:
        while self.passes and self.passes[-1].abandoned and (training_too or self.phase != "train"):
            self.end_pass()

    def begin_fetch(self) -> None:
        self.dispatcher.private("_on_fetch")

    def begin_microbatch(self, batch: Any, closes_epoch: bool | None = None) -> None:
        self.end_item()
        current = self.passes[-1]
        current.microbatch = Microbatch(batch, closes_epoch)
        current.microbatches += 1
        self.window_microbatches += current.phase == "train"
        active.take_recorded()
        self.taps.begin_microbatch()
        self.dispatcher.private("_on_microbatch_start", current)

    def cancel_microbatch(self) -> None:
        """Take back `begin_microbatch` if nothing was done with the batch, as before a `break`."""
        current, microbatch = self.passes[-1], self.microbatch
        if microbatch is None or microbatch.ended:
            return
        self.intake.collect_record()
        # An evaluation may leave no trace at all, and then it has not been cut short.
        if not microbatch.used and (current.phase == "train" or current.leaves_traces):
            current.microbatch = None
            current.microbatches = max(1, current.microbatches - 1)  # The loader was not empty.
            self.window_microbatches -= current.phase == "train"

    def end_microbatch(self) -> None:
        microbatch = self.microbatch
        if microbatch is None or microbatch.ended:
            return
        self.intake.collect_record()
        self.passes[-1].leaves_traces |= microbatch.used
        microbatch.ended = True
        self.taps.set_gates()
        self.intake.count_loss(microbatch)
        training = self.phase == "train"
        logbook = self.publisher.step_logbook if training else self.passes[-1].logbook
        self.dispatcher.public("on_microbatch_end", logbook, scheduled=training)
        self.metric_states.catch_up()

    def on_backward(self) -> None:
        """Hear that a backward pass has begun, which may be the start of another step."""
        microbatch = self.microbatch
        if self.phase != "train" or microbatch is None:
            return
        if self.ready and self.gradients.all_stepped:
            recorded = active.take_recorded()
            self.end_step()
            self.passes[-1].microbatch = microbatch = Microbatch(microbatch.batch)
            self.window_microbatches += 1
            self.intake.supply(*recorded)
        elif self.ready and (self.reads_gradients or (self.loss.weighted and self.loss.scaling)):
            message = misuse.ALTERNATING if self.gradients.stepped else misuse.BACKWARD_AFTER_READY
            raise RuntimeError(message.format(step=self.step + 1))
        elif microbatch.ended and not self.ready:  # An evaluation or a checkpoint came between.
            self.passes[-1].microbatch = microbatch = Microbatch(microbatch.batch)
            self.window_microbatches += 1
        microbatch.begun = microbatch.backward = True

    def gradients_ready(self, *, announced: bool = True) -> None:
        self.end_abandoned(training_too=False)
        if self.ready or self.phase != "train" or not self.window_microbatches:
            return
        self.end_microbatch()
        self.taps.skips.check()
        self.gradients.finalize(announced=announced)
        self.ready = True
        self.loss.correct()
        self.inventory.forget_gradients()
        self.dispatcher.private("_on_gradients")
        self.dispatcher.public("on_gradients_ready", self.publisher.step_logbook, scheduled=True)
        self.dispatcher.private("_before_optimizer")
        self.inventory.forget_gradients()

    def end_item(self) -> None:
        """The host is done with the loader's item, and has stepped if it was going to."""
        self.end_microbatch()
        self.intake.collect_record()
        if self.ready:
            self.end_step()
        if self.microbatch is not None:
            self.passes[-1].microbatch = None
            self.dispatcher.private("_on_item_end")

    def settle(self) -> None:
        """Finish what is done of an item, ahead of an evaluation or a checkpoint inside it."""
        microbatch = self.microbatch
        if microbatch is not None and microbatch.begun:
            self.end_microbatch()
        if self.ready and self.phase == "train":
            self.end_step()

    def end_step(self) -> None:
        self.gradients.end_step()
        try:
            self.dispatcher.public("on_train_step_end", self.publisher.step_logbook, scheduled=True)
        finally:
            self.close_step()
        if self.step % self.settings.report_every == 0:
            self.publisher.report()

    def close_step(self) -> None:
        self.publisher.post_step()
        self.loss.start_window()
        self.step += 1
        self.ready, self.window_microbatches = False, 0
        self.capture.advance(self.step + 1)

    @outside_inference_mode()
    def end_pass(self) -> None:
        self.cancel_microbatch()
        self.end_item()
        current = self.passes[-1]
        self.dispatcher.private("_on_pass_end", current)
        try:
            self.dispatcher.public("on_epoch_end", current.logbook)
        finally:
            self.publisher.post_pass(current)
        if current.earlier and not current.microbatches:
            self.metric_states.drop_unclaimed()
        self.passes.pop()
        self.taps.set_gates()
        self._switch_metrics()
        self.publisher.report(f"the end of {current.phase} epoch {self.state.epoch}")
        if repeats := describe_repeats(current):
            self.warn_once(repeats)

    def state_dict(self) -> checkpoint.Checkpoint:
        """Report, and return the state of all ranks. Every rank must call it."""
        self.dispatcher.private("_on_checkpoint")
        self.ranks.expect_everyone_to_checkpoint()
        self.end_abandoned()
        self.settle()
        self.publisher.report("the checkpoint")
        return checkpoint.check_loadable(checkpoint.save(self))

    @outside_inference_mode()
    def finish(self) -> None:
        with self.failing():
            while self.passes:
                self.end_pass()
            self.settle()
            if self.setup.training:
                self.end_resumed_epoch()
                self.publisher.call_with_own_row("on_train_end")
            self.publisher.report("the end of the run")
            self.dispatcher.private("_on_run_end")
            self.last_state = checkpoint.save(self)
        self.reporter.close()
        self._close()

    @contextmanager
    def failing(self) -> Iterator[None]:
        """End the run if the block raises, for where the host would not tell us."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        if not self.closed:
            try:
                if self.started:
                    self.dispatcher.private("_on_failure", error)
                wind_down(self, error)
            finally:
                self._close()

    def warn_once(self, message: str, *, topic: str | None = None) -> None:
        """Warn, unless this run has given this warning, or one on this topic."""
        if (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    def _close(self) -> None:
        self.closed = True
        self.passes.clear()
        active.take_recorded()
        self.cleanup.close()

    def _switch_metrics(self) -> None:
        current = self.passes[-1] if self.passes else None
        scope = TRAIN if current is None else "/".join(filter(None, (current.phase, current.name)))
        self.metric_states.switch(scope)
