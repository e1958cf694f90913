"""The columns of a summary. Two summaries merge by adding `SUMS` and taking the larger `PEAKS`.

With `MOMENTS`, the fields of `reductions.Moments` follow those columns.
"""

import math

import torch
from torch import Tensor

from stepwatch.metrics.reductions import Moments

SUMS = ("count", "sum", "abs_sum", "square_sum", "zeros", "nonfinite")
PEAKS = ("max", "negated_min")
MOMENTS = "moments"
COUNT, ZEROS = SUMS.index("count"), SUMS.index("zeros")

EMPTY_ROW = (0.0,) * len(SUMS) + (-math.inf,) * len(PEAKS)
COLUMNS = len(EMPTY_ROW)
COLUMNS_WITH_MOMENTS = COLUMNS + len(Moments.identity)


def row_width(moments: bool) -> int:
    return COLUMNS_WITH_MOMENTS if moments else COLUMNS


def empty_rows(count: int, width: int, device: torch.device) -> Tensor:
    """Return summaries of no values."""
    return clear_rows(torch.empty(count, width, dtype=torch.float64, device=device))


def clear_rows(rows: Tensor) -> Tensor:
    # Filled on the device: a copy from the host cannot be captured in a graph.
    rows.zero_()[:, len(SUMS) : COLUMNS].fill_(-math.inf)
    return rows


def divide_rows(rows: Tensor, divisor: float) -> None:
    """Make a summary with no moments that of the values over a positive number."""
    squares = SUMS.index("square_sum")
    rows[:, SUMS.index("sum") : squares].div_(divisor)
    rows[:, squares].div_(divisor**2)
    rows[:, len(SUMS) : COLUMNS].div_(divisor)


def take_rows(rows: Tensor) -> Tensor:
    """Return a copy, and empty the rows in place."""
    copy = rows.clone()
    clear_rows(rows)
    return copy


def join_rows(rows: Tensor) -> Tensor:
    """Merge the rows of a summary into a summary of one row."""
    if len(rows) == 1:
        return rows
    sums, peaks, moments = rows.tensor_split([len(SUMS), COLUMNS], dim=1)
    parts = [sums.sum(0, keepdim=True), peaks.amax(0, keepdim=True)]
    if moments.shape[1]:
        parts.append(join_moments(moments))
    return torch.cat(parts, dim=1)


def fold_rows(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    """Return `count` rows, of which row `owners[i]` has `rows[i]` merged into it."""
    folded = empty_rows(count, rows.shape[1], rows.device)
    sums, peaks, moments = rows.tensor_split([len(SUMS), COLUMNS], dim=1)
    folded[:, : len(SUMS)].index_add_(0, owners, sums)
    folded[:, len(SUMS) : COLUMNS].scatter_reduce_(
        0, owners[:, None].expand_as(peaks), peaks, "amax"
    )
    if moments.shape[1]:
        folded[:, COLUMNS:] = fold_moments(moments, owners, count)
    return folded


def join_moments(moments: Tensor) -> Tensor:
    return fold_moments(moments, moments.new_zeros(len(moments), dtype=torch.int64), 1)


def fold_moments(moments: Tensor, owners: Tensor, count: int) -> Tensor:
    """Do as `Moments.fold` for each of `count` owners."""

    def total(values: Tensor) -> Tensor:
        return values.new_zeros(count, *values.shape[1:]).index_add_(0, owners, values)

    counts, means, *powers = moments.unbind(1)
    joint_counts = total(counts)
    divisors = joint_counts.clamp(min=1)
    joint = total(counts * means) / divisors
    # What rounding left over, so that equal means stay as they are.
    joint += (total(counts * (means - joint.gather(0, owners))) / divisors).nan_to_num(0, 0, 0)
    gaps = torch.where(counts > 0, means - joint.gather(0, owners), 0.0)
    shifted = total(torch.stack(Moments.shifted(counts, gaps, *powers), 1))
    return torch.cat([joint_counts[:, None], joint[:, None], shifted], 1)
