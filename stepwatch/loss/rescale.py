"""Multiplying all gradients by one factor, in place."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from stepwatch.compat.tensors import foreach_mul_, group_by_device_and_dtype, uncoalesced_values
from stepwatch.compat.trees import local


def stored_values(gradient: Tensor) -> Tensor:
    """Return the dense, local tensor in which a gradient's values are stored."""
    gradient = local(gradient)
    if gradient.layout is not torch.strided:
        return uncoalesced_values(gradient) if gradient.is_sparse else gradient.values()
    return gradient.detach() if gradient.requires_grad else gradient


def multiply_gradients(parameters: Sequence[Tensor], factor: Tensor) -> bool:
    """Return whether there was any gradient."""
    stored = [stored_values(grad) for p in parameters if (grad := p.grad) is not None]
    if not stored:
        return False
    if shared := _overlapping(stored):
        # Autograd gives the terms of a sum one buffer, which must not be multiplied for each.
        owners = [parameter for parameter in parameters if parameter.grad is not None]
        for position in shared:
            owners[position].grad = copy = cast(Tensor, owners[position].grad).clone()
            stored[position] = stored_values(copy)
    alike = group_by_device_and_dtype([[*stored]], False)
    for (device, dtype), ((gradients,), _) in alike.items():
        wide = factor.to(device, torch.promote_types(dtype.to_real(), torch.float32))
        if dtype.itemsize >= 4 or device.type == "cpu":
            foreach_mul_(gradients, wide)
        else:  # On an accelerator a 0-dim factor would first be rounded to half precision.
            for gradient in gradients:
                torch.atleast_1d(gradient).mul_(wide.view(1))
    return True


def _overlapping(tensors: list[Tensor]) -> list[int]:
    """Return the positions of the tensors that begin inside another one."""
    starts, positions, end = list(map(Tensor.data_ptr, tensors)), [], 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if (start := starts[position]) < end:
            positions.append(position)
        elif start:  # An empty tensor has no address.
            end = start + tensors[position].nbytes
    return positions
