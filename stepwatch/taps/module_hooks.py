"""The hooks on a watched module, which reach its site from eager and from compiled code."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from stepwatch.compat.autograd import in_func_transform, running_node
from stepwatch.compat.ops import compiled_only_inline, ordered_op, rebuilt
from stepwatch.compat.tensors import is_fake
from stepwatch.compat.trees import tensors_in
from stepwatch.taps import gradient_hooks
from stepwatch.taps.delivery import deliveries
from stepwatch.taps.site import Site, sites_by_token


def prepare_compiler() -> None:
    """Not done on import, since it loads the compiler."""
    torch.compiler.assume_constant_result(inside_transform)
    torch.compiler.allow_in_graph(_trace_gradient)


def inside_transform() -> bool:
    """Whether this is inside `vmap` or its kin, whose tensors must not get out."""
    inside = in_func_transform()
    if inside and deliveries and deliveries[-1].progress.measuring:
        deliveries[-1].warn(
            "Module calls and sw.observe() inside a torch.func transform, such as vmap or jacrev, "
            "cannot be watched. The statistics leave them out."
        )
    return inside


def _main_tensor(tree: Any) -> Tensor | None:
    """Return the first float tensor that is no scalar, such as a loss."""
    for tensor in (tree,) if isinstance(tree, Tensor) else tensors_in(tree):
        if tensor.ndim and (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
    return None


class ModuleHook:
    """In a copy of the model, such as a moving average or a saved one, it does nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHook, ()  # Saved models name this class.


class BeforeForward(ModuleHook):
    def __init__(self, site: Site, module: nn.Module) -> None:
        self.site = site
        try:
            self.keywords = tuple(inspect.signature(module.forward).parameters)
        except (TypeError, ValueError):  # A built-in function has no signature.
            self.keywords = ()

    @compiled_only_inline
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        site, tensor, compiling = self.site, None, is_compiling()
        if inside_transform() or not (compiling or site.is_needed()):
            return
        if site.listeners["input"] or site.listeners["residual"]:
            declared = [kwargs[name] for name in self.keywords if name in kwargs] if kwargs else []
            tensor = _main_tensor((args, declared, kwargs))
        if compiling:
            _tap(site.token, "enter", tensor)
        else:
            site.enter(tensor)


class AfterForward(ModuleHook):
    def __init__(self, site: Site) -> None:
        self.site = site

    @compiled_only_inline
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        site, compiling = self.site, is_compiling()
        if inside_transform() or not (compiling or site.is_needed()):
            return
        tensor = _main_tensor(output)
        if compiling:
            needed = site.listeners["output"] or site.listeners["residual"]
            _tap(site.token, "leave", tensor if needed else None)
        else:
            site.leave(tensor)
        if site.listeners["output_grad"] and tensor is not None and tensor.requires_grad:
            if compiling:
                _trace_gradient(tensor, site.token)
            else:
                site.watch_gradient(tensor)


@torch.fx.node.has_side_effect
def _trace_gradient(tensor: Tensor, token: Tensor) -> None:
    """Hook the tensor that autograd is traced on, so the tap lands in the backward graph."""

    def tap(gradient: Tensor) -> None:
        _tap(token, "gradient", gradient, gradient_hooks.nonzero_if_in_doubt(gradient))

    if not is_fake(tensor):  # A backend that runs the graph as it is.
        if site := sites_by_token.get(int(token)):
            site.watch_gradient(tensor)
    elif gradient_hooks.is_graph_input(tensor):
        # The graph sees only a part of its gradient, so hook it outside.
        _tap_op(tensor, "", [0], token, "watch_gradient", None, True)
    else:
        gradient_hooks.hook_gradient(tensor, tap, traced=True)
        gradient_hooks.hook_bypass(tensor, lambda: _tap(token, "lose_gradient", None))


def _tap(token: Tensor, event: str, tensor: Tensor | None, nonzero: Tensor | None = None) -> None:
    tensor = None if tensor is None else tensor.detach()
    _tap_op(tensor, "", [0], token, event, nonzero, torch.is_grad_enabled())


@ordered_op("tap")
def _tap_op(
    tensor: Tensor | None,
    layout: str,
    shape: list[int],
    token: Tensor,
    event: str,
    nonzero: Tensor | None,
    grad_enabled: bool,
) -> None:
    number: Any = token.tolist()  # Unlike int(), it does not go through the dispatcher.
    if (site := sites_by_token.get(number)) is None or not site.is_needed():
        return
    if tensor is not None and layout:
        tensor = rebuilt(tensor.detach(), layout, shape)
    if event == "gradient" and tensor is not None:
        # One node stands for one call of the compiled code.
        notes = running_node().metadata
        site.gradient(tensor, nonzero, notes.setdefault("stepwatch_passes", {}))
    else:
        with torch.set_grad_enabled(grad_enabled):
            getattr(site, event)(tensor)
