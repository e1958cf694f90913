"""What the checks find."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np

Severity = Literal["fault", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # Worst first.


@dataclass(frozen=True)
class Verdict:
    """Its texts are plain, and may hold any characters that the log's keys do.

    Attributes:
        severity: Only a fault fails `stepwatch check`. Notes leave a run all clear.
        advice: The next thing to try.
        steps: Where to look, in order. There can be thousands. `MOST_VALUES` are only the first.
        key: Whose curve shows it.
    """

    severity: Severity
    title: str
    evidence: str
    advice: str = ""
    steps: Sequence[int] = ()
    key: str | None = None


class Finding(NamedTuple):
    """What a guard said while the run went on."""

    check: str
    step: int
    message: str


class GuardRecord(NamedTuple):
    """What `stepwatch run` keeps of its guards. `unchecked` has HealthGuard's reasons, by check."""

    findings: list[Finding]
    unchecked: dict[str, str]


@dataclass
class Judgement:
    """All that the checks say of one log.

    Attributes:
        loss_key: Which key was taken for the training loss.
        norm_key: Which for the overall gradient norm.
        spikes: Their steps by key, whether a guard marked them or they were found afterwards.
        verdicts: Worst first.
        checked: The names of the checks that were made.
        unchecked: For each other check, why it was not.
        thinned: Which keys had their levels judged on a sample, in words.
    """

    loss_key: str | None
    norm_key: str | None
    spikes: dict[str, np.ndarray]
    verdicts: list[Verdict] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)
    thinned: str = ""

    def add(self, *verdicts: Verdict) -> None:
        self.verdicts += verdicts
        self.verdicts.sort(key=lambda verdict: SEVERITIES.index(verdict.severity))


class CannotCheck(Exception):
    """The log lacks what a check needs. The message says what."""
