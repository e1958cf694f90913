"""Finds the first module in which a step's values became non-finite."""

from collections.abc import Iterable
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.compat.autograd import in_backward, next_node_number, node_number, nodes_behind
from stepwatch.compat.trees import tensors_in
from stepwatch.core.state import State
from stepwatch.distributed.gradient_source import stored_values
from stepwatch.metrics.kernels.freed import is_freed
from stepwatch.taps.gradient_hooks import unseen_by_training
from stepwatch.taps.module_hooks import ModuleHook

_OWNED = "stepwatch.locator"


class Event(IntEnum):
    """How a module met a non-finite value: it made one, or it was handed one."""

    OUTPUT = 0
    OUTPUT_FROM_INPUT = 1
    GRADIENT = 2
    INCOMING_GRADIENT = 3


class Locator:
    """Checks each module's outputs, and the gradients from each autograd node that it made.

    A node belongs to the innermost module that was running when it was made, so a square root
    between two children is their parent's. Compiled code is seen only from outside.

    Args:
        first: Gets the code of the step's first event. 0 stands for none.
    """

    def __init__(self, state: State, first: Tensor) -> None:
        self._progress, self._first = state.progress, first
        self._names = list(state.inventory.classes)
        self._seen = first.new_zeros(1 + len(Event) * len(self._names), dtype=torch.bool)
        # What also happens in healthy steps, such as a mask of -inf, explains nothing.
        self._harmless = self._seen.clone()
        codes = {name: 1 + len(Event) * index for index, name in enumerate(self._names)}
        hooked = set()
        for entry in state.inventory.modules:
            for module in entry.with_wrappers:
                if id(module) not in hooked and not isinstance(module, torch.jit.ScriptModule):
                    hooked.add(id(module))
                    probe = _Probe(self, codes[entry.name])
                    state.cleanup.enter_context(module.register_forward_pre_hook(probe))
                    state.cleanup.enter_context(module.register_forward_hook(probe))

    @property
    def watching(self) -> bool:
        return self._progress.microbatch is not None and self._progress.phase == "train"

    def decode(self, code: int) -> tuple[str, Event]:
        index, event = divmod(code - 1, len(Event))
        return self._names[index], Event(event)

    def end_step(self, healthy: Tensor) -> None:
        self._harmless.logical_or_(self._seen & healthy)
        self._seen.zero_()

    def any_non_finite(self, tensors: Iterable[Tensor]) -> Tensor:
        with unseen_by_training():
            found = torch.zeros_like(self._first, dtype=torch.bool)
            for tensor in tensors:
                finite = stored_values(tensor).isfinite().all()
                found = found | ~finite.to(found.device)
            return found

    def check(self, code: int, tree: Any, handed_on: Tensor | None = None) -> None:
        """Note an event if `tree` is non-finite. If `handed_on` is true, it is the next kind."""
        found = self.any_non_finite(_floats(tree))
        with unseen_by_training():
            self._seen[code].logical_or_(found)
            is_first = found & ~self._harmless[code] & (self._first == 0)
            self._first.add_(is_first * (code if handed_on is None else code + handed_on))


class _Probe(ModuleHook):
    """One module's hook, for both before and after its forward pass."""

    def __init__(self, locator: Locator, code: int) -> None:
        self._locator, self._code = locator, code
        self._entered: tuple[int, Tensor] | None = None

    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:
        if torch.compiler.is_compiling() or not self._locator.watching:
            return
        if output:
            self._leave(output)
        else:  # Later arguments are often masks.
            bad_input = self._locator.any_non_finite(_floats(args)[:1])
            self._entered = next_node_number(), bad_input

    def _leave(self, output: Any) -> None:
        if self._entered is None:
            return
        first_node, bad_input = self._entered
        check = self._locator.check
        if not in_backward():  # Activation checkpointing runs the module again.
            check(self._code + Event.OUTPUT, output, bad_input)
        ends = [tensor.grad_fn for tensor in _floats(output)]
        for node in nodes_behind(*ends, short_of=partial(_is_older, first_node)):
            if _OWNED not in node.metadata:
                node.metadata[_OWNED] = True
                node.register_hook(lambda made, _: check(self._code + Event.GRADIENT, made))
                if node in ends:
                    node.register_prehook(partial(check, self._code + Event.INCOMING_GRADIENT))


def _is_older(first: int, node: Any) -> bool:
    return hasattr(node, "variable") or node_number(node) < first


def _floats(tree: Any) -> list[Tensor]:
    floats = (t for t in tensors_in(tree) if t.is_floating_point() or t.is_complex())
    # isfinite() has no kernel for nested tensors, nor for most 8-bit floats.
    return [t for t in floats if not t.is_nested and t.itemsize > 1 and not is_freed(t)]
