"""Feeds one source's tensors to the statistics, and finishes their values at a report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from stepwatch.core.builtin import Cells
from stepwatch.core.schedule import Schedule
from stepwatch.metrics.grouped import GroupedStatistics, Label
from stepwatch.metrics.pieces import Piece
from stepwatch.metrics.statistic import Statistic

if TYPE_CHECKING:
    from stepwatch.run.run import Run

Values = dict[str, dict[Label, float]]


class Watcher:
    """The accumulators of one `TensorStats` for one run."""

    def __init__(
        self, run: "Run", source: str, schedule: Schedule, groups: dict[str, str | None]
    ) -> None:
        self._run, self._source, self._schedule = run, source, schedule
        self.groups = groups
        self._labels = list(dict.fromkeys([None, *groups.values()]))
        index = {label: number for number, label in enumerate(self._labels)}
        self._groups = {name: index[label] for name, label in groups.items()}
        self._accumulators: dict[str, GroupedStatistics] = {}

    def on_gradients(self) -> None:
        """Called when the gradients are ready in a step that may be due."""

    def post(self) -> Cells:
        """Hand over the step's states, and start again."""
        cells: Cells = {}
        for role, accumulator in self._accumulators.items():
            for key, cell in accumulator.take():
                cells[role, key] = cell
            if not self._run.capture.armed:
                accumulator.drop_slices()
        return cells

    def finish(self, cells: Cells) -> Values:
        by_role = self._finish_roles(cells)
        return {name: value for values in by_role.values() for name, value in values.items()}

    def _finish_roles(self, cells: Cells) -> dict[str, Values]:
        by_role: dict[str, Cells] = defaultdict(dict)
        for (role, key), cell in cells.items():  # type: ignore[misc]
            by_role[role][key] = cell  # type: ignore[has-type]
        return {role: each.finish(by_role[role]) for role, each in self._accumulators.items()}

    def _accumulate(self, role: str, statistics: Sequence[Statistic]) -> None:
        if statistics:
            accumulator = GroupedStatistics(statistics, self._labels)
            self._accumulators[role] = accumulator.to(self._run.device)

    def _add(self, role: str, pieces: Sequence[Piece]) -> None:
        if pieces and role in self._accumulators:
            with torch.no_grad():
                self._accumulators[role].update(pieces, self._run.capture.flag(self._schedule))
