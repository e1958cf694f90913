"""The kernel for any device: plain PyTorch operations that never branch on a value.

A statistic is a pass of its own, so the work goes in blocks that stay in the cache between passes.
Large tensors are cut into blocks. Small ones share a block, because a torch call costs as much as
thousands of elements: end to end if they are joined, or else each in rows of its own.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepwatch.metrics.kernels.columns import (
    COLUMNS,
    COUNT,
    PEAKS,
    SUMS,
    ZEROS,
    empty_rows,
    join_moments,
    row_width,
)
from stepwatch.metrics.kernels.memory import chunks, exact_float
from stepwatch.metrics.kernels.packs import Pack, RowPack, WideRowPack
from stepwatch.metrics.kernels.passes import Passes, Scratch
from stepwatch.metrics.kernels.plans import PlanCache
from stepwatch.metrics.reductions import Moments

# Elements a block. Both are below 2^24, so that counting a block in float32 is exact.
_CPU_BLOCK = 2**18
_ACCELERATOR_BLOCK = 2**22

P = TypeVar("P", bound=Pack)

_form_of = attrgetter("shape", "dtype", "layout")


class PortableKernel:
    """Summarizes tensors of one device with two blocks of scratch memory, or three for moments."""

    def __init__(self, device: torch.device, wanted: Collection[str] = SUMS + PEAKS) -> None:
        self._device = device
        self._block = _CPU_BLOCK if device.type == "cpu" else _ACCELERATOR_BLOCK
        self._values = Scratch(self._block, device)
        self._passes = Passes(wanted, Scratch(self._block, device))
        self._plans: PlanCache[Any] = PlanCache(device)

    def summarize(self, tensors: Sequence[Tensor], joined: bool, moments: bool) -> Tensor:
        if len(tensors) == 1:  # Needs no plan, so activations may change their shape at no cost.
            return self._join(tensors, moments).unsqueeze(0)
        if joined:
            packs, left_out = self._planned(tensors, Pack, self._values)
            packed = (pack.filled(tensors) for pack in packs)
            return self._join([tensors[each] for each in left_out], moments, packed).unsqueeze(0)
        row_packs, left_out = self._planned(tensors, RowPack, self._values)
        summary = empty_rows(len(tensors), row_width(moments), self._device)
        for pack in row_packs:
            pack.add_to(summary, pack.filled(tensors), self._passes)
        for position in left_out:
            summary[position] = self._join([tensors[position]], moments)
        return summary

    def summarize_changes(
        self, tensors: Sequence[Tensor], since: Sequence[Tensor], moments: bool
    ) -> Tensor:
        """Return a row for each `tensors[i] - since[i]`."""
        since = [old if old.layout is torch.strided else old.to_dense() for old in since]
        summary = empty_rows(len(tensors), row_width(moments), self._device)
        packs, left_out = self._planned(tensors, WideRowPack, self._values)
        twins, _ = self._planned(tensors, WideRowPack, self._passes.work)
        for pack, twin in zip(packs, twins, strict=True):
            pack.add_to(summary, pack.filled(tensors).sub_(twin.filled(since)), self._passes)
        for position in left_out:
            changes = self._changes(tensors[position].to_dense(), since[position])
            summary[position] = self._join((), moments, changes)
        return summary

    def _join(
        self, tensors: Sequence[Tensor], moments: bool, packed: Iterable[Tensor] = ()
    ) -> Tensor:
        """Return one row for these tensors, and for blocks that are already packed."""
        stored = list(map(_stored_values, tensors))
        row, count = self._passes.over_blocks(chain(packed, *map(self._blocks, stored)), moments)
        if not count:
            row = empty_rows(1, row_width(moments), self._device)[0]
        if implicit_zeros := sum(map(Tensor.numel, tensors)) - sum(map(Tensor.numel, stored)):
            row[COUNT].add_(implicit_zeros)
            row[ZEROS].add_(implicit_zeros)
            row[len(SUMS) : COLUMNS].clamp_(min=0)
            if moments:
                both = torch.stack([row[COLUMNS:], torch.zeros_like(row[COLUMNS:])])
                both[1, 0].fill_(implicit_zeros)
                row[COLUMNS:] = join_moments(both)[0]
        return row

    def _blocks(self, tensor: Tensor) -> Iterator[Tensor]:
        """Give a tensor's values in flat blocks of a float dtype, each valid until the next."""
        dtype = exact_float(tensor.dtype)
        for (chunk,) in chunks([tensor], self._block) if tensor.numel() else ():
            if chunk.dtype != dtype or not chunk.is_contiguous():
                chunk = self._values.front(dtype, chunk.shape).copy_(chunk)
            yield chunk if chunk.dim() == 1 else chunk.view(-1)

    def _changes(self, tensor: Tensor, earlier: Tensor) -> Iterator[Tensor]:
        """Give the differences in flat blocks of float64, each valid until the next."""
        exact_float(tensor.dtype)  # refuses complex values
        for new, old in chunks([tensor, earlier], self._block) if tensor.numel() else ():
            wide = self._passes.work.front(torch.float64, old.shape).copy_(old)
            yield self._values.front(torch.float64, new.shape).copy_(new).sub_(wide).view(-1)

    def _planned(
        self, tensors: Sequence[Tensor], kind: type[P], scratch: Scratch
    ) -> tuple[list[P], list[int]]:
        """Return packs for the small tensors, and the positions of the large and the sparse."""
        key = kind, scratch, *map(_form_of, tensors)
        return self._plans.get(key, len(tensors), lambda: self._plan(tensors, kind, scratch))

    def _plan(
        self, tensors: Sequence[Tensor], kind: type[P], scratch: Scratch
    ) -> tuple[list[P], list[int]]:
        small, left_out = defaultdict(list), []
        for position, tensor in enumerate(tensors):
            if tensor.numel() > self._block // 4 or tensor.layout is not torch.strided:
                left_out.append(position)
            elif tensor.numel():
                small[tensor.dtype].append(position)
        packs = [
            kind(tensors, members, scratch)
            for positions in small.values()
            for members in kind.share_blocks(tensors, positions, self._block)
        ]
        return packs, left_out


def summarize_for_compiler(tensor: Tensor, earlier: Tensor | None, moments: bool) -> Tensor:
    """Return one tensor's row from its definition, which `torch.compile` fuses by itself."""
    x = tensor.detach().to(exact_float(tensor.dtype)).double()
    if not x.numel():
        return empty_rows(1, row_width(moments), x.device)[0]
    if earlier is not None:
        x = x - earlier.detach().double()
    sums = [x.sum(), x.abs().sum(), x.square().sum(), (x == 0).sum(), (~x.isfinite()).sum()]
    row = torch.stack([x.new_full((), x.numel()), *sums, x.amax(), -x.amin()])
    return torch.cat([row, Moments(x).partial(None, x.long)]) if moments else row


def _stored_values(tensor: Tensor) -> Tensor:
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()
