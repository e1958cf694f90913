"""A part of a logical tensor, with what a statistic must know about the rest of it."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.compat.tensors import assert_async

_CPU_BLOCK = 2**17  # Float64 temporaries of this size stay in the cache.
_ACCELERATOR_BLOCK = 2**23


@dataclass(frozen=True)
class Place:
    """Where a piece lies in its tensor, which is seen as rows along the last dimension.

    Attributes:
        rows: A name for the piece's rows, if pieces elsewhere continue them under the same name.
        columns: The same for its columns.
        first_column: Where the piece starts among the columns of that name.
        width: How many columns have that name. By default, as many as the piece has.
        share_rows: Completes rows at once instead: it stacks a tensor with those of the ranks that
            continue the rows, and returns `None` on all but one of them.
        positions: Gives each row's and each column's share of an element's position in the tensor.
        salt: Sets this tensor's positions apart from those of other tensors.
    """

    rows: Hashable = None
    columns: Hashable = None
    first_column: int = 0
    width: int | None = None
    share_rows: Callable[[Tensor], Tensor | None] | None = None
    positions: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    salt: int = 0


WHOLE = Place()


class Piece(NamedTuple):
    """Local values, the index of their group, and a mask that is false for padding."""

    values: Tensor
    group: int = 0
    place: Place = WHOLE
    mask: Tensor | None = None


def as_real(tensor: Tensor) -> Tensor:
    """Give a complex tensor a last dimension for its two parts, which count as two values."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(1, -1) if tensor.ndim < 2 else tensor.flatten(0, -2)


def fit_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `mask` as booleans of `shape`. It may leave out that shape's last dimensions."""
    sizes = zip(mask.shape, shape, strict=False)
    if mask.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but must have the leading dimensions of the "
            f"tensor, whose shape is {tuple(shape)}."
        )
    if mask.is_floating_point():
        message = "mask has negative values. For an additive attention mask, pass mask == 0."
        assert_async((mask >= 0).all(), message)  # Reads nothing back from a device.
    return mask.bool().reshape(*mask.shape, *[1] * (len(shape) - mask.ndim)).expand(shape)


def blocks(matrix: Tensor) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix into blocks small enough to convert to float64."""
    height, width = matrix.shape
    size = _CPU_BLOCK if matrix.is_cpu else _ACCELERATOR_BLOCK
    across = max(1, min(width, size))
    down = size // across
    for top in range(0, height, down):
        for left in range(0, width, across):
            yield slice(top, min(top + down, height)), slice(left, min(left + across, width))
