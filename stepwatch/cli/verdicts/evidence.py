"""What the checks are given."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from stepwatch.cli.keys import gradient_norm_key, loss_key, spiking_key
from stepwatch.cli.series import Series
from stepwatch.cli.verdicts.verdict import Finding


class Evidence:
    """A log's series, and which of them are its training loss and its gradient norm."""

    def __init__(self, series: Mapping[str, Series], findings: Sequence[Finding]) -> None:
        self.series, self.findings = series, findings
        counts = {key: len(each.steps) for key, each in series.items()}
        self.loss_key, self.norm_key = loss_key(counts), gradient_norm_key(counts)

    @cached_property
    def spikes(self) -> dict[str, np.ndarray]:
        found = {}
        for flag in self.series:
            if key := spiking_key(flag, self.series):
                steps, values = self.series[flag]
                found[key] = steps[values > 0]
        return {key: steps for key, steps in found.items() if len(steps)}
