"""The few things that cannot wait for a report, packed into as few collectives as can be."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepwatch.compat.tensors import widen
from stepwatch.compat.trees import local
from stepwatch.metrics.pieces import as_real


def is_partial(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def without_partials(tensors: Sequence[Any]) -> list[Any]:
    """Finish the pending reductions of DTensors: one collective for each layout and dtype."""
    from torch.distributed.tensor import DTensor, Replicate

    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if is_partial(tensor):
            pending = tuple(p if p.is_partial() else Replicate() for p in tensor.placements)
            alike[tensor.device_mesh, pending, tensor.dtype].append(index)
    reduced = list(tensors)
    for (mesh, pending, _), indices in alike.items():
        if any(hasattr(placement, "mask_buffer") for placement in pending):
            raise RuntimeError(
                "A row-wise sharded embedding's output can be reduced only once, and the model "
                "needs that. Watch the module that receives it."
            )
        parts = [local(tensors[index]).detach() for index in indices]
        flat = DTensor.from_local(torch.cat([part.flatten() for part in parts]), mesh, pending)
        chunks = settled(flat.full_tensor()).split([part.numel() for part in parts])
        for index, part, chunk in zip(indices, parts, chunks, strict=True):
            old = tensors[index]
            reduced[index] = DTensor.from_local(
                chunk.view(part.shape), mesh, _finished(old), shape=old.shape, stride=old.stride()
            )
    return reduced


def laid_out_like(tensors: Sequence[Any], models: Sequence[Any]) -> list[Tensor]:
    """Return DTensors with no pending reduction, each split as its model is."""
    pairs = zip(without_partials(tensors), models, strict=True)
    return [tensor.detach().redistribute(placements=_finished(model)) for tensor, model in pairs]


def _finished(tensor: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [Replicate() if each.is_partial() else each for each in tensor.placements]


def settled(tensor: Tensor) -> Tensor:
    """Return the plain tensor behind the result of an asynchronous collective."""
    wait = getattr(tensor, "trigger_wait", None)
    return tensor if wait is None else wait()


def spreads(
    tensors: Sequence[Tensor], group: dist.ProcessGroup, device: torch.device
) -> list[Tensor]:
    """Return each element's max - min over the group, or infinity where a copy is not finite."""
    tensors, dtype = list(map(as_real, tensors)), torch.float32
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    flat = torch.cat([tensor.detach().flatten().to(device, dtype) for tensor in tensors])
    extremes = torch.stack([flat, -flat]).masked_fill_(~flat.isfinite(), math.inf)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    spread = widen(extremes[0]).add_(extremes[1])
    chunks = spread.split([tensor.numel() for tensor in tensors])
    return [chunk.view(tensor.shape) for chunk, tensor in zip(chunks, tensors, strict=True)]


def stacked_on_first(groups: Sequence[dist.ProcessGroup], tensor: Tensor) -> Tensor | None:
    """Stack a tensor with those of the groups' other ranks. Only their first rank gets it."""
    stacked = tensor[None].contiguous()
    for group in groups:
        shares = [torch.empty_like(stacked) for _ in range(group.size())]
        dist.all_gather(shares, stacked, group)
        stacked = torch.cat(shares)
    return stacked if all(group.rank() == 0 for group in groups) else None
