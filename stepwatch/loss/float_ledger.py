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
from stepwatch.core.progress import COUNT, DIVISOR, FIELDS, TOTAL, WEIGHT
from stepwatch.loss.ledger import FACTORS, START, WEIGHTS, Ledger, Power, loss_dtype

_CPU = torch.device("cpu")
_START = array("d", START)


class FloatLedger(Ledger):
    """It leaves the work to torch while a mode, such as a graph's recorder, has to see it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffer, self._reference = _floats(self.buffer), _floats(self.reference)
        self._factor = _floats(self.factor)

    def open(self, total: Any, weight: Any) -> tuple[Tensor, Tensor]:
        is_number = type(weight) is int or type(weight) is float
        if not (_is_unwatched() and _is_plain(total) and (is_number or _is_plain(weight))):
            return super().open(total, weight)
        weight = weight if is_number else weight.tolist()
        value = total.tolist() if weight else 0.0
        return _tensor((value, weight, weight, 1)), _scalar(
            value / (weight or 1), loss_dtype(total)
        )

    def pass_back(
        self, entry: Tensor, gradient: Any, number: float, power: Power, *, relative: bool
    ) -> Tensor:
        if gradient.requires_grad or not (_is_unwatched() and _is_plain(gradient)):
            return super().pass_back(entry, gradient, number, power, relative=relative)
        weight, passed, dtype = entry.tolist()[WEIGHT], gradient.tolist(), gradient.dtype
        rounded = float if dtype is torch.float64 else _single
        if (factor := number * weight if power == 1 else number) != 1:
            passed = rounded(passed * rounded(factor))
        if power == -1:
            passed = _divided(passed, rounded(weight))
        if relative:
            passed = _divided(passed, self._reference[0])
        return _scalar(passed if weight else 0.0, dtype)

    def count(self, entry: Tensor, gradient: Any, number: float, scale: Tensor | None) -> None:
        on_cpu = entry.is_cpu and (scale is None or scale.is_cpu)
        if not (on_cpu and _is_unwatched() and (gradient is None or _is_plain(gradient))):
            return super().count(entry, gradient, number, scale)
        buffer, (total, divisor, weight, count) = self._buffer, entry.tolist()
        buffer[TOTAL] += total
        buffer[DIVISOR] += divisor
        buffer[WEIGHT] += weight
        buffer[COUNT] += count
        self._stretch(WEIGHTS, weight)
        if gradient is not None:
            factor = gradient.tolist() * number
            if (factor := factor if scale is None else _divided(factor, scale.item())) != 1:
                self._stretch(FACTORS, factor)
        return None

    def settle(self, weight: Any, number: float, ranks: int) -> None:
        if not _is_unwatched():
            return super().settle(weight, number, ranks)
        ratio = _divided(self._reference[0], weight.tolist())
        self._factor[0] = ratio * number if math.isfinite(ratio * number) else 1.0
        if 0 < ratio * ranks < math.inf:
            self._reference[0] /= 2.0 ** min(round(math.log2(ratio * ranks)), 1)
        return None

    def copy_window(self) -> Tensor:
        return _tensor(self._buffer[:FIELDS].tolist()) if _is_unwatched() else super().copy_window()

    def is_factor_one(self) -> bool:
        return self._factor[0] == 1 and _is_unwatched()

    def drop_if_clean(self, first: int) -> bool:
        buffer = self._buffer
        sound = buffer[WEIGHTS] <= 0 and buffer[WEIGHTS + 1] < math.inf
        if clean := sound and buffer[FACTORS:] == _START[FACTORS:] and _is_unwatched():
            buffer[first:] = _START[first:]
        return clean

    def take(self, first: int) -> Tensor:
        if not _is_unwatched():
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


def _is_unwatched() -> bool:
    return not (is_dynamo_compiling() or count_dispatch_modes() or count_function_modes())


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and has_storage(tensor)


def _tensor(values: Sequence[float]) -> Tensor:
    return torch.frombuffer(array("d", values), dtype=torch.float64)


def _scalar(value: float, dtype: torch.dtype) -> Tensor:
    if abs(value) > 1e38 and dtype is not torch.float64:
        value = _single(value)  # torch refuses to overflow.
    return torch.scalar_tensor(value, dtype=dtype, device=_CPU)


def _single(value: float) -> float:
    return c_float(value).value


def _divided(value: float, divisor: float) -> float:
    return value / divisor if divisor else value * math.inf
