"""Which part of a logical activation a tensor on this rank is, and whether it counts."""

import zlib
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepwatch.compat.autograd import in_dual_level
from stepwatch.compat.distributed import in_dry_run, is_dtensor, split_like
from stepwatch.compat.trees import local
from stepwatch.distributed.collectives import settled, stacked_on_first, without_partials
from stepwatch.distributed.declarations import declared
from stepwatch.distributed.holdings import splits_of
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.names import SOURCES, enclosing
from stepwatch.metrics.layouts import Layout, Owned, Replicated, Sharded
from stepwatch.metrics.pieces import Piece, Place, as_real, fit_mask


class LocalPart(NamedTuple):
    """The values that this rank has to count.

    Attributes:
        columns: Tells this part's columns from those of the ranks that continue its rows.
        row_groups: The groups of those ranks.
        split_dims: The dimensions of which other ranks that see this batch hold other parts.
    """

    values: Tensor
    columns: Any = None
    row_groups: tuple[dist.ProcessGroup, ...] = ()
    split_dims: frozenset[int] = frozenset()


class ActivationLayout:
    """How one source of one module is laid out over the ranks, looked up once a run."""

    def __init__(self, inventory: Inventory, source: str, module: str) -> None:
        self._inventory, self._module, self._key = inventory, module, f"{source}:{module or '*'}"
        # What is observed inside a module is observed inside those around it too.
        modules = [module] if source in SOURCES else [module, *enclosing(module)]
        layout = declared(inventory.layouts, *(f"{source}:{each}" for each in modules))
        layout = layout or inventory.activations.get(f"{source}:{module}")
        self._declared, self._alone = layout, inventory.ranks.size == 1
        self._salt = zlib.crc32(f"{module}/{inventory.ranks.rank}".encode()) << 30
        # Whether this rank counts all of a plain tensor.
        if isinstance(layout, Replicated):
            self._counts_all = inventory.topology.leads
        elif isinstance(layout, Owned):
            self._counts_all = layout.copies is None or layout.copies.rank() == 0
        else:
            self._counts_all = self._alone or (layout is None and inventory.topology.copies <= 1)

    def counts_as_is(self, tensor: Tensor) -> bool:
        """Whether it is an ordinary real tensor, all of whose values this rank has to count."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return False
        ordinary = not (tensor.is_nested or tensor.is_complex() or in_dual_level())
        return ordinary and self._counts_all and (self._alone or not in_dry_run())

    def part(self, tensor: Tensor) -> LocalPart | None:
        """Return `None` where another rank counts these values, or they are no part of training."""
        inventory, layout, key = self._inventory, self._declared, self._key
        if not self._alone and in_dry_run():
            return None
        if is_dtensor(tensor):
            counts = _mesh_counts(inventory, tensor.device_mesh, layout, key)  # type: ignore[attr-defined]
            return _part_of_dtensor(tensor) if counts else None
        tensor = settled(tensor)
        if self._counts_all:
            return LocalPart(tensor)
        if isinstance(layout, Replicated | Owned):
            return None
        if isinstance(layout, Sharded):
            return _declared_shard(inventory, tensor, layout, key)
        raise ValueError(
            f"{key} is a plain tensor on {inventory.topology.copies} ranks that see the same "
            "batch, so it may be a copy or a shard. Tell the adapter: "
            f"layouts={{{key!r}: sw.Replicated()}}, or sw.Sharded(dim, group) for a shard. "
            "Globs work too."
        )

    def piece(self, tensor: Tensor, mask: Tensor | None, group: int) -> Piece | None:
        if (part := self.part(tensor)) is None:
            return None
        values = as_real(_packed(part.values) if part.values.is_nested else part.values)
        place = Place(
            columns=(self._module, part.columns),  # Other microbatches and ranks go on with them.
            share_rows=partial(stacked_on_first, part.row_groups) if part.row_groups else None,
            salt=self._salt,
        )
        if mask is not None:
            mask = fit_mask(_mask_of_part(local(mask), tensor), values.shape)
        return Piece(values, group, place, mask)


def _declared_shard(inventory: Inventory, tensor: Tensor, layout: Sharded, key: str) -> LocalPart:
    copies = inventory.topology.copies
    group: Any = layout.group or dist.group.WORLD
    if group.size() < copies or (layout.group is None and group.size() != copies):
        raise ValueError(
            f"layouts: {key} needs the group of the {copies} ranks that see one batch, as in "
            f"sw.Sharded({layout.dim}, group=mesh['tp'].get_group())."
        )
    if not -tensor.ndim <= layout.dim < tensor.ndim:
        raise ValueError(f"layouts: {key} has {tensor.ndim} dimensions, so no dim={layout.dim}.")
    dims = frozenset({layout.dim % tensor.ndim})
    if tensor.ndim - 1 in dims:
        return LocalPart(tensor, group.rank(), (group,), dims)
    return LocalPart(tensor, split_dims=dims)


def _mesh_counts(inventory: Inventory, mesh: Any, layout: Layout | None, key: str) -> bool:
    """Placements say nothing of the ranks outside the mesh that see the same batch."""
    topology = inventory.topology
    if mesh.get_coordinate() is None:
        return False
    if mesh.size() >= topology.copies:
        return True
    if isinstance(layout, Replicated):
        return topology.leader in mesh.mesh.flatten().tolist()
    if isinstance(layout, Owned):
        return layout.copies is None or layout.copies.rank() == 0
    raise ValueError(
        f"{key} is on a mesh of {mesh.size()} of the {topology.copies} ranks that see the same "
        f"batch. If the others have a copy, tell the adapter layouts={{{key!r}: sw.Replicated()}}, "
        "and otherwise sw.Owned()."
    )


def _part_of_dtensor(tensor: Any) -> LocalPart | None:
    mesh = tensor.device_mesh
    (tensor,) = without_partials([tensor])
    placed = list(zip(tensor.placements, mesh.get_coordinate(), strict=True))
    if any(index and placement.is_replicate() for placement, index in placed):
        return None
    splits = splits_of(tensor)
    row_groups = tuple(
        mesh.get_group(mesh_dim)
        for mesh_dim, (placement, _) in enumerate(placed)
        if getattr(placement, "dim", None) == tensor.ndim - 1 and mesh.size(mesh_dim) > 1
    )
    dims = frozenset(dim for dim, split in enumerate(splits) if split)
    return LocalPart(settled(local(tensor)), splits[-1] if row_groups else None, row_groups, dims)


def _packed(nested: Any) -> Tensor:
    """Return a nested tensor's own elements. Its buffer may have others between them."""
    if nested.layout is torch.jagged and nested.lengths() is None:
        return nested.values()
    return nested.contiguous().values()


def _mask_of_part(mask: Tensor, tensor: Any) -> Tensor:
    """Split a mask as a DTensor is split, in the dimensions in which it is still whole."""
    if not is_dtensor(tensor):
        return mask
    sizes = enumerate(zip(mask.shape, tensor.shape, strict=False))
    return split_like(tensor, mask, {dim for dim, (size, full) in sizes if size == full})
