"""The fused kernel for CPUs: all statistics in one vectorized pass.

It runs on plain threads that sleep between calls. numba's own pools would spin against torch's,
and do not survive a fork.
"""

import os
import struct
from array import array
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import c_double
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stepwatch.metrics.kernels import numba_loops
from stepwatch.metrics.kernels.columns import SUMS, row_width
from stepwatch.metrics.kernels.memory import Span, Spans
from stepwatch.metrics.kernels.numba_loops import PIECE

# Waking a thread for fewer elements than this costs more than it saves.
_ELEMENTS_PER_THREAD = 2**20
_STOCKED_ROWS, _MOST_STOCKS = 1024, 8


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return a pool for this process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="stepwatch-kernel")


class NumbaKernel:
    """Summarizes spans of CPU memory on at most `torch.get_num_threads()` threads."""

    def __init__(self, wanted: Collection[str] = SUMS) -> None:
        self._absolute = "abs_sum" in wanted  # the one column whose cost shows
        self._stocks: dict[tuple[int, int], list[Tensor]] = {}

    def summarize(
        self,
        spans: Spans,
        due: Tensor | None = None,
        *,
        joined: bool = False,
        scale: Tensor | None = None,
        moments: bool = False,
    ) -> Tensor:
        count, width = len(spans.counts), row_width(moments)
        size = 1 if joined else count
        summary = self._empty_rows(size, width)
        if scale is not None and scale.dtype is not torch.float64:
            raise TypeError(f"Expected a scale of torch.float64, and got one of {scale.dtype}.")
        factor = 1.0 if scale is None else c_double.from_address(scale.data_ptr()).value
        if due is None or due or factor != 1:
            self._read(summary, width, spans, [0] * count if joined else range(count), factor, None)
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
        if due is None or due:
            self._read(state, state.shape[1], spans, groups, 1.0, since)

    def slot(self, state: Tensor, group: int) -> Callable[[Span, Tensor | None], None]:
        address, width, absolute = state.data_ptr(), state.shape[1], self._absolute

        def add(span: Span, due: Tensor | None) -> None:
            if due is None and span[1] <= PIECE:
                numba_loops.read_one(*span, group, address, width, absolute)
            else:
                self.add_to(state, Spans(*([each] for each in span)), (group,), due)

        return add

    def merge_into(
        self, state: Tensor, rows: Tensor, groups: tuple[int, ...], due: Tensor | None = None
    ) -> None:
        if due is None or due:
            table = array("q", groups)
            numba_loops.merge(
                state.data_ptr(), rows.data_ptr(), *table.buffer_info(), rows.shape[1]
            )

    def take(self, state: Tensor) -> Tensor:
        copy = self._empty_rows(*state.shape)
        numba_loops.swap(state.data_ptr(), copy.data_ptr(), state.numel())
        return copy

    def _empty_rows(self, count: int, width: int) -> Tensor:
        """Tensors are made many at a time, since each costs as much as reading a small model."""
        if not (stock := self._stocks.get((count, width))):
            if len(self._stocks) > _MOST_STOCKS:
                self._stocks.clear()
            number = max(1, min(32, _STOCKED_ROWS // count))
            with torch.inference_mode(False):
                block = torch.from_numpy(np.empty((number, count, width)))
                stock = self._stocks[count, width] = list(block.unbind())
            numba_loops.clear(block.data_ptr(), number * count, width)
        return stock.pop()

    def _read(
        self,
        state: Tensor,
        width: int,
        spans: Spans,
        groups: Sequence[int],
        scale: float,
        since: Spans | None,
    ) -> None:
        addresses, counts, formats = spans
        count, elements = len(counts), sum(counts)
        table = [*addresses, *counts, *formats, *groups, *(since.addresses if since else ())]
        job = np.empty(2 + 5 * count + (count + elements // PIECE) * (width + 1), np.int64)
        struct.pack_into(f"16x{len(table)}n", job.data, 0, *table)  # faster than numpy or array
        work = job, count, state.data_ptr(), width, scale, self._absolute, since is not None
        if elements < 2 * _ELEMENTS_PER_THREAD:
            numba_loops.read(*work)
            return
        helpers = []
        try:
            for _ in range(1, min(torch.get_num_threads(), elements // _ELEMENTS_PER_THREAD)):
                with suppress(RuntimeError):  # no thread to be had, as at the interpreter's exit
                    helpers.append(_pool(os.getpid()).submit(numba_loops.read, *work))
            numba_loops.read(*work)
        finally:
            # Also on Ctrl-C: the tensors must outlive every read of their memory.
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
