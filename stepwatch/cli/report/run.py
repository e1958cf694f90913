"""All that the page shows of one log, gathered in one pass."""

import math
from collections import defaultdict

from stepwatch.cli.keys import split_layer
from stepwatch.cli.log import Log
from stepwatch.cli.progress import with_progress
from stepwatch.cli.report.findings import Finding, Troubles
from stepwatch.cli.report.series import Curve, LayerGrid
from stepwatch.cli.text import plural

CURVE_STRETCHES = 1000
GRID_STRETCHES = 250


class Run:
    """A log, thinned to a size that does not depend on its length.

    Attributes:
        curves: By key.
        grids: By statistic, for the keys that belong to a layer.
        steps_per_stretch: 1 when the curves have every value.
        would_show_failure: Whether the log came in a folder, where a failure leaves a file.
    """

    def __init__(self, name: str, log: Log) -> None:
        self.name = name
        self.would_show_failure = False
        self.step_count = log.step_count
        self.first_step = self.last_step = 0
        self.steps_per_stretch = math.ceil(log.step_count / CURVE_STRETCHES)
        self.curves: dict[str, Curve] = {}
        self.grids: dict[str, LayerGrid] = defaultdict(LayerGrid)
        self.watched_for_spikes = any(key.startswith("spike/") for key in log.keys)

        troubles = Troubles(log.keys)
        self._gather(log, troubles)
        self.findings = list(troubles.findings())
        if log.rewinds:
            detail = f"The step goes back {plural(log.rewinds, 'time')}. Later values are shown."
            self.findings.append(Finding("note", "Resumed", detail))

    def _gather(self, log: Log, troubles: Troubles) -> None:
        layers = {key: split for key in log.keys if (split := split_layer(key, log.keys))}
        steps_per_cell = math.ceil(log.step_count / GRID_STRETCHES)
        rows = with_progress(log, f"drawing {log.path}", lambda done: done / log.step_count)
        for index, (step, values) in enumerate(rows):
            if index == 0:
                self.first_step = step
            self.last_step = step
            stretch = index // self.steps_per_stretch
            for key, value in values.items():
                if key in layers:
                    statistic, layer = layers[key]
                    self.grids[statistic].add(layer, index // steps_per_cell, step, value)
                elif key not in troubles.spike_flags:
                    if key not in self.curves:
                        self.curves[key] = Curve((step, value))
                    self.curves[key].add(stretch, step, value)
            for key in troubles.add(step, values):
                if key in values and key in self.curves:
                    self.curves[key].flag_spike(stretch, step, values[key])
