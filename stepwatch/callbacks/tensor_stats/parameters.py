"""Statistics of parameters, their gradients and their updates."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepwatch.callbacks.tensor_stats.watcher import Values, Watcher
from stepwatch.core.builtin import Cells
from stepwatch.core.errors import listed
from stepwatch.core.schedule import Schedule
from stepwatch.distributed.collectives import spreads
from stepwatch.distributed.shard import Shard
from stepwatch.metrics.accumulator import widen
from stepwatch.metrics.catalogue import L2, ReplicaDrift, UpdateRatio
from stepwatch.metrics.grouped import Cell
from stepwatch.metrics.reductions import sums
from stepwatch.metrics.statistic import Statistic
from stepwatch.taps.selection import Selection

if TYPE_CHECKING:
    from stepwatch.run.run import Run

Held = list[tuple[Shard, int, Tensor]]  # A shard, its group, and its values in some tensor.

_UPDATE_BATCH = 2**22  # Elements whose float64 change is held at once.


class ParameterWatcher(Watcher):
    """Watches `param`, `grad` or `update`."""

    def __init__(
        self,
        run: "Run",
        source: str,
        statistics: Sequence[Statistic],
        selection: Selection,
        schedule: Schedule,
    ) -> None:
        groups = selection.parameters(run.inventory)
        run.inventory.require_known_layout(list(groups))
        super().__init__(run, source, schedule, groups)
        drift = [each for each in statistics if isinstance(each, ReplicaDrift)]
        self._ratios = [each.name for each in statistics if isinstance(each, UpdateRatio)]
        self._accumulate("values", [each for each in statistics if each not in drift])
        self._accumulate("spreads", drift)
        self._accumulate("norms", [L2()] if self._ratios else [])
        self._replica_groups = run.inventory.replica_groups(list(groups)) if drift else {}
        selected = [(s, self._groups[s.name]) for s in run.inventory.shards if s.name in groups]
        self._shards = [(s, g) for s, g in selected if s.counts or s.copies in self._replica_groups]
        self._copied = [s for s, _ in selected if len(s.copies) > 1 and s.size]
        self._all_real = not any(shard.parameter.is_complex() for shard, _ in selected)
        self._simple = not drift and all(shard.simple for shard, _ in self._shards)
        self._updated: set[int] | None = None
        self._before: list[Tensor] = []
        self._lacking: list[Shard] = []

    def on_gradients(self) -> None:
        if self._source == "param":
            self._measure(self._values(self._shards))
            return
        if self._source == "grad":
            self._run.inventory.reduce_gradients()
            if not self._add_simple_gradients():
                self._measure(self._gradients())
        else:
            self._remember(self._values(self._shards))
        self._note_lacking()

    def post(self) -> Cells:
        if self._source == "update":
            self._measure_update()
        cells = super().post()
        if self._lacking:
            # Summed over a tensor's copies, this is negative if the one that counts lacks what
            # another one has.
            votes = [[1 - len(s.copies) if s.counts else 1] for s in self._lacking]
            labels = tuple((shard.name, shard.copies) for shard in self._lacking)
            values = torch.tensor(votes, dtype=torch.float64, device="cpu")
            cells["lacking", None] = Cell(sums(1), values, labels)
        return cells

    def finish(self, cells: Cells) -> Values:
        by_role = self._finish_roles(cells)
        values = by_role.get("values", {}) | by_role.get("spreads", {})
        for name in self._ratios:
            norms = by_role["norms"]["l2"]
            values[name] = {g: size / norms[g] for g, size in values[name].items() if norms[g]}
        if ("lacking", None) in cells:
            self._leave_out_unknown(values, cells["lacking", None])
        return values

    def _values(self, shards: Sequence[tuple[Shard, int]]) -> Held:
        reduced = self._run.inventory.reduced_parameters()
        return [
            (
                s,
                group,
                s.own_part(reduced.get(s.parameter, s.parameter) if reduced else s.parameter),
            )
            for s, group in shards
        ]

    def _add_simple_gradients(self) -> bool:
        """Take the usual case with no object made for each tensor, or return False."""
        if not self._simple:
            return False
        if (updated := self._run.gradients.held) is not self._updated:
            chosen = [(s, g) for s, g in self._shards if id(s.parameter) in updated or not updated]
            self._parameters = [shard.parameter for shard, _ in chosen]
            self._parameter_groups = tuple(group for _, group in chosen)
            self._updated = updated
        gradients = [parameter.grad for parameter in self._parameters]
        present = [gradient for gradient in gradients if gradient is not None]
        groups: Iterable[int] = self._parameter_groups
        if len(present) < len(gradients):
            groups = compress(groups, [gradient is not None for gradient in gradients])
        return self._add_whole("values", present, groups)

    def _gradients(self) -> Held:
        run = self._run
        held, inventory, updated = [], run.inventory, run.gradients.held
        for shard, group in self._shards:
            parameter = shard.parameter
            gradient = parameter.grad if shard.simple else inventory.gradient(parameter)
            if gradient is not None and (id(parameter) in updated or not updated):
                held.append((shard, group, gradient if shard.simple else shard.own_part(gradient)))
        return held

    def _remember(self, held: Held) -> None:
        self._feed("norms", [entry for entry in held if self._trains(entry[0])])
        with torch.no_grad():
            if self._before:  # A graph needs the copies to stay where they are.
                torch._foreach_copy_(self._before, [values for _, _, values in held])
            else:
                self._before = [values.detach().clone() for _, _, values in held]

    def _measure_update(self) -> None:
        batch: Held = []
        size = 0
        after = self._values(self._shards)
        for (shard, group, values), before in zip(after, self._before, strict=False):
            if self._trains(shard):
                batch.append((shard, group, widen(values).sub_(widen(before))))
                size += before.numel()
            if size > _UPDATE_BATCH and not self._replica_groups:
                self._measure(batch)
                batch, size = [], 0
        self._measure(batch)
        if not self._run.capture.armed:
            self._before = []

    def _trains(self, shard: Shard) -> bool:
        return shard.parameter.requires_grad and id(shard.parameter) in self._run.gradients.held

    def _measure(self, held: Held) -> None:
        self._feed("values", held)
        found = {shard: values for shard, _, values in held} if self._replica_groups else {}
        for ranks, process_group in self._replica_groups.items():
            # All copies take part, in one order, even where one of them has no gradient.
            shared = sorted(
                (e for e in self._shards if e[0].copies == ranks and e[0].size),
                key=lambda e: e[0].name,
            )
            tensors = [
                found[s].to_dense() if s in found else torch.zeros_like(s.own_part(s.parameter))
                for s, _ in shared
            ]
            pairs = zip(shared, spreads(tensors, process_group, self._run.device), strict=True)
            self._feed("spreads", [(s, g, spread) for (s, g), spread in pairs if s in found])

    def _feed(self, role: str, held: Held) -> None:
        if role not in self._accumulators:
            return
        if self._replica_groups:
            held = [entry for entry in held if entry[0].counts]
        if not self._add_whole(role, [values for _, _, values in held], (g for _, g, _ in held)):
            self._add(role, [piece for s, g, values in held for piece in s.pieces(values, g)])

    def _add_whole(self, role: str, tensors: list[Tensor], groups: Iterable[int]) -> bool:
        """Spare the making of pieces, which for small tensors takes as long as the kernel."""
        accumulator = self._accumulators[role]
        if not (accumulator.needs_no_places and self._all_real):
            return False
        accumulator.add_whole(tensors, tuple(groups), self._run.capture.flag(self._schedule))
        return True

    def _note_lacking(self) -> None:
        updated, needs_gradient = self._run.gradients.held, self._source == "grad"
        self._lacking = [
            shard
            for shard in self._copied
            if (updated and id(shard.parameter) not in updated)
            or (shard.parameter.grad is None if needs_gradient else not self._trains(shard))
        ]

    def _leave_out_unknown(self, values: Values, lacking: Cell) -> None:
        votes = zip(lacking.labels or (), lacking.values.flatten().tolist(), strict=True)
        names = sorted({name for (name, _), vote in votes if vote < 0})
        if not names:
            return
        unknown = {None, *(self._labels[self._groups[name]] for name in names)}
        for statistic, by_group in values.items():
            values[statistic] = {g: value for g, value in by_group.items() if g not in unknown}
        self._run.warn_once(
            f"The copies of {listed(names, 3)} differ: some ranks have a {self._source} for "
            "it, and the first does not. Its statistics and the overall ones are left out at "
            "such steps. Reduce the gradients over all copies before sw.gradients_ready(), "
            f"or if each rank's tensor is its own, say layouts={{{names[0]!r}: sw.Owned()}}.",
            topic=f"lacking {self._source}",
        )
