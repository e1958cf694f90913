"""Finds the operations that a CUDA graph cannot hold, on any device, and the line that ran them."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepwatch.compat import tensors
from stepwatch.compat.tensors import TorchDispatchMode, has_storage, storage_id
from stepwatch.compat.trees import tensors_in
from stepwatch.core.errors import CaptureError

_MACHINERY = tuple(f"{sys.modules[name].__path__[0]}/" for name in ("torch", "stepwatch"))
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

_HOST_READ = "reads a tensor's value on the host ({}). Keep it a tensor, and branch by torch.where"
_SHAPE = "makes a tensor whose shape depends on values ({}). Mask with torch.where instead"
_HOST_DATA = (
    "copies host data to the device ({}). Make that tensor once beforehand, or use torch.full"
)
_READS = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}
_CHECKS_LOGITS = "normalize_logits_if_needed"  # A function of torchmetrics.
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Line(NamedTuple):
    file: str
    number: int

    @property
    def is_machinery(self) -> bool:
        return self.file.startswith(_MACHINERY)

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f'\n  File "{self.file}", line {self.number}\n    {text}'


def calling_lines() -> list[Line]:
    """Return the user's innermost line, and after it that of the library it called, if any."""
    in_library: list[Line] = []
    for frame, number in traceback.walk_stack(sys._getframe()):
        line = Line(frame.f_code.co_filename, number)
        if not line.is_machinery:
            if not line.file.startswith(_LIBRARIES):
                return [line, *in_library]
            in_library = in_library or [line]
    return in_library


def refusal(who: str, cause: str, lines: list[Line]) -> CaptureError:
    return CaptureError(f"{who} cannot be captured: it {cause}.{''.join(map(str, lines))}")


@contextmanager
def watching_for_hazards(device: torch.device, report: Callable[[str], None]) -> Iterator[None]:
    """Call `report` with the cause, ahead of each operation that a graph on `device` cannot hold.

    It takes two modes: one sees `tolist` and `torch.tensor`, the other sees into backward passes.
    """
    calls = _Calls(device, report)
    with calls, _Operators(device, report, calls):
        yield


class _Calls(TorchFunctionMode):
    def __init__(self, device: torch.device, report: Callable[[str], None]) -> None:
        super().__init__()
        self._device, self._report = device, report
        self._host_made: dict[int, Tensor] = {}  # By storage, which this keeps from being reused.
        self.checks_on_cpu_only = False

    def on_device(self, value: Any) -> bool:
        """On a CPU, all tensors stand for the device's but those just made from host data."""
        is_there = isinstance(value, Tensor) and value.device.type == self._device.type
        return is_there and not self._is_host_made(value)

    def note_host_made(self, results: Any) -> None:
        for tensor in tensors_in(results):
            if tensor.is_cpu and has_storage(tensor):
                self._host_made[storage_id(tensor)] = tensor

    def _is_host_made(self, tensor: Tensor) -> bool:
        return has_storage(tensor) and storage_id(tensor) in self._host_made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if cause := self._cause(name, args, kwargs):
            self._report(cause)
        classes = [*args[1:], kwargs.get("num_classes", -1)][0] if name == "one_hot" else -1
        self.checks_on_cpu_only = (
            classes != -1
            or name in ("quantile", "nanquantile")
            or (name == "__bool__" and any(c.co_name == _CHECKS_LOGITS for c in _running_code()))
        )
        try:
            result = func(*args, **kwargs)
        finally:
            self.checks_on_cpu_only = False
        inputs = list(tensors_in((args, kwargs))) if self._host_made else []
        if inputs and all(map(self._is_host_made, inputs)) and "device" not in kwargs:
            self.note_host_made(result)
        return result

    def _cause(self, name: str, args: Any, kwargs: Any) -> str | None:
        own = args[0] if args else None
        targets = [*args[1:], kwargs.get("device")]
        to_cpu = name == "to" and any(isinstance(t, str) and t == "cpu" for t in targets)
        if (name in _READS or to_cpu) and self.on_device(own):
            return _HOST_READ.format(name.strip("_"))
        is_storage = name == "untyped_storage" and self.on_device(own)
        if is_storage and torch.save.__code__ in _running_code():
            return _HOST_READ.format("torch.save")
        if name in _FROM_DATA and args and not isinstance(args[-1], Tensor):
            target = kwargs.get("device", own.device if name == "new_tensor" else None)  # type: ignore[union-attr]
            return _HOST_DATA.format(name) if self._is_device(target) else None
        moves = name in ("to", "type_as") and not self.on_device(own)
        if moves and any(self._is_device(t) or self.on_device(t) for t in targets):
            return _HOST_DATA.format(name)
        if name == "copy_" and self.on_device(own) and any(map(self._is_host_data, args[1:2])):
            return _HOST_DATA.format(name)
        if name in ("__getitem__", "__setitem__") and self.on_device(own):
            for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                if self._is_host_data(index) and getattr(index, "ndim", None) != 0 and len(index):
                    return _HOST_DATA.format(f"this {type(index).__name__} as an index")
        return None

    def _is_host_data(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.is_cpu and not self.on_device(value)
        return isinstance(value, list | tuple | range | np.ndarray)

    def _is_device(self, target: Any) -> bool:
        # The text "cpu" means the host, and `tensor.device` means wherever training runs.
        named = isinstance(target, torch.device) or (isinstance(target, str) and target != "cpu")
        return named and torch.device(target).type == self._device.type


def _running_code() -> Iterator[CodeType]:
    return (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))


class _Operators(TorchDispatchMode):
    def __init__(self, device: torch.device, report: Callable[[str], None], calls: _Calls) -> None:
        super().__init__()
        self._device, self._report, self._calls = device, report, calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with tensors.no_torch_function():
            if func is torch.ops.aten.lift_fresh.default:  # All Python or numpy data ends up here.
                self._calls.note_host_made(args)
            cause = self._cause(func, args, kwargs)
        if cause:
            self._report(cause)
        return func(*args, **kwargs)

    def _cause(self, op: Any, args: Any, kwargs: Any) -> str | None:
        if op is tensors.TO_COPY:
            source, target = args[0].device.type, (kwargs.get("device") or args[0].device).type
            if source != target and self._device.type in (source, target):
                return (_HOST_DATA if target == self._device.type else _HOST_READ).format("to")
        if not any(map(self._calls.on_device, tensors_in(args))):
            return None
        name = op.overloadpacket.__name__
        if torch.Tag.data_dependent_output in op.tags and not self._calls.checks_on_cpu_only:
            plain_read = op is tensors.READ_SCALAR
            return _HOST_READ.format("item, float or if" if plain_read else name)
        if name in tensors.INDEXING:
            masked = any(i.dtype in (torch.bool, torch.uint8) for i in tensors_in(args[1]))
            assigns_one = name != "index" and args[2].numel() == 1 and not any(args[3:4])
            is_masked_fill = assigns_one and not self._calls.on_device(args[2])
            return _SHAPE.format("a mask as an index") if masked and not is_masked_fill else None
        if torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None:
            return _SHAPE.format(name)
        if name == "copy_" and args[0].device.type != args[1].device.type:
            return (_HOST_READ if args[0].is_cpu else _HOST_DATA).format(name)
        return None
