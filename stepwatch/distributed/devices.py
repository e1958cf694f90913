"""The hardware that a run uses."""

import torch
import torch.distributed as dist
from torch import nn


def main_device(model: nn.Module, given: torch.device | None) -> torch.device:
    """Return the device on which metrics are kept, and on which ranks exchange tensors."""
    # Offloaded weights wait on the meta device, where nothing can be kept.
    held = (each.device for each in model.parameters() if not each.is_meta)
    device = torch.device(given or next(held, "cpu"))
    if device.type == "cpu":
        return _accelerator_of_group() or torch.device("cpu")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _accelerator_of_group() -> torch.device | None:
    """Where weights that are offloaded to the CPU train, going by what the default group serves."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    on_cpu = backends.get("cpu")
    for kind, backend in backends.items():
        module = getattr(torch, kind, None)
        if backend == on_cpu or module is None or not module.is_available():
            continue
        # A group that serves the CPU too may belong to a job that never touches the accelerator.
        if on_cpu is None or module.is_initialized():
            return torch.device(kind, module.current_device())
    return None


def accelerator_of(device: torch.device) -> torch.device | None:
    """Return the device if it is an accelerator, whoever made it, or `None` for a CPU."""
    available = torch.accelerator.current_accelerator()
    return device if available is not None and device.type == available.type else None
