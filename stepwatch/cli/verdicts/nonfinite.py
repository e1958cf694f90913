"""Verdicts on NaN and infinity."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.cli.keys import counts_nonfinite, is_evaluation_loss, is_gradient
from stepwatch.cli.text import listing, name_steps, natural_order, plural
from stepwatch.cli.verdicts.evidence import (
    MOST_OVERFLOWS_IN_A_ROW,
    OVERFLOWS,
    SKIPPED_STEPS,
    Evidence,
    is_converged,
    level,
)
from stepwatch.cli.verdicts.scans import Tally, stretch_at_end
from stepwatch.cli.verdicts.verdict import SEVERITIES, CannotCheck, Severity, Verdict

_MOST_VERDICTS = 6
_LOCATE = "Run again with NonFiniteGuard(locate=True), which names the first module to go bad."


class _Bad(NamedTuple):
    """Keys that have one of these in common share a verdict."""

    severity: Severity
    outcome: str
    digest: bytes


def nonfinite(evidence: Evidence) -> Iterator[Verdict]:
    if not evidence.series:
        raise CannotCheck("no rows")
    groups: dict[_Bad, tuple[Tally, list[str]]] = {}
    skips, found, most = [], np.empty(0, np.int64), 0
    for key in sorted(evidence.series, key=lambda k: (k != evidence.loss_key, natural_order(k))):
        harmful, harmless = _bad_steps(evidence, key)
        if harmful:
            groups.setdefault(_judge(evidence, key, harmful), (harmful, []))[1].append(key)
        if harmless:
            skips.append(key)
            found = np.union1d(found, harmless.steps)
            most = max(most, harmless.count if harmless.count > len(harmless.steps) else 0)
    yield from _verdicts(groups)
    yield from _hidden_by_zeros(evidence)
    if skips:
        # Tallies that kept only their first steps can't tell how many they share.
        count, steps = max(most, len(found)), Tally([found]).steps
        yield Verdict(
            "note",
            f"Gradients overflow at {plural(count, 'step')}{' or more' * bool(most and skips[1:])}",
            f"NaN or infinity in {listing(skips, most=4)}, at {name_steps(steps, count)}. The loss "
            "stays finite, as when a loss scaler skips a step.",
            "If they come often, try bf16. With no scaler, add NonFiniteGuard.",
            steps,
            skips[0],
        )


def _hidden_by_zeros(evidence: Evidence) -> Iterator[Verdict]:
    """A loss that is truly solved comes near 0 first."""
    if (key := evidence.loss_key) is None or evidence.why_loss_need_not_fall:
        return
    zeros = stretch_at_end(evidence.series[key].pieces(), lambda values: values == 0)
    if not zeros or zeros.size < 2:
        return
    steps, values = evidence.series[key].finite()
    before = values[steps < zeros.first]
    last = np.abs(before[-5:])
    if len(before) and (is_converged(before) or last.min() <= 0.01 * min(abs(before[0]), 1)):
        return
    is_sudden = zeros.size > 2 and len(last) == 5 and last[-1] > max(level(last) / 2, 0.1)
    yield Verdict(
        "fault" if is_sudden else "warning",
        f"{key} is exactly 0 from step {zeros.first}",
        (f"It drops from {before[-1]:.4g}, and" if len(before) else "It")
        + f" stays at 0 to the end, at step {zeros.last}. Hugging Face's Trainer logs NaN as 0.",
        "Run again with logging_nan_inf_filter=False or NonFiniteGuard, and check that the labels "
        "are not all masked.",
        [zeros.first],
        key,
    )


def _bad_steps(evidence: Evidence, key: str) -> tuple[Tally, Tally]:
    """Those that did harm, and those at which gradients overflowed and did none."""
    series, harmful, harmless = evidence.series[key], Tally(), Tally()
    if not counts_nonfinite(key) and series.finite_size == series.size:
        return harmful, harmless

    def is_bad(values: np.ndarray) -> np.ndarray:
        return values != 0 if counts_nonfinite(key) else ~np.isfinite(values)

    # Steps that were skipped are told of apart, unless the run no longer takes any.
    end, stuck_from = stretch_at_end(series.pieces(), is_bad), math.inf
    if end and end.size > 2 and end.last - end.first >= MOST_OVERFLOWS_IN_A_ROW:
        stuck_from = end.first
    for steps, values in series.pieces():
        at, stuck = steps[is_bad(values) & (steps < stuck_from)], steps[steps >= stuck_from]
        at = at[~np.isin(at, evidence.dropped)]
        for counter in [SKIPPED_STEPS, OVERFLOWS] if is_gradient(key) else [SKIPPED_STEPS]:
            for counted in evidence.rises(counter) if len(at) else ():
                at = at[~np.isin(at, counted)]
        if is_gradient(key) and len(at):
            is_harmless = _is_harmless(evidence, at)
            harmless.add(at[is_harmless])
            at = at[~is_harmless]
        harmful.add(np.append(at, stuck))
    return harmful, harmless


def _verdicts(groups: dict[_Bad, tuple[Tally, list[str]]]) -> Iterator[Verdict]:
    first = {bad: tally.steps[0] for bad, (tally, _) in groups.items()}
    order = sorted(groups, key=lambda bad: (SEVERITIES.index(bad.severity), first[bad]))
    for bad in order[:_MOST_VERDICTS]:
        tally, keys = groups[bad]
        title = f"NaN or infinity {'first ' * (tally.count > 1)}at step {first[bad]}"
        text = f"In {listing(keys, most=4)}, at {tally}. {bad.outcome}"
        yield Verdict(bad.severity, title, text, _LOCATE, tally.steps, keys[0])
    if rest := order[_MOST_VERDICTS:]:
        starts = [f"{key} (first at step {first[bad]})" for bad in rest for key in groups[bad][1]]
        title = f"NaN or infinity in {plural(len(starts), 'more key')}"
        steps = sorted({first[bad] for bad in rest})
        yield Verdict(rest[0].severity, title, f"In {listing(starts)}.", _LOCATE, steps)


def _judge(evidence: Evidence, key: str, tally: Tally) -> _Bad:
    if tally.last < evidence.series[key].last.steps[0]:
        return _Bad("warning", "Later values are finite again.", tally.digest)
    is_of_model = key.startswith("param/") or counts_nonfinite(key) or is_gradient(key)
    # With no loss that we know, any key may be it.
    is_vital = is_of_model or evidence.loss_key in (key, None) or is_evaluation_loss(key)
    return _Bad("fault" if is_vital else "warning", "Never recovered.", tally.digest)


def _is_harmless(evidence: Evidence, bad: np.ndarray) -> np.ndarray:
    """Gradients that are not finite spoil the next loss, unless their step is skipped."""
    if evidence.loss_key is None:
        return np.zeros(len(bad), bool)
    loss, before = evidence.series[evidence.loss_key], -1
    is_finite = (bad < loss.last.steps) | np.isfinite(loss.last.values)
    for steps, values in loss.pieces():
        for at in bad, bad + 1:  # The step's own loss, and the following one.
            inside = (before < at) & (at <= steps[-1])
            is_finite[inside] &= np.isfinite(values[steps.searchsorted(at[inside])])
        before = steps[-1]
    return is_finite
