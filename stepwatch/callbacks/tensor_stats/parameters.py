"""Statistics of parameters, their gradients and their updates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.callbacks.tensor_stats.statistics import ParameterStatistics
from stepwatch.compat.tensors import foreach_clone, foreach_copy_, widen
from stepwatch.compat.trees import local
from stepwatch.core.errors import listed
from stepwatch.core.state import Row, RunScoped, State
from stepwatch.distributed.collectives import spreads
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.shard import Shard
from stepwatch.metrics.grouped import GroupedStatistics
from stepwatch.metrics.kernels.freed import require_memory

Held = list[tuple[Shard, int, Tensor]]  # A shard, its group, and its values in some tensor.
Selected = dict[Shard, int]  # The group of each.

_UPDATE_BATCH = 2**22  # Elements whose float64 change is held at once.


def summary_columns(source: str, statistics: Any) -> Sequence[str]:
    """Return the columns of the gradients' summary, if these statistics need nothing else."""
    enough = source == "grad" and statistics.spreads is None
    return (
        statistics.values.summary_columns
        if enough and statistics.values.needs_only_summaries
        else ()
    )


class ParameterWatcher(RunScoped):
    """Feeds `param`, `grad` or `update` to their accumulator.

    Attributes:
        has_weights: Whether it has looked at the weights in this step, ahead of its first update.
    """

    def __init__(self, state: State, source: str, statistics: ParameterStatistics) -> None:
        self._state, self._source, self._statistics = state, source, statistics
        self._inventory: Inventory = state.inventory
        self._schedule = state.schedule
        inventory, groups = self._inventory, statistics.indices
        self.surveyed, self.holders = inventory.shards, inventory.holders
        self.has_weights = False
        inventory.require_known_layout(list(groups))
        drifts = statistics.spreads is not None
        self._replica_groups = inventory.replica_groups(list(groups)) if drifts else {}
        selected = [(s, groups[s.name]) for s in inventory.shards if s.name in groups]
        self._shards = [(s, g) for s, g in selected if s.counts or s.copies in self._replica_groups]
        self._copied = [s for s, _ in selected if len(s.copies) > 1 and s.size]
        self._all_real = not any(shard.parameter.is_complex() for shard, _ in selected)
        self._optimized: set[int] | None = None
        self._parts: dict[tuple[Optimizer, ...], dict[Any, Selected]] = {}
        self._columns = summary_columns(source, statistics)
        self._before: Held = []
        self._lacking: list[Shard] = []

    def on_gradients(self) -> None:
        if self.has_weights:
            return
        self.has_weights = self._source != "grad" and not self._state.graph.armed
        if self._source == "param":
            self._measure(self._in_memory(self._values(self._shards)))
            return
        if self._source == "grad":
            self._measure_gradients()
        else:
            self._remember()
        self._lacking = [shard for shard in self._copied if self._lacks(shard)]

    def withdraw(self, optimizers: list[Optimizer]) -> None:
        """Forget these optimizers' last gradients, which they did not step on."""
        if self._schedule.due(self._state.progress.steps + 1):
            for optimizer in optimizers:
                self._statistics.withdraw(self._state.optimizers.index(optimizer))

    def on_step_end(self) -> None:
        self.has_weights = False
        if self._source == "update":
            self._measure_update()
        if self._lacking:
            votes = {(s.name, s.copies[0]): 1 - len(s.copies) * s.counts for s in self._lacking}
            self._statistics.notes.update(votes)

    def finish(self, merged: ParameterStatistics, step: int) -> Row:
        if names := merged.unknown():
            self._state.warn_once(
                f"The copies of {listed(names, 3)} differ: some ranks have a {self._source} for "
                "it, and the first does not. Its statistics and the overall ones are left out at "
                "such steps. Reduce the gradients over all copies before sw.gradients_ready(), "
                f"or if each rank's tensor is its own, say layouts={{{names[0]!r}: sw.Owned()}}.",
                topic=f"lacking {self._source}",
            )
        return merged.compute()

    def _values(self, shards: list[tuple[Shard, int]]) -> Held:
        read = self._inventory.source.weights
        held = [(s, g, read(s.parameter)) for s, g in shards]
        parts = [local(weights) for _, _, weights in held]
        require_memory(parts, lambda index: f"The parameter {shards[index][0].name}")
        if self._inventory.simple:
            return held
        reduced = self._inventory.reduced_parameters()
        return [(s, g, s.own_part(reduced.get(s.parameter, weights))) for s, g, weights in held]

    def _in_memory(self, held: Held) -> Held:
        if names := [shard.name for shard, _, values in held if values.is_meta]:
            self._state.warn_once(
                f"Statistics of param leave out {listed(names, 3)}: weights that are offloaded to "
                "the meta device have no values between forward passes.",
                topic="offloaded weights",
            )
        return [entry for entry in held if not entry[2].is_meta]

    def _measure_gradients(self) -> None:
        state, statistics = self._state, self._statistics
        apart = len(state.progress.optimizers) > 1 and not state.graph.armed
        if apart:
            statistics.updates.append([])
        found: Any = state.summarize_gradients(*self._columns) if self._columns else state.gradients
        every: Held = []
        for holders, selected in self._updated().items():
            if self._columns:
                due = state.graph.flag(self._schedule)
                statistics.values.add_summaries(found.rows, found.groups(selected), due)
            else:
                entries = zip(selected, selected.values(), found.of(list(selected)), strict=True)
                held = [entry for entry in entries if entry[2] is not None]
                require_memory([values for _, _, values in held])
                self._feed(statistics.values, held)
                every += held
            if apart:
                statistics.set_aside(list(map(state.optimizers.index, holders)))
        if self._replica_groups:
            self._measure_drift(every)

    def _updated(self) -> dict[Any, Selected]:
        """Return the update's shards by those of its optimizers that hold them."""
        inventory, updating = self._inventory, tuple(self._state.progress.updating)
        if self._optimized is not inventory.optimized:
            self._optimized, self._parts = inventory.optimized, {}
        if updating not in self._parts:
            found: dict[Any, Selected] = {(each,): {} for each in updating}
            for shard, group in self._shards:
                known = inventory.holders.get(id(shard.parameter), ())
                if (holders := tuple(each for each in updating if each in known)) or not updating:
                    found.setdefault(holders, {})[shard] = group
            self._parts[updating] = found
        return self._parts[updating]

    def _remember(self) -> None:
        """Copy also what is frozen for now, since its optimizer's turn may yet come."""
        shards, optimized = self._shards, self._inventory.optimized
        if not self._state.graph.armed:
            shards = [entry for entry in shards if id(entry[0].parameter) in optimized]
        held = self._values(shards)
        self._feed(self._statistics.norms, [entry for entry in held if self._trains(entry[0])])
        weights = [values for _, _, values in held]
        with torch.no_grad():
            if self._before:  # A graph needs the copies to stay where they are.
                foreach_copy_([copy for _, _, copy in self._before], weights)
            else:
                pairs = zip(held, foreach_clone(weights), strict=True)
                self._before = [(shard, group, copy) for (shard, group, _), copy in pairs]

    def _measure_update(self) -> None:
        trained = [entry for entry in self._before if self._trains(entry[0])]
        now, before = self._values([entry[:2] for entry in trained]), [e[2] for e in trained]
        if not self._state.graph.armed:
            self._before = []
        if not self._replica_groups and self._add_whole(self._statistics.values, now, before):
            return
        batch: Held = []
        size = 0
        for (shard, group, values), old in zip(now, before, strict=True):
            batch.append((shard, group, widen(values).sub_(widen(old))))
            size += old.numel()
            if size > _UPDATE_BATCH and not self._replica_groups:
                self._measure(batch)
                batch, size = [], 0
        self._measure(batch)

    def _trains(self, shard: Shard) -> bool:
        return shard.parameter.requires_grad and id(shard.parameter) in self._inventory.optimized

    def _lacks(self, shard: Shard) -> bool:
        if self._source == "update":
            return not self._trains(shard)
        inventory = self._inventory
        return not inventory.trained(shard) or inventory.gradient_of(shard.parameter) is None

    def _measure(self, held: Held) -> None:
        self._feed(self._statistics.values, held)
        self._measure_drift(held)

    def _measure_drift(self, held: Held) -> None:
        found = {shard: values for shard, _, values in held} if self._replica_groups else {}
        for ranks, process_group in self._replica_groups.items():
            # All copies take part, in one order, even where one of them has no gradient.
            shared = sorted(
                (e for e in self._shards if e[0].copies == ranks and e[0].size),
                key=lambda e: e[0].name,
            )
            tensors = [
                found[s].to_dense() if s in found else torch.zeros_like(s.weights())
                for s, _ in shared
            ]
            pairs = zip(shared, spreads(tensors, process_group, self._state.device), strict=True)
            self._feed(self._statistics.spreads, [(s, g, v) for (s, g), v in pairs if s in found])

    def _feed(self, target: GroupedStatistics | None, held: Held) -> None:
        if self._replica_groups:
            held = [entry for entry in held if entry[0].counts]
        if target is None or self._add_whole(target, held):
            return
        with torch.no_grad():
            pieces = [piece for s, g, values in held for piece in s.pieces(values, g)]
            target.update(pieces, self._state.graph.flag(self._schedule))

    def _add_whole(
        self, target: GroupedStatistics, held: Held, since: list[Tensor] | None = None
    ) -> bool:
        """Spare the making of pieces, which for small tensors takes as long as the kernel."""
        if fits := target.needs_no_places and self._all_real:
            tensors, groups = [entry[2] for entry in held], tuple([entry[1] for entry in held])
            target.add_whole(tensors, groups, self._state.graph.flag(self._schedule), since=since)
        return fits
