"""The compiled loops of the CPU kernel.

numba renews its cache only when this file changes, so nothing here is imported from another.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types

# To mypy an intrinsic would keep its first argument, which numba supplies.
intrinsic: Any = extending.intrinsic

_PIECE = 2**18  # elements that one thread takes at a time, at most
_FLOAT32, _BFLOAT16, _FLOAT16, _FLOAT64 = range(4)


def _compiled(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def compile_now(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            return numba.njit(signature, nogil=True, cache=True)(function)
        except Exception:  # The cache is unwritable or damaged. Any other fault comes again.
            return numba.njit(signature, nogil=True)(function)

    return compile_now


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic
def _fetch_and_add(_: Any, counter: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(counter)(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, arguments[1], "monotonic")

    return types.int64(counter, types.int64), generate


def _vectorizable(name: str) -> Any:
    """Make a `max` or `min` that LLVM can vectorize, and whose result is void after a NaN."""

    @intrinsic
    def extreme(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = arguments[0].type
            function = builder.module.declare_intrinsic(
                name, [kind], ir.FunctionType(kind, [kind, kind])
            )
            return builder.call(function, arguments, fastmath=("nnan", "nsz"))

        return a(a, a), generate

    return extreme


_larger, _smaller = _vectorizable("llvm.maxnum"), _vectorizable("llvm.minnum")


@numba.njit(inline="always")
def _as_it_is(value: Any) -> Any:
    return value


@numba.njit(inline="always")
def _from_bfloat16(bits: Any) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@numba.njit(inline="always")
def _from_float16(bits: Any) -> Any:
    # By hand, because LLVM's conversion needs a runtime library on CPUs that lack the instruction.
    magnitude = np.int32(bits & 0x7FFF)
    rebias = 224 << 23 if magnitude >= 0x7C00 else 112 << 23
    normal = np.int32((magnitude << 13) + rebias).view(np.float32)
    value = np.float32(magnitude) * np.float32(2.0**-24) if magnitude < 0x400 else normal
    return -value if bits & 0x8000 else value


def _reader(storage: Any, decode: Any) -> Any:
    """Make the loop that fills a row from a piece in one format."""

    # Sums may be reordered, so that they vectorize, but NaN and inf keep their meaning.
    @numba.njit(fastmath={"reassoc", "contract"})
    def read(address: int, count: int, row: Any) -> None:
        stored = numba.carray(_pointer(address), count, storage)
        total = absolute = squares = 0.0
        zeros = nonfinite = np.int32(0)
        high = low = decode(stored[0])
        for i in range(count):
            value = decode(stored[i])
            wide = np.float64(value)
            total += wide
            absolute += abs(wide)
            squares += wide * wide
            zeros = np.int32(zeros + (value == 0))
            high, low = _larger(high, value), _smaller(low, value)
        if not np.isfinite(absolute):  # rare, so the loop above does not pay for it
            for i in range(count):
                nonfinite = np.int32(nonfinite + (not np.isfinite(decode(stored[i]))))
        row[0], row[1], row[2], row[3] = count, total, absolute, squares
        row[4], row[5] = zeros, nonfinite
        row[6] = np.nan if np.isnan(absolute) else high
        row[7] = np.nan if np.isnan(absolute) else -low

    return read


_read_float32 = _reader(np.float32, _as_it_is)
_read_bfloat16 = _reader(np.uint16, _from_bfloat16)
_read_float16 = _reader(np.uint16, _from_float16)
_read_float64 = _reader(np.float64, _as_it_is)


@_compiled("int64[:, ::1](int64[:, ::1])")
def cut(spans: Any) -> Any:
    """Cut spans into pieces, each a row of: its span, address, count and format."""
    total = 0
    for span in range(spans.shape[1]):
        total += (spans[1, span] + _PIECE - 1) // _PIECE
    pieces = np.empty((total, 4), np.int64)
    piece = 0
    for span in range(spans.shape[1]):
        address, count, form = spans[0, span], spans[1, span], spans[2, span]
        itemsize = 4 if form == _FLOAT32 else 8 if form == _FLOAT64 else 2
        for start in range(0, count, _PIECE):
            pieces[piece, 0], pieces[piece, 1] = span, address + start * itemsize
            pieces[piece, 2], pieces[piece, 3] = min(_PIECE, count - start), form
            piece += 1
    return pieces


@_compiled("void(int64[:, ::1], float64[:, ::1], int64[::1])")
def read_pieces(pieces: Any, rows: Any, taken: Any) -> None:
    """Fill the rows of pieces until none is left. Threads share the work through `taken`."""
    batch = 1 + len(pieces) // 256
    while True:
        first = _fetch_and_add(taken, batch)
        if first >= len(pieces):
            return
        for piece in range(first, min(first + batch, len(pieces))):
            address, count, form = pieces[piece, 1], pieces[piece, 2], pieces[piece, 3]
            if form == _FLOAT32:
                _read_float32(address, count, rows[piece])
            elif form == _BFLOAT16:
                _read_bfloat16(address, count, rows[piece])
            elif form == _FLOAT16:
                _read_float16(address, count, rows[piece])
            else:
                _read_float64(address, count, rows[piece])


@_compiled("void(int64[:, ::1], float64[:, ::1], float64[:, ::1])")
def merge(pieces: Any, rows: Any, summary: Any) -> None:
    """Merge pieces' rows into their spans', or into the only one, in an order that is fixed."""
    for span in range(len(summary)):
        for column in range(8):
            summary[span, column] = 0.0 if column < 6 else -np.inf
    for piece in range(len(pieces)):
        span = pieces[piece, 0] if len(summary) > 1 else 0
        for column in range(6):
            summary[span, column] += rows[piece, column]
        for column in range(6, 8):
            if rows[piece, column] > summary[span, column] or np.isnan(rows[piece, column]):
                summary[span, column] = rows[piece, column]
