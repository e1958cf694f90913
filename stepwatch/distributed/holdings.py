"""What part of which logical tensor each of this rank's parameters is."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.distributed.declarations import declared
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


class Claim(NamedTuple):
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
    """A claim, and where its values are: in `parameter`, or in the `window` of it, flattened."""

    claim: Claim
    parameter: Tensor
    window: slice | None = None


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def splits_of(tensor: Any) -> Splits:
    """Describe a DTensor's local part in terms that do not depend on which mesh it is on."""
    mesh = tensor.device_mesh
    splits: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for parts, index, placement in zip(
        mesh.shape, mesh.get_coordinate(), tensor.placements, strict=True
    ):
        if parts > 1 and hasattr(placement, "dim"):
            splits[placement.dim].append((parts, index, getattr(placement, "split_factor", 1)))
    return tuple(map(tuple, splits))


def find_holdings(
    modules: Sequence[NamedModule],
    optimizers: Sequence[Optimizer],
    layouts: Mapping[str, Layout],
    rank: int,
) -> list[Holding]:
    for entry in modules:
        for module in (*entry.wrappers, entry.module):
            if is_fsdp2(module):
                module.reshard()  # type: ignore[operator]  # Or it shows its gathered parameters.
    holdings = [holding for entry in modules for holding in _flattened_by_fsdp1(entry, layouts)]
    taken = {id(holding.parameter) for holding in holdings}
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in _named_parameters(modules, optimizers):
        if id(parameter) not in taken and not getattr(parameter, "_is_flat_param", False):
            known = aliases.setdefault(parameter, [])
            if not (known and name.startswith("optimizer.")):
                known.append(name)
    for parameter, names in aliases.items():
        if not is_dtensor(parameter) or parameter.device_mesh.get_coordinate() is not None:  # type: ignore[attr-defined]
            holdings.append(_holding(parameter, names, declared(layouts, *names), rank))
    return holdings


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def _named_parameters(
    modules: Sequence[NamedModule], optimizers: Sequence[Optimizer]
) -> Iterator[tuple[str, Tensor]]:
    for entry in modules:
        for name, parameter in entry.module._parameters.items():
            if parameter is not None:
                yield join(entry.name, name), parameter
    held = (p for each in optimizers for group in each.param_groups for p in group["params"])
    for index, parameter in enumerate(held):
        yield f"optimizer.p{index}", parameter


def _holding(parameter: Any, names: list[str], layout: Layout | None, rank: int) -> Holding:
    shape = () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
    name, size, window, sharers = names[0], math.prod(shape), None, [rank]
    part: Splits | Flat | Along | None = None
    if is_dtensor(parameter):
        _refuse_second_sharding(name, layout)
        sharers = parameter.device_mesh.mesh.flatten().tolist()
        splits = splits_of(parameter)
        part, size = splits if any(splits) else None, parameter._local_tensor.numel()
    elif isinstance(layout, FlatShard):
        shape, part = tuple(layout.shape), Flat(layout.start)
        size = max(0, min(size, math.prod(shape) - layout.start))
        window = slice(0, size)
    elif isinstance(layout, Sharded):
        if not -len(shape) <= layout.dim < len(shape):
            raise ValueError(f"layouts: {name} has shape {shape}, and no dim={layout.dim}.")
        ranks = None if layout.group is None else tuple(dist.get_process_group_ranks(layout.group))
        part = Along(layout.dim % len(shape), ranks)
    claim = Claim(name, tuple(names), None, shape, part, size, name.startswith("optimizer."))
    return Holding(_identified(claim, layout, sharers), parameter, window)


def _identified(claim: Claim, layout: Layout | None, sharers: Sequence[int]) -> Claim:
    """Apply a declaration of which tensor this is. `sharers` hold it together with this rank."""
    if isinstance(layout, Tied):
        aliases = (layout.to, *claim.aliases)
        tied = claim.name != layout.to
        return claim._replace(name=layout.to, aliases=aliases, across_stages=True, tied=tied)
    if isinstance(layout, Owned):
        twin = None if layout.copies is None else min(dist.get_process_group_ranks(layout.copies))
        return claim._replace(owner=min(sharers), across_stages=True, twin=twin)
    return claim


def _refuse_second_sharding(name: str, layout: Layout | None) -> None:
    if isinstance(layout, Sharded | FlatShard):
        raise ValueError(
            f"layouts: {name} is already sharded by DTensor or FSDP, and {type(layout).__name__} "
            "is for plain tensors. Narrow the glob. If ranks outside its mesh hold other values, "
            "declare it as sw.Owned()."
        )


def _flattened_by_fsdp1(entry: NamedModule, layouts: Mapping[str, Layout]) -> Iterator[Holding]:
    for wrapper in filter(is_fsdp1, entry.wrappers):
        handle: Any = wrapper._handle
        if handle is None:
            continue
        flat = handle.flat_param
        sharers = dist.get_process_group_ranks(handle.process_group)
        paths: dict[int, list[str]] = {}
        for inner in named_modules(entry.module, entry.name):
            paths.setdefault(id(inner.module), []).append(inner.name)
        for index, (info, shard) in enumerate(
            zip(flat._param_infos, flat._shard_param_infos, strict=True)
        ):
            uses = [info] + [
                shared
                for shared in flat._shared_param_infos
                if shared.prim_module is info.module and shared.prim_param_name == info.param_name
            ]
            names = tuple(
                join(path, use.param_name) for use in uses for path in paths[id(use.module)]
            )
            size, offset = shard.numel_in_shard or 0, shard.offset_in_shard or 0
            part = Flat(shard.intra_param_start_idx or 0)
            claim = Claim(names[0], names, None, tuple(flat._shapes[index]), part, size)
            _refuse_second_sharding(names[0], layout := declared(layouts, *names))
            claim = _identified(claim, layout, sharers)
            if handle._use_orig_params:
                yield Holding(claim, flat._params[index], slice(0, size))
            else:
                yield Holding(claim, flat, slice(offset, offset + size))
