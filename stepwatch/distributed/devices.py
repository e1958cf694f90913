"""The hardware that a run uses."""

import torch

from stepwatch.run.setup import Setup


def accelerator_of(setup: Setup) -> torch.device | None:
    """Return the accelerator that the training runs on, whoever made it, or `None` on a CPU."""
    device, available = setup.main_device(), torch.accelerator.current_accelerator()
    return device if available is not None and device.type == available.type else None
