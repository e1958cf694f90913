"""The compiled loops of the CPU kernel.

numba renews its cache only when this file changes, so nothing here is imported from another.
Arguments are plain addresses, which cost less to pass than a small tensor does to read.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

# To mypy an intrinsic would keep its first argument, which numba supplies.
intrinsic: Any = extending.intrinsic

PIECE = 2**18  # elements that one thread takes at a time, at most
_BLOCK = 2**12  # elements that stay in the cache for a second look
_FLOAT32, _BFLOAT16, _FLOAT16, _FLOAT64 = range(4)
_SIZES = (4, 2, 2, 8)  # of an element in each format
_LANES = 8  # More would not fit AVX2's registers.
_READ_AHEAD = 1536  # Bytes. On an AMD EPYC, 2,048 and 4,096 are a fifth slower.
_COLUMNS = 8  # before the moments


def _compiled(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

    def compile_now(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except Exception:  # The cache is unwritable or damaged. Any other fault comes again.
            return numba.njit(signature, **options)(function)

    return compile_now


def _pointer_to(element: Any) -> Any:
    pointer = types.CPointer(element)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return intrinsic(lambda _, address: (pointer(types.int64), generate))


_floats, _integers = _pointer_to(types.float64), _pointer_to(types.int64)


@intrinsic
def _fetch_and_add(_: Any, address: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, amount = arguments
        counter = builder.inttoptr(address, amount.type.as_pointer())
        return builder.atomic_rmw("add", counter, amount, "acq_rel")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _stack_memory(_: Any) -> Any:
    """Return the addresses of room for one row, and for one block of float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rooms = (cgutils.alloca_once(builder, ir.DoubleType(), size) for size in (16, _BLOCK))
        addresses = [builder.ptrtoint(room, ir.IntType(64)) for room in rooms]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(), generate


class _Vectors:
    """Emits LLVM's instructions for vectors of so many lanes, which are stored in one format.

    Half precision is converted by hand, because LLVM needs a runtime library for it on some CPUs.
    """

    def __init__(self, builder: Any, lanes: int, form: int, turn: int = 0) -> None:
        self.emit, self._lanes, self._form = builder, lanes, form
        self._starts_line = lanes > 1 and turn * lanes * _SIZES[form] % 64 == 0
        self.int16, self.int32 = (ir.VectorType(ir.IntType(bits), lanes) for bits in (16, 32))
        self.float32 = ir.VectorType(ir.FloatType(), lanes)
        self.float64 = ir.VectorType(ir.DoubleType(), lanes)
        self.exact = self.float64 if form == _FLOAT64 else self.float32
        self._stored = self.int16 if form in (_BFLOAT16, _FLOAT16) else self.exact

    def at(self, start: Any, index: Any, size: int = 0) -> Any:
        """Return the address of an element, which has the format's size unless told."""
        return self.emit.add(start, self.emit.mul(index, index.type(size or _SIZES[self._form])))

    def load(self, address: Any) -> Any:
        """Return the values at `address`, as float32 unless they are float64."""
        pointer = self.emit.inttoptr(address, self._stored.as_pointer())
        return self._decode(self.emit.load(pointer, align=1))

    def store(self, stored: Any, address: Any) -> None:
        self.emit.store(stored, self.emit.inttoptr(address, stored.type.as_pointer()), align=1)

    def round_and_store(self, values: Any, address: Any) -> Any:
        """Round to the nearest value of the format, or the even one, and return what was stored."""
        if self._stored is self.int16:
            narrow = self._narrow_bfloat if self._form == _BFLOAT16 else self._narrow_half
            values = self.emit.trunc(narrow(values), self.int16)
        self.store(values, address)
        return self._decode(values)

    def wide(self, values: Any) -> Any:
        if values.type == self.int32:
            return self.emit.sitofp(values, self.float64)
        return self.emit.fpext(values, self.float64)

    def repeat(self, scalar: Any) -> Any:
        single = self.emit.insert_element(self.float64(None), scalar, ir.IntType(32)(0))
        return self.emit.shuffle_vector(single, single, self.int32(0))

    def count(self, total: Any, flags: Any) -> Any:
        return self.emit.add(total, self.emit.zext(flags, self.int32))

    def call(self, name: str, *arguments: Any) -> Any:
        """Call an intrinsic that makes a float64 vector from others."""
        return self._call(name, self.float64, arguments)

    def reduce(self, name: str, values: Any) -> Any:
        scalar = ir.DoubleType()
        start = [scalar(0.0)] if name == "fadd" else []
        return self._call(f"vector.reduce.{name}", scalar, [*start, self.wide(values)], "reassoc")

    def prefetch(self, address: Any) -> None:
        if not self._starts_line:
            return
        ahead, flag = self.emit.add(address, address.type(_READ_AHEAD)), ir.IntType(32)
        pointer = self.emit.inttoptr(ahead, cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = self.emit.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
        self.emit.call(function, [pointer, flag(0), flag(3), flag(1)])  # data, to read soon

    def _call(self, name: str, result: Any, arguments: Sequence[Any], *flags: str) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        intrinsic = f"llvm.{name}.v{self._lanes}f64"
        function = cgutils.get_or_insert_function(self.emit.module, signature, intrinsic)
        return self.emit.call(function, arguments, fastmath=flags)

    def _decode(self, stored: Any) -> Any:
        if self._stored is not self.int16:
            return stored
        emit, bits = self.emit, self.emit.zext(stored, self.int32)
        bits = emit.shl(bits, self.int32(16)) if self._form == _BFLOAT16 else self._widen_half(bits)
        return emit.bitcast(bits, self.float32)

    def _widen_half(self, bits: Any) -> Any:
        emit, number = self.emit, self.int32
        magnitude = emit.and_(bits, number(0x7FFF))
        sign = emit.shl(emit.xor(bits, magnitude), number(16))
        finite = emit.icmp_signed("<", magnitude, number(0x7C00))
        rebias = emit.select(finite, number(112 << 23), number(224 << 23))
        normal = emit.add(emit.shl(magnitude, number(13)), rebias)
        tiny = emit.fmul(emit.sitofp(magnitude, self.float32), self.float32(2.0**-24))
        is_tiny = emit.icmp_signed("<", magnitude, number(0x400))
        return emit.or_(emit.select(is_tiny, emit.bitcast(tiny, number), normal), sign)

    def _narrow_bfloat(self, values: Any) -> Any:
        rounded = self._drop_bits(self.emit.bitcast(values, self.int32), 16)
        return self._unless_nan(values, rounded, 0x7FC0)

    def _narrow_half(self, values: Any) -> Any:
        emit, number = self.emit, self.int32
        bits = emit.bitcast(values, number)
        magnitude = emit.and_(bits, number(0x7FFFFFFF))
        sign = emit.lshr(emit.xor(bits, magnitude), number(16))
        normal = self._drop_bits(emit.sub(magnitude, number(112 << 23)), 13)
        normal = emit.select(emit.icmp_signed("<", normal, number(0x7C00)), normal, number(0x7C00))
        # The last bit of 0.5 is worth the smallest half, so this addition does the rounding.
        tiny = emit.fadd(emit.bitcast(magnitude, self.float32), self.float32(0.5))
        tiny = emit.sub(emit.bitcast(tiny, number), number(126 << 23))
        rounded = emit.select(emit.icmp_signed("<", magnitude, number(113 << 23)), tiny, normal)
        return emit.or_(self._unless_nan(values, rounded, 0x7E00), sign)

    def _drop_bits(self, bits: Any, count: int) -> Any:
        emit, number = self.emit, self.int32
        odd = emit.and_(emit.lshr(bits, number(count)), number(1))
        return emit.lshr(emit.add(emit.add(bits, number(2 ** (count - 1) - 1)), odd), number(count))

    def _unless_nan(self, values: Any, bits: Any, nan: int) -> Any:
        return self.emit.select(self.emit.fcmp_ordered("==", values, values), bits, self.int32(nan))


class _Total(NamedTuple):
    """What a loop accumulates."""

    kind: str  # a type of `_Vectors`
    start: float
    reduction: str
    chains: int = 1  # With two, a slow instruction need not wait for the last one's result.


def _vector_loop(arguments: Sequence[Any], *totals: _Total) -> Callable[[Any], Any]:
    """Make `loop(form, address, count, *arguments) -> totals` of a step that handles one vector.

    The vectors are spelt out because LLVM would choose four lanes on AVX2, and then each addition
    waits for the last, at half the speed of the memory.
    """

    def run(turns: list[_Vectors], step: Any, first: Any, stop: Any, *given: Any) -> list[Any]:
        vectors = turns[0]
        emit, lanes = vectors.emit, vectors.float64.count
        slots = [
            [cgutils.alloca_once_value(emit, getattr(vectors, kind)(start)) for _ in range(chains)]
            for kind, start, _, chains in totals
        ]
        with cgutils.for_range_slice(emit, first, stop, first.type(lanes * len(turns))) as (lap, _):
            for turn, each in enumerate(turns):
                index = emit.add(lap, first.type(turn * lanes))
                step(each, index, [chains[turn % len(chains)] for chains in slots], *given)
        return [
            vectors.reduce(total.reduction, reduce(emit.fadd, map(emit.load, chains)))
            for total, chains in zip(totals, slots, strict=True)
        ]

    def make(step: Any) -> Any:
        def generate(context: Any, emit: Any, signature: Any, values: Any) -> Any:
            form, address, count, *rest = cgutils.unpack_tuple(emit, values[0])
            whole = emit.and_(count, count.type(-2 * _LANES))
            results = [cgutils.alloca_once(emit, ir.DoubleType()) for _ in totals]
            for code in range(len(_SIZES)):
                with emit.if_then(emit.icmp_signed("==", form, form.type(code))):
                    pair = [_Vectors(emit, _LANES, code, turn) for turn in range(2)]
                    most = run(pair, step, count.type(0), whole, address, *rest)
                    left = run([_Vectors(emit, 1, code)], step, whole, count, address, *rest)
                    for total, a, b, result in zip(totals, most, left, results, strict=True):
                        emit.store(_combine(emit, total.reduction, a, b), result)
            return context.make_tuple(emit, signature.return_type, list(map(emit.load, results)))

        given = types.StarArgTuple([types.int64] * 3 + [*arguments])
        signature = types.Tuple([types.float64] * len(totals))(given)
        return intrinsic(lambda _, *values: (signature, generate))

    return make


def _combine(emit: Any, reduction: str, a: Any, b: Any) -> Any:
    if reduction == "fadd":
        return emit.fadd(a, b)
    return emit.select(emit.fcmp_ordered(">" if reduction == "fmax" else "<", a, b), a, b)


def _update(emit: Any, slot: Any, change: Callable[..., Any], *arguments: Any) -> None:
    emit.store(change(emit.load(slot), *arguments), slot)


def _add_product(vectors: _Vectors, slot: Any, a: Any, b: Any) -> None:
    vectors.emit.store(vectors.call("fmuladd", a, b, vectors.emit.load(slot)), slot)


_SUM, _PRODUCTS = _Total("float64", 0.0, "fadd"), _Total("float64", 0.0, "fadd", chains=2)
_TALLY = _Total("int32", 0, "fadd")
_HIGH, _LOW = _Total("exact", -inf, "fmax"), _Total("exact", inf, "fmin")


def _scanner(scaling: bool, absolute: bool) -> Any:
    """Make the loop for the sum, absolute sum, square sum, zeros, and extremes, void after NaN."""

    # Scaling leaves no registers for a second chain.
    @_vector_loop([types.float64], _SUM, _SUM, _SUM if scaling else _PRODUCTS, _TALLY, _HIGH, _LOW)
    def scan(vectors: _Vectors, index: Any, slots: Any, start: Any, scale: Any) -> None:
        emit, address = vectors.emit, vectors.at(start, index)
        total, magnitudes, squares, zeros, high, low = slots
        vectors.prefetch(address)
        x = vectors.load(address)
        if scaling:
            factor = emit.fptrunc(vectors.repeat(scale), vectors.exact)
            x = vectors.round_and_store(emit.fmul(x, factor), address)
        wide = vectors.wide(x)
        _update(emit, total, emit.fadd, wide)
        if absolute:
            _update(emit, magnitudes, emit.fadd, vectors.call("fabs", wide))
        _add_product(vectors, squares, wide, wide)
        _update(emit, zeros, vectors.count, emit.fcmp_ordered("==", x, x.type(0.0)))
        _update(emit, high, lambda old: _combine(emit, "fmax", old, x))
        _update(emit, low, lambda old: _combine(emit, "fmin", old, x))

    return scan


_scale_and_scan = _scanner(scaling=True, absolute=True)
_scan = _scanner(scaling=False, absolute=True)
_scan_without_absolute = _scanner(scaling=False, absolute=False)


@_vector_loop([], _TALLY)
def _count_finite(vectors: _Vectors, index: Any, slots: Any, start: Any) -> None:
    emit, x = vectors.emit, vectors.load(vectors.at(start, index))
    _update(emit, slots[0], vectors.count, emit.fcmp_ordered("==", emit.fsub(x, x), x.type(0.0)))


@_vector_loop([types.float64], _SUM, _SUM, _PRODUCTS, _PRODUCTS)
def _sum_powers(vectors: _Vectors, index: Any, slots: Any, start: Any, centre: Any) -> None:
    """Sum the first four powers of the distances from `centre`."""
    emit, address = vectors.emit, vectors.at(start, index)
    vectors.prefetch(vectors.at(address, index.type(_BLOCK)))  # The memory would be idle.
    gap = emit.fsub(vectors.wide(vectors.load(address)), vectors.repeat(centre))
    square = emit.fmul(gap, gap)
    _update(emit, slots[0], emit.fadd, gap)
    _update(emit, slots[1], emit.fadd, square)
    _add_product(vectors, slots[2], square, gap)
    _add_product(vectors, slots[3], square, square)


@_vector_loop([types.int64, types.int64])
def _subtract(vectors: _Vectors, index: Any, _: Any, start: Any, earlier: Any, out: Any) -> None:
    """Write the differences to `out`, as float64."""
    addresses = vectors.at(start, index), vectors.at(earlier, index)
    for address in addresses:
        vectors.prefetch(address)
    new, old = (vectors.wide(vectors.load(address)) for address in addresses)
    vectors.store(vectors.emit.fsub(new, old), vectors.at(out, index, _SIZES[_FLOAT64]))


@_compiled("void(int64, int64, int64)")
def clear(address: int, count: int, width: int) -> None:
    """Make so many rows empty."""
    cells = _floats(address)
    for first in range(0, count * width, width):
        for column in range(width):
            cells[first + column] = -inf if 6 <= column < _COLUMNS else 0.0


@_compiled("void(int64, int64, int64)")
def swap(first: int, second: int, count: int) -> None:
    ours, theirs = _floats(first), _floats(second)
    for cell in range(count):
        ours[cell], theirs[cell] = theirs[cell], ours[cell]


@_compiled("void(int64, int64, int64, int64, int64)")
def merge(state: int, rows: int, groups: int, count: int, width: int) -> None:
    """Merge so many rows, in order, into those of `state` that `groups` names."""
    for index in range(count):
        group = _integers(groups)[index] if groups else 0
        if group < 0:
            continue
        into, row = _floats(state + 8 * width * group), _floats(rows + 8 * width * index)
        for column in range(_COLUMNS):
            if column < 6:
                into[column] += row[column]
            elif row[column] > into[column] or np.isnan(row[column]):
                into[column] = row[column]
        if width == _COLUMNS or not row[8]:
            continue
        total, apart = into[8] + row[8], row[9] - into[9]
        # How far each mean lies above the joint one.
        ours, theirs = -apart * (row[8] / total), apart * (into[8] / total)
        mean = into[9] - ours if into[8] > row[8] else row[9] - theirs
        second = third = fourth = 0.0
        for part, gap in ((into, ours), (row, theirs)):
            if part[8]:
                moved = part[8] * gap * gap
                second += part[10] + moved
                third += part[11] + gap * (3 * part[10] + moved)
                fourth += part[12] + gap * (4 * part[11] + gap * (6 * part[10] + moved))
        into[8], into[9], into[10], into[11], into[12] = total, mean, second, third, fourth


@_compiled("void(int64[::1], int64, int64, int64, float64, boolean, boolean)")
def read(
    job: Any, spans: int, state: int, width: int, scale: float, absolute: bool, subtracts: bool
) -> None:
    """Merge spans into `state`. Threads that call this alike share the work, and change no bit.

    `job` has two counters at 0, then the spans' addresses, counts, formats, groups and addresses to
    subtract, and then room for each piece's row and group.
    """
    taken, column = np.int64(job.ctypes.data), 8 * spans
    finished, table = taken + 8, taken + 16
    addresses, counts = _integers(table), _integers(table + column)
    formats, owners = _integers(table + 2 * column), _integers(table + 3 * column)
    earlier, rows = _integers(table + 4 * column), table + 5 * column
    groups = rows + 8 * width * ((len(job) - 2 - 5 * spans) // (width + 1))
    row, differences = _stack_memory()
    cells = _floats(row)
    block = _BLOCK if subtracts or width > _COLUMNS else PIECE
    piece, done, mine = 0, 0, _fetch_and_add(taken, 1)
    for span in range(spans):
        for first in range(0, counts[span] if owners[span] >= 0 else 0, PIECE):
            piece += 1
            if piece <= mine:
                continue
            _integers(groups)[mine], target = owners[span], rows + 8 * width * mine
            clear(target, 1, width)
            for start in range(first, min(first + PIECE, counts[span]), block):
                form, count = formats[span], min(block, counts[span] - start)
                offset = start * _SIZES[form]
                address = addresses[span] + offset
                if subtracts:
                    _subtract(form, address, count, earlier[span] + offset, differences)
                    form, address = _FLOAT64, differences
                if scale != 1:
                    found = _scale_and_scan(form, address, count, scale)
                elif absolute:
                    found = _scan(form, address, count, scale)
                else:
                    found = _scan_without_absolute(form, address, count, scale)
                total, magnitudes, squares, zeros, high, low = found
                cells[0], cells[1], cells[2], cells[3] = count, total, magnitudes, squares
                cells[4], cells[5], cells[6], cells[7] = zeros, 0.0, high, -low
                if not squares < inf:  # rare, so the scan does not pay for it
                    cells[5] = count - _count_finite(form, address, count)[0]
                    if np.isnan(squares):
                        cells[6] = cells[7] = squares
                if width > _COLUMNS:
                    one, two, three, four = _sum_powers(form, address, count, total / count)
                    rest = one / count  # what the mean's rounding left over
                    cells[8], cells[9], cells[10] = count, total / count + rest, two - rest * one
                    cells[11] = three - rest * (3 * two - 2 * rest * one)
                    cells[12] = four - rest * (4 * three - rest * (6 * two - 3 * rest * one))
                merge(target, row, 0, 1, width)
            done, mine = done + 1, _fetch_and_add(taken, 1)
    if done and _fetch_and_add(finished, done) + done == piece:  # The last to finish merges.
        merge(state, rows, groups, piece, width)


@_compiled("void(int64, int64, int64, int64, int64, int64, boolean)")
def read_one(
    address: int, count: int, form: int, group: int, state: int, width: int, absolute: bool
) -> None:
    """`read` for a span of one piece. Python would take longer to make its job than to run it."""
    job = np.zeros(7 + width + 1, np.int64)
    job[2], job[3], job[4], job[5] = address, count, form, group
    read(job, 1, state, width, 1.0, absolute, False)
