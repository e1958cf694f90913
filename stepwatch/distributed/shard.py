"""This rank's part of one logical parameter, cut into pieces for the statistics."""

import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.distributed import is_dtensor, split_like
from stepwatch.compat.trees import local
from stepwatch.distributed.holdings import Block, Holding
from stepwatch.distributed.schemes import Along, Flat, Position, Shape
from stepwatch.metrics.pieces import Piece, Place, as_real

Indices = Callable[[], Sequence[Tensor]]


class Shard:
    """A holding, once the other ranks have told the rest.

    Attributes:
        copies: The ranks that hold this same part.
        counts: Whether this rank is the one of them whose values go into statistics.
        size: How many elements it has.
        is_split: Whether it may be only a part of the logical tensor.
        is_first: Whether it has that tensor's first element.
        has_all_of_gradient: Whether it has all that the gradient source gives for its parameter.
        simple: Whether the parameter's own tensor is exactly this part.
    """

    def __init__(
        self, holding: Holding, position: Position, rank: int, weights: Callable[[Tensor], Tensor]
    ) -> None:
        self._weights, self.shape = weights, holding.scheme.shape
        self._start = holding.part.start if isinstance(holding.part, Flat) else None
        self.name, self.parameter = holding.naming.name, holding.parameter
        self.copies, self.counts = position.copies, rank == position.copies[0] and holding.size > 0
        self.size, self._window = holding.size, holding.window
        is_whole = holding.window is None
        self.has_all_of_gradient = is_whole or holding.trimmed
        self.simple = is_whole and not is_dtensor(holding.parameter)
        identity, part, shape = (self.name, position.owner), holding.part, holding.scheme.shape
        salt = (zlib.crc32(self.name.encode()) + (position.owner or 0)) << 30
        self.is_split = part is not None
        self.is_first = holding.size > 0 and _is_first(part, position)
        self._cuts: list[tuple[slice, int, Place]] = []
        self.place = Place(positions=_positions_in_whole, salt=salt)
        if isinstance(part, Flat):
            self._cuts = list(_cut_flat(identity, shape, part, salt))
        elif isinstance(part, Along):
            parts = [(position.offset,) if dim == part.dim else () for dim in range(len(shape))]
            block = part.dim, position.offset, shape[part.dim]
            indices = partial(_indices_along, position.shape, *block)
            self.place = _place_of_block(identity, position.shape, parts, indices, salt)
        elif isinstance(part, Block):
            parts = [(part.position,) if dim == part.dim else () for dim in range(len(shape))]
            indices = partial(_indices_of_block, shape, part)
            self.place = _place_of_block(identity, shape, parts, indices, salt)
            self._cuts = list(_cut_block(identity, holding.parameter.shape, part, self.place))
        elif part is not None:
            indices = partial(_indices_of_dtensor, holding.parameter)
            self.place = _place_of_block(identity, shape, part, indices, salt)

    def own_part(self, tensor: Tensor) -> Tensor:
        """Return this shard's values in the parameter, its gradient, or a tensor like those."""
        values, window = local(tensor), self._window
        if window is None:
            return values
        values = values.detach().reshape(-1)
        return values if len(values) == window.stop - window.start else values[window]

    def weights(self) -> Tensor:
        """Return this shard's weights, as the optimizer has them."""
        weights = self._weights(self.parameter)
        return weights if self.simple else self.own_part(weights)

    def whole_rows(self, values: Tensor) -> Tensor:
        """Of what `own_part` gave, return the entries of dimension 0 that it has all of."""
        if self._start is None:
            return values if values.ndim > 1 else values[:0]
        width = math.prod(self.shape[1:])
        values = values[-self._start % width :]
        return values[: len(values) // width * width].view(-1, width)

    def pieces(self, values: Tensor, group: int) -> list[Piece]:
        if not self._cuts:
            return [Piece(as_real(values), group, self.place)]
        return [Piece(values[span].view(rows, -1), group, at) for span, rows, at in self._cuts]


def _is_first(part: Any, position: Position) -> bool:
    if isinstance(part, Flat):
        return not part.start
    if isinstance(part, Along):
        return not position.offset
    if isinstance(part, Block):
        return not part.position and _is_first(part.run, position)
    return not any(index for splits in part or () for _, index, _ in splits)


def _place_of_block(
    identity: Hashable, shape: tuple[int, ...], parts: Sequence[Any], indices: Indices, salt: int
) -> Place:
    """Place a part that has a set of indices in each dimension, which `parts` names."""
    *leading, last = parts

    @cache
    def positions_on(device: torch.device) -> tuple[Tensor, Tensor]:
        *outer, columns = indices()
        rows = torch.zeros(1, dtype=torch.int64, device="cpu")
        for size, index in zip(shape, outer, strict=False):
            rows = (rows[:, None] * size + index).flatten()
        return (rows * shape[-1]).to(device), columns.to(device)

    return Place(
        rows=(identity, tuple(leading)) if last else None,
        columns=(identity, last) if any(leading) else None,
        positions=lambda values: positions_on(values.device),
        salt=salt,
    )


def _positions_in_whole(values: Tensor, start: int = 0) -> tuple[Tensor, Tensor]:
    width = values.shape[-1] if values.ndim else 1
    rows = torch.arange(math.prod(values.shape[:-1]), device=values.device)
    return rows * width + start, torch.arange(width, device=values.device)


def _indices_along(shape: tuple[int, ...], dim: int, offset: int, size: int) -> list[Tensor]:
    indices = [torch.arange(full, device="cpu") for full in shape]
    indices[dim] = indices[dim][offset : offset + size]
    return indices


def _indices_of_block(shape: Shape, block: Block) -> list[Tensor]:
    indices = [torch.arange(full, device="cpu") for full in shape]
    by_part = indices[block.dim].view(block.stride, block.parts, -1)
    indices[block.dim] = by_part[:, block.position].flatten()
    return indices


def _indices_of_dtensor(tensor: Any) -> list[Tensor]:
    """Split index vectors exactly as the placements split the tensor."""
    whole = [torch.arange(n, device="cpu").view([1] * d + [n]) for d, n in enumerate(tensor.shape)]
    return [split_like(tensor, index, {dim}).flatten() for dim, index in enumerate(whole)]


def _cut_flat(
    identity: Hashable, shape: Shape, run: Flat, salt: int
) -> Iterator[tuple[slice, int, Place]]:
    """Cut a run of the flattened tensor into the end of a row, whole rows, and a row's start."""
    width = shape[-1] if shape else 1
    position, start, stop = run.start, run.start, run.start + run.size
    while position < stop:
        row, column = divmod(position, width)
        rows = (stop - position) // width if column == 0 else 0
        length = rows * width or min(width - column, stop - position)
        place = Place(
            rows=None if rows else (identity, row),
            columns=identity,
            first_column=column,
            width=width,
            positions=partial(_positions_in_whole, start=position),
            salt=salt,
        )
        yield slice(position - start, position - start + length), rows or 1, place
        position += length


def _cut_block(
    identity: Hashable, shape: Shape, block: Block, whole: Place
) -> Iterator[tuple[slice, int, Place]]:
    """Cut a run of a block that has `shape`. The other blocks are cut at the same elements."""
    if block.run is None:
        return
    for span, rows, place in _cut_flat((identity, block.position), shape, block.run, whole.salt):
        row = (block.run.start + span.start) // shape[-1]
        positions = partial(_positions_in_block, whole.positions, row, place.first_column)
        if block.dim == len(shape) - 1:
            yield span, rows, replace(place, rows=(identity, row, rows), positions=positions)
        else:
            yield span, rows, replace(place, columns=identity, positions=positions)


def _positions_in_block(
    of_block: Any, row: int, column: int, values: Tensor
) -> tuple[Tensor, Tensor]:
    (rows, columns), (height, width) = of_block(values), values.shape
    return rows[row : row + height], columns[column : column + width]
