"""The fused kernel for GPUs: any list of tensors in one small upload and at most two launches."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, chain

import torch
from torch import Tensor

from stepwatch.metrics.kernels import triton_merging, triton_programs
from stepwatch.metrics.kernels.columns import COLUMNS, row_width
from stepwatch.metrics.kernels.memory import Span, Spans
from stepwatch.metrics.kernels.plans import PlanCache
from stepwatch.metrics.kernels.triton_programs import TILE
from stepwatch.metrics.kernels.uploads import Uploader

# Pieces grow with the work, from one tile, while there are enough to keep a large GPU busy.
_ENOUGH_PIECES = 2048
_MOST_TILES = 64


class TritonKernel:
    """Summarizes spans of one GPU's memory.

    Buffers come anew from torch's allocator at each call, and during a capture from the graph's own
    pool, so that no call can disturb another. Only the tables of `merge_into` are kept.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._upload = Uploader(device)
        self._group_tables: PlanCache[Tensor] = PlanCache(device)

    def summarize(
        self,
        spans: Spans,
        due: Tensor | None = None,
        *,
        joined: bool = False,
        scale: Tensor | None = None,
        moments: bool = False,
    ) -> Tensor:
        size, firsts = _cut(spans.counts)
        wanted = 1 if joined else len(spans.counts)
        with self._on_device():
            table = self._upload(_table(firsts, spans)) if len(spans.counts) > 1 else None
            rows = self._new_rows(firsts[-1], row_width(moments))
            _read(rows, spans, size, table, due, scale=scale)
            if len(rows) == wanted:
                return rows
            summary = self._new_rows(wanted, row_width(moments))
            bounds = 0 if table is None or joined else table.data_ptr()
            _merge(summary.data_ptr(), wanted, rows, due, bounds=bounds, keeps=False)
            return summary

    def add_to(
        self,
        state: Tensor,
        spans: Spans,
        groups: tuple[int, ...],
        due: Tensor | None = None,
        *,
        since: Spans | None = None,
    ) -> None:
        if max(groups) < 0:
            return
        columns = [*spans, since.addresses] if since else [*spans]
        together = min(groups) == max(groups)
        if not together:  # Each group's pieces must be neighbors.
            order, starts = _by_group(groups, len(state))
            columns = [[column[position] for position in order] for column in columns]
        size, firsts = _cut(columns[1])
        bounds = [] if together else [firsts[start] for start in starts]
        with self._on_device():
            alone = together and len(groups) == 1
            table = None if alone else self._upload(_table(firsts, [*columns, bounds]))
            rows = self._new_rows(firsts[-1], state.shape[1])
            _read(rows, columns, size, table, due)
            if table is None or together:
                _merge(_row_address(state, groups[0]), 1, rows, due)
            else:
                _merge(state.data_ptr(), len(state), rows, due, _last(table, len(bounds)))

    def slot(self, state: Tensor, group: int) -> Callable[[Span, Tensor | None], None]:
        return lambda span, due: self.add_to(state, Spans(*([x] for x in span)), (group,), due)

    def merge_into(
        self, state: Tensor, rows: Tensor, groups: tuple[int, ...], due: Tensor | None = None
    ) -> None:
        if max(groups) < 0:
            return
        with self._on_device():
            if min(groups) == max(groups):
                _merge(_row_address(state, groups[0]), 1, rows, due)
                return
            size = len(state)
            table = self._group_tables.get(
                (groups, size),
                len(groups),
                lambda: self._upload(array("q", chain(*_by_group(groups, size)))),
            )
            _merge(state.data_ptr(), size, rows, due, _last(table, size + 1), table.data_ptr())

    def take(self, state: Tensor) -> Tensor:
        copy = self._new_rows(*state.shape)
        if len(state):
            with self._on_device():
                triton_merging.take[(len(state),)](state, copy, state.shape[1], num_warps=1)
        return copy

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the current device."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _new_rows(self, count: int, width: int) -> Tensor:
        return torch.empty(count, width, dtype=torch.float64, device=self._device)


def _cut(counts: list[int]) -> tuple[int, list[int]]:
    """Return the size of a piece, and the number of each span's first piece, then of all pieces."""
    size = TILE * min(1 + sum(counts) // (TILE * _ENOUGH_PIECES), _MOST_TILES)
    # An empty span has a piece too, which writes its row.
    return size, [0, *accumulate([-(-count // size) or 1 for count in counts])]


def _by_group(groups: tuple[int, ...], size: int) -> tuple[list[int], list[int]]:
    """Sort the positions that have a group. Return them, and where each group starts and ends."""
    order = sorted((i for i, group in enumerate(groups) if group >= 0), key=groups.__getitem__)
    ordered = [groups[position] for position in order]
    return order, [bisect_left(ordered, group) for group in range(size + 1)]


def _table(firsts: list[int], columns: Sequence[list[int]]) -> array:
    return array("q", sum(columns, firsts))


def _read(
    rows: Tensor,
    columns: Sequence[list[int]],
    piece_size: int,
    table: Tensor | None,
    due: Tensor | None,
    scale: Tensor | None = None,
) -> None:
    """`columns` are those of `Spans`, then perhaps the addresses of what to subtract."""
    # A lone span needs no table, and travels in the launch's arguments.
    address, count, form, *since = [column[0] for column in columns]
    triton_programs.read_pieces[(len(rows),)](
        rows,
        _address(due, torch.bool),
        _address(scale, torch.float64),
        _address(table, torch.int64),
        len(columns[0]),
        address,
        count,
        form,
        since[0] if since else 0,
        piece_size,
        bool(since),
        rows.shape[1] > COLUMNS,
        **triton_programs.OPTIONS,
    )


def _merge(
    targets: int,
    count: int,
    rows: Tensor,
    due: Tensor | None,
    bounds: int = 0,
    order: int = 0,
    *,
    keeps: bool = True,
) -> None:
    triton_merging.merge[(count,)](
        targets,
        rows.data_ptr(),
        _address(due, torch.bool),
        bounds,
        order,
        len(rows),
        int(keeps),
        rows.shape[1],
        **triton_merging.OPTIONS,
    )


def _address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    if tensor is None:
        return 0
    if tensor.dtype != dtype:
        raise TypeError(f"Expected a tensor of {dtype}, and got one of {tensor.dtype}.")
    return tensor.data_ptr()


def _row_address(state: Tensor, row: int) -> int:
    return state.data_ptr() + row * state.shape[1] * state.itemsize


def _last(table: Tensor, count: int) -> int:
    """Return the address of the table's last `count` entries."""
    return table.data_ptr() + (len(table) - count) * table.itemsize
