"""A summary for each of many small tensors, which the portable kernel packs into padded rows."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepwatch.metrics.kernels.columns import COLUMNS, COUNT, EMPTY_ROW, SUMS, ZEROS
from stepwatch.metrics.kernels.memory import exact_float
from stepwatch.metrics.kernels.passes import Passes, Scratch
from stepwatch.metrics.kernels.plans import PlanCache

_ROW = 256


@dataclass(frozen=True)
class _Pack:
    """Small tensors of one dtype that share a block, each padded with zeros to whole rows."""

    members: list[int]  # positions in the call's list
    slots: list[Tensor]  # where in `rows` each is copied to
    rows: Tensor
    owners: Tensor  # the position of each row's tensor
    last_rows: Tensor  # each member's last row
    paddings: Tensor  # and how much of that row is padding
    floors: Tensor  # row p is zeros that end in p times -inf


@dataclass(frozen=True)
class _Plan:
    start: Tensor  # the summary before any values, with the padding taken off
    packs: list[_Pack]
    left_out: list[int]


class Packer:
    """Summarizes strided tensors of at most `limit` elements, a block of them at a time."""

    def __init__(self, passes: Passes, values: Scratch, work: Scratch, limit: int) -> None:
        self._passes, self._values, self._work, self._limit = passes, values, work, limit
        self._plans: PlanCache[_Plan] = PlanCache(values.device)

    def summarize(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Return a row for each tensor, and the positions of those that were not taken."""
        key = tuple([(tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors])
        plan = self._plans.get(key, len(tensors), lambda: self._plan(tensors))
        summary = plan.start.clone()
        sums, peaks = summary.t().tensor_split([len(SUMS)])
        for pack in plan.packs:
            pack.rows.zero_()
            torch._foreach_copy_(pack.slots, [tensors[member] for member in pack.members])
            row_sums, row_peaks = self._passes.over_rows(pack.rows).tensor_split([len(SUMS)])
            row_peaks.index_copy_(1, pack.last_rows, self._last_peaks(pack))
            sums.scatter_add_(1, pack.owners.expand_as(row_sums), row_sums)
            peaks.scatter_reduce_(1, pack.owners.expand_as(row_peaks), row_peaks, "amax")
        return summary, plan.left_out

    def _last_peaks(self, pack: _Pack) -> Tensor:
        """Return the `PEAKS` of each member's last row, whose padding is no value of zero."""
        both = self._work.front(pack.rows.dtype, (2, len(pack.members), _ROW))
        last, negated = both.unbind()
        torch.index_select(pack.rows, 0, pack.last_rows, out=last)
        torch.neg(last, out=negated)
        both.add_(pack.floors.index_select(0, pack.paddings))
        return both.amax(-1).double()

    def _plan(self, tensors: Sequence[Tensor]) -> _Plan:
        start: list[float] = []
        left_out = []
        small: dict[torch.dtype, list[int]] = {}
        for position, tensor in enumerate(tensors):
            row = list(EMPTY_ROW)
            if tensor.numel() > self._limit or tensor.layout is not torch.strided:
                left_out.append(position)
            elif tensor.numel():
                small.setdefault(tensor.dtype, []).append(position)
                row[COUNT] = row[ZEROS] = -_padding(tensor)
            start += row
        packs = [
            self._pack(tensors, members)
            for positions in small.values()
            for members in self._share_blocks(tensors, positions)
        ]
        return _Plan(self._constant(start, torch.float64).view(-1, COLUMNS), packs, left_out)

    def _share_blocks(self, tensors: Sequence[Tensor], positions: list[int]) -> Iterator[list[int]]:
        members: list[int] = []
        used = 0
        for position in positions:
            # At least two rows each, which `_last_peaks` needs in the work block.
            needed = max(tensors[position].numel() + _padding(tensors[position]), 2 * _ROW)
            if used + needed > self._values.size:
                yield members
                members, used = [], 0
            members.append(position)
            used += needed
        yield members

    def _pack(self, tensors: Sequence[Tensor], members: list[int]) -> _Pack:
        dtype = exact_float(tensors[members[0]].dtype)
        block = self._values.front(dtype, (self._values.size,))
        slots, last_rows, paddings = [], [], []
        owners: list[int] = []
        for member in members:
            tensor = tensors[member]
            slots.append(block.narrow(0, len(owners) * _ROW, tensor.numel()).view(tensor.shape))
            paddings.append(_padding(tensor))
            owners += [member] * ((tensor.numel() + paddings[-1]) // _ROW)
            last_rows.append(len(owners) - 1)
        edge = self._constant([0.0] * _ROW + [-math.inf] * _ROW, dtype)
        return _Pack(
            members,
            slots,
            rows=self._values.front(dtype, (len(owners), _ROW)),
            owners=self._constant(owners, torch.int64),
            last_rows=self._constant(last_rows, torch.int64),
            paddings=self._constant(paddings, torch.int64),
            floors=edge.unfold(0, _ROW, 1),
        )

    def _constant(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        code = {torch.int64: "q", torch.float32: "f", torch.float64: "d"}[dtype]
        return torch.frombuffer(array(code, values), dtype=dtype).to(self._values.device)


def _padding(tensor: Tensor) -> int:
    return -tensor.numel() % _ROW
