"""Finds tensors whose memory has been taken from them, as FSDP and offloading do.

Such a tensor keeps its shape. To read it crashes the process, also through torch's own operations.
"""

from collections.abc import Callable, Sequence
from itertools import filterfalse
from operator import attrgetter, le

import torch
from torch import Tensor, UntypedStorage, nn

from stepwatch.compat.tensors import has_storage, is_wrapper_subclass
from stepwatch.metrics.kernels.memory import is_dense, owns_its_values

_PLAIN = {Tensor, nn.Parameter}
_nbytes_of = attrgetter("nbytes")


class FreedMemoryError(RuntimeError):
    """A tensor was to be read, and its storage is too small for it."""


def require_memory(tensors: Sequence[Tensor], name: Callable[[int], str] | None = None) -> None:
    """Raise if one of the tensors cannot be read. `name` tells which, from its position."""
    if torch.compiler.is_compiling() or _clearly_held(tensors):
        return
    for position, tensor in enumerate(tensors):
        if is_freed(tensor):
            raise FreedMemoryError(
                f"{name(position) if name else 'A tensor'} (shape {tuple(tensor.shape)}, "
                f"{tensor.dtype}) cannot be read, because its memory has been freed. FSDP does "
                "that to the parameters that it gathers, and offloading may too. Take parameters "
                "from a sharded model before its first forward pass, and free no tensor while it "
                "is still to be measured."
            ) from None


def is_freed(tensor: Tensor) -> bool:
    """Whether any of its elements lies beyond the end of its storage."""
    if is_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return any(is_freed(part) for part in parts if isinstance(part, Tensor))
    if tensor.is_nested or not (owns_its_values(type(tensor)) and has_storage(tensor)):
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps) + 1
    return tensor.numel() > 0 and end * tensor.itemsize > tensor.untyped_storage().nbytes()


def _clearly_held(tensors: Sequence[Tensor]) -> bool:
    """Settle the usual tensors with no Python for each."""
    if not set(map(type, tensors)) <= _PLAIN:
        return False
    try:
        ends = map(_nbytes_of, tensors)
        if any(map(Tensor.storage_offset, tensors)):
            ends = map(_dense_end, tensors)
        fit = all(map(le, ends, map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))))
        return fit and all(map(is_dense, filterfalse(Tensor.is_contiguous, tensors)))
    except RuntimeError:  # One has no storage of its own: it is sparse, say.
        return False


def _dense_end(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize + tensor.nbytes
