"""The device code that reads tensors. Each program turns one piece of one span into a row.

A thread keeps its own statistics until the end of its piece, so the loop has no exchange between
threads. There are no atomics, so results are the same from run to run.

What may be absent is passed as an address, or 0, and nothing is specialized on values. That leaves
few variants to compile, and none during a capture.
"""

# Triton reads annotations as the types of device values, so most arguments have none.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

# A tile is made of lanes of 16 bytes, of which each thread loads four at once.
_THREADS = tl.constexpr(128)
_LANES = tl.constexpr(512)
TILE = 4096  # The elements in a tile of the narrowest format.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}


@triton.jit
def _widen(x):
    if x.dtype == tl.bfloat16:
        # By its bits, because Triton's interpreter converts subnormal values wrongly.
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def _multiply(x, factor):
    """Round the product to the nearest value of the format, and to an even one in a tie."""
    wide = _widen(x)
    product = wide * factor.to(wide.dtype)
    if x.dtype == tl.bfloat16:  # The interpreter would cut the bits off.
        bits = product.to(tl.int32, bitcast=True)
        bits = tl.where(product == product, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        x = product.to(x.dtype)
    return x


@triton.jit
def _load(source, offsets, valid, subtracts: tl.constexpr, writes: tl.constexpr):
    """Return the values to be summarized, with zeros in the lanes that are not `valid`."""
    now, before, factor = source
    mask = valid[:, None]
    x = tl.load(now + offsets, mask, other=0.0)
    if subtracts:
        earlier = tl.load(before + offsets, mask, other=0.0)
        values = _widen(x).to(tl.float64) - _widen(earlier).to(tl.float64)
    elif factor == 1:
        values = _widen(x)
    else:
        product = _multiply(x, factor)
        if writes:
            tl.store(now + offsets, product, mask)
        values = tl.where(mask, _widen(product), 0.0)
    return values


@triton.jit
def _by_thread(x):
    return tl.sum(tl.sum(x, 2), 0)


@triton.jit
def _add_tile(state, tile, valid_lanes, center, moments: tl.constexpr):
    """Add each thread's lanes to its own statistics."""
    total, absolute, squares, nonzero, nonfinite, high, low, first, second, third, fourth = state
    x = tl.reshape(tile, (_LANES // _THREADS, _THREADS, tile.shape[1]))
    valid = tl.reshape(valid_lanes, (_LANES // _THREADS, _THREADS))
    # float32 counts a piece exactly, and a GPU adds it twice as fast as integers.
    nonzero += _by_thread((x != 0).to(tl.float32))
    nonfinite += _LANES // _THREADS * tile.shape[1] - _by_thread(
        (tl.abs(x) < float("inf")).to(tl.float32)
    )
    high = tl.maximum(high, tl.max(tl.where(valid, tl.max(x, 2), float("-inf")), 0))
    low = tl.minimum(low, tl.min(tl.where(valid, tl.min(x, 2), float("inf")), 0))
    wide = x.to(tl.float64)
    total += _by_thread(wide)
    absolute += _by_thread(tl.abs(wide))
    squares += _by_thread(wide * wide)
    if moments:
        gap = wide - tl.where(valid, center, 0.0)[:, :, None]
        square = gap * gap
        first += _by_thread(gap)
        second += _by_thread(square)
        third += _by_thread(square * gap)
        fourth += _by_thread(square * square)
    return total, absolute, squares, nonzero, nonfinite, high, low, first, second, third, fourth


@triton.jit
def finite_or_zero(x):
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def store_moments(row, count, center, firsts, seconds, thirds, fourths):
    """Add up sums of powers about `center`, and move them to their own mean."""
    gap = tl.sum(firsts) / tl.maximum(count, 1.0)
    second, third, fourth = tl.sum(seconds), tl.sum(thirds), tl.sum(fourths)
    shift = count * gap * gap
    tl.store(row + 8, count)
    tl.store(row + 9, center + gap)
    tl.store(row + 10, second - shift)
    tl.store(row + 11, third - gap * (3 * second - 2 * shift))
    tl.store(row + 12, fourth - gap * (4 * third - gap * (6 * second - 3 * shift)))


@triton.jit
def _store_row(row, state, count, center, moments: tl.constexpr):
    total, absolute, squares, nonzero, nonfinite, high, low, first, second, third, fourth = state
    magnitude = tl.sum(absolute)
    tl.store(row, count)
    tl.store(row + 1, tl.sum(total))
    tl.store(row + 2, magnitude)
    tl.store(row + 3, tl.sum(squares))
    tl.store(row + 4, count - tl.sum(nonzero).to(tl.float64))
    tl.store(row + 5, tl.sum(nonfinite).to(tl.float64))
    # Triton's max skips NaN. The absolute sum is NaN just when an element is.
    tl.store(row + 6, tl.where(magnitude == magnitude, tl.max(high).to(tl.float64), magnitude))
    tl.store(row + 7, tl.where(magnitude == magnitude, -tl.min(low).to(tl.float64), magnitude))
    if moments:
        store_moments(row, count, center, first, second, third, fourth)


@triton.jit
def _read_piece(piece, dtype: tl.constexpr, subtracts: tl.constexpr, moments: tl.constexpr):
    row, address, since, start, count, factor = piece
    size: tl.constexpr = dtype.primitive_bitwidth // 8
    per_lane: tl.constexpr = 16 // size
    pointer: tl.constexpr = tl.pointer_type(dtype)
    address, since, lanes = address + start * size, since + start * size, tl.arange(0, _LANES)
    anywhere = address.to(pointer), since.to(pointer), factor

    # Powers are summed about the mean of the first elements. Those are a 512th of the piece or
    # more, so moving the sums to the piece's own mean costs at most 9 bits.
    center = tl.zeros((), tl.float64)
    if moments:
        sample = _load(anywhere, lanes[:, None], lanes < count, subtracts, False).to(tl.float64)
        sampled = tl.maximum(tl.minimum(count, _LANES), 1).to(tl.float64)
        center = finite_or_zero(tl.sum(sample) / sampled)

    zero, none = tl.zeros((_THREADS,), tl.float64), tl.zeros((_THREADS,), tl.float32)
    low = tl.full((_THREADS,), float("inf"), tl.float64 if subtracts or size == 8 else tl.float32)
    state = zero, zero, zero, none, none, -low, low, zero, zero, zero, zero

    # Only addresses that the compiler knows to be aligned get 16-byte loads.
    head = tl.minimum((-address & 15).to(tl.int32) // size, count)
    filled = (count - head) // per_lane
    if subtracts:
        filled = tl.where((address - since) & 15 == 0, filled, 0)
    now = tl.multiple_of(((address + 15) & -16).to(pointer), 16)
    before = tl.multiple_of(((since + 15) & -16).to(pointer), 16)
    for done in range(0, filled, _LANES):
        valid = done + lanes < filled
        offsets = (done + lanes)[:, None] * per_lane + tl.arange(0, per_lane)[None, :]
        tile = _load((now, before, factor), offsets, valid, subtracts, True)
        state = _add_tile(state, tile, valid, center, moments)

    # What lies before and after those lanes.
    left = count - filled * per_lane
    for done in range(0, left, _LANES):
        index = done + lanes
        position = tl.where(index < head, index, index + filled * per_lane)
        edges = _load(anywhere, position[:, None], index < left, subtracts, True)
        state = _add_tile(state, edges, index < left, center, moments)
    _store_row(row, state, count.to(tl.float64), center, moments)


@triton.jit
def is_due(due):
    return tl.load(due.to(tl.int64).to(tl.pointer_type(tl.int8)), due != 0, other=1) != 0


@triton.jit(
    do_not_specialize=[
        *("due", "scale", "table", "spans"),
        *("address", "count", "form", "since", "piece_size"),
    ],
    do_not_specialize_on_alignment=["rows"],
)
def read_pieces(
    rows,
    due: tl.int64,
    scale: tl.int64,
    table: tl.int64,
    spans: tl.int32,
    address: tl.int64,
    count: tl.int64,
    form: tl.int64,
    since: tl.int64,
    piece_size: tl.int64,
    subtracts: tl.constexpr,
    moments: tl.constexpr,
):
    """Fill one of `rows` for each piece of the table's spans, or else of the span given.

    The table lists the spans' first pieces and the number of pieces, and then their addresses,
    counts and formats, and the addresses of what to subtract.
    """
    factor = tl.load(scale.to(tl.int64).to(tl.pointer_type(tl.float64)), scale != 0, other=1.0)
    if is_due(due) | (factor != 1):
        number = tl.program_id(0).to(tl.int64)
        start = number * piece_size
        if table != 0:
            entries = table.to(tl.int64).to(tl.pointer_type(tl.int64))
            span, beyond = 0, spans
            while beyond - span > 1:
                middle = (span + beyond) // 2
                reached = tl.load(entries + middle) <= number
                span, beyond = tl.where(reached, middle, span), tl.where(reached, beyond, middle)
            start -= tl.load(entries + span) * piece_size
            entry = entries + spans + 1 + span
            address = tl.load(entry)
            count = tl.load(entry + spans)
            form = tl.load(entry + 2 * spans)
            if subtracts:
                since = tl.load(entry + 3 * spans)
        row = rows + number * (13 if moments else 8)
        size = tl.minimum(count - start, piece_size).to(tl.int32)
        piece = row, address, since, start, size, factor
        if form == 0:
            _read_piece(piece, tl.float32, subtracts, moments)
        elif form == 1:
            _read_piece(piece, tl.bfloat16, subtracts, moments)
        elif form == 2:
            _read_piece(piece, tl.float16, subtracts, moments)
        else:
            _read_piece(piece, tl.float64, subtracts, moments)
