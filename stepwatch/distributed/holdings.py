"""What part of which logical tensor each of this rank's parameters is."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.compat import distributed as compat
from stepwatch.compat.modules import own_parameters
from stepwatch.compat.trees import local
from stepwatch.distributed.declarations import Layouts, declared
from stepwatch.distributed.names import NamedModule, join, named_modules
from stepwatch.metrics.layouts import FlatShard, Layout, Owned, Sharded, Tied

# For each dimension of a tensor, the splits that lead to this rank's part: (parts, index, stride).
Splits = tuple[tuple[tuple[int, int, int], ...], ...]


class Flat(NamedTuple):
    """A run of the flattened tensor."""

    start: int


class Along(NamedTuple):
    """A declared shard, whose offset only the other ranks' sizes will tell."""

    dim: int
    ranks: tuple[int, ...] | None


class Portion(NamedTuple):
    """What a rank tells the others. Equal name, owner and part mean a replica.

    Attributes:
        owner: Tells apart tensors that share a name, such as experts.
        shape: Of the whole tensor, except for a part that is `Along`, where it is the local one.
        part: `None` for the whole tensor.
        size: How many elements this rank holds.
        across_stages: Whether sharing it says nothing of being on the same pipeline stage.
        tied: Whether `name` is that of the parameter which this one copies.
        twin: A rank whose tensor of this name is the same one, and whose `owner` counts.
    """

    name: str
    aliases: tuple[str, ...]
    owner: int | None
    shape: tuple[int, ...]
    part: Splits | Flat | Along | None
    size: int
    across_stages: bool = False
    tied: bool = False
    twin: int | None = None


class Holding(NamedTuple):
    """A portion, and where its values are: in `parameter`, or in the `window` of it, flattened."""

    portion: Portion
    parameter: Tensor
    window: slice | None = None


def held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def splits_of(tensor: Any) -> Splits:
    """Describe a DTensor's local part in terms that do not depend on which mesh it is on."""
    mesh = tensor.device_mesh
    splits: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    axes = zip(mesh.shape, mesh.get_coordinate(), tensor.placements, strict=True)
    for parts, index, placement in axes:
        if parts > 1 and hasattr(placement, "dim"):
            splits[placement.dim].append((parts, index, getattr(placement, "split_factor", 1)))
    return tuple(map(tuple, splits))


def find_holdings(
    modules: Sequence[NamedModule], optimizers: Sequence[Optimizer], layouts: Layouts, rank: int
) -> list[Holding]:
    for module in (module for entry in modules for module in entry.with_wrappers):
        if compat.is_fsdp2(module):
            module.reshard()  # type: ignore[operator]  # Or it shows its gathered parameters.
    holdings = [holding for entry in modules for holding in _flattened_by_fsdp1(entry, layouts)]
    taken = {id(holding.parameter) for holding in holdings}
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in _named_parameters(modules, optimizers):
        if id(parameter) not in taken and not compat.is_flat_parameter(parameter):
            known = aliases.setdefault(parameter, [])
            if not (known and name.startswith("optimizer.")):
                known.append(name)
    for parameter, names in aliases.items():
        if not compat.is_dtensor(parameter) or parameter.device_mesh.get_coordinate() is not None:  # type: ignore[attr-defined]
            holdings.append(_holding(parameter, names, declared(layouts, *names), rank))
    return holdings


def _named_parameters(
    modules: Sequence[NamedModule], optimizers: Sequence[Optimizer]
) -> Iterator[tuple[str, Tensor]]:
    for entry in modules:
        for name, parameter in own_parameters(entry.module).items():
            if parameter is not None:
                yield join(entry.name, name), parameter
    held = (parameter for optimizer in optimizers for parameter in held_by(optimizer))
    for index, parameter in enumerate(held):
        yield f"optimizer.p{index}", parameter


def _holding(parameter: Any, names: list[str], layout: Layout | None, rank: int) -> Holding:
    shape = () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
    name, size, window, sharers = names[0], math.prod(shape), None, [rank]
    part: Splits | Flat | Along | None = None
    if compat.is_dtensor(parameter):
        _refuse_second_sharding(name, layout)
        sharers = parameter.device_mesh.mesh.flatten().tolist()
        splits = splits_of(parameter)
        part, size = splits if any(splits) else None, local(parameter).numel()
    elif isinstance(layout, FlatShard):
        shape, part = tuple(layout.shape), Flat(layout.start)
        size = max(0, min(size, math.prod(shape) - layout.start))
        window = slice(0, size)
    elif isinstance(layout, Sharded):
        if not -len(shape) <= layout.dim < len(shape):
            raise ValueError(f"layouts: {name} has shape {shape}, and no dim={layout.dim}.")
        ranks = None if layout.group is None else tuple(dist.get_process_group_ranks(layout.group))
        part = Along(layout.dim % len(shape), ranks)
    portion = Portion(name, tuple(names), None, shape, part, size, name.startswith("optimizer."))
    return Holding(_identified(portion, layout, sharers), parameter, window)


def _identified(portion: Portion, layout: Layout | None, sharers: Sequence[int]) -> Portion:
    """Apply a declaration of which tensor this is. `sharers` hold it together with this rank."""
    if isinstance(layout, Tied):
        aliases = (layout.to, *portion.aliases)
        tied = portion.name != layout.to
        return portion._replace(name=layout.to, aliases=aliases, across_stages=True, tied=tied)
    if isinstance(layout, Owned):
        twin = None if layout.copies is None else min(dist.get_process_group_ranks(layout.copies))
        return portion._replace(owner=min(sharers), across_stages=True, twin=twin)
    return portion


def _refuse_second_sharding(name: str, layout: Layout | None) -> None:
    if isinstance(layout, Sharded | FlatShard):
        raise ValueError(
            f"layouts: {name} is already sharded by DTensor or FSDP, and {type(layout).__name__} "
            "is for plain tensors. Narrow the glob. If ranks outside its mesh hold other values, "
            "declare it as sw.Owned()."
        )


def _flattened_by_fsdp1(entry: NamedModule, layouts: Layouts) -> Iterator[Holding]:
    for wrapper in filter(compat.is_fsdp1, entry.wrappers):
        if (handle := compat.fsdp1_handle(wrapper)) is None:
            continue
        sharers = dist.get_process_group_ranks(handle.process_group)
        paths: dict[int, list[str]] = {}
        for inner in named_modules(entry.module, entry.name):
            paths.setdefault(id(inner.module), []).append(inner.name)
        for uses, shape, shard, original in compat.fsdp1_parameters(handle):
            names = tuple(join(path, u.param_name) for u in uses for path in paths[id(u.module)])
            size, offset = shard.numel_in_shard or 0, shard.offset_in_shard or 0
            part = Flat(shard.intra_param_start_idx or 0)
            portion = Portion(names[0], names, None, shape, part, size)
            _refuse_second_sharding(names[0], layout := declared(layouts, *names))
            portion = _identified(portion, layout, sharers)
            if original is not None:
                yield Holding(portion, original, slice(0, size))
            else:
                yield Holding(portion, handle.flat_param, slice(offset, offset + size))
