"""What autograd knows of a tensor, and of the backward pass that is running."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge

from stepwatch.compat.ops import compiled_only_inline

BACKWARD_ENTRY = "_engine_run_backward"  # The function of `torch.autograd` that starts a pass.

backward_id = _C._current_graph_task_id  # It is -1 outside a backward pass.
queue_after_backward = torch.autograd.Variable._execution_engine.queue_callback
running_node: Callable[[], Any] = _C._current_autograd_node
next_node_number = torch.autograd._get_sequence_nr
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
node_class: Callable[[type[torch.autograd.Function]], type] = attrgetter("_backward_cls")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
is_forward_grad_enabled = _C._is_fwd_grad_enabled
set_grad_enabled = _C._set_grad_enabled  # The public one makes an object at each call.
in_func_transform = _C._are_functorch_transforms_active


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return its `apply` without the half that is in Python, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def in_backward() -> bool:
    return backward_id() != -1


def in_dual_level() -> bool:
    """Whether tensors may have forward gradients, which `no_grad` does not keep from spreading."""
    return forward_ad._current_level >= 0


@compiled_only_inline
def begins_accumulation(keywords: Mapping[str, Any]) -> bool:
    """Whether a call of `BACKWARD_ENTRY` is a `backward()` that is inside no other pass."""
    return bool(keywords.get("accumulate_grad")) and not in_backward()


@compiled_only_inline
def version_of(tensor: Tensor) -> int:
    return tensor._version


@compiled_only_inline
def versions_of(tensors: Iterable[Tensor | None]) -> list[int]:
    """With -1 for `None`."""
    return [-1 if tensor is None else tensor._version for tensor in tensors]


def nodes_behind(*roots: Any, short_of: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Walk an autograd graph back from `roots`, nearest first."""
    nodes, seen = list(roots), {None}
    for node in nodes:
        if node not in seen and not short_of(node):
            seen.add(node)
            yield node
            nodes += [earlier for earlier, _ in node.next_functions]


def backward_accumulates(parameters: Iterable[Tensor]) -> bool:
    """Tell `backward()` from `autograd.grad()`, which leaves `.grad` alone."""
    if torch.autograd._is_checkpoint_valid():  # A backward pass with no `inputs`.
        return True
    try:
        # Compiled code asks from an operator, which runs below autograd.
        with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False):
            nodes = (get_gradient_edge(p).node for p in parameters if p.requires_grad)
            return any(map(_C._will_engine_execute_node, nodes))
    except RuntimeError:  # It is refused for the inputs of autograd.grad().
        return False
