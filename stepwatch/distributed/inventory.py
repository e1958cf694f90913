"""All ranks' parameters as logical tensors, and this rank's shards of them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from stepwatch.core.errors import name_ranks
from stepwatch.distributed.collectives import is_partial, laid_out_like, without_partials
from stepwatch.distributed.declarations import check_declarations, singled_out
from stepwatch.distributed.holdings import Along, Claim, Holding, is_dtensor, is_fsdp1
from stepwatch.distributed.names import NamedModule
from stepwatch.distributed.pipelining import Pipelining
from stepwatch.distributed.ranks import destroy_group, group_timeout
from stepwatch.distributed.shard import Shard

if TYPE_CHECKING:
    from stepwatch.run.run import Run

Identity = tuple[str, int | None]


class Inventory:
    """What the survey found.

    Attributes:
        modules: This rank's modules.
        classes: For each module of any rank, the names of its class and that class's bases.
        aliases: For each parameter of any rank, all its names.
        parameters: This rank's parameters.
        shards: The same, as parts of logical tensors.
        flattened: Whether FSDP1 manages any of them.
        singled_out: The modules that `layouts` names for their activations.
    """

    def __init__(
        self,
        run: "Run",
        modules: Sequence[NamedModule],
        holdings: Sequence[Holding],
        claims: Sequence[list[Claim]],
        classes: dict[str, frozenset[str]],
    ) -> None:
        self._run = run
        self.modules, self.classes = modules, classes
        self.parameters = list(dict.fromkeys(holding.parameter for holding in holdings))
        self.flattened = any(is_fsdp1(wrapper) for entry in modules for wrapper in entry.wrappers)
        self.aliases: dict[str, set[str]] = defaultdict(set)
        self._problems: dict[str, str] = {}
        self._replica_sets: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        self._groups: dict[tuple[int, ...], Any] = {}
        self._distributed: list[Any] = [p for p in self.parameters if is_dtensor(p)]
        self._partial = [p for p in self._distributed if is_partial(p)]
        self._gradients: dict[Tensor, Tensor] | None = None
        self.pipelining = Pipelining(run)

        claims = _with_joint_owners(claims)
        by_tensor: dict[Identity, dict[int, Claim]] = defaultdict(dict)
        for rank, theirs in enumerate(claims):
            for claim in theirs:
                by_tensor[claim.name, claim.owner][rank] = claim
                self.aliases[claim.name].update(claim.aliases)
        resolved = {identity: self._resolve(by_rank) for identity, by_rank in by_tensor.items()}
        rank, layouts = run.ranks.rank, run.settings.layouts
        own = {(c.name, c.owner): held for c, held in zip(claims[rank], holdings, strict=True)}
        self.shards = [Shard(held, *resolved[key][rank], rank) for key, held in own.items()]

        names = {alias for aliases in self.aliases.values() for alias in aliases}
        originals = {claim.name for theirs in claims for claim in theirs if not claim.tied}
        check_declarations(layouts, names, originals, classes)
        self.singled_out = singled_out(layouts, classes)

    def require_known_layout(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self._problems:
                raise ValueError(
                    f"The layout of {name} is unknown: {self._problems[name]}. Tell the adapter, "
                    f"as in layouts={{{name!r}: sw.Sharded(dim=0)}}, or with sw.FlatShard or "
                    "sw.Owned."
                )

    def replica_groups(self, names: Sequence[str]) -> dict[tuple[int, ...], Any]:
        """Return a process group for each set of ranks with copies. All ranks must ask."""
        sets = sorted({ranks for name in names for ranks in self._replica_sets[name]})
        for ranks in sets:
            if ranks not in self._groups:
                self._groups[ranks] = dist.new_group(list(ranks), timeout=group_timeout())
                self._run.cleanup.callback(destroy_group, self._groups[ranks])
        return {ranks: self._groups[ranks] for ranks in sets if self._run.ranks.rank in ranks}

    def reduced_parameters(self) -> dict[Tensor, Tensor]:
        """Return the values of those whose placement is `Partial`. All ranks must ask."""
        reduced = without_partials(self._partial) if self._partial else []
        return dict(zip(self._partial, reduced, strict=True))

    def reduce_gradients(self) -> None:
        """Lay out gradients like their parameters, once for all callbacks. All ranks must ask."""
        if self._gradients is None:
            odd = [
                p
                for p in self._distributed
                if is_dtensor(p.grad) and (p.grad.placements != p.placements or is_partial(p))
            ]
            reduced = laid_out_like([p.grad for p in odd], odd) if odd else []
            self._gradients = dict(zip(odd, reduced, strict=True))

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Return a parameter's gradient, as `reduce_gradients` left it."""
        return self._gradients.get(parameter, parameter.grad) if self._gradients else parameter.grad

    def forget_gradients(self) -> None:
        self._gradients = None

    def _resolve(self, claims: dict[int, Claim]) -> dict[int, tuple[Claim, int, tuple[int, ...]]]:
        """Return each rank's claim with its global shape, its offset, and its replicas."""
        offsets = dict.fromkeys(claims, 0)
        placed = dict(claims)
        for rank, claim in claims.items():
            if isinstance(claim.part, Along):
                dim, ranks = claim.part.dim, claim.part.ranks or tuple(claims)
                sizes = [claims[other].shape[dim] if other in claims else 0 for other in ranks]
                offsets[rank] = sum(sizes[: ranks.index(rank)])
                shape = (*claim.shape[:dim], sum(sizes), *claim.shape[dim + 1 :])
                placed[rank] = claim._replace(shape=shape, part=Along(dim, None))
        replicas = defaultdict(list)
        for rank, claim in placed.items():
            replicas[claim.part, offsets[rank], claim.size].append(rank)

        first = next(iter(placed.values()))
        held = sum(size for _, _, size in replicas)
        shapes = defaultdict(list)
        for rank, claim in placed.items():
            shapes[claim.shape].append(rank)
        if len(shapes) > 1:
            found = (f"{shape} on {name_ranks(ranks)}" for shape, ranks in shapes.items())
            self._problems[first.name] = f"it has shape {', '.join(found)}"
        elif held != math.prod(first.shape):
            self._problems[first.name] = (
                f"the ranks hold {held} elements, and its shape is {first.shape}"
            )
        for (_, _, size), holders in replicas.items():
            if size and len(holders) > 1:
                self._replica_sets[first.name].add(tuple(holders))
        return {
            rank: (claim, offsets[rank], tuple(replicas[claim.part, offsets[rank], claim.size]))
            for rank, claim in placed.items()
        }


def _with_joint_owners(claims: Sequence[list[Claim]]) -> list[list[Claim]]:
    """Give the declared copies of an owned tensor one owner."""
    owners = [{claim.name: claim.owner for claim in theirs} for theirs in claims]
    return [
        [c if c.twin is None else c._replace(owner=owners[c.twin].get(c.name)) for c in theirs]
        for theirs in claims
    ]
