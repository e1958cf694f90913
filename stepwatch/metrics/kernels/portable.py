"""The kernel for any device: plain PyTorch operations that never branch on a value.

A statistic is a pass of its own, so the work goes in blocks that stay in the cache between passes.
Large tensors are cut into blocks. Small ones share a block, because a torch call costs as much as
thousands of elements: end to end if they are joined, or else each in rows of its own.
"""

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from stepwatch.metrics.kernels.columns import COUNT, EMPTY_ROW, PEAKS, SUMS, ZEROS
from stepwatch.metrics.kernels.memory import chunks, dtype_of, exact_float
from stepwatch.metrics.kernels.packs import Packer
from stepwatch.metrics.kernels.passes import Passes, Scratch

# Elements a block. Both are below 2^24, so that counting a block in float32 is exact.
_CPU_BLOCK = 2**18
_ACCELERATOR_BLOCK = 2**22


class PortableKernel:
    """Summarizes tensors of one device with two blocks of scratch memory."""

    def __init__(self, device: torch.device, wanted: Collection[str] = SUMS + PEAKS) -> None:
        self._block = _CPU_BLOCK if device.type == "cpu" else _ACCELERATOR_BLOCK
        self._small = self._block // 4
        self._values, self._work = Scratch(self._block, device), Scratch(self._block, device)
        self._passes = Passes(wanted, self._work)
        self._packer = Packer(self._passes, self._values, self._work, self._small)

    def __call__(self, tensors: Sequence[Tensor], joined: bool = False) -> Tensor:
        if joined or len(tensors) == 1:
            # Needs no plan, so activations may change their shape at no cost.
            return self._join(tensors).unsqueeze(0)
        summary, left_out = self._packer.summarize(tensors)
        for position in left_out:
            summary[position] = self._join([tensors[position]])
        return summary

    def _join(self, tensors: Sequence[Tensor]) -> Tensor:
        stored, implicit_zeros = _stored_values(tensors)
        row, count = self._passes.over_blocks(self._blocks(stored))
        if implicit_zeros:
            row[COUNT].add_(implicit_zeros)
            row[ZEROS].add_(implicit_zeros)
            row[len(SUMS) :].clamp_(min=0)
        elif not count:
            row[len(SUMS) :].fill_(-math.inf)
        return row

    def _blocks(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        """Give all values in flat blocks of a float dtype, each valid until the next."""
        for chunk in self._chunks(tensors):
            dtype = exact_float(chunk.dtype)
            if chunk.dtype != dtype or not chunk.is_contiguous():
                chunk = self._values.front(dtype, chunk.shape).copy_(chunk)
            yield chunk if chunk.dim() == 1 else chunk.view(-1)

    def _chunks(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        small = self._small if len(tensors) > 1 else 0
        waiting: list[Tensor] = []
        used, their_dtype = 0, None
        counts, dtypes = map(Tensor.numel, tensors), map(dtype_of, tensors)
        for tensor, count, dtype in zip(tensors, counts, dtypes, strict=True):
            if count > small:
                yield from chunks(tensor, self._block)
            elif count:
                if used and (used + count > self._block or dtype != their_dtype):
                    yield self._concatenated(waiting, used)
                    waiting, used = [], 0
                waiting.append(tensor)
                used, their_dtype = used + count, dtype
        if used:
            yield self._concatenated(waiting, used)

    def _concatenated(self, tensors: list[Tensor], count: int) -> Tensor:
        dtype = tensors[0].dtype
        # Values that have yet to be converted must not lie where they will be converted to.
        scratch = self._values if dtype == exact_float(dtype) else self._work
        return torch.cat(list(map(Tensor.flatten, tensors)), out=scratch.front(dtype, (count,)))


def summarize_for_compiler(tensor: Tensor) -> Tensor:
    """Return one tensor's row from its definition, which `torch.compile` fuses by itself."""
    x = tensor.detach().to(exact_float(tensor.dtype)).double()
    if not x.numel():
        return x.new_tensor(EMPTY_ROW)
    sums = [x.sum(), x.abs().sum(), x.square().sum(), (x == 0).sum(), (~x.isfinite()).sum()]
    return torch.stack([x.new_full((), x.numel()), *sums, x.amax(), -x.amin()])


def _stored_values(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], int]:
    """Return strided tensors, and how many zeros of sparse ones those leave out."""
    if {tensor.layout for tensor in tensors} == {torch.strided}:
        return tensors, 0
    stored = [
        t if t.layout is torch.strided else (t.coalesce() if t.is_sparse else t).values()
        for t in tensors
    ]
    return stored, sum(map(Tensor.numel, tensors)) - sum(map(Tensor.numel, stored))
