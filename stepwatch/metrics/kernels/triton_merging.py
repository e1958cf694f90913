"""The device code that merges rows and empties them, written like that of `triton_programs`."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from stepwatch.metrics.kernels.triton_programs import finite_or_zero, is_due, store_moments

# A merge waits for memory once for each batch of rows, so the batches are large.
_BATCH = tl.constexpr(1024)
OPTIONS = {"num_warps": 16, "enable_fp_fusion": True}


@triton.jit
def _find_rows(group, done, width: tl.constexpr):
    """Return the next batch of a group's rows. The one before the first is the target itself."""
    target, rows, order, first, beyond = group
    place = done + tl.arange(0, _BATCH)
    valid = place < beyond
    index = place.to(tl.int64)
    if order != 0:
        entries = order.to(tl.int64).to(tl.pointer_type(tl.int64))
        index = tl.load(entries + place, valid & (place >= first), other=0)
    addresses = tl.where(place < first, target, rows + index * (8 * width))
    return addresses.to(tl.pointer_type(tl.float64)), valid


@triton.jit
def _merge_columns(group, start, beyond, width: tl.constexpr):
    columns = tl.arange(0, 8)
    adds = columns[None, :] < 6
    empty = tl.where(adds, tl.zeros((_BATCH, 8), tl.float64), float("-inf"))
    merged = empty
    for done in range(start, beyond, _BATCH):
        rows, valid = _find_rows(group, done, width)
        part = tl.load(rows[:, None] + columns[None, :], valid[:, None], other=empty)
        peak = tl.where((part > merged) | (part != part), part, merged)
        merged = tl.where(adds, merged + part, peak)
    # Triton's max skips NaN, so the sum carries it.
    total = tl.sum(tl.where(adds | (merged != merged), merged, 0.0), 0)
    return tl.where((columns < 6) | (total != total), total, tl.max(merged, 0))


@triton.jit
def _merge_moments(target, group, start, beyond):
    zero = tl.zeros((_BATCH,), tl.float64)
    counts, sums, firsts, seconds, thirds, fourths = zero, zero, zero, zero, zero, zero
    for done in range(start, beyond, _BATCH):
        rows, valid = _find_rows(group, done, 13)
        count = tl.load(rows + 8, valid, other=0.0)
        counts += count
        sums += count * tl.load(rows + 9, valid, other=0.0)
    total = tl.sum(counts)
    center = finite_or_zero(tl.sum(sums) / tl.maximum(total, 1.0))
    for done in range(start, beyond, _BATCH):
        rows, valid = _find_rows(group, done, 13)
        count = tl.load(rows + 8, valid, other=0.0)
        gap = tl.where(count > 0, tl.load(rows + 9, valid, other=0.0) - center, 0.0)
        second = tl.load(rows + 10, valid, other=0.0)
        third = tl.load(rows + 11, valid, other=0.0)
        fourth = tl.load(rows + 12, valid, other=0.0)
        shift = count * gap * gap
        firsts += count * gap
        seconds += second + shift
        thirds += third + gap * (3 * second + shift)
        fourths += fourth + gap * (4 * third + gap * (6 * second + shift))
    store_moments(target, total, center, firsts, seconds, thirds, fourths)


@triton.jit(do_not_specialize=["targets", "rows", "due", "bounds", "order", "count", "keeps"])
def merge(
    targets: tl.int64,
    rows: tl.int64,
    due: tl.int64,
    bounds: tl.int64,
    order: tl.int64,
    count: tl.int32,
    keeps: tl.int32,
    width: tl.constexpr,
):
    """Merge rows into each of `targets`, along with what it holds if `keeps` is 1.

    Target i gets the places from `bounds[i]` to `bounds[i + 1]`, or with no bounds the first
    `count`. `order` gives the row in each place, unless that is the row of the same number.
    """
    if is_due(due):
        number = tl.program_id(0).to(tl.int64)
        entry = bounds.to(tl.int64).to(tl.pointer_type(tl.int64)) + number
        first = tl.load(entry, bounds != 0, other=0).to(tl.int32)
        beyond = tl.load(entry + 1, bounds != 0, other=count).to(tl.int32)
        if first < beyond:
            address = targets + number * (8 * width)
            group, target = (
                (address, rows, order, first, beyond),
                address.to(tl.pointer_type(tl.float64)),
            )
            tl.store(target + tl.arange(0, 8), _merge_columns(group, first - keeps, beyond, width))
            if width == 13:
                _merge_moments(target, group, first - keeps, beyond)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["state", "copy"])
def take(state, copy, width: tl.int32):
    """Copy each row of `state`, and empty it."""
    columns = tl.arange(0, 16)
    offsets, valid = tl.program_id(0) * width + columns, columns < width
    tl.store(copy + offsets, tl.load(state + offsets, valid), valid)
    tl.debug_barrier()  # The thread that empties a column need not be the one that copied it.
    peaks = (columns == 6) | (columns == 7)
    tl.store(state + offsets, tl.where(peaks, float("-inf"), tl.zeros((16,), tl.float64)), valid)
