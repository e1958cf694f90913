"""One watched module: what its calls and their gradients show to the listeners."""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwatch.core.schedule import Schedule
from stepwatch.loss.scaler import in_backward
from stepwatch.metrics.accumulator import widen
from stepwatch.taps.gradient_hooks import hook_gradient, unseen_by_training

if TYPE_CHECKING:
    from stepwatch.run.run import Run

sites_by_token: "weakref.WeakValueDictionary[int, Site]" = weakref.WeakValueDictionary()
_site_numbers = itertools.count()

MODULE_SOURCES = ("input", "output", "residual", "output_grad")


class Listener(NamedTuple):
    """`receive` gets the detached tensor, its mask, and the name of the module that it is from."""

    schedule: Schedule
    receive: Callable[[Tensor, Tensor | None, str], None]
    strict: bool = True  # Whether a residual between unequal shapes is an error, or left out.
    give_up: Callable[[], None] = lambda: None  # Called when the step's values would be wrong.


class Site:
    """One watched module.

    Attributes:
        tracked: Whether `observe` needs to know when the forward pass is inside it.
        graphed: Whether the host may capture it, so that its work is launched in every step.
        captured: Whether a graph holds that work.
        last_step: How many steps were finished when a training microbatch last entered it.
        entries: How many forward passes have entered it.
        token: Names it to an operator. As a tensor it lets equal blocks share compiled code.
    """

    def __init__(self, run: "Run", name: str) -> None:
        self._run, self.name = run, name
        self.listeners: dict[str, list[Listener]] = {source: [] for source in MODULE_SOURCES}
        self.tracked = self.captured = False
        self.graphed = run.taps.host_may_capture(name)
        self.last_step: int | None = None
        self.entries = 0
        self._leaf_hooks: list[RemovableHandle] = []
        self._inputs: dict[int, list[Tensor | None]] = defaultdict(list)  # By thread.
        number = next(_site_numbers)
        sites_by_token[number] = self
        self.token = torch.tensor(number, device="cpu")

    def enter(self, tensor: Tensor | None) -> None:
        taps = self._run.taps
        if in_backward() or taps.evaluates_inline():  # Checkpointing runs the module again.
            return
        if self._run.capture.active:
            self.captured |= taps.admit_capture(self.name, graphed=self.graphed)
        elif taps.measuring:
            self.last_step = self._run.step
        else:
            taps.note_call()
        self.entries += 1
        if self.tracked:
            taps.entered.append(self.name)
        if tensor is not None:
            self._deliver(self.listeners["input"], tensor)
        if self._wanted("residual"):
            with unseen_by_training():  # A copy, since the module may work in place.
                copy = None if tensor is None else tensor.detach().clone()
            self._inputs[threading.get_ident()].append(copy)

    def leave(self, tensor: Tensor | None) -> None:
        taps = self._run.taps
        if in_backward() or taps.evaluates_inline():
            return
        if self.tracked and self.name in taps.entered:
            del taps.entered[taps.entered.index(self.name) :]
        inputs = self._inputs.get(threading.get_ident())
        before = inputs.pop() if inputs else None
        if tensor is None:
            return
        self._deliver(self.listeners["output"], tensor)
        listeners = self._wanted("residual")
        if before is not None and hasattr(before, "placements") != hasattr(tensor, "placements"):
            raise ValueError(
                f"{self.name} has no residual: only one of its input and output is a DTensor. "
                "Give its parallel style use_local_output=False, or match= the layer around it."
            )
        if before is not None and before.shape == tensor.shape:
            with unseen_by_training():
                residual = widen(tensor) - widen(before)
            self._deliver(listeners, residual)
        elif any(listener.strict for listener in listeners):
            raise ValueError(
                f"{self.name} has no residual: its output has shape {tuple(tensor.shape)}, and its "
                f"input {'is no float tensor' if before is None else tuple(before.shape)}. "
                "Narrow match= to modules that keep the shape."
            )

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
        run = self._run
        if run.closed:
            return
        # A module's graph is warmed up and captured through autograd.grad().
        for_graph = self.graphed and (run.capture.unannounced or not run.taps.measuring)
        if not (for_graph or run.gradients.backward_accumulates()):
            return
        task = torch._C._current_graph_task_id()
        if for_graph or passes.setdefault(run.step, task) == task:
            self._deliver(self.listeners["output_grad"], gradient, nonzero)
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

    def _wanted(self, source: str) -> list[Listener]:
        return self._run.taps.wanted(self.listeners[source], graphed=self.graphed)

    def _deliver(
        self, listeners: list[Listener], tensor: Tensor, mask: Tensor | None = None
    ) -> None:
        self._run.taps.deliver(listeners, tensor, mask, self.name, graphed=self.graphed)

    def _give_up(self, cause: str, mend: str) -> None:
        for listener in self._wanted("output_grad"):
            listener.give_up()
            self._run.warn_once(
                f"{self.name or 'The model'} {cause}. The keys of output_grad are left out of such "
                f"steps. {mend}",
                topic=cause,
            )


class _Inert:
    """What a hook becomes in a copy of the model. Saved models name it, so it must stay here."""

    def __call__(self, *args: Any) -> None:
        return None
