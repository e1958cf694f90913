"""The torch operations that summarize one block of values, and the memory that they work in."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from stepwatch.metrics.kernels.columns import PEAKS, SUMS, join_moments


class Scratch:
    """Memory for so many elements of any dtype."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self._memory = torch.empty(size, dtype=torch.float64, device=device)
        self._latest: dict[torch.dtype, Tensor] = {}

    def front(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        view = self._latest.get(dtype)
        if view is None or view.shape != shape:
            view = self._latest[dtype] = self._memory.view(dtype)[: math.prod(shape)].view(shape)
        return view


class Passes:
    """Reduces float32 or float64 values, with only the passes that the wanted columns need."""

    def __init__(self, wanted: Collection[str], work: Scratch) -> None:
        self._wanted, self.work = frozenset(wanted), work
        self._zero, self._one = torch.arange(2, dtype=torch.float32, device=work.device)

    def over_rows(self, rows: Tensor) -> Tensor:
        """Return the summaries of the rows of a matrix, transposed."""
        return self._columns(self._measure(rows), rows.shape[1], rows.shape[:1])

    def over_blocks(self, blocks: Iterable[Tensor], moments: bool) -> tuple[Tensor, int]:
        """Return one summary for flat blocks, and how many values they had."""
        parts, central, count = defaultdict(list), [], 0
        for block in blocks:
            count += block.numel()
            for name, value in self._measure(block).items():
                parts[name].append(value)
            if moments:
                central.append(self.moments(block))
        merged = {name: _merge(name, values) for name, values in parts.items()}
        row = self._columns(merged, count, ())
        if central:
            joint = central[0] if len(central) == 1 else join_moments(torch.stack(central))[0]
            row = torch.cat([row, joint])
        return row, count

    def moments(self, values: Tensor, count: Tensor | None = None) -> Tensor:
        """Return the fields of `Moments` along the last dimension. Zeros pad it after `count`."""
        gaps = self.work.front(torch.float64, values.shape).copy_(values)
        if count is None:
            count, padding = gaps.new_full((*values.shape[:-1], 1), values.shape[-1]), None
        else:
            padding = (
                torch.arange(values.shape[-1], dtype=count.dtype, device=count.device) >= count
            )
        rough = gaps.sum(-1, keepdim=True) / count
        # What rounding left over, so that a constant has no spread at all.
        rest = _zeroed(gaps.sub_(rough), padding).sum(-1, keepdim=True).nan_to_num_(0, 0, 0) / count
        _zeroed(gaps.sub_(rest), padding)
        squares = torch.mul(gaps, gaps, out=self._squares.front(torch.float64, values.shape))
        second, third = squares.sum(-1, keepdim=True), gaps.mul_(squares).sum(-1, keepdim=True)
        fourth = squares.mul_(squares).sum(-1, keepdim=True)
        return torch.cat([count, rough + rest, second, third, fourth], -1)

    @cached_property
    def _squares(self) -> Scratch:
        return Scratch(self.work.size, self.work.device)

    def _measure(self, values: Tensor) -> dict[str, Tensor]:
        return self._wide_sums(values) | self._counts(values) | self._extremes(values)

    def _wide_sums(self, values: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        if self._wanted.isdisjoint(("sum", "abs_sum", "square_sum")):
            return found
        wide = self.work.front(torch.float64, values.shape).copy_(values)
        if "sum" in self._wanted:
            found["sum"] = wide.sum(-1)
        if "abs_sum" in self._wanted:
            found["abs_sum"] = wide.abs_().sum(-1)
        if "square_sum" in self._wanted:
            # A dot product saves a pass, but on a GPU it would bring in cuBLAS and its workspace.
            by_dot = wide.is_cpu and wide.dim() == 1
            found["square_sum"] = wide.dot(wide) if by_dot else wide.mul_(wide).sum(-1)
        return found

    def _counts(self, values: Tensor) -> dict[str, Tensor]:
        found = {}
        flags = self.work.front(values.dtype, values.shape)
        if "zeros" in self._wanted:  # Comparisons vectorize only if they write their input's dtype.
            found["zeros"] = torch.eq(values, self._zero, out=flags).sum(-1)
        if "nonfinite" in self._wanted:  # 1 + 0 * x is NaN just where x is not finite.
            found["finite"] = torch.add(self._one, values, alpha=0, out=flags).nansum(-1)
        return found

    def _extremes(self, values: Tensor) -> dict[str, Tensor]:
        if self._wanted.isdisjoint(PEAKS):
            return {}
        # Along a dimension, aminmax does not vectorize on a CPU.
        low, high = values.aminmax() if values.dim() == 1 else (values.amin(-1), values.amax(-1))
        return {"min": low, "max": high}

    def _columns(self, found: dict[str, Tensor], count: int, shape: Sequence[int]) -> Tensor:
        found["count"] = self._zero.new_full(shape, count, dtype=torch.float64)
        if "finite" in found:
            found["nonfinite"] = found["count"] - found["finite"]
        if "min" in found:
            found["negated_min"] = -found["min"]
        unwanted = self._zero.expand(shape)
        return torch.stack([found.get(name, unwanted) for name in SUMS + PEAKS])


def _zeroed(values: Tensor, padding: Tensor | None) -> Tensor:
    return values if padding is None else values.masked_fill_(padding, 0)


def _merge(name: str, values: list[Tensor]) -> Tensor:
    if len(values) == 1:
        return values[0]
    stacked = torch.stack(values)
    if name in ("min", "max"):
        return stacked.amin() if name == "min" else stacked.amax()
    return stacked.sum(dtype=torch.float64)
