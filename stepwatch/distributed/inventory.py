"""All ranks' parameters as logical tensors, and this rank's shards of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.compat.distributed import is_dtensor, is_fsdp1, is_fsdp2
from stepwatch.distributed.collectives import is_partial, without_partials
from stepwatch.distributed.declarations import check_declarations, singled_out
from stepwatch.distributed.gradient_source import GradientSource
from stepwatch.distributed.holdings import Holding, find_holdings, held_by
from stepwatch.distributed.names import NamedModule
from stepwatch.distributed.partition import Partition, modules_of
from stepwatch.distributed.ranks import Ranks
from stepwatch.distributed.schemes import Resolver, Scheme
from stepwatch.distributed.shard import Shard
from stepwatch.distributed.side_group import destroy_group, group_timeout
from stepwatch.distributed.survey import Variant, survey
from stepwatch.distributed.topology import infer_topology, wrapper_ranks
from stepwatch.metrics.layouts import Layout


@dataclass(eq=False)
class Inventory:
    """What the ranks hold, as they have told each other.

    Attributes:
        modules: This rank's modules.
        classes: For each module of any rank, the names of its class and that class's bases.
        aliases: For each parameter of any rank, all its names.
        shards: This rank's parts of those. It is a new list whenever they are surveyed anew.
        parameters: This rank's parameters, of the model and of the optimizers, each once.
        optimized: The ids of those that an optimizer updates. It is a new set when they change.
        holders: By those ids, the optimizers that hold the parameter.
        updated: Those of the ids that the update in progress is for. Equal sets are one object.
        unsurveyed: Those that an optimizer was given later, and that are in no shard.
        gradient_of: Returns a parameter's gradient, wherever the host keeps it.
        in_grad: Whether that is `.grad`, with nothing of the host's own.
        simple: Whether each shard is all of its parameter's own tensor.
        topology: Which ranks see the same batch.
        flattened: Whether FSDP1 manages any parameter.
        fsdp2_modules: Those that FSDP2 shards.
        activations: The host's layouts, which hold where `layouts` has none.
        singled_out: The modules that `layouts` names for their activations.
    """

    _model: nn.Module
    _optimizers: Sequence[Optimizer]
    ranks: Ranks
    layouts: Mapping[str, Layout]
    _data_group: dist.ProcessGroup | None
    source: GradientSource
    _partition: Partition | None
    _cleanup: ExitStack

    def __post_init__(self) -> None:
        self.gradient_of = self.source.read
        self.in_grad = type(self.source) is GradientSource
        self._groups: dict[tuple[int, ...], Any] = {}
        partition = self._partition or Partition(self._model, {})
        self._portions, self.activations = partition.parameters, partition.activations
        self._data_group = self._data_group or partition.data_parallel_group

    def walk(self) -> Sequence[NamedModule]:
        """Return this rank's modules as they are now."""
        return modules_of(self._model, self._partition)

    def survey(self, settings: Iterable[str] = ()) -> None:
        """Find out who holds what, and require equal `settings`. All ranks must ask."""
        rank, layouts = self.ranks.rank, self.layouts
        self.modules = modules = self.walk()
        holdings = find_holdings(modules, self._optimizers, layouts, self._portions, rank)
        variants, self.classes = survey(self.ranks, modules, holdings, settings)
        data_ranks = wrapper_ranks(modules, self._data_group, self.ranks.size)
        self.topology = infer_topology(rank, variants, holdings, data_ranks)
        self._surveyed = dict.fromkeys(holding.parameter for holding in holdings)
        self.flattened = any(is_fsdp1(wrapper) for entry in modules for wrapper in entry.wrappers)
        self.fsdp2_modules = [m for entry in modules for m in entry.with_wrappers if is_fsdp2(m)]
        self.aliases: dict[str, set[str]] = defaultdict(set)
        self.dtensors: list[Any] = [p for p in self._surveyed if is_dtensor(p)]
        self._partial = [p for p in self.dtensors if is_partial(p)]

        namings = [naming for variant in variants for naming in variant.namings]
        for naming in namings:
            self.aliases[naming.name].update(naming.aliases)
        self._resolve(variants, holdings)

        names = {alias for aliases in self.aliases.values() for alias in aliases}
        originals = {naming.name for naming in namings if not naming.tied}
        check_declarations(layouts, names, originals, self.classes)
        self.singled_out = singled_out(layouts, self.classes)
        self.simple = all(shard.simple for shard in self.shards)
        self.list_parameters()

    def list_parameters(self) -> None:
        held = [parameter for optimizer in self._optimizers for parameter in held_by(optimizer)]
        self.optimized, self._held_count = set(map(id, held)), len(held)
        self.holders: dict[int, list[Optimizer]] = {}
        for optimizer in self._optimizers:
            for parameter in held_by(optimizer):
                self.holders.setdefault(id(parameter), []).append(optimizer)
        self.updated = self.optimized
        self._selections = {frozenset(self._optimizers): self.optimized}
        self.parameters = list(dict.fromkeys([*held, *self._surveyed]))
        self.unsurveyed = [p for p in self.parameters if p not in self._surveyed]

    def follow_optimizers(self, *, may_survey: bool) -> None:
        """Take in groups that were added to an optimizer, and parameters that are new with them."""
        sizes = [len(group["params"]) for each in self._optimizers for group in each.param_groups]
        if sum(sizes) != self._held_count:
            self.list_parameters()
        # Their layout would take all ranks to work out, and perhaps not all have come here.
        if self.unsurveyed and may_survey and self.ranks.size == 1:
            self.survey()
            self.unsurveyed = []

    def select(self, optimizers: Sequence[Optimizer] | None) -> None:
        """Say which optimizers the update is for, if it may not be for all."""
        if optimizers is None:
            self.updated = self.optimized
            return
        if (key := frozenset(optimizers)) not in self._selections:
            self._selections[key] = {id(p) for each in optimizers for p in held_by(each)}
        self.updated = self._selections[key]

    def positions_of(self, parameter: Tensor) -> list[int]:
        """Return the places, in the list of optimizers, of those that hold it."""
        return [self._optimizers.index(each) for each in self.holders.get(id(parameter), ())]

    def waits(self, parameter: Tensor) -> bool:
        """Whether it belongs only to optimizers that the update in progress is not for."""
        return id(parameter) in self.optimized and id(parameter) not in self.updated

    def trained(self, shard: Shard) -> bool:
        """Whether this update applies its gradient. With no optimizer to go by, all are."""
        return id(shard.parameter) in self.updated or not self.optimized

    def is_odd(self, dtensor: Any) -> bool:
        """Whether its gradient is laid out otherwise than it, or is yet to be reduced."""
        gradient: Any = self.gradient_of(dtensor)
        return is_dtensor(gradient) and (
            gradient.placements != dtensor.placements or is_partial(dtensor)
        )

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
        ways = {id(each): each for name in names for each in self._replica_sets[name]}
        sets = sorted({ranks for each in ways.values() for ranks in each})
        for ranks in sets:
            if ranks not in self._groups:
                self._groups[ranks] = dist.new_group(list(ranks), timeout=group_timeout())
                self._cleanup.callback(destroy_group, self._groups[ranks])
        wanted = set(names)
        own = {shard.copies for shard in self.shards if shard.size and shard.name in wanted}
        return {ranks: self._groups[ranks] for ranks in sets if ranks in own}

    def reduced_parameters(self) -> dict[Tensor, Tensor]:
        """Return the values of those whose placement is `Partial`. All ranks must ask."""
        reduced = without_partials(self._partial) if self._partial else []
        return dict(zip(self._partial, reduced, strict=True))

    def _resolve(self, variants: list[Variant], holdings: list[Holding]) -> None:
        by_tensor: dict[tuple[str, bool], dict[int, Scheme]] = defaultdict(dict)
        for number, variant in enumerate(variants):
            for naming, scheme in zip(variant.namings, variant.schemes, strict=True):
                by_tensor[naming.name, scheme.owners is None][number] = scheme
        resolver = Resolver([variant.ranks for variant in variants], self.ranks.rank)
        self._problems: dict[str, str] = {}
        self._replica_sets: dict[str, list[list[tuple[int, ...]]]] = defaultdict(list)
        positions = {}
        for (name, shared), schemes in by_tensor.items():
            position, problem, replicas = resolver.resolve(schemes)
            self._replica_sets[name].append(replicas)
            if position:
                positions[name, shared] = position
            if problem:
                self._problems[name] = problem
        own = {(held.naming.name, held.scheme.owners is None): held for held in holdings}
        rank, read = self.ranks.rank, self.source.weights
        self.shards = [Shard(held, positions[key], rank, read) for key, held in own.items()]
