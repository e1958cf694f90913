"""The fused kernel for GPUs: any list of tensors in one small upload and at most two launches."""

from array import array
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor

from stepwatch.metrics.kernels import triton_programs
from stepwatch.metrics.kernels.columns import COLUMNS
from stepwatch.metrics.kernels.memory import Spans
from stepwatch.metrics.kernels.triton_programs import OPTIONS, TILE
from stepwatch.metrics.kernels.uploads import Uploader

# Pieces grow with the work, from one tile, while there are enough to keep a large GPU busy.
_ENOUGH_PIECES = 4096
_MOST_TILES = 64


class TritonKernel:
    """Summarizes spans of one GPU's memory.

    Buffers come anew from torch's allocator at each call, and during a capture from the graph's own
    pool, so that no call can disturb another.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._upload = Uploader(device)

    def __call__(self, spans: Spans, due: Tensor | None = None, joined: bool = False) -> Tensor:
        addresses, counts, formats = spans
        size = TILE * min(1 + sum(counts) // (TILE * _ENOUGH_PIECES), _MOST_TILES)
        # An empty span has a piece too, which writes its row.
        first_pieces = [0, *accumulate([-(-count // size) or 1 for count in counts])]
        pieces = first_pieces.pop()
        # Triton launches on the current device.
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            table = None  # A lone span travels in the launch's arguments.
            if len(counts) > 1:
                table = self._upload(array("q", addresses + counts + formats + first_pieces))
            rows = self._new_rows(pieces)
            triton_programs.read_pieces[(pieces,)](
                table, rows, due, len(counts), addresses[0], counts[0], formats[0], size, **OPTIONS
            )
            # With no table, all pieces are merged as those of one span.
            table, wanted = (None, 1) if joined else (table, len(counts))
            if pieces == wanted:
                return rows
            summary = self._new_rows(wanted)
            triton_programs.merge[(wanted,)](table, rows, summary, due, pieces, **OPTIONS)
            return summary

    def _new_rows(self, count: int) -> Tensor:
        return torch.empty(count, COLUMNS, dtype=torch.float64, device=self._device)
