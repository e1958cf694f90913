"""The ledger of a CPU, where a value costs nothing to read, and Python beats torch on scalars."""

import math
from array import array
from collections.abc import Sequence
from ctypes import c_float
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from stepwatch.compat.tensors import count_dispatch_modes, count_function_modes, has_storage
from stepwatch.core.progress import FIELDS, WEIGHT
from stepwatch.loss.ledger import FACTORS, START, WEIGHTS, Ledger, Power, loss_dtype

_NO_TENSORS = {int, float, type(None)}
_CPU = torch.device("cpu")
_START = array("d", START)


class FloatLedger(Ledger):
    """It leaves the work to torch while a mode, such as a graph's recorder, has to see it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffer, self._reference = _floats(self.buffer), _floats(self.reference)
        self._factor = _floats(self.factor)

    def open(self, total: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
        if not _readable(total, weight):
            return super().open(total, weight)
        weight = _number(weight)
        value = _number(total) if weight else 0.0
        entry = _tensor((value, weight, weight, 1))
        return entry, _scalar(value / (weight or 1), loss_dtype(total))

    def pass_back(
        self, entry: Tensor, gradient: Tensor, number: float, power: Power, *, relative: bool
    ) -> Tensor:
        if gradient.requires_grad or not _readable(gradient):
            return super().pass_back(entry, gradient, number, power, relative=relative)
        rounded = float if gradient.dtype == torch.float64 else _single
        weight = entry.tolist()[WEIGHT]
        passed = rounded(_number(gradient) * rounded(number * weight if power == 1 else number))
        passed = _divided(passed, rounded(weight)) if power == -1 else passed
        passed = _divided(passed, self._reference[0]) if relative else passed
        return _scalar(passed if weight else 0.0, gradient.dtype)

    def count(
        self, entry: Tensor, gradient: Tensor | None, number: float, scale: Tensor | None
    ) -> None:
        if not _readable(entry, gradient, scale):
            return super().count(entry, gradient, number, scale)
        fields = entry.tolist()
        for field, value in enumerate(fields):
            self._buffer[field] += value
        self._stretch(WEIGHTS, fields[WEIGHT])
        if gradient is not None:
            factor = _number(gradient) * number
            self._stretch(FACTORS, factor if scale is None else _divided(factor, scale.item()))
        return None

    def settle(self, weight: Tensor, number: float, ranks: int) -> None:
        if not _readable():
            return super().settle(weight, number, ranks)
        ratio = _divided(self._reference[0], _number(weight))
        self._factor[0] = ratio * number if math.isfinite(ratio * number) else 1.0
        if 0 < ratio * ranks < math.inf:
            self._reference[0] /= 2.0 ** min(round(math.log2(ratio * ranks)), 1)
        return None

    def copy_window(self) -> Tensor:
        return _tensor(self._buffer[:FIELDS].tolist()) if _readable() else super().copy_window()

    def is_factor_one(self) -> bool:
        return self._factor[0] == 1 and _readable()

    def drop_if_clean(self, first: int) -> bool:
        buffer = self._buffer
        sound = buffer[WEIGHTS] <= 0 and buffer[WEIGHTS + 1] < math.inf
        if clean := sound and buffer[FACTORS:] == _START[FACTORS:] and _readable():
            buffer[first:] = _START[first:]
        return clean

    def take(self, first: int) -> Tensor:
        if not _readable():
            return super().take(first)
        findings = _tensor(self._buffer[FIELDS:].tolist())
        self._buffer[first:] = _START[first:]
        return findings

    def _stretch(self, field: int, value: float) -> None:
        """Widen a range. A NaN stays, as in `torch.maximum`."""
        buffer = self._buffer
        if math.isnan(value) or -value > buffer[field]:
            buffer[field] = -value
        if math.isnan(value) or value > buffer[field + 1]:
            buffer[field + 1] = value


def _floats(tensor: Tensor) -> Any:
    return tensor.view(-1).numpy().data


def _number(value: Any) -> float:
    return value.tolist() if type(value) is Tensor else value  # type: ignore[return-value]


def _readable(*values: Any) -> bool:
    if is_dynamo_compiling() or count_dispatch_modes() or count_function_modes():
        return False
    for each in values:
        if type(each) is Tensor:
            if not (each.is_cpu and has_storage(each)):
                return False
        elif type(each) not in _NO_TENSORS:
            return False
    return True


def _tensor(values: Sequence[float]) -> Tensor:
    return torch.frombuffer(array("d", values), dtype=torch.float64)


def _scalar(value: float, dtype: torch.dtype) -> Tensor:
    value = value if dtype == torch.float64 else _single(value)  # torch refuses to overflow.
    return torch.scalar_tensor(value, dtype=dtype, device=_CPU)


def _single(value: float) -> float:
    return c_float(value).value


def _divided(value: float, divisor: float) -> float:
    return value / divisor if divisor else value * math.inf
