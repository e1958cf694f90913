"""Judging a log by its rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from stepwatch.cli.series import Series
from stepwatch.cli.verdicts import incidents
from stepwatch.cli.verdicts.evidence import Evidence
from stepwatch.cli.verdicts.verdict import CannotCheck, Finding, Judgement, Severity, Verdict

__all__ = ["Finding", "Judgement", "Severity", "Verdict", "judge"]

_CHECKS = {
    "NaN and infinity": incidents.nonfinite,
    "guards' findings": incidents.findings,
    "spikes": incidents.spikes,
    "skipped steps": incidents.running_counts,
}


def judge(series: Mapping[str, Series], findings: Sequence[Finding] = ()) -> Judgement:
    """Judge a log's `series`, by key, and the `findings` that its guards have left beside it."""
    with np.errstate(all="ignore"):  # A run that blew up has values whose differences overflow.
        evidence = Evidence(series, findings)
        judgement = Judgement(evidence.loss_key, evidence.norm_key, evidence.spikes)
        for name, check in _CHECKS.items():
            try:
                judgement.add(*check(evidence))
                judgement.checked.append(name)
            except CannotCheck as reason:
                judgement.unchecked[name] = str(reason)
    return judgement
