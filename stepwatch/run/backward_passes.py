"""Hears of the backward passes that reach the run's parameters."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stepwatch.compat.autograd import (
    BACKWARD_ENTRY,
    backward_id,
    begins_accumulation,
    queue_after_backward,
)
from stepwatch.compat.barrier import contained
from stepwatch.compat.distributed import fsdp2_gathered
from stepwatch.compat.ops import compiled_only_inline, never_a_frame, not_compiled
from stepwatch.compat.patches import wrap_method
from stepwatch.core.capture import Capture
from stepwatch.core.progress import Progress
from stepwatch.distributed.gradient_marks import GradientMarks
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.inventory import Inventory
from stepwatch.loss.weighted import is_call
from stepwatch.run.failed_backward import FailedBackward

SENTINELS = 4

_is_trained = attrgetter("requires_grad")


@dataclass(eq=False)
class BackwardPasses:
    """Tells of each pass as it first reaches a parameter, and marks the gradients that it leaves.

    A hook costs more than a small layer. So while passes come through autograd's entry, one
    parameter at most has a hook, and a pass that misses it shows by the gradients when it returns.

    Attributes:
        marks: Of the gradients after the last pass. Until `gradients_ready` has been called
            outright, they cover all parameters, so that clipping before it cannot go unseen.
        is_heard: Whether a `backward()` is running of which the run has been told.
    """

    _progress: Progress
    _capture: Capture
    _inventory: Inventory
    _failed: FailedBackward
    _on_pass: Callable[[], None]
    _unclipped: dict[Tensor, Tensor]  # Copies, each of which is outdated once its gradient grows.
    _reached: list[Tensor]  # With several optimizers, gets each parameter that a pass reaches.

    def __post_init__(self) -> None:
        self.marks, self.is_heard = GradientMarks(), False
        self._marked: list[Tensor] = []
        self._hooks: dict[int, RemovableHandle] = {}  # By the parameter's id.
        self._gathered_hooks: list[RemovableHandle] = []
        self._inside_entry = self._came_by_entry = self._may_miss = self._told_itself = False
        self._late_passes = itertools.count(-2, -1)  # Ids that autograd gives to none.
        # Here, since hooks are also registered in calls that the user makes outright.
        for entry in self._on_gradient, self._on_reached, self.remember:
            vars(self)[entry.__name__] = contained(entry)

    def watch_entry(self, cleanup: ExitStack) -> None:
        """Autograd tells no hook of a failure, or of a pass that misses it."""
        wrap_method(cleanup, torch.autograd, BACKWARD_ENTRY, self._run_backward)

    def cover_all(self) -> None:
        """Begin anew, since there are other optimizers or parameters."""
        self.unhook()
        self._marked = self._inventory.parameters if self._progress.optimizers else []
        self._hook(self._marked)

    def cover_next_step(self, *, announced: bool) -> None:
        inventory, optimizers = self._inventory, self._progress.optimizers
        few = announced and not self._progress.take_turns
        self._marked = self._sentinels() if few else inventory.parameters
        in_grad = inventory.in_grad and not inventory.flattened
        if self._came_by_entry and len(optimizers) == 1 and in_grad:
            # The last is the likeliest to be reached first.
            last = () if self._told_itself else filter(_is_trained, reversed(self._marked))
            self._hook(list(itertools.islice(last, 1)))
            self._may_miss = True
        else:
            self._hook(self._marked)

    def unhook(self) -> None:
        self._hook([])
        while self._gathered_hooks:
            self._gathered_hooks.pop().remove()

    @compiled_only_inline
    def hear(self) -> None:
        """Inside a backward pass: tell of it, unless that has been done."""
        task = backward_id()
        if self.is_heard:  # Reentrant checkpointing runs passes inside the pass.
            self._progress.last_backward = task
        elif task != self._progress.last_backward and task != -1:
            self._tell(task)
            self._came_by_entry = self.is_heard = self._inside_entry
            if not self._inside_entry:
                queue_after_backward(self._remember_last)

    @compiled_only_inline
    def remember(self) -> None:
        self.marks = GradientMarks(self._marked)

    def _tell(self, task: int) -> None:
        self._progress.last_backward = task
        self._progress.tell("backward")
        self._on_pass()

    @never_a_frame
    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The failure of a pass inside another, as in reentrant checkpointing, reaches the outer.
        if not begins_accumulation(kwargs):
            return original(*args, **kwargs)
        before = self._enter(args[0])
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            self._inside_entry = self.is_heard = False
            self._failed.forfeit(type(error).__name__, roots=args[0])
            raise
        self._leave(before)
        return result

    @compiled_only_inline
    def _enter(self, roots: Sequence[Any]) -> GradientMarks | None:
        self._failed.require_zeroed()
        if self._inventory.fsdp2_modules and not self._gathered_hooks:
            self._hook_gathered()
        if self._unclipped and self._may_miss:
            self._hook(self._marked)
        self._inside_entry = True
        # A pass from a `weighted_loss` tells of itself.
        self._told_itself = len(roots) == 1 and is_call(getattr(roots[0], "grad_fn", None))
        may_miss = self._may_miss and not (self._told_itself and self._progress.measuring)
        return GradientMarks(self._inventory.parameters) if may_miss else None

    @compiled_only_inline
    def _leave(self, before: GradientMarks | None) -> None:
        heard, self._inside_entry, self.is_heard = self.is_heard, False, False
        if not heard:
            if before is None or not before.differ():
                return
            self._tell(next(self._late_passes))
        self.remember()

    @not_compiled
    def _hook_gathered(self) -> None:
        """With gradient sync off, a pass reaches only the parameters that FSDP2 has gathered."""
        optimized = self._inventory.optimized
        for module in self._inventory.fsdp2_modules if optimized else ():
            own = [gathered for p, gathered in fsdp2_gathered(module) if id(p) in optimized]
            for parameter in [*filter(_is_trained, own)][-1:]:
                hook = parameter.register_post_accumulate_grad_hook(self._on_gradient)
                self._gathered_hooks.append(hook)

    def _sentinels(self) -> list[Tensor]:
        chosen: list[Tensor] = []
        for optimizer in self._progress.optimizers:
            own = list(held_by(optimizer))
            spread = own[:: max(1, len(own) // (SENTINELS - 1))] + own[-1:]
            chosen += list(filter(_is_trained, spread)) or own
        return chosen

    def _hook(self, parameters: list[Tensor]) -> None:
        self._may_miss = False
        # Networks that take turns are often frozen but for their own.
        several = self._inventory.optimized if len(self._progress.optimizers) > 1 else ()
        trained = {
            id(p): p
            for p in parameters
            if p.requires_grad or (id(p) in several and p.is_floating_point())
        }
        if trained.keys() == self._hooks.keys():
            return
        wanted = {key: p for key, p in trained.items() if p.is_leaf and not nn.parameter.is_lazy(p)}
        for key in self._hooks.keys() - wanted.keys():
            self._hooks.pop(key).remove()
        for key, parameter in wanted.items():
            if key not in self._hooks:
                needed, parameter.requires_grad = parameter.requires_grad, True
                hook = self._on_reached if several else self._on_gradient
                self._hooks[key] = parameter.register_post_accumulate_grad_hook(hook)
                parameter.requires_grad = needed

    @compiled_only_inline
    def _on_reached(self, parameter: Tensor) -> None:
        self._on_gradient(parameter)
        if not self._capture.armed:
            self._reached.append(parameter)

    @compiled_only_inline
    def _on_gradient(self, parameter: Tensor) -> None:
        if self._unclipped:
            self._unclipped.pop(parameter, None)
        self.hear()

    @compiled_only_inline
    def _remember_last(self) -> None:
        """Queue once more, to come after what DDP and FSDP have queued in this pass."""
        queue_after_backward(self.remember)
