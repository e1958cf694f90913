"""Works out, from how the ranks say that they hold a tensor, who has which part of it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from stepwatch.core.errors import name_ranks, ranks_by
from stepwatch.distributed.teams import Axis, Team

Shape = tuple[int, ...]


class Split(NamedTuple):
    """By DTensor or FSDP. Equal cuts and equal coordinates on the axes mean equal parts."""

    axes: tuple[Axis, ...]
    cut: Hashable


class Flat(NamedTuple):
    """A run of the flattened tensor."""

    start: int
    size: int


class Along(NamedTuple):
    """A declared shard, whose offset only the other ranks' sizes will tell."""

    dim: int
    team: Team | None


class Scheme(NamedTuple):
    """How a rank holds a tensor, in words that do not depend on the rank wherever that can be.

    Attributes:
        shape: Of the whole tensor, except for a part that is `Along`, where it is the local one.
        part: `None` for the whole tensor.
        owners: Their lowest rank tells apart tensors that share a name, such as experts.
        twins: Their lowest rank has this same tensor, and its owner counts.
    """

    shape: Shape
    part: Split | Flat | Along | None
    owners: Team | None = None
    twins: Team | None = None


class Position(NamedTuple):
    """This rank's, in a tensor. `shape` and `offset` are for a part that is `Along`."""

    owner: int | None
    shape: Shape
    offset: int
    copies: tuple[int, ...]


class Resolution(NamedTuple):
    """What follows for all tensors that are held in one way.

    Attributes:
        problem: Why the parts do not make a whole.
        replicas: Each set of several ranks that hold one part.
    """

    own: Position | None
    problem: str | None
    replicas: list[tuple[int, ...]]


class _Placed(NamedTuple):
    shape: Shape
    part: Hashable
    size: int
    offset: int = 0


class Resolver:
    """Goes through the ranks once for each way of holding, and not once for each tensor.

    Args:
        holders: The ranks of each variant, which are those that said the same.
    """

    def __init__(self, holders: Sequence[Sequence[int]], rank: int) -> None:
        self._holders, self._rank = holders, rank
        self._known: dict[object, Resolution] = {}
        self._sets: dict[tuple[int, ...], tuple[int, ...]] = {}

    def resolve(self, by_variant: dict[int, Scheme]) -> Resolution:
        by_variant = _without_sizes(by_variant)
        # Named tuples of different kinds may compare equal.
        key = tuple((variant, type(each.part), each) for variant, each in by_variant.items())
        if key not in self._known:
            held = {r: each for variant, each in by_variant.items() for r in self._holders[variant]}
            self._known[key] = self._resolve(dict(sorted(held.items())))
        return self._known[key]

    def _resolve(self, held: dict[int, Scheme]) -> Resolution:
        owners = {r: each.owners and each.owners.lowest(r) for r, each in held.items()}
        joint = {r: owners.get(s.twins.lowest(r) if s.twins else r) for r, s in held.items()}
        own, problem, replicas = None, None, []
        for owner, ranks in ranks_by(joint).items():
            schemes = {rank: held[rank] for rank in ranks}
            placed = dict(_place(schemes))
            parts = ranks_by({rank: each[1:] for rank, each in placed.items()})
            problem = problem or _problem(schemes, placed, sum(size for _, size, _ in parts))
            for (_, size, offset), holders in parts.items():
                copies = self._sets.setdefault(tuple(holders), tuple(holders))
                if size and len(copies) > 1:
                    replicas.append(copies)
                if self._rank in copies:
                    own = Position(owner, placed[self._rank].shape, offset, copies)
        return Resolution(own, problem, replicas)


def _without_sizes(by_variant: dict[int, Scheme]) -> dict[int, Scheme]:
    """Where all agree on shape and cut, those do not matter, and most tensors become alike."""
    schemes = by_variant.values()
    declared = any(isinstance(each.part, Flat | Along) for each in schemes)
    if declared or len({(each.shape, _cut(each)) for each in schemes}) > 1:
        return by_variant
    return {
        variant: each._replace(shape=(), part=each.part and Split(each.part[0], ()))  # type: ignore[arg-type]
        for variant, each in by_variant.items()
    }


def _cut(scheme: Scheme) -> Hashable:
    return scheme.part.cut if isinstance(scheme.part, Split) else None


def _place(schemes: dict[int, Scheme]) -> Iterator[tuple[int, _Placed]]:
    """The size of a `Split` counts in parts, and any other in elements."""
    lines: dict[Hashable, tuple[dict[int, int], int]] = {}
    for rank, (shape, part, _, _) in schemes.items():
        if isinstance(part, Split):
            yield rank, _Placed(shape, tuple(axis.coordinate(rank) for axis in part.axes), 1)
        elif isinstance(part, Flat):
            yield rank, _Placed(shape, "flat", part.size, part.start)
        elif isinstance(part, Along):
            dim, members = part.dim, part.team and part.team.members(rank)
            if (dim, members) not in lines:
                ranks = members or list(schemes)
                sizes = [schemes[other].shape[dim] if other in schemes else 0 for other in ranks]
                starts = dict(zip(ranks, accumulate(sizes, initial=0), strict=False))
                lines[dim, members] = starts, sum(sizes)
            starts, total = lines[dim, members]
            whole = (*shape[:dim], total, *shape[dim + 1 :])
            yield rank, _Placed(whole, dim, math.prod(shape), starts[rank])
        else:
            yield rank, _Placed(shape, None, math.prod(shape))


def _problem(schemes: dict[int, Scheme], placed: dict[int, _Placed], held: int) -> str | None:
    shapes = ranks_by({rank: each.shape for rank, each in placed.items()})
    if len(shapes) > 1:
        found = (f"{shape} on {name_ranks(ranks)}" for shape, ranks in shapes.items())
        return f"it has shape {', '.join(found)}"
    cuts = ranks_by({rank: _cut(each) for rank, each in schemes.items()})
    if len(cuts) > 1:
        ways = ", and in another on ".join(map(name_ranks, cuts.values()))
        return f"it is held in one way on {ways}"
    (shape,), part = shapes, next(iter(schemes.values())).part
    if isinstance(part, Split):
        parts = math.prod(axis.parts for axis in part.axes)
        return None if held == parts else f"the ranks hold {held} of its {parts} parts"
    if held != math.prod(shape):
        return f"the ranks hold {held} elements, and its shape is {shape}"
    return None
