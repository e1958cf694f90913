"""The ledger of a GPU: one launch for each method."""

# Triton reads annotations as the types of device values, so the programs have none.
# mypy: allow-untyped-defs

import struct
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepwatch.compat.tensors import count_dispatch_modes, has_storage
from stepwatch.core.progress import FIELDS, WEIGHT
from stepwatch.loss.ledger import FACTORS, OTHER_VALUE, START, WEIGHTS, Ledger, Power, loss_dtype

OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}

_FIELDS, _WEIGHT, _SIZE = map(tl.constexpr, (FIELDS, WEIGHT, len(START)))
_WEIGHTS, _FACTORS, _OTHER_VALUE = map(tl.constexpr, (WEIGHTS, FACTORS, OTHER_VALUE))


def _program(function: Any) -> Any:
    """Nothing is specialized on values, so that no new variant needs compiling during a capture."""
    return triton.jit(function, do_not_specialize=range(function.__code__.co_argcount))


@triton.jit
def _wide(pointer):
    return tl.load(pointer).to(tl.float64)


@triton.jit
def _number(bits):
    """Triton would pass a Python float as a float32."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _rounded(value, like):
    return value.to(like.dtype.element_ty).to(tl.float64)


@triton.jit
def _stretch(pair, value):
    both = tl.where(tl.arange(0, 2) == 0, -value, value)
    known = tl.load(pair + tl.arange(0, 2))
    tl.debug_barrier()
    tl.store(pair + tl.arange(0, 2), tl.where((both > known) | (both != both), both, known))


@_program
def open_call(total, weight, bits: tl.int64, entry, mean):
    divisor = _number(bits) if weight is None else _wide(weight)
    value = tl.where(divisor == 0, 0.0, _wide(total))
    fields = tl.arange(0, _FIELDS)
    tl.store(
        entry + fields, tl.where(fields == 0, value, tl.where(fields <= _WEIGHT, divisor, 1.0))
    )
    tl.store(mean, (value / tl.where(divisor == 0, 1.0, divisor)).to(mean.dtype.element_ty))


@_program
def pass_back(entry, gradient, bits: tl.int64, power: tl.int32, reference, passed):
    # In float64 and then rounded, since Triton's float32 division is only approximate.
    weight = tl.load(entry + _WEIGHT)
    number = _rounded(_number(bits) * tl.where(power == 1, weight, 1.0), passed)
    value = _rounded(_wide(gradient) * number, passed)
    value /= tl.where((power == -1) & (weight != 0), _rounded(weight, passed), 1.0)
    if reference is not None:
        value /= tl.load(reference)
    tl.store(passed, tl.where(weight == 0, 0.0, value).to(passed.dtype.element_ty))


@_program
def count(buffer, entry, gradient, bits: tl.int64, scale):
    fields = tl.arange(0, _FIELDS)
    sums = tl.load(buffer + fields) + tl.load(entry + fields)
    tl.debug_barrier()
    tl.store(buffer + fields, sums)
    _stretch(buffer + _WEIGHTS, tl.load(entry + _WEIGHT))
    if gradient is not None:
        factor = _wide(gradient) * _number(bits)
        if scale is not None:
            factor /= _wide(scale)
        _stretch(buffer + _FACTORS, factor)


@_program
def compare(buffer, entry, gradient, loss, seed, bits: tl.int64):
    divisor = tl.load(entry + 1)
    expected = tl.load(entry) / tl.where(divisor == 0, 1.0, divisor) * _wide(gradient)
    found = _wide(loss) * _wide(seed)
    differs = tl.abs(found - expected) > _number(bits) * tl.abs(expected)
    tl.store(buffer + _OTHER_VALUE, 1.0, mask=differs & (tl.abs(found) < float("inf")))


@_program
def settle(reference, factor, weight, bits: tl.int64, ranks: tl.int32):
    known = tl.load(reference)
    ratio = known / tl.load(weight)
    product, excess = ratio * _number(bits), ratio * ranks.to(tl.float64)
    excess = tl.where((excess > 0) & (excess < float("inf")), excess, 1.0)
    halvings = tl.minimum(tl.floor(tl.log2(excess) + 0.5), 1.0).to(tl.int64)
    tl.debug_barrier()
    tl.store(factor, tl.where(tl.abs(product) < float("inf"), product, 1.0))
    tl.store(reference, known / _number((1023 + halvings) << 52))  # An exact power of two.


@_program
def take(buffer, start, findings, first: tl.int32):
    fields = tl.arange(0, 16)
    held = fields < _SIZE
    values = tl.load(buffer + fields, mask=held)
    tl.store(findings + fields - _FIELDS, values, mask=held & (fields >= _FIELDS))
    tl.debug_barrier()
    tl.store(buffer + fields, tl.load(start + fields, mask=held), mask=held & (fields >= first))


class TritonLedger(Ledger):
    """It leaves to torch the tensors of other devices, and those that hold no plain memory."""

    def open(self, total: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
        tensor, number = (weight, 0) if isinstance(weight, Tensor) else (None, weight)
        if tensor is not None and tensor.is_cpu and self.device.type != "cpu":
            tensor = tensor.to(self.device, non_blocking=True)
        if not self._reaches(total, tensor):
            return super().open(total, weight)
        entry, mean = self.buffer.new_empty(FIELDS), total.new_empty((), dtype=loss_dtype(total))
        self._launch(open_call, total, tensor, _bits(number), entry, mean)
        return entry, mean

    def pass_back(
        self, entry: Tensor, gradient: Tensor, number: float, power: Power, *, relative: bool
    ) -> Tensor:
        if gradient.requires_grad or not self._reaches(gradient):
            return super().pass_back(entry, gradient, number, power, relative=relative)
        passed, reference = torch.empty_like(gradient), self.reference if relative else None
        self._launch(pass_back, entry, gradient, _bits(number), power, reference, passed)
        return passed

    def count(
        self, entry: Tensor, gradient: Tensor | None, number: float, scale: Tensor | None
    ) -> None:
        if self._reaches(entry, gradient, scale):
            self._launch(count, self.buffer, entry, gradient, _bits(number), scale)
        else:
            super().count(entry, gradient, number, scale)

    def compare(
        self, entry: Tensor, gradient: Tensor, loss: Tensor, seed: Tensor, tolerance: float
    ) -> None:
        if self._reaches(entry, gradient, loss, seed):
            self._launch(compare, self.buffer, entry, gradient, loss, seed, _bits(tolerance))
        else:
            super().compare(entry, gradient, loss, seed, tolerance)

    def settle(self, weight: Tensor, number: float, ranks: int) -> None:
        if self._reaches(weight):
            self._launch(settle, self.reference, self.factor, weight, _bits(number), ranks)
        else:
            super().settle(weight, number, ranks)

    def take(self, first: int) -> Tensor:
        if not self._reaches():
            return super().take(first)
        findings = torch.empty_like(self._findings)
        self._launch(take, self.buffer, self._start, findings, first)
        return findings

    def _reaches(self, *tensors: Tensor | None) -> bool:
        if torch.compiler.is_compiling() or (self.buffer.is_cpu and count_dispatch_modes()):
            return False
        device, given = self.buffer.device, (each for each in tensors if each is not None)
        return all(type(t) is Tensor and t.device == device and has_storage(t) for t in given)

    def _launch(self, program: Any, *arguments: Any) -> None:
        with nullcontext() if self.buffer.is_cpu else torch.cuda.device(self.buffer.device):
            program[(1,)](*arguments, **OPTIONS)


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]
