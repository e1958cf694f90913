"""The fused kernel for CPUs: all statistics in one vectorized pass.

It runs on plain threads that sleep between calls. numba's own pools would spin against torch's,
and do not survive a fork.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from stepwatch.metrics.kernels import numba_loops
from stepwatch.metrics.kernels.columns import COLUMNS
from stepwatch.metrics.kernels.memory import Spans

# Waking a thread for fewer elements than this costs more than it saves.
_ELEMENTS_PER_THREAD = 2**20


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return a pool for this process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="stepwatch-kernel")


class NumbaKernel:
    """Summarizes spans of CPU memory on at most `torch.get_num_threads()` threads."""

    def __call__(self, spans: Spans, due: Tensor | None = None, joined: bool = False) -> Tensor:
        table = np.fromiter(chain(*spans), np.int64).reshape(len(spans), -1)
        pieces = numba_loops.cut(table)
        rows = np.empty((len(pieces), COLUMNS))
        work = pieces, rows, np.zeros(1, np.int64)
        threads = min(torch.get_num_threads(), int(table[1].sum()) // _ELEMENTS_PER_THREAD)
        helpers = []
        try:
            for _ in range(threads - 1):
                with suppress(RuntimeError):  # no thread to be had, as at the interpreter's exit
                    helpers.append(_pool(os.getpid()).submit(numba_loops.read_pieces, *work))
            numba_loops.read_pieces(*work)
        finally:
            # Also on Ctrl-C: the tensors must outlive every read of their memory.
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        summary = np.empty((1 if joined else len(spans.counts), COLUMNS))
        numba_loops.merge(pieces, rows, summary)
        return torch.from_numpy(summary)
