"""Many small tensors copied into one block, in a number of operations that does not grow."""

import math
from array import array
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stepwatch.compat.tensors import foreach_copy_
from stepwatch.metrics.kernels.columns import COLUMNS, COUNT, SUMS, ZEROS, fold_moments
from stepwatch.metrics.kernels.memory import exact_float
from stepwatch.metrics.kernels.passes import Passes, Scratch

_ROW = 256


class Pack:
    """Tensors of one dtype, end to end in a block. `members` are their positions in a list."""

    def __init__(self, tensors: Sequence[Tensor], members: list[int], scratch: Scratch) -> None:
        own = [tensors[member] for member in members]
        self._members = members
        self._rooms = [self.room_for(tensor) for tensor in own]
        self._block = scratch.front(self._block_dtype(own[0].dtype), (sum(self._rooms),))
        self._slots = [
            room[: tensor.numel()].view(tensor.shape)
            for tensor, room in zip(own, self._block.split(self._rooms), strict=True)
        ]
        self._flat = own[0].dtype == self._block.dtype and all(t.dim() == 1 for t in own)

    @staticmethod
    def _block_dtype(dtype: torch.dtype) -> torch.dtype:
        return exact_float(dtype)

    @staticmethod
    def room_for(tensor: Tensor) -> int:
        return tensor.numel()

    @classmethod
    def share_blocks(
        cls, tensors: Sequence[Tensor], positions: list[int], size: int
    ) -> Iterator[list[int]]:
        """Deal the tensors at these positions out to blocks of `size` elements."""
        members: list[int] = []
        used = 0
        for position in positions:
            room = cls.room_for(tensors[position])
            if used + room > size:
                yield members
                members, used = [], 0
            members.append(position)
            used += room
        yield members

    def filled(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the block, with the values of this list's members."""
        own = [tensors[member] for member in self._members]
        if self._flat:  # On a CPU this is faster.
            return torch.cat(own, out=self._block)
        foreach_copy_(self._slots, own)
        return self._block


class RowPack(Pack):
    """Tensors that are each padded with zeros to whole rows, so that they can be told apart."""

    def __init__(self, tensors: Sequence[Tensor], members: list[int], scratch: Scratch) -> None:
        super().__init__(tensors, members, scratch)
        self._flat = False
        owners: list[int] = []
        last_rows, paddings = [], []
        for member, room in zip(members, self._rooms, strict=True):
            owners += [member] * (room // _ROW)
            last_rows.append(len(owners) - 1)
            paddings.append(room - tensors[member].numel())
        self._owners, self._last_rows, self._paddings = (
            torch.frombuffer(array("q", each), dtype=torch.int64).to(scratch.device)
            for each in (owners, last_rows, paddings)
        )
        self._places = torch.arange(_ROW, 0, -1, device=scratch.device)  # from a row's end

    @staticmethod
    def room_for(tensor: Tensor) -> int:
        return math.ceil(tensor.numel() / _ROW) * _ROW

    def filled(self, tensors: Sequence[Tensor]) -> Tensor:
        self._block.zero_()
        return super().filled(tensors)

    def add_to(self, summary: Tensor, block: Tensor, passes: Passes) -> None:
        """Merge the members' values, which are in `block`, into their rows of `summary`."""
        rows = block.view(-1, _ROW)
        sums, peaks = passes.over_rows(rows).tensor_split([len(SUMS)])
        # The padding is no value of zero.
        for column in (COUNT, ZEROS):
            sums[column].index_add_(0, self._last_rows, self._paddings.double(), alpha=-1)
        last = passes.work.front(rows.dtype, (len(self._members), _ROW))
        torch.index_select(rows, 0, self._last_rows, out=last)
        padding = self._places <= self._paddings[:, None]
        high = last.masked_fill_(padding, -math.inf).amax(-1)
        low = last.masked_fill_(padding, math.inf).amin(-1)
        peaks.index_copy_(1, self._last_rows, torch.stack([high, -low]).double())

        all_sums, all_peaks, all_moments = summary.t().tensor_split([len(SUMS), COLUMNS])
        all_sums.scatter_add_(1, self._owners.expand_as(sums), sums)
        all_peaks.scatter_reduce_(1, self._owners.expand_as(peaks), peaks, "amax")
        if len(all_moments):  # No other pack has these members, so their moments are still 0.
            moments = passes.moments(rows, sums[COUNT, :, None])
            all_moments += fold_moments(moments, self._owners, len(summary)).T


class WideRowPack(RowPack):
    """A pack of float64, in which differences are taken."""

    @staticmethod
    def _block_dtype(dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(exact_float(dtype), torch.float64)
