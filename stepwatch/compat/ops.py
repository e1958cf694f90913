"""The compiler's insides, and operators through which compiled code calls back into Python."""

import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from stepwatch.compat.tensors import count_dispatch_modes, no_dispatch_modes
from stepwatch.compat.trees import local

Function = TypeVar("Function", bound=Callable[..., Any])

COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")

not_compiled = torch._disable_dynamo  # Unlike the public one, it loads the compiler only on a call.
_meshes: dict[str, Any] = {}


def compiled_code() -> list[Any]:
    from torch._dynamo.convert_frame import output_codes

    return [code for reference in output_codes.seen if (code := reference()) is not None]


def compiler_config() -> Any:
    return torch._dynamo.config


def ordered_op(name: str) -> Callable[[Callable[..., None]], Any]:
    """Make an operator that the compiler neither drops, reorders, repeats, captures nor enters."""

    def register(function: Callable[..., None]) -> Any:
        op = torch.library.custom_op(
            f"stepwatch::{name}", function, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
        )
        overload = getattr(torch.ops.stepwatch, name).default

        @compiled_only_inline
        def directly(*args: Any) -> None:
            """The dispatcher takes far longer than an idle function, and only modes need it."""
            (overload if count_dispatch_modes() else function)(*args)

        overload.directly = directly
        _register_effectful_op(overload, _EffectType.ORDERED)
        # Or torch 2.8 takes it for dead code, with the sink that ends the chain of effects.
        for target in (overload, torch.ops.prims._sink_tokens.default):
            torch.fx.node.has_side_effect(target)

        @op.register_fake
        def trace(*args: Any) -> None:
            # Inductor is slow to import. If it is in use, it is loaded by the last tracing.
            if inductor := sys.modules.get("torch._inductor.lowering"):
                inductor.lowerings[overload] = partial(_lower_outside_cuda_graphs, overload)
                if torch.__version__ < "2.11":
                    _forbid_cuda_graphs(inductor.V.graph, overload)

        return op

    return register


def _lower_outside_cuda_graphs(overload: Any, *args: Any) -> None:
    """Inductor looks for the tag on a node's target, which here is the wrapper that orders it."""
    from torch._inductor import config, ir
    from torch._inductor.virtualized import V

    ir.FallbackKernel.create(overload, *args)
    kernel: Any = V.graph.operations[-1]
    kernel.fx_node = torch.fx.Graph().call_function(overload)
    name = kernel.python_kernel_name  # An earlier release may get this code from a cache.
    kernel.python_kernel_name = f"getattr(_op := {name}, 'directly', _op)"
    if not config.graph_partition:  # It can then capture only all of a graph, or nothing.
        V.graph.disable_cudagraphs_reason = f"{overload} runs Python, and graph_partition is off"


def _forbid_cuda_graphs(graph: Any, overload: Any) -> None:
    """An older Inductor skips our lowering, and would capture the operator. It traces it, too."""
    if hasattr(graph, "disable_cudagraphs_reason"):
        graph.disable_cudagraphs_reason = (
            f"{overload} runs Python, and leaving that out of a CUDA graph needs torch 2.11"
        )


def compiled_only_inline(function: Function, callees: Any = _FrameAction.SKIP) -> Function:
    """Compile a function as part of a compiled caller, and never as a frame of its own.

    One hook serves all modules, so as a frame it would soon reach the limit on recompilations.
    """
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, callees))
    return function


def never_a_frame(function: Function) -> Function:
    """Like `compiled_only_inline`, but what the function calls is compiled as it was before."""
    return compiled_only_inline(function, _FrameAction.DEFAULT)


def accept_dtensors(name: str) -> None:
    """Let an operator whose first arguments are `(tensor, layout, shape)` take a DTensor.

    It is taken apart below the tracing of Python, where a gradient's placements are known too.
    """
    if dtensors := sys.modules.get("torch.distributed.tensor"):
        handlers = dtensors.DTensor._op_dispatcher._custom_op_handlers
        handlers[getattr(torch.ops.stepwatch, name).default] = _call_with_local_part


def _call_with_local_part(op: Any, args: Any, kwargs: Any) -> None:
    tensor, layout, shape, *others = args
    if hasattr(tensor, "device_mesh"):
        mesh = tensor.device_mesh
        # Text that means the same in another process, which may get this code from a cache.
        with no_dispatch_modes():  # In torch 2.8, a mesh reads a real tensor for its text.
            key = f"{mesh!r} {[group.group_name for group in mesh.get_all_groups()]}"
        _meshes[key] = mesh
        layout, shape = pickle.dumps((key, tensor.placements)).hex(), list(tensor.shape)
    op(local(tensor), layout, shape, *(local(each) for each in others), **kwargs)


def rebuilt(tensor: Tensor, layout: str, shape: list[int]) -> Tensor:
    """Return the DTensor that such an operator was given a part of, or else the plain tensor."""
    if not layout:
        return tensor
    from torch.distributed.tensor import DTensor

    key, placements = pickle.loads(bytes.fromhex(layout))
    stride = torch.empty(shape, device="meta").stride()
    mesh, size = _meshes[key], torch.Size(shape)
    return DTensor.from_local(tensor, mesh, placements, shape=size, stride=stride)
