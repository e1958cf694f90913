"""What part of which logical tensor each of this rank's parameters is."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.compat import distributed as compat
from stepwatch.compat.modules import own_parameters
from stepwatch.compat.trees import local
from stepwatch.distributed.declarations import Layouts, declared
from stepwatch.distributed.names import NamedModule, join, named_modules
from stepwatch.distributed.partition import Portion
from stepwatch.distributed.ranks import canonical, digest
from stepwatch.distributed.schemes import Along, Flat, Scheme, Split
from stepwatch.distributed.teams import Team
from stepwatch.metrics.layouts import FlatShard, Layout, Owned, Sharded, Tied

# For each dimension of a tensor, the splits that lead to this rank's part: (parts, index, stride).
Splits = tuple[tuple[tuple[int, int, int], ...], ...]

# Returns this rank's team in a mesh or a process group, or for `None` the rank by itself.
TeamIn = Callable[[Any], Team]


class Naming(NamedTuple):
    """Which logical tensor a parameter is.

    Attributes:
        across_stages: Whether sharing it says nothing of being on the same pipeline stage.
        tied: Whether `name` is that of the parameter which this one copies.
    """

    name: str
    aliases: tuple[str, ...]
    across_stages: bool = False
    tied: bool = False


class Block(NamedTuple):
    """One of `parts` along `dim`, in each of `stride` blocks, and perhaps only a run of it."""

    dim: int
    position: int
    parts: int
    stride: int
    run: Flat | None


class Holding(NamedTuple):
    """A part of a tensor. Its values are `parameter`, or the `window` of that, flattened.

    Attributes:
        part: Which part this very rank has. Only `naming` and `scheme` go to the others.
        size: How many elements that is.
        trimmed: Whether the host's gradient has only the `window`.
    """

    naming: Naming
    scheme: Scheme
    part: Splits | Flat | Along | Block | None
    size: int
    parameter: Tensor
    window: slice | None = None
    trimmed: bool = False


def held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    return chain.from_iterable(map(itemgetter("params"), optimizer.param_groups))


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
    modules: Sequence[NamedModule],
    optimizers: Sequence[Optimizer],
    layouts: Layouts,
    portions: Mapping[Tensor, Portion],
    rank: int,
) -> list[Holding]:
    for module in (module for entry in modules for module in entry.with_wrappers):
        if compat.is_fsdp2(module):
            module.reshard()  # type: ignore[operator]  # Or it shows its gathered parameters.
    team_in = cache(partial(_team_in, rank))
    holdings = [h for entry in modules for h in _flattened_by_fsdp1(entry, layouts, team_in)]
    taken = {id(holding.parameter) for holding in holdings}
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in _named_parameters(modules, optimizers):
        if id(parameter) not in taken and not compat.is_flat_parameter(parameter):
            known = aliases.setdefault(parameter, [])
            if not (known and name.startswith("optimizer.")):
                known.append(name)
    for parameter, names in aliases.items():
        layout = declared(layouts, *names)
        if parameter in portions:
            holdings.append(_portioned(parameter, names, portions[parameter], layout, team_in))
        elif not compat.is_dtensor(parameter) or parameter.device_mesh.get_coordinate() is not None:  # type: ignore[attr-defined]
            holdings.append(_holding(parameter, names, layout, team_in))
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


def _team_in(rank: int, within: Any) -> Team:
    if within is None:
        return Team(())
    if isinstance(within, dist.ProcessGroup):
        return Team.of(dist.get_process_group_ranks(within), rank)
    return Team.of(within.mesh.tolist(), rank)


def _holding(parameter: Any, names: list[str], layout: Layout | None, team_in: TeamIn) -> Holding:
    shape = () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
    name, size, window, mesh = names[0], math.prod(shape), None, None
    part: Splits | Flat | Along | None = None
    rule: Split | Flat | Along | None = None
    if compat.is_dtensor(parameter):
        _refuse_second_sharding(name, layout)
        mesh, size = parameter.device_mesh, local(parameter).numel()
        if any(splits := splits_of(parameter)):
            part, rule = splits, _split_of(parameter, splits, team_in(mesh))
    elif isinstance(layout, FlatShard):
        shape = tuple(layout.shape)
        size = max(0, min(size, math.prod(shape) - layout.start))
        part = rule = Flat(layout.start, size)
        window = slice(0, size)
    elif isinstance(layout, Sharded):
        if not -len(shape) <= layout.dim < len(shape):
            raise ValueError(f"layouts: {name} has shape {shape}, and no dim={layout.dim}.")
        team = None if layout.group is None else team_in(layout.group)
        part = rule = Along(layout.dim % len(shape), team)
    naming = Naming(name, tuple(names), name.startswith("optimizer."))
    told = _identified(naming, Scheme(shape, rule), layout, mesh, team_in)
    return Holding(*told, part, size, parameter, window)


def _portioned(
    parameter: Tensor, names: list[str], portion: Portion, layout: Layout | None, team_in: TeamIn
) -> Holding:
    group, dim, stride, window, run_group, name, tied, own_shape = portion
    if layout is not None:
        raise ValueError(f"layouts: the host says how {names[0]} is split. Narrow the glob.")
    naming = Naming(name, (name,), tied, tied) if name else Naming(names[0], tuple(names))
    shape = list(parameter.shape if own_shape is None else own_shape)
    size, run = math.prod(shape), None
    if window is not None:
        run = Flat(window.start, size := window.stop - window.start)
    part: Flat | Block | None = run
    if group is not None:
        shape[dim] *= group.size()
        part = Block(dim % len(shape), group.rank(), group.size(), stride, run)
    axes = tuple(axis for each in (group, run_group) for axis in team_in(each).axes)
    scheme = Scheme(tuple(shape), Split(axes, (dim, stride)) if axes else None)
    if tied and run is not None:  # The other stage has cut it elsewhere, so this is no copy of any.
        scheme, size = Scheme(tuple(shape), None, owners=team_in(None)), 0
    return Holding(naming, scheme, part, size, parameter, window, trimmed=window is not None)


def _split_of(tensor: Any, splits: Splits, team: Team) -> Split:
    """The same as `splits`, with a rule in place of each index."""
    dims = [getattr(placement, "dim", None) for placement in tensor.placements]
    used = [(d, a) for d, a in zip(dims, team.axes, strict=True) if d is not None and a.parts > 1]
    axes = tuple(axis for _, axis in sorted(used, key=lambda each: each[0]))
    return Split(axes, tuple(tuple((parts, stride) for parts, _, stride in s) for s in splits))


def _identified(
    naming: Naming, scheme: Scheme, layout: Layout | None, sharers: Any, team_in: TeamIn
) -> tuple[Naming, Scheme]:
    """Apply a declaration of which tensor this is. `sharers` hold it together with this rank."""
    if isinstance(layout, Tied):
        aliases = (layout.to, *naming.aliases)
        return Naming(layout.to, aliases, across_stages=True, tied=naming.name != layout.to), scheme
    if isinstance(layout, Owned):
        twins = None if layout.copies is None else team_in(layout.copies)
        owned = scheme._replace(owners=team_in(sharers), twins=twins)
        return naming._replace(across_stages=True), owned
    return naming, scheme


def _refuse_second_sharding(name: str, layout: Layout | None) -> None:
    if isinstance(layout, Sharded | FlatShard):
        raise ValueError(
            f"layouts: {name} is already sharded by DTensor or FSDP, and {type(layout).__name__} "
            "is for plain tensors. Narrow the glob. If ranks outside its mesh hold other values, "
            "declare it as sw.Owned()."
        )


def _flattened_by_fsdp1(entry: NamedModule, layouts: Layouts, team_in: TeamIn) -> Iterator[Holding]:
    for wrapper in filter(compat.is_fsdp1, entry.wrappers):
        if (handle := compat.fsdp1_handle(wrapper)) is None:
            continue
        paths: dict[int, list[str]] = {}
        for inner in named_modules(entry.module, entry.name):
            paths.setdefault(id(inner.module), []).append(inner.name)
        group, flattened = handle.process_group, list(compat.fsdp1_parameters(handle))
        # Where the cuts fall in a parameter depends on the others that it is flattened with.
        together = digest(canonical((group.size(), [shape for _, shape, _, _ in flattened])))
        axes = team_in(group).axes if handle.uses_sharded_strategy else None
        for number, (uses, shape, shard, original) in enumerate(flattened):
            names = tuple(join(path, u.param_name) for u in uses for path in paths[id(u.module)])
            size, offset = shard.numel_in_shard or 0, shard.offset_in_shard or 0
            part = Flat(shard.intra_param_start_idx or 0, size)
            _refuse_second_sharding(names[0], layout := declared(layouts, *names))
            scheme = Scheme(shape, Split(axes, (together, number)) if axes else None)
            told = _identified(Naming(names[0], names), scheme, layout, group, team_in)
            if original is not None:
                yield Holding(*told, part, size, original, slice(0, size))
            else:
                yield Holding(*told, part, size, handle.flat_param, slice(offset, offset + size))
