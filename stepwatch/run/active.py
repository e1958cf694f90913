"""The run in progress, for the functions that user code calls without a handle to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.compat.autograd import in_backward
from stepwatch.compat.modules import unwrap_optimizer
from stepwatch.compat.ops import not_compiled, ordered_op, rebuilt
from stepwatch.compat.trees import detached

runs: list[Any] = []  # Not thread-local: backward passes run on threads of their own.


class _Recorded:
    """Where `record` leaves its values. Compiled code writes `outputs` when its graph has run."""

    outputs: Any = None
    outputs_coming = False  # Whether the graph that is running will write them.
    loss: Tensor | float | None = None
    losses = 1  # How many `loss` is the mean of.


recorded = _Recorded()


def record(*, outputs: Any = None, loss: Tensor | float | None = None) -> None:
    """Supply this microbatch's `state.outputs`, or the mean loss if it is not a `weighted_loss`.

    Call it before `gradients_ready` and the optimizer's step. Several losses for one microbatch
    are averaged. Outside a run it does nothing.

    Args:
        outputs: What callbacks get as `state.outputs`, detached.
        loss: The microbatch's mean loss, not divided for accumulation.

    Examples:
        >>> record(outputs={"logits": torch.zeros(4, 10)}, loss=torch.tensor(2.3))
    """
    outputs, loss = detached(outputs), detached(loss)
    has_outputs = outputs is not None
    if not torch.compiler.is_compiling():
        if not _admit(loss, has_outputs):
            return
    elif isinstance(loss, Tensor):
        _record_op(loss, "", [0], "tensor", has_outputs)
    else:
        # A sum, unlike torch.full, does not make the compiler specialize on the number.
        number = torch.zeros((), dtype=torch.float64, device="cpu") + (0 if loss is None else loss)
        _record_op(number, "", [0], "none" if loss is None else "number", has_outputs)
    if has_outputs:
        recorded.outputs, recorded.outputs_coming = outputs, False


def _admit(loss: Tensor | float | None, has_outputs: bool) -> bool:
    """Return whether a call of `record` belongs to a microbatch, and if so take its loss."""
    recomputed = in_backward()
    repeats = has_outputs and (recorded.outputs_coming or recorded.outputs is not None)
    if recomputed or not (runs and runs[-1].results.admit_record(repeats_outputs=repeats)):
        return False
    recorded.outputs_coming |= has_outputs
    if loss is not None:
        if recorded.loss is not None:
            recorded.losses += 1
            loss = recorded.loss + (loss - recorded.loss) / recorded.losses
        recorded.loss = loss
    return True


@ordered_op("record")
def _record_op(loss: Tensor, layout: str, shape: list[int], kind: str, has_outputs: bool) -> None:
    if kind == "tensor":  # A copy, since compiled code uses the memory again.
        _admit(rebuilt(loss.clone(), layout, shape), has_outputs)
    else:
        _admit(float(loss) if kind == "number" else None, has_outputs)


def take_recorded() -> tuple[Any, Tensor | float | None]:
    taken = recorded.outputs, recorded.loss
    recorded.outputs, recorded.loss, recorded.losses = None, None, 1
    recorded.outputs_coming = False
    return taken


@not_compiled
def gradients_ready(optimizer: Optimizer | Sequence[Optimizer] | None = None) -> None:
    """Mark the point at which an update's gradients are complete: before clipping and the step.

    It is for code that reads or changes gradients by hand, since torch's own clipping is found
    without it. The gradients of a `weighted_loss` get their final scale here, and callbacks see
    them. Outside a run it does nothing.

    Args:
        optimizer: Where optimizers take turns, the one or all those that are about to step. By
            default that is worked out from the backward passes and the earlier turns.

    Examples:
        >>> def finish_step(model, optimizer):
        ...     gradients_ready()
        ...     model.weight.grad.clamp_(-1, 1)
        ...     optimizer.step()
    """
    if not runs:
        return
    named: list[Optimizer] = []
    if optimizer is not None:
        given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        named += map(unwrap_optimizer, given)
    for each in named:
        if each not in runs[-1].progress.optimizers:
            raise ValueError(
                f"sw.gradients_ready() takes optimizers of the run, and this {type(each).__name__} "
                "is none of them."
            )
    ready, shield = runs[-1].gradients_ready, runs[-1].settings.shield
    (shield.contain(ready) if shield else ready)(named)
