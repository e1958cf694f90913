"""Follows the parameters' gradients through a step: backward passes, unscaling, the optimizers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from stepwatch.compat.autograd import backward_id, in_backward, queue_after_backward
from stepwatch.compat.barrier import contained, remove_step_hook
from stepwatch.compat.ops import compiled_only_inline, not_compiled
from stepwatch.core.capture import Capture
from stepwatch.core.progress import Progress
from stepwatch.distributed.gradient_source import any_nonzero, fingerprint
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.topology import wrapper_ranks
from stepwatch.loss import misuse
from stepwatch.loss.correction import Corrector
from stepwatch.loss.grad_scaler import Scaler
from stepwatch.loss.ledger import CARRIED
from stepwatch.loss.scaler import LossScaler
from stepwatch.run import active
from stepwatch.run.failed_backward import FailedBackward, gradients_are_zero
from stepwatch.run.setup import refuse_unsupported
from stepwatch.run.turns import Turns

_SENTINELS = 4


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


@dataclass(eq=False)
class GradientTracker:
    """Finds the step's boundaries where nobody announces them, and notices misuse.

    Until `gradients_ready` has been called outright, every parameter has a hook, so that clipping
    before it cannot go unseen. From then on a few parameters of each optimizer are enough.
    """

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
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._after_backward: dict[Tensor, tuple[int, int]] = {}
        self._changed_unseen: frozenset[Tensor] = frozenset()
        self._left_unstepped = False
        # Here, since hooks are also registered in calls that the user makes outright.
        hooks = self._on_gradient, self._on_reached, self._post_step_hook
        for entry in *hooks, self._remember, self._before_applying:
            vars(self)[entry.__name__] = contained(entry)
        step = self._progress, self._capture, self._inventory
        self.failed_backward = FailedBackward(*step, self._events.restart_step)
        self.turns = Turns(*step, self._loss, self._corrector, self._scaler, self._withdrawn)

    def attach(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        cleanup.enter_context(self._optimizer_hooks)
        cleanup.callback(remove_step_hook, register_optimizer_step_post_hook(self._post_step_hook))
        cleanup.callback(self._hook, [])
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
        self._hook([])
        self._hook(self._inventory.parameters if self._optimizers else [])

    @property
    def accumulated(self) -> bool:
        """Whether a backward pass of this step has left gradients."""
        return bool(self._after_backward)

    def resume(self, stepped: list[Optimizer], *, after_backward: bool) -> None:
        """Take the gradients as they are now, on either side of a graph."""
        self._progress.stepped, self._after_backward = list(stepped), {}
        self._progress.applied = self._progress.ready and bool(stepped)
        if after_backward:
            self._remember()

    def before_backward(self) -> None:
        """Hear from the loss that a backward pass begins, before it has changed any gradient."""
        if self._progress.last_backward == backward_id():
            return
        self.failed_backward.require_zeroed()  # A graph's replay does not enter autograd.
        if earlier := self._sample():
            gradients = [g for p in earlier if (g := self._inventory.gradient_of(p)) is not None]
            if self._left_unstepped:
                if gradients and self._loss.scaling is not None:
                    self._loss.ledger.flag(CARRIED, any_nonzero(gradients))
            elif not self._progress.ready and self._all_changed(earlier):
                # A zero_grad() with no step: the weight so far no longer stands behind anything.
                discarded = torch.ones((), dtype=torch.bool, device=self._capture.device)
                if gradients:
                    discarded = ~any_nonzero(gradients).to(self._capture.device)
                self._events.on_discard(discarded)
        self._left_unstepped = False
        self._on_gradient()

    def were_zeroed(self) -> bool:
        """Whether what the step's backward passes left is gone. It may read from the device."""
        if self._left_unstepped or self._progress.ready or not (earlier := self._sample()):
            return False
        return self._all_changed(earlier) and gradients_are_zero(self._inventory)

    def finalize(
        self, named: Sequence[Optimizer], *, only: bool, announced: bool, read: bool
    ) -> None:
        """Check and unscale an update's gradients. `named` and `only` are those of `Turns`."""
        self.failed_backward.require_zeroed()
        self._inventory.follow_optimizers(may_survey=not self._capture.armed)
        self.turns.begin_update(named, only=only)
        step = self._progress.steps + 1
        changed = bool(self._changed())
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
            self._after_backward = {}
        self._progress.stepped = []
        few = self._announced and not self._progress.take_turns
        self._hook(self._sentinels() if few else self._inventory.parameters)

    def _withdrawn(self, optimizers: list[Optimizer]) -> None:
        self._remember()
        self._events.on_withdrawn(optimizers)

    def _may_be_synced_by_hand(self) -> bool:
        """Whether the user may have to all-reduce gradients, which comes before they are ready."""
        inventory, size = self._inventory, self._inventory.ranks.size
        wrapped = wrapper_ranks(inventory.modules, None, size)
        return size > 1 and bool(inventory.layouts or not wrapped or len(wrapped.ranks) < size)

    def _sentinels(self) -> list[Tensor]:
        chosen = []
        for optimizer in self._optimizers:
            own = list(held_by(optimizer))
            spread = [*own[:: max(1, len(own) // (_SENTINELS - 1))], *own[-1:]]
            chosen += [p for p in spread if p.requires_grad] or own
        return chosen

    def _hook(self, parameters: list[Tensor]) -> None:
        # Networks that take turns are often frozen but for their own.
        several = self._inventory.optimized if len(self._optimizers) > 1 else ()
        trained = [
            p for p in parameters if p.requires_grad or (id(p) in several and p.is_floating_point())
        ]
        if set(map(id, trained)) == set(map(id, self._hooks)):
            return
        wanted = dict.fromkeys(p for p in trained if p.is_leaf and not nn.parameter.is_lazy(p))
        for parameter in self._hooks.keys() - wanted.keys():
            self._hooks.pop(parameter).remove()
        for parameter in wanted:
            if parameter not in self._hooks:
                needed, parameter.requires_grad = parameter.requires_grad, True
                hook = self._on_reached if several else self._on_gradient
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)
                parameter.requires_grad = needed

    @compiled_only_inline
    def _on_reached(self, parameter: Tensor) -> None:
        self._on_gradient(parameter)
        if not self._capture.armed:
            self.turns.reached.append(parameter)

    @compiled_only_inline
    def _on_gradient(self, parameter: Tensor | None = None) -> None:
        if self._scaler.unclipped and parameter is not None:
            self._scaler.unclipped.pop(parameter, None)
        task = backward_id()
        if task != self._progress.last_backward and task != -1:
            self._progress.last_backward, self._changed_unseen = task, frozenset()
            self._progress.tell("backward")
            self._events.on_backward()
            queue_after_backward(self._remember_last)

    @compiled_only_inline
    def _remember_last(self) -> None:
        """Queue once more, to come after what DDP and FSDP have queued in this pass."""
        queue_after_backward(self._remember)

    @compiled_only_inline
    def _remember(self) -> None:
        self._after_backward = {p: fingerprint(p) for p in self._hooks if p.grad is not None}

    def _sample(self) -> list[Tensor]:
        """Return a few of the parameters that the last backward pass left with a gradient."""
        # FSDP1 moves gradients aside during each forward pass.
        if self._inventory.flattened:
            return []
        return list(islice(self._after_backward, None if self._progress.take_turns else _SENTINELS))

    def _all_changed(self, parameters: list[Tensor]) -> bool:
        return all(fingerprint(p) != self._after_backward[p] for p in parameters)

    def _changes(self) -> list[Tensor]:
        return [
            p
            for p, seen in self._after_backward.items()
            if p.grad is not None and p not in self._scaler.unclipped and fingerprint(p) != seen
        ]

    def _changed(self) -> bool:
        """Whether any gradient was changed, apart from those that wait for another update."""
        changed = self._changed_unseen.union(self._changes())
        return not all(map(self._inventory.waits, changed))

    @not_compiled
    def excuse(self, change: Callable[[], Any]) -> Any:
        """Make a change to the gradients that is accounted for, such as unscaling them."""
        self._changed_unseen = self._changed_unseen.union(self._changes())
        result = change()
        self._remember()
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
