"""Private operations on tensors, the modes that see them, and devices that lack float64."""

import numbers
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.utils import _python_dispatch, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

NUMBER = numbers.Real | np.bool_  # NumPy's bool, unlike Python's, is not registered as one.

assert_async = torch._assert_async
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
group_by_device_and_dtype: Callable[..., Any] = torch._C._group_tensors_by_device_and_dtype
has_storage = torch._C._has_storage
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass
uncoalesced_values = Tensor._values

count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
no_dispatch_modes = _python_dispatch._disable_current_modes
no_torch_function = torch._C.DisableTorchFunction
no_subclass_torch_function = torch._C.DisableTorchFunctionSubclass

declared_arguments: Callable[[Any], list[torch.Argument]] = attrgetter("_schema.arguments")
TO_COPY = torch.ops.aten._to_copy.default
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def foreach_clone(tensors: list[Tensor]) -> list[Tensor]:
    """Copy with one operation for each device and dtype. Older torch has none of this name."""
    copies: list[Any] = [None] * len(tensors)
    groups = group_by_device_and_dtype([tensors], True) if tensors else {}
    for (_, dtype), ((alike,), positions) in groups.items():
        exact = dtype.is_floating_point and dtype.itemsize > 1
        made = torch._foreach_mul(alike, 1) if exact else map(Tensor.clone, alike)
        for position, copy in zip(positions, made, strict=True):
            copies[position] = copy
    return copies


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def outside_selective_checkpoint() -> AbstractContextManager[Any]:
    mode = _python_dispatch._get_current_dispatch_mode()
    caching = isinstance(mode, checkpoint._CachingTorchDispatchMode)
    return _python_dispatch._pop_mode_temporarily() if caching else nullcontext()


def wide_device(device: torch.device) -> torch.device:
    """Return the device on which to keep float64 values about tensors on `device`."""
    return torch.device("cpu") if device.type == "mps" else device


def on_wide_device(tensor: Tensor) -> Tensor:
    """Return the tensor with no need of a gradient, on a device that has float64."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.cpu() if tensor.is_mps else tensor


def at_least_single(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def widen(tensor: Tensor) -> Tensor:
    """Return a detached float64 copy, or a complex128 one."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return on_wide_device(tensor.detach()).to(wide, copy=True)
