"""Merges the ranks' states in two all-reduces: one of maxima, then one of sums about them."""

import math
import sys
from collections.abc import Callable, Generator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from stepwatch.distributed.ranks import Ranks
from stepwatch.metrics.accumulator import Partial
from stepwatch.metrics.reductions import ArgMax, Max, Moments, Reduction, SoftmaxEntropy, Stack, Sum

# It yields what it needs the maxima of, then what it needs the sums of, then the merged state.
Merging = Generator[Tensor, Tensor, None]


def can_merge(kind: type[Reduction]) -> bool:
    return kind.fold in _MERGINGS


def merged(states: Sequence[Partial], ranks: Ranks) -> list[Tensor]:
    """After a meeting, for states that have the same kinds and shapes on all ranks."""
    by_state = [
        [_MERGINGS[kind.fold](fields, ranks) for kind, fields in state.merge.split(state.values)]
        for state in states
    ]
    mergings = [merging for each in by_state for merging in each]
    asked = [next(merging) for merging in mergings]
    for op in dist.ReduceOp.MAX, dist.ReduceOp.SUM:
        answers = _reduced(asked, op, ranks)
        asked = [merging.send(answer) for merging, answer in zip(mergings, answers, strict=True)]
    done = iter(asked)
    fields = ([next(done) for _ in each] for each in by_state)
    return [each[0] if len(each) == 1 else torch.cat(each, -1) for each in fields]


def _reduced(tensors: list[Tensor], op: object, ranks: Ranks) -> list[Tensor]:
    if not any(sizes := [tensor.numel() for tensor in tensors]):
        return tensors
    ranks.all_reduce(flat := torch.cat([tensor.flatten() for tensor in tensors]), op)
    return [chunk.view(t.shape) for chunk, t in zip(flat.split(sizes), tensors, strict=True)]


def _without_nan(values: Tensor) -> Tensor:
    """gloo's maximum may or may not keep a NaN."""
    return values.masked_fill(values.isnan(), -math.inf)


def _sums(state: Tensor, ranks: Ranks) -> Merging:
    yield state.new_empty(0)
    totals = yield state
    yield totals


def _maxima(state: Tensor, ranks: Ranks) -> Merging:
    peaks = yield _without_nan(state)
    nans = yield state.isnan().to(state.dtype)
    yield peaks.masked_fill(nans > 0, math.nan)


def _leaders(state: Tensor, ranks: Ranks) -> Merging:
    """The rank takes the last bits of the value, so that one alone has the maximum."""
    values, spare = state[..., :1], (1 << (ranks.size - 1).bit_length()) - 1
    tie = torch.where(values.signbit(), ranks.rank, spare - ranks.rank)
    tagged = (values.contiguous().view(torch.int64) & ~spare | tie).view(torch.float64)
    # A tagged 0 would be a denormal, which a process may be set to flush.
    tagged = torch.where(values == 0, tie.double() * sys.float_info.min, tagged)
    peaks = yield (tagged := tagged.masked_fill(~values.isfinite(), -math.inf))
    totals = yield torch.where(tagged == peaks, state, 0.0)
    yield totals


def _stacked(state: Tensor, ranks: Ranks) -> Merging:
    table = state.new_zeros(ranks.size, *state.shape)
    table[ranks.rank] = state
    yield state.new_empty(0)
    table = yield table
    yield Stack.fold(table)


def _moments(state: Tensor, ranks: Ranks) -> Merging:
    """The powers are summed about one rank's mean, which is near enough to lose few digits."""
    count, mean, *powers = state.unbind(-1)
    pivot = yield torch.where((count > 0) & mean.isfinite(), mean, -math.inf)
    pivot = pivot.nan_to_num(neginf=0.0)
    gap = torch.where(count > 0, mean - pivot, 0.0)
    totals = yield torch.stack([count, count * gap, *Moments.shifted(count, gap, *powers)], -1)
    count, first, second, third, fourth = totals.unbind(-1)
    gap = first / count.clamp(min=1)
    second = second - count * gap**2
    third = third - 3 * gap * second - count * gap**3
    fourth = fourth - 4 * gap * third - 6 * gap**2 * second - count * gap**4
    yield torch.stack([count, pivot + gap, second, third, fourth], -1)


def _entropies(state: Tensor, ranks: Ranks) -> Merging:
    peak = yield _without_nan(state[..., :1])
    massless = torch.cat([peak, torch.zeros_like(state[..., 1:])], -1)
    totals = yield SoftmaxEntropy.fold(torch.stack([state, massless]))[..., 1:]
    yield torch.cat([peak, totals], -1)


# By fold, so that a subclass which merges in its own way is not taken for its base.
_MERGINGS: dict[Callable[[Tensor], Tensor], Callable[[Tensor, Ranks], Merging]] = {
    Sum.fold: _sums,
    Max.fold: _maxima,
    ArgMax.fold: _leaders,
    Stack.fold: _stacked,
    Moments.fold: _moments,
    SoftmaxEntropy.fold: _entropies,
}
