"""One watched module: what its calls and their gradients show to the listeners."""

import itertools
import threading
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwatch.compat.autograd import backward_accumulates, backward_id, in_backward
from stepwatch.distributed.inventory import Inventory
from stepwatch.taps.delivery import Delivery, Watch, require_activation
from stepwatch.taps.gradient_hooks import hook_gradient, unseen_by_training

sites_by_token: dict[int, "Site"] = {}  # Those of the runs in progress.
_site_numbers = itertools.count()

MODULE_SOURCES = ("input", "output", "residual", "output_grad")


class Site:
    """One watched module.

    Attributes:
        tracked: Whether `observe` needs to know when the forward pass is inside it.
        hooked_before: Whether it has a hook that calls `enter`. Outputs and gradients need none.
        graphed: Whether the host may capture it, so that its work is launched in every step.
        captured: Whether a graph holds that work.
        last_step: How many steps were finished when a training microbatch last entered it.
        token: Names it to an operator. As a tensor it lets equal blocks share compiled code.
    """

    def __init__(self, delivery: Delivery, inventory: Inventory, name: str) -> None:
        self._delivery, self._inventory, self.name = delivery, inventory, name
        self.listeners: dict[str, list[Watch]] = {source: [] for source in MODULE_SOURCES}
        self.tracked = self.hooked_before = self.captured = False
        self.graphed = delivery.host_may_capture(name)
        self.last_step: int | None = None
        self._leaf_hooks: list[RemovableHandle] = []
        self._inputs: dict[int, list[Tensor | None]] = defaultdict(list)  # By thread.
        self._number = next(_site_numbers)
        sites_by_token[self._number] = self
        self.token = torch.tensor(self._number, device="cpu")

    def is_needed(self) -> bool:
        """Hear of a call, and say whether there is more to do. This is all that most steps pay."""
        # `Skips` has to know whether its first call was one of the training.
        if not self._delivery.may_pass_over() or self.last_step is None:
            return True
        self.last_step = self._delivery.progress.steps
        return False

    def enter(self, tensor: Tensor | None) -> None:
        if not self._count_call():
            return
        if self.tracked:
            self._delivery.entered.append(self.name)
        if tensor is not None:
            self._deliver("input", tensor)
        if self._wanted("residual"):
            require_activation("input", self.name, tensor)
            with unseen_by_training():  # A copy, since the module may work in place.
                copy = None if tensor is None else tensor.detach().clone()
            self._inputs[threading.get_ident()].append(copy)

    def leave(self, tensor: Tensor | None) -> None:
        delivery, before = self._delivery, None
        if self.hooked_before:
            if in_backward() or delivery.evaluates_inline():
                return
            if self.tracked and self.name in (entered := delivery.entered):
                del entered[entered.index(self.name) :]
            if inputs := self._inputs.get(threading.get_ident()):
                before = inputs.pop()
        elif not self._count_call():
            return
        if tensor is not None:
            self._deliver("output", tensor)
            if self.listeners["residual"]:
                self._deliver_residual(tensor, before)

    def watch_gradient(self, tensor: Tensor) -> None:
        """Also when recomputed: under reentrant checkpointing only that output gets a gradient."""
        if not self._wanted("output_grad"):
            return
        if not tensor.requires_grad:  # The compiler has taken a DTensor apart, or made a copy.
            self.lose_gradient()
            return
        if self._is_hooked_already(tensor):
            return
        passes: dict[int, int] = {}
        handle = hook_gradient(tensor, lambda gradient: self.gradient(gradient, None, passes))
        if tensor.is_leaf:  # The hook must not outlive this pass.
            self._leaf_hooks.append(handle)

    def lose_gradient(self, _: None = None) -> None:
        self._give_up(
            "has an output whose gradient partly flows around the compiled code that calls it",
            "Compile the model and its loss as one function, or leave the module out with match=.",
        )

    def gradient(self, gradient: Tensor, nonzero: Tensor | None, passes: dict[int, int]) -> None:
        """Take an output's gradient. `passes` has each step's first backward pass through it.

        `nonzero` comes from compiled code in which zeros may stand for no gradient.
        """
        delivery = self._delivery
        if delivery.progress.closed:
            return
        # A module's graph is warmed up and captured through autograd.grad().
        is_preparing = delivery.capture.unannounced or not delivery.progress.measuring
        for_graph = self.graphed and is_preparing
        if not (for_graph or backward_accumulates(self._inventory.parameters)):
            return
        task = backward_id()
        if for_graph or passes.setdefault(delivery.progress.steps, task) == task:
            self._deliver("output_grad", gradient, nonzero)
        else:
            self._give_up(
                "has an output that several backward passes go through, each with a part of its "
                "gradient",
                "Add the losses up and call backward() once, or leave the module out with match=.",
            )

    def forget_pass(self) -> None:
        """Drop what the last microbatch has left behind, even if its forward pass raised."""
        self._inputs.clear()
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def close(self) -> None:
        self.forget_pass()
        del sites_by_token[self._number]

    def _is_hooked_already(self, tensor: Tensor) -> bool:
        """Whether this is a recomputed call that hands on a tensor from outside the checkpoint.

        Under reentrant checkpointing a leaf stands for that tensor.
        """
        if tensor.grad_fn is None:
            return in_backward()
        notes: Any = tensor.grad_fn.metadata
        key = "stepwatch", self.name, tensor.output_nr
        hooked, notes[key] = key in notes, True
        return hooked and in_backward()

    def _count_call(self) -> bool:
        """Return false for a call that checkpointing repeats, or that is an inline evaluation."""
        delivery = self._delivery
        progress = delivery.progress
        if in_backward() or delivery.evaluates_inline():
            return False
        if delivery.capture.active:
            self.captured |= delivery.admit_capture(self.name, graphed=self.graphed)
        elif progress.measuring:
            self.last_step = progress.steps
        else:
            delivery.note_call()
        delivery.entries[self.name] += 1
        return True

    def _wanted(self, source: str) -> list[Watch]:
        return self._delivery.wanted(self.listeners[source], self.graphed)

    def _deliver(self, source: str, tensor: Tensor, mask: Tensor | None = None) -> None:
        if listeners := self._delivery.wanted(self.listeners[source], self.graphed):
            self._delivery.deliver(listeners, self.name, self.graphed, tensor, mask)

    def _deliver_residual(self, output: Tensor, before: Tensor | None) -> None:
        listeners = self._wanted("residual")
        if before is not None and hasattr(before, "placements") != hasattr(output, "placements"):
            raise ValueError(
                f"{self.name} has no residual: only one of its input and output is a DTensor. "
                "Give its parallel style use_local_output=False, or match= the layer around it."
            )
        if before is not None and before.shape == output.shape:
            self._delivery.deliver(listeners, self.name, self.graphed, output, since=before)
        elif any(listener.strict for listener in listeners):
            raise ValueError(
                f"{self.name} has no residual: its output has shape {tuple(output.shape)}, and its "
                f"input {'is no float tensor' if before is None else tuple(before.shape)}. "
                "Narrow match= to modules that keep the shape."
            )

    def _give_up(self, cause: str, mend: str) -> None:
        for listener in self._wanted("output_grad"):
            listener.on_lost()
            self._delivery.warn(
                f"{self.name or 'The model'} {cause}. The keys of output_grad are left out of such "
                f"steps. {mend}",
                topic=cause,
            )
