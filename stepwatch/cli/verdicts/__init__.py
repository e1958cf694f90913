"""Judging a log by its rows."""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from stepwatch.cli.series import StoredSeries
from stepwatch.cli.text import listing
from stepwatch.cli.verdicts import (
    divergence,
    gradients,
    incidents,
    learning,
    machine,
    nonfinite,
    overfitting,
)
from stepwatch.cli.verdicts.evidence import Evidence
from stepwatch.cli.verdicts.verdict import SEVERITIES, CannotCheck, GuardRecord, Judgement, Verdict

__all__ = ["SEVERITIES", "Judgement", "Verdict", "judge"]

_CHECKS = {
    "NaN and infinity": nonfinite.nonfinite,
    "divergence": divergence.divergence,
    "guards' findings": incidents.findings,
    "a loss that never falls": learning.never_falls,
    "vanishing gradients": gradients.vanishing,
    "exploding gradients": gradients.exploding,
    "gradients by layer": gradients.by_layer,
    "overfitting": overfitting.overfitting,
    "growing memory": machine.memory_growth,
    "falling throughput": machine.slowdown,
    "spikes": incidents.spikes,
    "skipped steps": incidents.running_counts,
}


def judge(series: Mapping[str, StoredSeries], record: GuardRecord | None = None) -> Judgement:
    """Judge a log's `series`, by key, and the `record` of its guards, if there is one."""
    with np.errstate(all="ignore"):  # A run that blew up has values whose differences overflow.
        evidence = Evidence(series, record)
        judgement = Judgement(evidence.loss_key, evidence.norm_key, evidence.spikes)
        found: dict[object, list[Verdict]] = {check: [] for check in _CHECKS.values()}
        for name, check in _CHECKS.items():
            try:
                found[check] = list(check(evidence))
                judgement.checked.append(name)
            except CannotCheck as reason:
                judgement.unchecked[name] = str(reason)
    incidents.fold_not_learning(
        found[incidents.findings],
        diverged=found[divergence.divergence],
        lost=found[nonfinite.nonfinite],
        key=evidence.loss_key,
    )
    judgement.add(*chain(*found.values()))
    for name, why in record.unchecked.items() if record else ():
        judgement.unchecked[f"HealthGuard's {name}"] = why.removesuffix(".")
    if strides := {key: each.stride for key, each in series.items() if each.stride > 1}:
        judgement.thinned = (
            f"Levels of {listing(list(strides), most=4)} come from an even sample of at least 1 in "
            f"{max(strides.values()):,} values. Spikes, NaN and counts come from all."
        )
    return judgement
