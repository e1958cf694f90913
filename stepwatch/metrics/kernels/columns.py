"""The columns of a summary. Two summaries merge by adding `SUMS` and taking the larger `PEAKS`."""

import math

import torch
from torch import Tensor

SUMS = ("count", "sum", "abs_sum", "square_sum", "zeros", "nonfinite")
PEAKS = ("max", "negated_min")
COUNT, ZEROS = SUMS.index("count"), SUMS.index("zeros")

EMPTY_ROW = (0.0,) * len(SUMS) + (-math.inf,) * len(PEAKS)
COLUMNS = len(EMPTY_ROW)


def join_rows(rows: Tensor) -> Tensor:
    """Merge the rows of a summary into a summary of one row."""
    if len(rows) == 1:
        return rows
    sums, peaks = rows.tensor_split([len(SUMS)], dim=1)
    return torch.cat([sums.sum(0, keepdim=True), peaks.amax(0, keepdim=True)], dim=1)
