"""One run: it takes an adapter's events, and gives callbacks their hooks in a fixed order."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.core.errors import listed
from stepwatch.core.progress import Microbatch, Pass, Phase
from stepwatch.distributed.gradients import name_freed_gradient
from stepwatch.loss import misuse
from stepwatch.metrics.kernels.freed import FreedMemoryError
from stepwatch.run import active, termination
from stepwatch.run.assembly import Assembly
from stepwatch.run.dispatch import outside_inference_mode
from stepwatch.run.metric_states import TRAIN
from stepwatch.run.padding import describe_repeats
from stepwatch.run.reports.pending_row import Logged, PendingRow
from stepwatch.run.resumption import describe_gap


class Run(Assembly):
    """Between a run's start and its end, the host's events come in this nesting:

        begin_pass
          begin_microbatch, [loss.weigh_returned], [results.supply], [gradients_ready], end_item
        end_pass

    An evaluation pass may begin inside a training pass. A step has one update, or one for each
    turn that its optimizers take.
    """

    _earlier_turn: Microbatch | None = None  # Of the item, while a later turn has one of its own.

    @outside_inference_mode()
    def begin_pass(
        self, phase: Phase, loader: Any = None, name: str | None = None, *, may_go_on: bool = True
    ) -> None:
        """Begin a pass, or go on with the one that a checkpoint was taken in.

        Args:
            may_go_on: False if the host begins an evaluation anew, whatever its loader.
        """
        termination.follow()
        self.settle()
        current, row = Pass(phase, loader, name), PendingRow(self.device)
        if phase == "train":
            goes_on = self.resumed.go_on_training(current)
            self.progress.epochs += not goes_on
        else:
            goes_on = self.resumed.go_on_evaluating(
                current, row, self.metric_states, step=self.progress.steps, allowed=may_go_on
            )
        self.progress.enter(current)
        self.rows.passes.append(row)
        self._switch_metrics()
        own_row = self.rows.own(self.rows.label("start")) if phase == "train" else nullcontext(row)
        with own_row as first:
            self.dispatcher.call("on_epoch_start", first, managed=not goes_on)
        self.metric_states.adopt()

    def end_resumed_epoch(self) -> None:
        """End the epoch that a checkpoint was taken in, when the host begins a new one instead."""
        if self.resumed.epoch is not None:
            self.begin_pass("train")
            self.end_pass()

    def end_abandoned(self, *, training_too: bool = True) -> None:
        while (
            self.progress.passes
            and self.progress.passes[-1].abandoned
            and (training_too or self.progress.phase != "train")
        ):
            self.end_pass()

    def begin_microbatch(
        self, batch: Any, closes_epoch: bool | None = None, *, same_step: bool = False
    ) -> None:
        if same_step:
            self.end_microbatch()
        elif self.progress.microbatch or self.progress.ready or self.progress.stepped:
            self.end_item()
        current = self.progress.passes[-1]
        if current.phase == "train" and not (self.progress.microbatches and current.microbatches):
            self.metric_states.mark()
        current.microbatch = Microbatch(batch, closes_epoch)
        current.microbatches += 1
        self.progress.microbatches += current.phase == "train"
        active.take_recorded()
        self.taps.begin_microbatch()
        self.dispatcher.call("on_microbatch_start", self.rows.current)

    def cancel_microbatch(self, *, used_too: bool = False) -> None:
        """Take back `begin_microbatch` if nothing was done with the batch, as before a `break`.

        Args:
            used_too: Take it back whatever was done with it.
        """
        current, microbatch = self.progress.passes[-1], self.progress.microbatch
        if microbatch is None or microbatch.ended:
            return
        self.results.collect_record()
        # An evaluation may leave no trace at all, and then it has not been cut short.
        if used_too or (
            not microbatch.used and (current.phase == "train" or current.leaves_traces)
        ):
            current.microbatch = None
            current.microbatches = max(1, current.microbatches - 1)  # The loader was not empty.
            if current.phase == "train" and self.progress.microbatches:  # 0 after `cancel_step`.
                self.progress.microbatches -= 1

    def end_microbatch(self) -> None:
        microbatch = self.progress.microbatch
        if microbatch is None or microbatch.ended:
            return
        self.results.collect_record()
        # An error in the forward pass shows only by the zero_grad() of whoever caught it.
        if not microbatch.backward and self.progress.measuring and self.tracker.were_zeroed():
            self.restart_step()
        self.progress.passes[-1].leaves_traces |= microbatch.used
        microbatch.ended = True
        self.delivery.set_gates()
        self.loss.close_microbatch(microbatch)
        earlier, self._earlier_turn = self._earlier_turn, None
        if earlier is not None and microbatch.entry is None and microbatch.outputs is None:
            self.progress.passes[-1].microbatch = earlier  # Callbacks have seen all there is.
            return
        self.dispatcher.call("on_microbatch_end", self.rows.current, managed=not microbatch.failed)
        self.metric_states.catch_up()

    def on_result(self) -> None:
        """Hear of a loss or outputs. After an update, they are those of a further turn."""
        self.end_abandoned(training_too=False)
        if self.progress.between_turns and self.tracker.turns.active:
            self._reopen_item()

    def _reopen_item(self) -> None:
        microbatch = self.progress.microbatch
        if microbatch is not None and microbatch.ended and self.progress.phase == "train":
            self._earlier_turn = microbatch
            self.progress.passes[-1].microbatch = Microbatch(microbatch.batch)

    def on_backward(self) -> None:
        """Hear that a backward pass has begun, which may be the start of another step."""
        microbatch = self.progress.microbatch
        if self.progress.phase != "train" or microbatch is None:
            return
        if self.progress.between_turns and self.tracker.turns.active:
            self._reopen_item()
            microbatch = self.progress.microbatch or microbatch
            self.tracker.end_turn()
            self.loss.next_turn()
            self.progress.ready, self.progress.take_turns = False, True
        elif self.progress.all_stepped:
            recorded = active.take_recorded()
            self.end_step()
            self.progress.passes[-1].microbatch = microbatch = Microbatch(microbatch.batch)
            self.progress.microbatches += 1
            self.results.supply(*recorded)
        elif self.progress.ready and (self.reads_gradients or self.loss.corrects):
            applied = self.progress.applied
            message = misuse.TURNS_IN_GRAPH if applied else misuse.BACKWARD_AFTER_READY
            raise RuntimeError(message.format(step=self.progress.steps + 1))
        elif microbatch.ended and not self.progress.ready:
            # An evaluation or a checkpoint came between.
            self.progress.passes[-1].microbatch = microbatch = Microbatch(microbatch.batch)
            self.progress.microbatches += 1
        microbatch.begun = microbatch.backward = True
        microbatch.failed = False

    def restart_step(self) -> None:
        """Forget all of the step so far. The microbatch counts only if it is tried again."""
        if (microbatch := self.progress.microbatch) is not None:
            microbatch.forget()
        active.take_recorded()
        self.tracker.resume(self.progress.stepped, after_backward=False)
        for queue in self.capture.queues:
            queue.clear()
        self.loss.restart_window()
        self.taps.begin_microbatch()
        self.rows.step.take(self.progress.steps + 1)
        self.metric_states.rewind()
        self.on_discard(torch.ones((), dtype=torch.bool, device=self.device))
        self.dispatcher.notify("restart")

    def cancel_step(self) -> None:
        """Forget the microbatches of a step that will not be taken."""
        if self.progress.microbatches and not (self.progress.ready or self.progress.stepped):
            self.restart_step()
            self.progress.microbatches = 0

    def on_discard(self, discarded: Tensor) -> None:
        self.loss.discard(discarded)
        self.watchers.discard(discarded)
        self.dispatcher.notify("discard", discarded)

    def on_withdrawn(self, optimizers: list[Optimizer]) -> None:
        """Hear that the last update was taken to be for optimizers that did not step on it."""
        self.dispatcher.notify("withdrawn", optimizers)
        step, hooked = self.progress.steps + 1, self.callbacks.managed("on_gradients_ready")
        if names := sorted({type(each).__name__ for each in hooked if each._schedule.due(step)}):
            message = misuse.SEEN_TOO_EARLY.format(step=step, callbacks=listed(names))
            self.warn_once(message, topic="withdrawn")

    def gradients_ready(
        self,
        optimizers: Sequence[Optimizer] = (),
        *,
        announced: bool = True,
        stepping: Optimizer | None = None,
        parameters: Sequence[Tensor] = (),
    ) -> None:
        """Finish the gradients of an update, unless they are finished.

        Args:
            optimizers: All that the update is for, if the caller knows.
            stepping: One that is about to step, perhaps with others.
            parameters: Those that are about to be clipped, which tells as much.
        """
        self.progress.summarized = False  # The caller's own code has run.
        self.end_abandoned(training_too=False)
        unwatched = not (self.progress.passes or self.progress.microbatches)
        # Loading an optimizer's state may step it too, but follows no backward pass.
        if unwatched and self.tracker.accumulated and self.settings.callbacks:
            self.warn_once(misuse.STEP_OUTSIDE_EPOCH, topic=misuse.UNWATCHED)
        if self.progress.phase != "train" or not self.progress.microbatches:
            return
        if not self.inventory.source.are_final():
            return
        turns, named = self.tracker.turns, optimizers
        if turns.active and not named:
            named = turns.holders(parameters) if stepping is None else [stepping]
        if self.progress.ready:
            # Clipping takes in whole models, also the gradients that a pass has left behind.
            is_sure = bool(optimizers) or len(named) == 1
            if not (is_sure and (named := list(filter(turns.is_left_out, named)))):
                return
            if self.dispatcher.running is not None:
                return
        termination.halt_if_signalled()
        self.end_microbatch()
        self.taps.skips.check()
        read = self.reads_gradients
        only = bool(optimizers) or (bool(parameters) and len(named) == 1 and turns.are_apart)
        self.tracker.finalize(named, only=only, announced=announced, read=read)
        self.progress.ready, self.progress.dropped = True, False
        self.device_skips.begin_update()
        try:
            self.corrector.correct(had_gradients=self.tracker.accumulated)
            self.clipping.show_unclipped(self._show_gradients, announced=announced)
        except FreedMemoryError:
            name_freed_gradient(self.inventory)  # Whoever read it knew no name.
            raise
        finally:
            self.reduced_gradients.clear()

    def _show_gradients(self) -> None:
        self.watchers.hand_over_gradients()
        self.dispatcher.call("on_gradients_ready", self.rows.step)

    def before_applying(self, optimizer: Optimizer) -> None:
        """The optimizer is about to apply the gradients as they are now."""
        if self.progress.ready:
            self.applying = optimizer
            self.skipping.before_step(optimizer)
            self.device_skips.before_step(optimizer)
            if self.tracker.turns.active:
                self.inventory.select([optimizer])
            try:
                self.dispatcher.notify("optimizer_step", optimizer)
            finally:
                self.applying = None

    def after_applying(self) -> None:
        self.skipping.after_step()
        self.device_skips.after_step()

    def end_item(self) -> None:
        """The host is done with the loader's item, and has stepped if it was going to."""
        self.end_microbatch()
        self.results.collect_record()
        if self.progress.ready or (self.progress.stepped and self.progress.phase == "train"):
            self.end_step()
        if self.progress.microbatch is not None:
            self.progress.passes[-1].microbatch = None
            self.dispatcher.notify("item_end")

    def settle(self) -> None:
        """Finish what is done of an item, ahead of an evaluation or a checkpoint inside it."""
        microbatch = self.progress.microbatch
        if microbatch is not None and microbatch.begun:
            self.end_microbatch()
        if self.progress.ready and self.progress.phase == "train":
            self.end_step()

    def settle_for_checkpoint(self, *, interrupted: bool) -> None:
        """As `settle`, but a step that the optimizer has yet to take stays open.

        Args:
            interrupted: Whether a signal has fallen here, which may be in a backward pass.
        """
        progress = self.progress
        to_apply = progress.skipping or any(p.grad is not None for p in self.inventory.parameters)
        due = progress.ready and not progress.stepped and to_apply
        if progress.phase != "train":
            if not interrupted and progress.microbatch is not None and progress.microbatch.used:
                self.end_microbatch()
        elif progress.all_stepped or not (interrupted or due):
            self.settle()

    @termination.held
    def end_step(self) -> None:
        self.progress.closing = self.progress.steps + 1
        self.tracker.end_step()
        self.close_step()
        if self.progress.steps % self.settings.report_every == 0:
            self.rows.report()

    def close_step(self, *, managed: bool = True) -> None:
        progress, loss = self.progress, self.loss
        loss.join_turns()
        try:
            self.dispatcher.call("on_train_step_end", self.rows.step, managed=managed)
        finally:
            plain = loss.any_plain  # One rank with one kind of loss has nothing to mix.
            weighted = loss.corrects and (plain or self.ranks.size > 1)
            plain &= weighted or self.ranks.size > 1
            audit = self._audit(weighted=weighted, plain=plain, ends_step=True)
            self.device_skips.end_step(self.rows.step)
            self.rows.queue(progress.steps + 1, self.rows.step, audit)
            self.metric_states.unmark()
            progress.steps += 1
            progress.ready, progress.microbatches = False, 0
            self.capture.advance(progress.steps + 1)

    @outside_inference_mode()
    def end_pass(self) -> None:
        self.cancel_microbatch()
        self.end_item()
        current = self.progress.passes[-1]
        try:
            self.dispatcher.call("on_epoch_end", self.rows.passes[-1])
        finally:
            row, audit = self.rows.passes[-1], self._audit()
            self.rows.queue(self.progress.steps, row, audit, self.rows.label("end"))
        if current.earlier and not current.microbatches:
            self.metric_states.drop_unclaimed()
        if current.phase == "train":
            self.metric_states.unmark()  # A step that stays open goes on from the next epoch.
        self.progress.leave()
        self.rows.passes.pop()
        self.delivery.set_gates()
        self._switch_metrics()
        if current.reported and not self.own_passes:
            self.rows.report(f"the end of {current.phase} epoch {self.state.epoch}")
        for flaw in filter(None, (describe_repeats(current), describe_gap(current))):
            self.warn_once(flaw)

    def _audit(
        self, *, weighted: bool = False, plain: bool = False, ends_step: bool = False
    ) -> Logged:
        """Take the checks of the loss, which are judged when their row is reported."""
        findings = self.loss.take_findings(ends_step=ends_step)
        evidence = misuse.evidence(findings, weighted=weighted, plain=plain)
        return Logged(("audit",), evidence, partial(misuse.raise_findings, warn=self.warn_once))

    def _switch_metrics(self) -> None:
        self.metric_states.switch(self.progress.passes[-1].scope if self.progress.passes else TRAIN)
