"""Verdicts on what happened at single steps, and on what the guards said."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.cli.keys import counts_nonfinite
from stepwatch.cli.text import listing, name_steps, natural_order, plural
from stepwatch.cli.verdicts.evidence import Evidence
from stepwatch.cli.verdicts.verdict import CannotCheck, Severity, Verdict

_OVERFLOWS = "nonfinite/overflows"
_LOOK_AT_BATCHES = "Look at the batches of those steps."
_RUNNING_COUNTS: dict[str, tuple[Severity, str, str]] = {
    "nonfinite/skipped_steps": ("warning", "skipped step", _LOOK_AT_BATCHES),
    "skip/count": ("note", "skipped spike", _LOOK_AT_BATCHES),
    _OVERFLOWS: ("note", "loss-scale overflow", "If they come often, try bf16."),
    "memory/retries": ("note", "retried allocation", "If they go on, use smaller batches."),
}
_HEALTH_ADVICE = {
    "stale_gradients": "Gradients carry over between steps. Call zero_grad() for all parameters.",
    "not_updated": "A parameter does not move. Check its optimizer, learning rate and dtype.",
    "no_gradient": "A trainable parameter gets no gradient. Connect it to the loss, or freeze it.",
    "wrong_mode": "Call model.train() before training, and model.eval() before evaluating.",
    "replicas_differ": "Ranks hold different weights. Call the DDP wrapper, not its module.",
    "repeated_data": "Batches repeat. Check the sampler, set_epoch() and the workers' seeds.",
    "eval_overlap": "Evaluation batches were trained on. Check how the data is split.",
    "schedule": "Check that the scheduler is stepped, and is as long as the training.",
    "dead_units": "A layer is nearly all zeros. Lower the learning rate, or check its start.",
    "not_learning": "The loss is above where it began. Lower the learning rate, or check its sign.",
    "memory_leak": "Look for tensors that are kept from step to step.",
}


class _Bad(NamedTuple):
    steps: tuple[int, ...]
    lasts: bool


def nonfinite(evidence: Evidence) -> Iterator[Verdict]:
    if not evidence.series:
        raise CannotCheck("no rows")
    overflows = _rises(evidence, _OVERFLOWS)
    groups = defaultdict(list)
    for key in sorted(evidence.series, key=lambda k: (k != evidence.loss_key, natural_order(k))):
        steps, values = evidence.series[key]
        is_bad = values != 0 if counts_nonfinite(key) else ~np.isfinite(values)
        if key.startswith(("grad/", "output_grad/")):  # A scaler's overflows are counted apart.
            is_bad &= ~np.isin(steps, overflows)
        if is_bad.any():
            groups[_Bad(tuple(steps[is_bad].tolist()), bool(is_bad[-1]))].append(key)
    for bad in sorted(groups, key=lambda bad: (not bad.lasts, bad.steps[0])):
        text = f"In {listing(groups[bad], most=4)}, at {name_steps(bad.steps)}."
        yield Verdict(
            "fault" if bad.lasts else "warning",
            f"NaN or infinity {'first ' * (len(bad.steps) > 1)}at step {bad.steps[0]}",
            f"{text} {'Never recovered.' if bad.lasts else 'Later values are finite again.'}",
            "Run again with NonFiniteGuard(locate=True), which names the first module to go bad.",
            bad.steps,
            groups[bad][0],
        )


def spikes(evidence: Evidence) -> Iterator[Verdict]:
    for key, found in evidence.spikes.items():
        steps = found.tolist()
        title = f"{plural(len(steps), 'spike')} in {key}"
        yield Verdict("note", title, f"At {name_steps(steps)}.", _LOOK_AT_BATCHES, steps, key)


def running_counts(evidence: Evidence) -> Iterator[Verdict]:
    keys = [key for key in _RUNNING_COUNTS if key in evidence.series]
    if not keys:
        raise CannotCheck("no guard has counted them")
    for key in keys:
        severity, noun, advice = _RUNNING_COUNTS[key]
        if steps := _rises(evidence, key):
            counts = evidence.series[key].finite()
            text = f"Counted at {name_steps(steps)}."
            yield Verdict(
                severity, plural(round(counts.values.max()), noun), text, advice, steps, key
            )


def _rises(evidence: Evidence, key: str) -> list[int]:
    """The steps at which a running count went up."""
    if key not in evidence.series:
        return []
    steps, values = evidence.series[key].finite()
    return steps[np.diff(np.maximum.accumulate(np.append(0, values))) > 0].tolist()


def findings(evidence: Evidence) -> Iterator[Verdict]:
    """A findings file has the guard's own words. A bare log has only HealthGuard's marks."""
    for check, step, message in evidence.findings:
        yield Verdict("fault", f"{check} at step {step}", message, steps=[step])
    told = {finding.check for finding in evidence.findings}
    for check, advice in _HEALTH_ADVICE.items():
        if (key := f"health/{check}") in evidence.series and check not in told:
            marks = evidence.series[key]
            if steps := marks.steps[marks.values == 1].tolist():
                text = f"HealthGuard set {key} at {name_steps(steps)}."
                yield Verdict("fault", f"{check} at step {steps[0]}", text, advice, steps, key)
