"""The hardware that a run uses."""

import torch
import torch.distributed as dist
from torch import nn


def main_device(model: nn.Module, given: torch.device | None) -> torch.device:
    """Return the device on which metrics are kept, and on which ranks exchange tensors."""
    first = next(model.parameters(), None)
    device = torch.device(given or (first.device if first is not None else "cpu"))
    offloaded = device.type == "cpu" and dist.is_initialized() and dist.get_backend() == "nccl"
    if offloaded or (device.type == "cuda" and device.index is None):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


def accelerator_of(device: torch.device) -> torch.device | None:
    """Return the device if it is an accelerator, whoever made it, or `None` for a CPU."""
    available = torch.accelerator.current_accelerator()
    return device if available is not None and device.type == available.type else None
