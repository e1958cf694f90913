"""Verdicts on what happened at single steps, and on what the guards said."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stepwatch.cli.keys import layer_of_gradient_norm
from stepwatch.cli.series import Series
from stepwatch.cli.text import name_steps, natural_order, plural
from stepwatch.cli.verdicts.evidence import (
    OVERFLOWS,
    SKIP_MARK,
    SKIPPED_SPIKES,
    SKIPPED_STEPS,
    Evidence,
    is_converged,
    level,
)
from stepwatch.cli.verdicts.scans import Tally
from stepwatch.cli.verdicts.verdict import CannotCheck, Severity, Verdict
from stepwatch.curves.instability import FEWEST_FOR_A_SPIKE, PATIENCE, TOLERANCE

_FEWEST_SINCE_A_SPIKE = 3
_FEW_DROPS, _SHARE_OF_DROPS = 10, 0.05
_LOOK_AT_BATCHES = "Look at the batches of those steps."
_RUNNING_COUNTS: dict[str, tuple[Severity, str, str]] = {
    SKIPPED_STEPS: ("warning", "skipped step", _LOOK_AT_BATCHES),
    OVERFLOWS: ("note", "loss-scale overflow", "If they come often, try bf16."),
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
_MARKS = {f"health/{check}": (check, advice) for check, advice in _HEALTH_ADVICE.items()} | {
    "nonfinite/found": ("NonFiniteError", "Go back to a checkpoint from before that step.")
}


def spikes(evidence: Evidence) -> Iterator[Verdict]:
    if not evidence.spikes:
        evidence.finite(
            evidence.loss_key or evidence.norm_key, "training loss", FEWEST_FOR_A_SPIKE + 1
        )
    for key in sorted(evidence.spikes, key=natural_order):
        steps = evidence.spikes[key].tolist()
        text, since = f"At {name_steps(steps)}.", None
        if key in evidence.series:
            series = evidence.series[key].finite()
            places = np.flatnonzero(np.isin(series.steps, steps))
            if len(values := evidence.series[key].at(steps).finite().values):
                text += f" The {'highest' if values[1:].size else 'value'} is {values.max():.4g}."
            should_fall = key == evidence.loss_key and not evidence.why_loss_need_not_fall
            if should_fall and (since := _stays_up_since(series, places)):
                text += f" It stays up from step {since} on, and ends at {series.values[-1]:.4g}."
            if key == evidence.norm_key:
                text += _hardest_hit(evidence, steps[0])
        yield Verdict(
            "warning" if since else "note",
            f"{plural(len(steps), 'spike')} in {key}",
            text,
            f"{_LOOK_AT_BATCHES} If spikes come often, clip gradients or lower the learning rate.",
            steps,
            key,
        )


def _stays_up_since(series: Series, spikes: np.ndarray) -> int | None:
    """Only the end of the log is looked at: a longer rise is divergence."""
    steps, values = series
    if not len(spikes) or is_converged(values):
        return None
    for index in spikes[spikes >= max(1, len(steps) - PATIENCE)]:
        high = np.quantile(values[max(0, index - PATIENCE) : index], 0.9)
        since = values[index:]
        if len(since) >= _FEWEST_SINCE_A_SPIKE and since.min() > high + TOLERANCE * abs(high):
            return int(steps[index])
    return None


def running_counts(evidence: Evidence) -> Iterator[Verdict]:
    if not any(key in evidence.series for key in (*_RUNNING_COUNTS, SKIPPED_SPIKES)):
        raise CannotCheck("no guard has counted them")
    if tally := Tally([evidence.dropped]):
        yield _dropped_spikes(evidence, tally)
    for key, (severity, noun, advice) in _RUNNING_COUNTS.items():
        if tally := Tally(evidence.rises(key)):
            counts, text = evidence.series[key].finite(), f"Counted at {tally}."
            if key == OVERFLOWS and tally.last == counts.steps[-1]:
                severity, text = "warning", f"{text} The log ends on one."
            title = plural(round(counts.values.max()), noun)
            yield Verdict(severity, title, text, advice, tally.steps, key)


def _dropped_spikes(evidence: Evidence, tally: Tally) -> Verdict:
    text = f"At {tally}."
    for key in filter(None, [evidence.loss_key, evidence.norm_key]):
        if len(values := evidence.logged[key].at(evidence.dropped).values):
            text += f" {key} reached {values.max():.4g}."
    text += _hardest_hit(evidence, tally.steps[0])
    counts = evidence.logged.get(SKIPPED_SPIKES)
    is_often = counts and tally.count > max(_FEW_DROPS, _SHARE_OF_DROPS * counts.size)
    return Verdict(
        "warning" if is_often else "note",
        f"SkipSpikes dropped {plural(tally.count, 'step')}",
        text,
        f"{_LOOK_AT_BATCHES} If they are sound, raise sigmas or lower the learning rate.",
        tally.steps,
        evidence.loss_key or SKIP_MARK,
    )


def _hardest_hit(evidence: Evidence, step: int) -> str:
    """Name the layer whose gradient norm is furthest above its level before that step."""
    rises = []
    for key in filter(layer_of_gradient_norm, evidence.logged):
        steps, values = evidence.series[key].finite()
        before = values[steps < step][-PATIENCE:]
        for value in evidence.logged[key].at([step]).finite().values if len(before) else ():
            rises.append((value - level(before), value, key))
    if len(rises) < 2 or max(rises)[0] <= 0:
        return ""
    rise, value, key = max(rises)
    return (
        f" At step {step} the gradient rose most in {layer_of_gradient_norm(key)}, from about "
        f"{value - rise:.3g} to {value:.3g}."
    )


def findings(evidence: Evidence) -> Iterator[Verdict]:
    """A findings file has the guards' own words. A bare log has only their marks."""
    told = evidence.record.findings if evidence.record else []
    marks = {key: mark for key, mark in _MARKS.items() if key in evidence.series}
    if not evidence.record and not marks:
        raise CannotCheck("no health/<check> key, and no findings file")
    for check, step, message in told:
        yield Verdict("fault", f"{check} at step {step}", message, steps=[step])
    for key, (check, advice) in marks.items():
        tally = Tally(steps[values == 1] for steps, values in evidence.series[key].pieces())
        if tally and all(each.check != check for each in told):
            title, text = f"{check} at step {tally.steps[0]}", f"A guard set {key} at {tally}."
            yield Verdict("fault", title, text, advice, tally.steps, key)


def fold_not_learning(
    told: list[Verdict], *, diverged: list[Verdict], lost: list[Verdict], key: str | None
) -> None:
    """Move HealthGuard's finding on the loss, `key`, into the fault that the rows show of it."""
    for finding in [each for each in told if each.title.startswith("not_learning at ")]:
        shown = lost if "NaN" in finding.evidence else diverged
        for place, fault in enumerate(shown):
            if fault.severity == "fault" and fault.key == key:
                # A mark has no words of its own, and the guard's own rule gives the same advice.
                adds_nothing = finding.key or fault.advice in finding.evidence
                words = "." if adds_nothing else f": {finding.evidence}"
                text = f"{fault.evidence}\nHealthGuard reported {finding.title}{words}"
                steps = sorted({*fault.steps, finding.steps[0]})
                shown[place] = replace(fault, evidence=text, steps=steps)
                told.remove(finding)
                break
