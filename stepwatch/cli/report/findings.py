"""What went wrong in a run, as far as its rows tell."""

import math
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Literal

from stepwatch.cli.keys import LOSS, counts_nonfinite, spiking_key
from stepwatch.cli.lines import Values
from stepwatch.cli.text import StepTally, listing, natural_order, plural

Severity = Literal["error", "warning", "note"]

OVERFLOWS = "nonfinite/overflows"
RUNNING_COUNTS: dict[str, tuple[Severity, str]] = {
    "nonfinite/skipped_steps": ("warning", "skipped step"),
    OVERFLOWS: ("note", "loss-scale overflow"),
    "memory/retries": ("note", "retried allocation"),
}


@dataclass(frozen=True)
class Finding:
    severity: Severity
    title: str
    detail: str


class Troubles:
    """Watches every row, before any thinning, so its steps and counts are exact."""

    def __init__(self, keys: Set[str]) -> None:
        self.spike_flags = {key: watched for key in keys if (watched := spiking_key(key, keys))}
        self._nonfinite_counts = {key for key in keys if counts_nonfinite(key)}
        self._spikes: dict[str, StepTally] = defaultdict(StepTally)
        self._nonfinite = StepTally()
        self._first_nonfinite_keys: set[str] = set()
        self._still_nonfinite: set[str] = set()
        self._counts = {key: 0.0 for key in RUNNING_COUNTS if key in keys}
        self._ends_in_overflow = False
        self._rises: dict[str, StepTally] = defaultdict(StepTally)

    def add(self, step: int, values: Values) -> list[str]:
        """Take in a step, and return the keys that spiked at it."""
        risen = [key for key in self._counts if self._count_rises(key, step, values)]
        bad = {key for key, value in values.items() if not math.isfinite(value)}
        bad.update(key for key in self._nonfinite_counts if values.get(key))
        self._ends_in_overflow = OVERFLOWS in risen
        if OVERFLOWS in risen:  # a scaler's overflowing gradients are routine, and counted apart
            bad = {key for key in bad if not key.startswith(("grad/", "output_grad/"))}
        if self._still_nonfinite:
            self._still_nonfinite -= values.keys()
        if bad:
            self._nonfinite.add(step)
            self._first_nonfinite_keys = self._first_nonfinite_keys or bad
            self._still_nonfinite |= bad

        spiked = [watched for flag, watched in self.spike_flags.items() if values.get(flag, 0) > 0]
        for key in spiked:
            self._spikes[key].add(step)
        return spiked

    def findings(self) -> Iterator[Finding]:
        if self._nonfinite:
            yield self._nonfinite_finding()
        for key in sorted(self._spikes, key=natural_order):
            steps = self._spikes[key]
            yield Finding("warning", f"{plural(steps.count, 'spike')} in {key}", f"At {steps}.")
        for key, steps in self._rises.items():
            severity, noun = RUNNING_COUNTS[key]
            detail = f"Counted at {steps}."
            if key == OVERFLOWS and self._ends_in_overflow:
                severity, detail = "warning", f"{detail} The log ends on one."
            yield Finding(severity, plural(round(self._counts[key]), noun), detail)

    def _count_rises(self, key: str, step: int, values: Values) -> bool:
        if rises := self._counts[key] < values.get(key, 0) < math.inf:
            self._counts[key] = values[key]
            self._rises[key].add(step)
        return rises

    def _nonfinite_finding(self) -> Finding:
        steps = self._nonfinite
        detail = f"In {_name_keys(self._first_nonfinite_keys, 4)}."
        if steps.count > 1:
            detail += f" Seen at {steps}."
        if self._still_nonfinite:
            detail += f" Never recovered: {_name_keys(self._still_nonfinite, 2)}."
        else:
            detail += " Later values are finite again."
        return Finding(
            "error" if self._still_nonfinite else "warning",
            f"NaN or infinity {'first ' if steps.count > 1 else ''}at step {steps.first[0]}",
            detail,
        )


def _name_keys(keys: Set[str], most: int) -> str:
    ordered = sorted(keys, key=lambda key: (key != LOSS, key.count("/"), natural_order(key)))
    return listing(ordered, most=most)
