"""Multiplying tensors in place with torch's operations, which sets the bits for every kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepwatch.compat.tensors import foreach_mul_, group_by_device_and_dtype, uncoalesced_values


@torch.no_grad()
def multiply(tensors: Sequence[Tensor], scale: Tensor) -> None:
    """Multiply by a float64 scalar, in float32 or wider, and round once to each tensor's dtype."""
    stored = [tensor if tensor.layout is torch.strided else _values(tensor) for tensor in tensors]
    for (device, dtype), ((alike,), _) in group_by_device_and_dtype([stored], False).items():
        wide = scale.to(device, torch.promote_types(dtype.to_real(), torch.float32))
        if dtype.itemsize >= 4 or device.type == "cpu":
            foreach_mul_(alike, wide)
        else:  # On an accelerator a 0-dim factor would first be rounded to half precision.
            for tensor in alike:
                torch.atleast_1d(tensor).mul_(wide.view(1))


def _values(sparse: Tensor) -> Tensor:
    return uncoalesced_values(sparse) if sparse.is_sparse else sparse.values()
