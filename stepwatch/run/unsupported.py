"""Set-ups in which the gradient cannot be made exact, which are refused by name."""

from typing import Any

import torch

DEEPSPEED = (
    "stepwatch does not support DeepSpeed: it scales, partitions and clips gradients in its own "
    "engine, where they can be neither corrected nor measured. Use DDP or FSDP."
)


def refuse_unsupported(optimizer: Any) -> None:
    kind = type(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise RuntimeError(
            "stepwatch does not support LBFGS: it evaluates the loss many times in one step, so "
            "the step has no one gradient to weigh or measure. Use another optimizer."
        )
    if kind.__module__.startswith(("deepspeed", "accelerate.utils.deepspeed")):
        raise RuntimeError(DEEPSPEED)
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {kind.__name__}.")
