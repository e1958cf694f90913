"""Hooks that see the gradient of a tensor, and leave the tensor and its aliases as they are."""

import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.hooks import RemovableHandle

from stepwatch.compat.autograd import base_of, set_grad_enabled, version_of
from stepwatch.compat.ops import compiled_only_inline
from stepwatch.compat.tensors import count_dispatch_modes, outside_selective_checkpoint
from stepwatch.compat.trees import local, tensors_in


class unseen_by_training:
    """Keeps our operations out of autograd, and out of what selective checkpointing replays."""

    def __enter__(self) -> None:
        self._tracking = torch.is_grad_enabled()
        set_grad_enabled(False)
        self._outside = outside_selective_checkpoint() if count_dispatch_modes() else None
        if self._outside is not None:
            self._outside.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._outside is not None:
            self._outside.__exit__(*error)
        set_grad_enabled(self._tracking)


def hook_gradient(
    tensor: Tensor, receive: Callable[[Tensor], None], *, traced: bool = False
) -> RemovableHandle:
    """Hand `receive` the gradient of the value that `tensor` has now."""
    base, version = base_of(tensor), version_of(tensor)
    counter: Tensor | None = None

    @compiled_only_inline
    def changed() -> bool:
        return counter is not None and version_of(counter) != version

    @compiled_only_inline
    def directly(gradient: Tensor | None) -> None:
        if gradient is not None and not changed():
            receive(gradient)

    plain = not hasattr(base, "placements") if traced else type(base) is Tensor
    if base is not None and plain and not (base.is_leaf or base.is_nested or base.is_complex()):
        # Once a view is changed in place, as when ReLU(inplace=True) follows a Linear, its hook
        # sees only the uses that came before. The whole gradient is then in that of the base.
        counter = tensor if traced else _version_counter(tensor)
        layout = base.shape, base.stride()
        window = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

        @compiled_only_inline
        def through_base(gradient: Tensor | None) -> None:
            if gradient is not None and changed():
                receive(gradient.new_empty_strided(*layout).copy_(gradient).as_strided(*window))

        base.register_hook(through_base)
    return tensor.register_hook(directly)


def _version_counter(tensor: Tensor) -> Tensor:
    """Return a tensor that shares the version of this one, and keeps no memory alive."""
    with unseen_by_training():
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)
    return counter


def is_graph_input(traced: Tensor) -> bool:
    """The compiler gives an input that is no leaf a node which cannot be run."""
    return traced.grad_fn is None or traced.grad_fn.name() == "torch::autograd::Error"


def nonzero_if_in_doubt(traced: Tensor) -> Tensor | None:
    """Return whether this rank's part of a gradient is nonzero, if zeros may stand for none.

    A compiled backward pass gets zeros for the outputs that the loss did not use. At least one
    output was used, so a gradient that all of them lead to is real.
    """
    if get_proxy_mode() is None:
        return None
    nonzero = local(traced).any()
    unreached = set(filter(_is_tangent, _last_node().graph.find_nodes(op="placeholder")))
    waiting, seen = [_last_node()], set[Node]()
    while waiting and unreached:
        earlier = set(waiting.pop().all_input_nodes) - seen
        seen |= earlier
        unreached -= earlier
        waiting += earlier
    return nonzero if unreached else None


def hook_bypass(view: Tensor, bypassed: Callable[[], None]) -> None:
    """Call `bypassed` if a traced view's base is an output of the graph, or an input to it.

    The compiler then makes returned views again outside the graph, where our hook is not.
    """
    version = version_of(view)

    def check(gradient: Tensor | None) -> None:
        if gradient is None or version_of(view) != version or get_proxy_mode() is None:
            return
        gradient.any()  # Only to find the gradient's node.
        terms = _last_node().all_input_nodes
        for term in terms:
            if term.target is torch.ops.aten.add.Tensor:
                terms += term.all_input_nodes
        if any(map(_is_tangent, terms)):
            bypassed()

    if (base := base_of(view)) is None or hasattr(view, "placements"):
        return
    if not is_graph_input(base):
        base.register_hook(check)
    elif _argument_is_returned():
        bypassed()


def _argument_is_returned() -> bool:
    """Whether the forward graph returns the view that the running call got, or a view of that."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((f for f in frames if f.f_code is Interpreter.run_node.__code__), None)
    views = [] if caller is None else caller.f_locals["n"].all_input_nodes[:1]
    bases = {base for view in views for base in _bases(view)}
    for view in views:
        if any(user.op == "output" for user in view.users):
            return True
        views += [user for user in view.users if bases & _bases(user)]
    return False


def _bases(node: Node) -> set[int]:
    return {id(base_of(tensor)) for tensor in tensors_in(node.meta.get("example_value"))}


def _last_node() -> Node:
    mode = get_proxy_mode()
    assert mode is not None
    return next(iter(reversed(mode.tracer.graph.nodes)))


def _is_tangent(node: Node) -> bool:
    """Whether this is the gradient of one of the forward graph's outputs."""
    return node.op == "placeholder" and re.fullmatch(r"tangents_\d+", node.name) is not None
