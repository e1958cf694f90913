"""Verdicts on NaN and infinity."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np

from stepwatch.cli.keys import counts_nonfinite, is_evaluation_loss, is_gradient
from stepwatch.cli.text import listing, name_steps, natural_order, plural
from stepwatch.cli.verdicts.evidence import OVERFLOWS, SKIPPED_STEPS, Evidence, count_at_end
from stepwatch.cli.verdicts.verdict import CannotCheck, Severity, Verdict

_MOST_VERDICTS = 6
_MOST_OVERFLOWS_IN_A_ROW = 16  # Steps in which a scaler halves its first scale down to 1.
_LOCATE = "Run again with NonFiniteGuard(locate=True), which names the first module to go bad."


class _Bad(NamedTuple):
    """Keys that have one of these in common share a verdict."""

    severity: Severity
    outcome: str
    packed_steps: bytes

    @property
    def steps(self) -> np.ndarray:
        return np.frombuffer(self.packed_steps, np.int64)


def nonfinite(evidence: Evidence) -> Iterator[Verdict]:
    if not evidence.series:
        raise CannotCheck("no rows")
    skipped, overflows = evidence.rises(SKIPPED_STEPS), evidence.rises(OVERFLOWS)
    groups = defaultdict(list)
    skips: dict[str, np.ndarray] = {}
    for key in sorted(evidence.series, key=lambda k: (k != evidence.loss_key, natural_order(k))):
        steps, values = evidence.series[key]
        is_bad = values != 0 if counts_nonfinite(key) else ~np.isfinite(values)
        if not is_bad.any():
            continue
        # Steps that were skipped are told of apart, unless the run no longer takes any.
        last = steps[len(steps) - count_at_end(is_bad) :]
        is_stuck = len(last) > 2 and last[-1] - last[0] >= _MOST_OVERFLOWS_IN_A_ROW
        stuck = last if is_stuck else last[:0]
        at = np.setdiff1d(steps[is_bad], skipped + overflows if is_gradient(key) else skipped)
        if is_gradient(key) and len(harmless := np.setdiff1d(_harmless(evidence, at), stuck)):
            skips[key], at = harmless, np.setdiff1d(at, harmless)
        if len(at := np.union1d(at, stuck)):
            groups[_judge(evidence, key, at, lasts=at[-1] == steps[-1])].append(key)
    yield from _verdicts(groups)
    if skips:
        found = np.unique(np.concatenate(list(skips.values()))).tolist()
        yield Verdict(
            "note",
            f"Gradients overflow at {plural(len(found), 'step')}",
            f"NaN or infinity in {listing(list(skips), most=4)}, at {name_steps(found)}. The loss "
            "stays finite, as when a loss scaler skips a step.",
            "If they come often, try bf16. With no scaler, add NonFiniteGuard.",
            found,
            next(iter(skips)),
        )


def _verdicts(groups: dict[_Bad, list[str]]) -> Iterator[Verdict]:
    order = sorted(groups, key=lambda bad: (get_args(Severity).index(bad.severity), bad.steps[0]))
    for bad in order[:_MOST_VERDICTS]:
        steps, keys = bad.steps.tolist(), groups[bad]
        title = f"NaN or infinity {'first ' * (len(steps) > 1)}at step {steps[0]}"
        text = f"In {listing(keys, most=4)}, at {name_steps(steps)}. {bad.outcome}"
        yield Verdict(bad.severity, title, text, _LOCATE, steps, keys[0])
    if rest := order[_MOST_VERDICTS:]:
        starts = [f"{key} (first at step {bad.steps[0]})" for bad in rest for key in groups[bad]]
        title = f"NaN or infinity in {plural(len(starts), 'more key')}"
        steps = sorted({int(bad.steps[0]) for bad in rest})
        yield Verdict(rest[0].severity, title, f"In {listing(starts)}.", _LOCATE, steps)


def _judge(evidence: Evidence, key: str, steps: np.ndarray, *, lasts: bool) -> _Bad:
    if not lasts:
        return _Bad("warning", "Later values are finite again.", steps.tobytes())
    is_of_model = key.startswith("param/") or counts_nonfinite(key) or is_gradient(key)
    # With no loss that we know, any key may be it.
    is_vital = is_of_model or evidence.loss_key in (key, None) or is_evaluation_loss(key)
    return _Bad("fault" if is_vital else "warning", "Never recovered.", steps.tobytes())


def _harmless(evidence: Evidence, bad: np.ndarray) -> np.ndarray:
    """Gradients that are not finite spoil the next loss, unless their step is skipped."""
    if evidence.loss_key is None:
        return bad[:0]
    steps, values = evidence.series[evidence.loss_key]
    is_finite = np.append(np.isfinite(values), np.isfinite(values[-1]))
    own, following = np.searchsorted(steps, bad), np.searchsorted(steps, bad, side="right")
    return bad[is_finite[own] & is_finite[following]]
