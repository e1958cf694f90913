"""Follows the parameters' gradients through a step: backward passes, unscaling, the optimizers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from stepwatch.compat.autograd import backward_id, in_backward
from stepwatch.compat.barrier import contained, remove_step_hook
from stepwatch.compat.ops import not_compiled
from stepwatch.core.capture import Capture
from stepwatch.core.progress import Progress
from stepwatch.distributed.gradient_marks import GradientMarks
from stepwatch.distributed.gradient_source import any_nonzero
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.topology import wrapper_ranks
from stepwatch.loss import misuse
from stepwatch.loss.correction import Corrector
from stepwatch.loss.grad_scaler import Scaler
from stepwatch.loss.ledger import CARRIED
from stepwatch.loss.scaler import LossScaler
from stepwatch.run import active
from stepwatch.run.backward_passes import SENTINELS, BackwardPasses
from stepwatch.run.failed_backward import FailedBackward, gradients_are_zero
from stepwatch.run.setup import refuse_unsupported
from stepwatch.run.turns import Turns


class StepEvents(Protocol):
    """What the parts of a run find out, and tell it."""

    def on_result(self) -> None: ...

    def on_backward(self) -> None: ...

    def on_discard(self, discarded: Tensor) -> None: ...

    def restart_step(self) -> None: ...

    def on_withdrawn(self, optimizers: list[Optimizer]) -> None: ...

    def gradients_ready(
        self, *, announced: bool, stepping: Optimizer = ..., parameters: Sequence[Tensor] = ...
    ) -> None: ...

    def before_applying(self, optimizer: Optimizer) -> None: ...

    def after_applying(self) -> None: ...


@dataclass(eq=False)
class GradientTracker:
    """Finds the step's boundaries where nobody announces them, and notices misuse."""

    _events: StepEvents
    _progress: Progress
    _capture: Capture
    _inventory: Inventory
    _loss: LossScaler
    _corrector: Corrector
    _scaler: Scaler
    _warn_of_change: Callable[[str], None] | None  # In place of an error, where that will do.

    def __post_init__(self) -> None:
        self._optimizers = self._progress.optimizers
        self._optimizer_hooks = ExitStack()
        self._inside_step = self._announced = False
        self._changed_unseen: frozenset[Tensor] = frozenset()
        self._left_unstepped = False
        # Here, since hooks are also registered in calls that the user makes outright.
        for entry in self._post_step_hook, self._before_applying:
            vars(self)[entry.__name__] = contained(entry)
        step = self._progress, self._capture, self._inventory
        self._failed = FailedBackward(*step, self._events.restart_step)
        self.turns = Turns(*step, self._loss, self._corrector, self._scaler, self._withdrawn)
        kept = self._scaler.unclipped, self.turns.reached
        self.passes = BackwardPasses(*step, self._failed, self._on_pass, *kept)

    def attach(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        cleanup.enter_context(self._optimizer_hooks)
        cleanup.callback(remove_step_hook, register_optimizer_step_post_hook(self._post_step_hook))
        cleanup.callback(self.passes.unhook)
        listeners = self.excuse, self._before_step, self._after_step, self.turns.close
        self._scaler.attach(cleanup, *listeners)
        self.hook_optimizers()

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Take over optimizers with which the host has replaced or joined its earlier ones."""
        known = self._optimizers
        joins = list(optimizers[: len(known)]) == known
        if list(optimizers) != known and (joins or not self._progress.ready):
            known[:] = optimizers
            self.hook_optimizers()

    def hook_optimizers(self) -> None:
        hooks = self._optimizer_hooks
        hooks.close()
        for optimizer in self._optimizers:
            refuse_unsupported(optimizer)
            hooks.callback(remove_step_hook, optimizer.register_step_pre_hook(self._pre_step_hook))
        self._inventory.list_parameters()
        self.turns.watch(self._cleanup)
        self.passes.cover_all()

    @property
    def accumulated(self) -> bool:
        """Whether a backward pass of this step has left gradients."""
        return self.passes.marks.any_present

    def resume(self, stepped: list[Optimizer], *, after_backward: bool) -> None:
        """Take the gradients as they are now, on either side of a graph."""
        self._progress.stepped, self.passes.marks = list(stepped), GradientMarks()
        self._progress.applied = self._progress.ready and bool(stepped)
        if after_backward:
            self.passes.remember()

    def before_backward(self) -> None:
        """Hear from the loss that a backward pass begins, before it has changed any gradient."""
        if self._progress.last_backward == backward_id():
            return
        self._failed.require_zeroed()  # A graph's replay does not enter autograd.
        # Inside one backward(), the marks are of the pass before it.
        if not self.passes.is_heard and (earlier := self.passes.marks.present(self._sampled)):
            gradients = [g for p in earlier if (g := self._inventory.gradient_of(p)) is not None]
            if self._left_unstepped:
                if gradients and self._loss.scaling is not None:
                    self._loss.ledger.flag(CARRIED, any_nonzero(gradients))
            elif not self._progress.ready and self.passes.marks.none_is_left(self._sampled):
                # A zero_grad() with no step: the weight so far no longer stands behind anything.
                discarded = torch.ones((), dtype=torch.bool, device=self._capture.device)
                if gradients:
                    discarded = ~any_nonzero(gradients).to(self._capture.device)
                self._events.on_discard(discarded)
        self._left_unstepped = False
        self.passes.hear()

    def were_zeroed(self) -> bool:
        """Whether what the step's backward passes left is gone. It may read from the device."""
        marks = self.passes.marks
        if self._left_unstepped or self._progress.ready or not marks.present(self._sampled):
            return False
        return marks.none_is_left(self._sampled) and gradients_are_zero(self._inventory)

    def finalize(
        self, named: Sequence[Optimizer], *, only: bool, announced: bool, read: bool
    ) -> None:
        """Check and unscale an update's gradients. `named` and `only` are those of `Turns`."""
        self._failed.require_zeroed()
        self._inventory.follow_optimizers(may_survey=not self._capture.armed)
        self.turns.begin_update(named, only=only)
        step = self._progress.steps + 1
        changed = self._changed()
        self._progress.edited = changed and not announced
        if changed:
            # Whoever calls outright vouches for the gradients, except that they lack their scale.
            if self._loss.corrects and not (announced and self._may_be_synced_by_hand()):
                need = "give them their final scale"
                raise RuntimeError(misuse.CHANGED_BEFORE_READY.format(step=step, need=need))
            if read and not announced and self._warn_of_change is not None:
                self._warn_of_change(misuse.SHOWN_AS_CHANGED)
            elif read and not announced:
                need = "show them to the callbacks"
                raise RuntimeError(misuse.CHANGED_BEFORE_READY.format(step=step, need=need))
        self._announced = announced
        self._scaler.unscale(self._progress.updating)

    def end_turn(self) -> None:
        self.turns.end()
        self._progress.applied = self._progress.dropped = False
        self._changed_unseen = frozenset()
        self._scaler.end_step()

    def end_step(self) -> None:
        if self._capture.armed and self._progress.stepped and self._loss.corrects:
            idle = [each for each in self._optimizers if each not in self._progress.stepped]
            if any(p.grad is not None for optimizer in idle for p in held_by(optimizer)):
                raise RuntimeError(misuse.TURNS_IN_GRAPH.format(step=self._progress.steps + 1))
        self.end_turn()
        self._left_unstepped = not self._progress.stepped and not self._capture.armed
        if not self._left_unstepped:
            self.passes.marks = GradientMarks()
        self._progress.stepped = []
        self.passes.cover_next_step(announced=self._announced)

    def _withdrawn(self, optimizers: list[Optimizer]) -> None:
        self.passes.remember()
        self._events.on_withdrawn(optimizers)

    def _may_be_synced_by_hand(self) -> bool:
        """Whether the user may have to all-reduce gradients, which comes before they are ready."""
        inventory, size = self._inventory, self._inventory.ranks.size
        wrapped = wrapper_ranks(inventory.modules, None, size)
        return size > 1 and bool(inventory.layouts or not wrapped or len(wrapped.ranks) < size)

    def _on_pass(self) -> None:
        self._changed_unseen = frozenset()
        self._events.on_backward()

    @property
    def _sampled(self) -> int | None:
        """How many of the gradients that the last pass left stand for them all."""
        # FSDP1 moves gradients aside during each forward pass.
        return 0 if self._inventory.flattened else None if self._progress.take_turns else SENTINELS

    def _changes(self) -> list[Tensor]:
        return [p for p in self.passes.marks.changed() if p not in self._scaler.unclipped]

    def _changed(self) -> bool:
        """Whether any gradient was changed, apart from those that wait for another update."""
        changed = self._changed_unseen.union(self._changes())
        return not all(map(self._inventory.waits, changed))

    @not_compiled
    def excuse(self, change: Callable[[], Any]) -> Any:
        """Make a change to the gradients that is accounted for, such as unscaling them."""
        self._changed_unseen = self._changed_unseen.union(self._changes())
        result = change()
        self.passes.remember()
        return result

    @not_compiled
    def _pre_step_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._inside_step = True
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_applying(optimizer)
            return None

        def closure_then_ready() -> Any:
            loss = closure()
            self._before_applying(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_ready, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_ready}

    @not_compiled
    def _post_step_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Hear of the step of any optimizer in the process."""
        if optimizer in self._optimizers:
            self._inside_step = False
            self._events.after_applying()
            self._after_step(optimizer)
        elif not (self._progress.stepped or self._inside_step):  # Else one wraps the other.
            self._refuse_stand_in(optimizer)

    def _refuse_stand_in(self, optimizer: Optimizer) -> None:
        shares = any(id(parameter) in self._inventory.optimized for parameter in held_by(optimizer))
        if shares and self._progress.microbatches and self._events is active.runs[-1]:
            raise RuntimeError(misuse.UNKNOWN_OPTIMIZER.format(step=self._progress.steps + 1))

    def _before_applying(self, optimizer: Optimizer) -> None:
        self._before_step(optimizer)
        self._events.before_applying(optimizer)
        self._scaler.hand_over(optimizer)

    def _before_step(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "grad_scale", None) is not None and not self._scaler.enabled:
            raise RuntimeError(misuse.UNKNOWN_SCALER)
        if in_backward():
            raise RuntimeError(misuse.STEP_IN_BACKWARD)
        self._scaler.see_step(optimizer)
        self._events.gradients_ready(announced=False, stepping=optimizer)

    def _after_step(self, optimizer: Optimizer) -> None:
        progress = self._progress
        if progress.ready:
            progress.applied = True
            self.turns.see_step(optimizer)
            if optimizer not in progress.stepped:
                progress.stepped.append(optimizer)
        if not self._scaler.is_stepping:
            progress.tell("step")
