"""Where tensors' elements lie in memory, and walking them in that order."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import add, attrgetter, le, mul
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

# The formats that fused kernels read, by the codes that they branch on.
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
_FORMATS_AND_SIZES = {dtype: (form, dtype.itemsize) for dtype, form in FORMATS.items()}


Span = tuple[int, int, int]  # An address, a count of elements, and a format.

_dtype_of = attrgetter("dtype")


class Spans(NamedTuple):
    """Each tensor of a list as one stretch of memory."""

    addresses: list[int]
    counts: list[int]
    formats: list[int]


def span_of(tensor: Tensor) -> Span | None:
    """Return `None` unless the tensor's values are all there, in one stretch of its memory."""
    try:
        form, size = _FORMATS_AND_SIZES[tensor.dtype]
        address, count = tensor.data_ptr(), tensor.numel()
        has_span = not count or (
            (type(tensor) is Tensor or owns_its_values(type(tensor)))
            and address  # Lazy zeros and lazy negations do not hold their values in memory.
            and not tensor.is_neg()
            and (tensor.is_contiguous() or is_dense(tensor))
            and (tensor.storage_offset() + count) * size <= tensor.untyped_storage().nbytes()
        )
    except (KeyError, RuntimeError):  # It has another dtype, or is sparse.
        return None
    return (address, count, form) if has_span else None


def find_spans(tensors: Sequence[Tensor]) -> tuple[Spans, list[int]]:
    """Return the tensors' spans, and the positions of those that have none and are left empty."""
    try:
        if spans := _usual_spans(tensors):
            return spans, []
    except (KeyError, RuntimeError):
        pass
    found = list(map(span_of, tensors))
    columns = zip(*(span or (0, 0, 0) for span in found), strict=True)
    return Spans(*map(list, columns)), [place for place, span in enumerate(found) if span is None]


def _usual_spans(tensors: Sequence[Tensor]) -> Spans | None:
    """Settle tensors that are contiguous and of one dtype, with no Python for each of them."""
    kinds, dtypes = set(map(type, tensors)), set(map(_dtype_of, tensors))
    if len(dtypes) > 1 or not all(map(owns_its_values, kinds)):
        return None
    form, size = _FORMATS_AND_SIZES[dtypes.pop()]
    addresses, counts = list(map(Tensor.data_ptr, tensors)), list(map(Tensor.numel, tensors))
    rooms = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    ends = map(add, map(Tensor.storage_offset, tensors), counts)
    fit = all(map(le, map(mul, ends, repeat(size)), rooms))
    held = fit and all(addresses) and not any(map(Tensor.is_neg, tensors))
    if held and all(map(Tensor.is_contiguous, tensors)):
        return Spans(addresses, counts, [form] * len(counts))
    return None


def owns_its_values(kind: type[Tensor]) -> bool:
    """A subclass that wraps other tensors has an address too, with no memory behind it."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements leave no gaps."""
    channels_last = tensor.is_contiguous(memory_format=torch.channels_last)  # quick to ask
    return channels_last or in_memory_order(tensor).is_contiguous()


def exact_float(dtype: torch.dtype) -> torch.dtype:
    """Return the narrower of float32 and float64 that holds this dtype's values."""
    if dtype.is_complex:
        raise TypeError(
            f"stepwatch's statistics are for real tensors, and this one is {dtype}. "
            "Pass torch.view_as_real(tensor) or tensor.abs()."
        )
    return torch.float32 if dtype.is_floating_point and dtype.itemsize <= 4 else torch.float64


def in_memory_order(tensor: Tensor, of: Tensor | None = None) -> Tensor:
    """Return a view of the same elements, which is contiguous if they leave no gaps.

    With `of`, a tensor of the same shape, the order is that one's.
    """
    of = tensor if of is None else of
    if of.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(of.dim()), key=of.stride().__getitem__)[::-1])


def chunks(tensors: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    """Cut tensors of one shape, which is not empty, alike into views of at most `limit` values."""
    tensors = [in_memory_order(tensor, tensors[0]) for tensor in tensors]
    count = tensors[0].numel()
    if count <= limit:
        yield tensors
    elif all(tensor.is_contiguous() for tensor in tensors):
        yield from zip(*(tensor.view(-1).split(limit) for tensor in tensors), strict=True)
    elif slices_per_chunk := limit // (count // len(tensors[0])):
        yield from zip(*(tensor.split(slices_per_chunk) for tensor in tensors), strict=True)
    else:
        for parts in zip(*(tensor.unbind() for tensor in tensors), strict=True):
            yield from chunks(parts, limit)


def lie_alike(tensor: Tensor, other: Tensor) -> bool:
    """Whether the elements of two dense tensors of one shape follow in the same order."""
    return tensor.stride() == other.stride() or (tensor.is_contiguous() and other.is_contiguous())
