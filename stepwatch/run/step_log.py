"""`sw.log`, by which a step function adds to its step's row."""

from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.autograd import in_backward
from stepwatch.compat.ops import ordered_op
from stepwatch.compat.trees import whole
from stepwatch.core.progress import Activity
from stepwatch.loss import misuse
from stepwatch.run.active import runs
from stepwatch.run.reports.pending_row import check_key, loader_suffix


def log(key: str, value: Tensor | float, weight: Tensor | float = 1) -> None:
    """Record the weighted mean of `value` over the step (in evaluation, the epoch) and all ranks.

    It is `state.log` for a step function, and works in compiled and captured code. A tensor with
    several elements gives that many values, and may have a weight for each, such as a mask. A value
    with a weight of 0 is left out, even if it is NaN. Outside a run it does nothing.

    Args:
        key: The row's key, used as it is. It must not be a callback's.
        value: A number, or a tensor of values.
        weight: How much it counts in the mean, such as a number of tokens.

    Examples:
        >>> losses, is_code = torch.tensor([2.0, 3.0]), torch.tensor([True, False])
        >>> log("train/loss/code", losses, weight=is_code)
    """
    if torch.compiler.is_compiling():
        numbers = not isinstance(value, Tensor), not isinstance(weight, Tensor)
        _log_op(_as_tensor(value), _as_tensor(weight), key, *numbers)
    else:
        _hand_over("log", key, value, weight)


def _as_tensor(given: Tensor | float) -> Tensor:
    if isinstance(given, Tensor):
        return whole(given.detach())
    # A sum, unlike torch.full, does not make the compiler specialize on the number.
    return torch.zeros((), dtype=torch.float64, device="cpu") + given


@ordered_op("log")
def _log_op(value: Tensor, weight: Tensor, key: str, plain_value: bool, plain_weight: bool) -> None:
    given = float(value) if plain_value else value, float(weight) if plain_weight else weight
    _hand_over("record", key, *given)  # It may be the first sign of a compiled forward pass.


def _hand_over(activity: Activity, key: str, value: Any, weight: Any) -> None:
    # In a backward pass, activation checkpointing repeats the call.
    if runs and not in_backward():
        shield = runs[-1].settings.shield
        (_add if shield is None else shield.contain(_add))(runs[-1], activity, key, value, weight)


def _add(run: Any, activity: Activity, key: str, value: Any, weight: Any) -> None:
    check_key(key, "sw.log")
    if run.capture.unannounced:
        raise RuntimeError(misuse.UNANNOUNCED_CAPTURE)
    run.progress.tell(activity)
    run.end_abandoned(training_too=False)
    progress = run.progress
    if progress.passes and progress.phase != "train":
        if progress.passes[-1].repeating:
            return
        row = run.rows.passes[-1]
    elif progress.passes and progress.microbatches:
        row = run.rows.step
    else:
        row = run.rows.between_steps()
    key += loader_suffix(key, run.state.loader)
    run.callbacks.reserve(key, None)
    row.add(key, value, weight, caller="sw.log")
