"""The accumulators of one `TensorStats`, for each kind of source."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from stepwatch.callbacks.tensor_stats import rounds
from stepwatch.compat.metrics import children_of
from stepwatch.distributed.names import PARAMETER_SOURCES
from stepwatch.metrics import NamedSums, Statistic, StepAccumulator
from stepwatch.metrics.accumulator import Partial, Partials
from stepwatch.metrics.catalogue import L2, ReplicaDrift, UpdateRatio
from stepwatch.metrics.grouped import GroupedStatistics, Label
from stepwatch.metrics.pieces import Piece
from stepwatch.taps.selection import Groups

Values = dict[str, dict[Label, float]]


class SourceStatistics(StepAccumulator):
    """Computes `<statistic>` and `<statistic>/<group>`.

    Attributes:
        groups: The group of each tensor's name.
        indices: The same, as the index that a piece of it needs.
        notes: What the ranks know in Python of the step.
    """

    def __init__(self, statistics: Sequence[Statistic], groups: Groups) -> None:
        super().__init__()
        self.groups, self.labels = groups, list(dict.fromkeys([None, *groups.values()]))
        index = {label: number for number, label in enumerate(self.labels)}
        self.indices = {name: index[label] for name, label in groups.items()}
        self._with_places: list[GroupedStatistics] = []
        self.values = self._grouped(statistics)
        self.notes = NamedSums()
        vars(self).update(children_of(self))  # Where they are found ten times as fast.

    def update(self, pieces: Sequence[Piece], due: Tensor | None = None) -> None:
        with torch.no_grad():
            self.values.update(pieces, due)

    def compute(self) -> dict[str, float]:
        return {
            statistic if group is None else f"{statistic}/{group}": value
            for statistic, values in self._by_group().items()
            for group, value in values.items()
        }

    def drop_slices(self) -> None:
        for child in self._with_places:
            child.drop_slices()

    def _grouped(self, statistics: Sequence[Statistic]) -> GroupedStatistics:
        grouped = GroupedStatistics(statistics, self.labels)
        if not grouped.needs_no_places:
            self._with_places.append(grouped)
        return grouped

    def _by_group(self) -> Values:
        return {} if self.notes.compute().get("missed") else self.values.compute()


class ParameterStatistics(SourceStatistics):
    """Its notes are votes: negative if the copy that counts lacks what another copy has.

    Attributes:
        updates: With several optimizers, the step's. Each has states for each set of them that
            hold the same parameters, by their positions.
    """

    _rounds: Sequence[GroupedStatistics] = ()

    def __init__(self, statistics: Sequence[Statistic], groups: Groups) -> None:
        drift = [each for each in statistics if isinstance(each, ReplicaDrift)]
        super().__init__([each for each in statistics if each not in drift], groups)
        self._ratios = [each.name for each in statistics if isinstance(each, UpdateRatio)]
        self.spreads = self._grouped(drift) if drift else None
        self.norms = self._grouped([L2()]) if self._ratios else None
        self.updates: list[list[tuple[list[int], Partials]]] = []

    def set_aside(self, holders: list[int]) -> None:
        """Make what has been added a part of the latest update."""
        self.updates[-1].append((holders, self.values.take()))

    def withdraw(self, optimizer: int) -> None:
        """Take it out of its latest update. What it shares stays with the other holders."""
        for update in reversed(self.updates):
            if own := [holders for holders, _ in update if optimizer in holders]:
                for holders in own:
                    holders.remove(optimizer)
                return

    def take_over(self, other: "ParameterStatistics") -> None:
        """Go on with a step that was begun with other groups."""
        self.updates = [
            [(holders, rounds.regrouped(own, other.labels, self.labels)) for holders, own in update]
            for update in other.updates
        ]

    def take(self) -> Partials:
        taken = super().take()
        for number, update in enumerate(self.updates):
            # A parameter that several hold counts for the first.
            for optimizer in sorted({holders[0] for holders, _ in update if holders}):
                parts = [states for holders, states in update if holders[:1] == [optimizer]]
                states = parts[0] if len(parts) == 1 else rounds.merged(parts)
                taken |= {("updates", optimizer, number, key): s for key, s in states.items()}
        self.updates.clear()
        return taken

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        copy = super().with_states(merged)
        found: dict[int, dict[int, Partials]] = {}
        for name, state in merged.items():
            if name[0] == "updates":
                found.setdefault(name[1], {}).setdefault(name[2], {})[name[3]] = state
        if found:
            pooled = rounds.pooled([[own[n] for n in sorted(own)] for own in found.values()])
            vars(copy)["_rounds"] = list(map(self.values.with_states, pooled))
        return copy

    def unknown(self) -> list[str]:
        votes = self.notes.compute()
        return sorted({name for (name, _), vote in votes.items() if vote < 0}) if votes else []

    def _by_group(self) -> Values:
        values = rounds.compute(self._rounds) if self._rounds else self.values.compute()
        if self.spreads is not None:
            values |= self.spreads.compute()
        if self.norms is not None:
            norms = self.norms.compute()["l2"]
            for name in self._ratios:
                values[name] = {g: size / norms[g] for g, size in values[name].items() if norms[g]}
        if not (names := self.unknown()):
            return values
        unknown = {None, *(self.groups[name] for name in names)}
        return {n: {g: v for g, v in own.items() if g not in unknown} for n, own in values.items()}


class OutputGradientStatistics(SourceStatistics):
    """Is given gradients that still lack `factor`, unless a statistic has no degree.

    Attributes:
        lost: Whether a part of the gradients could not be had.
        doubts: For each module: whether a gradient in doubt was zero, and if a shard disproved it.
    """

    factor: Tensor
    lost: Tensor
    doubts: Tensor

    def __init__(self, statistics: Sequence[Statistic], groups: Groups) -> None:
        super().__init__(statistics, groups)
        self._degrees = {statistic.name: statistic.degree for statistic in statistics}
        self.needs_final_values = None in self._degrees.values()
        for name, shape in (("factor", ()), ("lost", ()), ("doubts", (len(groups), 2))):
            self.add_state(name, torch.zeros(shape, dtype=torch.float64), "max")

    def _by_group(self) -> Values:
        if self.lost:
            return {}
        factor = 1.0 if self.needs_final_values else self.factor.item()
        return {
            name: {g: value * factor ** (self._degrees[name] or 0) for g, value in own.items()}
            for name, own in super()._by_group().items()
        }


def accumulator_for(source: str, statistics: Sequence[Statistic], groups: Groups) -> Any:
    if source in PARAMETER_SOURCES:
        return ParameterStatistics(statistics, groups)
    kind = OutputGradientStatistics if source == "output_grad" else SourceStatistics
    return kind(statistics, groups)
