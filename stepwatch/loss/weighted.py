"""`weighted_loss`, and the nodes that it leaves in the autograd graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.autograd import (
    in_func_transform,
    is_forward_grad_enabled,
    node_class,
    nodes_behind,
    quick_apply,
)
from stepwatch.compat.ops import compiled_only_inline, ordered_op
from stepwatch.compat.tensors import NUMBER
from stepwatch.loss.call import Call, quotient, scalar

PLAIN_NUMBER = (int, float)  # The only ones that the compiler knows.

# The scaler of each run in progress. Not thread-local: backward passes have threads of their own.
scalers: list[Any] = []


def weighted_loss(total: Tensor, weight: Tensor | float = 1) -> Tensor:
    """Return `total / weight`, or 0 for a weight of 0, as a loss that accumulates exactly.

    With `MicrobatchLoss` in the run, a step's gradient is that of `sum(total) / sum(weight)` over
    all its microbatches and ranks. Do not divide the result by the number of microbatches.

    Args:
        total: The sum of the microbatch's losses, as from `reduction="sum"`.
        weight: How much went into that sum, such as the number of unmasked tokens.

    Examples:
        >>> weighted_loss(torch.tensor(6.0), 4)
        tensor(1.5000)
    """
    total, weight = _checked(total, weight)
    if torch.compiler.is_compiling():
        tracked = torch.is_grad_enabled() and total.requires_grad
        weight = _as_tensor(weight, total)
        _note_call(total.detach(), weight, tracked)
        return _CompiledMark.apply(total, weight) if tracked else quotient(total, weight)
    if not scalers:
        return quotient(total, _as_tensor(weight, total))
    scaler = scalers[-1]
    call = Call(scaler.ledger, total, weight)
    result = (_Mark.apply if in_func_transform() else _apply_mark)(total, call, scaler)
    # The first pass of reentrant checkpointing has no graph, but unlike no_grad it gets one later.
    in_checkpoint = not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
    scaler.note(call, tracked=result.requires_grad, hidden=in_checkpoint)
    return result


def _checked(total: Any, weight: Any) -> tuple[Tensor, Tensor | float]:
    if not isinstance(total, Tensor):
        raise TypeError(f"weighted_loss: total must be a tensor, not a {type(total).__name__}.")
    total = scalar(total, "weighted_loss: total", 'Sum it, or use reduction="sum".')
    if isinstance(weight, Tensor):
        if weight.requires_grad:
            raise ValueError(
                "weighted_loss: weight must not need a gradient. Pass weight.detach()."
            )
        return total, scalar(weight, "weighted_loss: weight", "Pass its sum, such as mask.sum().")
    if not isinstance(weight, PLAIN_NUMBER):
        if not isinstance(weight, NUMBER):
            kind = type(weight).__name__
            raise TypeError(f"weighted_loss: weight must be a number or a tensor, not a {kind}.")
        weight = float(weight)
    if not weight >= 0:
        raise ValueError(f"weighted_loss: weight must be 0 or more, not {weight}. Pass a count.")
    return total, weight


def _as_tensor(weight: Tensor | float, total: Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    dtype = torch.float32 if total.is_mps else torch.float64
    # A sum, unlike torch.full, does not make the compiler specialize on the number.
    return torch.zeros((), dtype=dtype, device=total.device) + weight


class _Mark(torch.autograd.Function):
    """Tells the run when a backward pass goes through a call, and lets it scale the gradient."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, call: Call, scaler: Any) -> Tensor:
        ctx.call, ctx.scaler = call, scaler
        return call.result()

    @staticmethod
    @compiled_only_inline
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.scaler.through_call(ctx.call, gradient), None, None


_apply_mark, _MarkNode = quick_apply(_Mark), node_class(_Mark)


def calls_behind(loss: Tensor) -> Iterator[Call]:
    """Find the calls that a backward pass from `loss` would go through, nearest first."""
    return (node.call for node in nodes_behind(loss.grad_fn) if is_call(node))


def is_call(node: Any) -> bool:
    return isinstance(node, _MarkNode)


# Compiled code reaches the run through operators, which run Python each time and guard on nothing.


@ordered_op("note_call")
def _note_call(total: Tensor, weight: Tensor, tracked: bool) -> None:
    if scalers:
        call = Call(scalers[-1].ledger, total, weight, compiled=True)
        scalers[-1].note(call, tracked=False, hidden=tracked)


@torch.library.custom_op(
    "stepwatch::through_call", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _through_call(gradient: Tensor, total: Tensor, weight: Tensor) -> Tensor:
    if not scalers:
        return quotient(gradient, weight).to(total.dtype)
    call = Call(scalers[-1].ledger, total, weight, compiled=True)
    scaled = scalers[-1].through_call(call, gradient)
    if call.counted:
        scalers[-1].outside_terms.see_compiled_call(call, total.dtype, gradient)
    return scaled.to(total.dtype)


_through_call.register_fake(lambda gradient, total, weight: torch.empty_like(total))


class _CompiledMark(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(total, weight)
        return quotient(total, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _through_call(gradient, *ctx.saved_tensors), None
