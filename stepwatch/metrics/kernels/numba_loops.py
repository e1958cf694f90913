"""The compiled loops of the CPU kernel.

numba renews its cache only when this file changes, so nothing here is imported from another.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

# To mypy an intrinsic would keep its first argument, which numba supplies.
intrinsic: Any = extending.intrinsic

_PIECE = 2**18  # elements that one thread takes at a time, at most
_FLOAT32, _BFLOAT16, _FLOAT16, _FLOAT64 = range(4)
_SIZES = (4, 2, 2, 8)  # of an element in each format
_LANES = 8  # More would not fit AVX2's registers.
_READ_AHEAD = 2048  # bytes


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


class _Vectors:
    """Emits LLVM's instructions for vectors of so many lanes."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.emit = builder
        self.int16, self.int32 = (ir.VectorType(ir.IntType(bits), lanes) for bits in (16, 32))
        self.float32 = ir.VectorType(ir.FloatType(), lanes)
        self.float64 = ir.VectorType(ir.DoubleType(), lanes)
        self._suffix = f"v{lanes}f64"

    def load(self, address: Any, form: int) -> Any:
        """Return the values at `address`, as float32 unless they are float64."""
        stored = {_FLOAT32: self.float32, _FLOAT64: self.float64}.get(form, self.int16)
        values = self.emit.load(self.emit.inttoptr(address, stored.as_pointer()), align=1)
        if stored is not self.int16:
            return values
        bits = self.emit.zext(values, self.int32)
        bits = self.emit.shl(bits, self.int32(16)) if form == _BFLOAT16 else self._widen_half(bits)
        return self.emit.bitcast(bits, self.float32)

    def wide(self, values: Any) -> Any:
        if values.type == self.int32:
            return self.emit.sitofp(values, self.float64)
        return self.emit.fpext(values, self.float64)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an intrinsic that takes a float64 vector."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        intrinsic = f"llvm.{name}.{self._suffix}"
        function = cgutils.get_or_insert_function(self.emit.module, signature, intrinsic)
        return self.emit.call(function, arguments, fastmath=("reassoc",))

    def prefetch(self, address: Any) -> None:
        pointer, flag = self.emit.inttoptr(address, cgutils.voidptr_t), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = self.emit.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
        self.emit.call(function, [pointer, flag(0), flag(3), flag(1)])  # data, to read soon

    def _widen_half(self, bits: Any) -> Any:
        # By hand, because LLVM's conversion needs a runtime library on CPUs with no instruction.
        emit, number = self.emit, self.int32
        magnitude = emit.and_(bits, number(0x7FFF))
        sign = emit.shl(emit.xor(bits, magnitude), number(16))
        finite = emit.icmp_signed("<", magnitude, number(0x7C00))
        rebias = emit.select(finite, number(112 << 23), number(224 << 23))
        normal = emit.add(emit.shl(magnitude, number(13)), rebias)
        tiny = emit.fmul(emit.sitofp(magnitude, self.float32), self.float32(2.0**-24))
        is_tiny = emit.icmp_signed("<", magnitude, number(0x400))
        return emit.or_(emit.select(is_tiny, emit.bitcast(tiny, number), normal), sign)


def _scanner(form: int, lanes: int) -> Any:
    """Make `scan(address, vectors)`: their sum, absolute sum, square sum, zeros, max and min.

    The extremes are void after a NaN. The vectors are spelt out because LLVM would choose four
    lanes on AVX2, and then each addition waits for the last, at half the speed of the memory.
    """

    def generate(context: Any, emit: Any, signature: Any, arguments: Any) -> Any:
        start, count = arguments
        vectors, word = _Vectors(emit, lanes), start.type
        narrow, wide = vectors.float64 if form == _FLOAT64 else vectors.float32, vectors.float64
        starts = wide(0.0), wide(0.0), wide(0.0), vectors.int32(0), narrow(-inf), narrow(inf)
        slots = [cgutils.alloca_once_value(emit, value) for value in starts]
        with cgutils.for_range(emit, count) as loop:
            address = emit.add(start, emit.mul(loop.index, word(lanes * _SIZES[form])))
            vectors.prefetch(emit.add(address, word(_READ_AHEAD)))
            x = vectors.load(address, form)
            wide_x = vectors.wide(x)
            total, absolute, squares, zeros, high, low = map(emit.load, slots)
            updated = (
                emit.fadd(total, wide_x),
                emit.fadd(absolute, vectors.call("fabs", wide, wide_x)),
                vectors.call("fmuladd", wide, wide_x, wide_x, squares),
                emit.add(zeros, emit.zext(emit.fcmp_ordered("==", x, narrow(0.0)), vectors.int32)),
                emit.select(emit.fcmp_ordered(">", high, x), high, x),
                emit.select(emit.fcmp_ordered("<", low, x), low, x),
            )
            for value, slot in zip(updated, slots, strict=True):
                emit.store(value, slot)
        *sums, high, low = (vectors.wide(emit.load(slot)) for slot in slots)
        scalar = ir.DoubleType()
        results = [
            *(vectors.call("vector.reduce.fadd", scalar, scalar(0.0), each) for each in sums),
            vectors.call("vector.reduce.fmax", scalar, high),
            vectors.call("vector.reduce.fmin", scalar, low),
        ]
        return context.make_tuple(emit, signature.return_type, results)

    def scan(_: Any, address: Any, vectors: Any) -> Any:
        return types.UniTuple(types.float64, 6)(types.int64, types.int64), generate

    return intrinsic(scan)


def _reader(form: int, bits: Any, exponent: int) -> Any:
    """Make the loop that fills a row from a piece in one format, whose `exponent` is a mask."""
    scan, scan_singly, size = _scanner(form, _LANES), _scanner(form, 1), _SIZES[form]

    @numba.njit
    def read(address: int, count: int, row: Any) -> None:
        left = count % _LANES
        most = scan(address, count // _LANES)
        rest = scan_singly(address + (count - left) * size, left)
        row[0] = count
        for column in range(4):
            row[1 + column] = most[column] + rest[column]
        row[5], row[6], row[7] = 0, max(most[4], rest[4]), -min(most[5], rest[5])
        if not np.isfinite(row[2]):  # rare, so the scan does not pay for it
            stored, nonfinite = numba.carray(_pointer(address), count, bits), 0
            for i in range(count):
                nonfinite += stored[i] & exponent == exponent
            row[5] = nonfinite
            if np.isnan(row[2]):
                row[6] = row[7] = np.nan

    return read


_read_float32 = _reader(_FLOAT32, np.int32, 0xFF << 23)
_read_bfloat16 = _reader(_BFLOAT16, np.int16, 0xFF << 7)
_read_float16 = _reader(_FLOAT16, np.int16, 0x1F << 10)
_read_float64 = _reader(_FLOAT64, np.int64, 0x7FF << 52)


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
        for start in range(0, count, _PIECE):
            pieces[piece, 0], pieces[piece, 1] = span, address + start * _SIZES[form]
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
