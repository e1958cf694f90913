"""Hands an `AutoUnit`'s loss to the run, with what the unit divides it by."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.patches import wrap_method
from stepwatch.integrations.host import Host

_NORMALIZE = "_normalize_loss_for_gradient_accumulation"  # Of newer versions, for subclasses.


def weigh_losses(cleanup: ExitStack, host: Host, unit: Any) -> None:
    """Until `cleanup` closes, have the run weigh what `compute_loss` returns."""
    normalizes = hasattr(unit, _NORMALIZE)
    awaited: list[Tensor] = []  # The divisor of a weighted loss. Its backward pass reads it.

    def compute_loss(compute: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        loss, outputs = compute(*args, **kw)
        awaited.clear()
        if host.state and host.state.phase != "train":
            host.supply(outputs, loss)
        elif loss.requires_grad:
            host.supply(outputs)
            divisor = unit.gradient_accumulation_steps
            if normalizes:
                dtype = torch.promote_types(loss.dtype, torch.float32)
                divisor = torch.full((), divisor, dtype=dtype, device=loss.device)
            given, loss = loss, host.weigh(loss, divisor)
            if normalizes and loss is not given:
                awaited.append(divisor)
        return loss, outputs

    def normalize(divide: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
        if not awaited:
            return divide(loss)
        divided = divide(loss.clone())  # It may work in place.
        (factor,) = torch.autograd.grad(divided, loss, retain_graph=True)
        awaited.pop().copy_(factor.reciprocal())
        return divided

    wrap_method(cleanup, unit, "compute_loss", compute_loss)
    if normalizes:
        wrap_method(cleanup, unit, _NORMALIZE, normalize)
