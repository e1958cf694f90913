"""Verdicts on evaluation losses."""

from collections.abc import Iterator

import numpy as np

from stepwatch.cli.series import Series
from stepwatch.cli.verdicts.evidence import (
    FEWEST_EVALUATIONS,
    LEAST_FALL,
    NOISE_WIDTHS,
    PLAIN_FALL,
    Evidence,
    level,
    opening,
)
from stepwatch.cli.verdicts.verdict import Verdict
from stepwatch.curves.instability import SHORTEST_SPAN, TOLERANCE

_LEAST_RISE, _LEAST_SHARE_OF_FALL = 0.1, 0.03


def overfitting(evidence: Evidence) -> Iterator[Verdict]:
    keys = evidence.evaluation_keys
    evidence.finite(evidence.fullest(keys), "evaluation loss", FEWEST_EVALUATIONS)
    loss = evidence.finite(evidence.loss_key, "training loss", FEWEST_EVALUATIONS)
    for key in keys:
        steps, values = evidence.series[key].finite()
        if len(steps) < FEWEST_EVALUATIONS:
            continue
        # A run often ends by evaluating its best checkpoint once more.
        if np.isclose(values[:-2], values[-1], rtol=1e-5, atol=0).any():
            steps, values = steps[:-1], values[:-1]
        best = int(values.argmin())
        lowest = values[best]
        # The lowest of noisy values is low by chance. A smooth curve has no second differences.
        noise = level(np.abs(np.diff(values, 2))) if len(values) >= SHORTEST_SPAN else 0.0
        margin = max(
            _LEAST_RISE * abs(lowest),
            _LEAST_SHARE_OF_FALL * (max(values[0], opening(loss.values)) - lowest),
            NOISE_WIDTHS * noise,
        )
        scale = _scale(evidence, key)
        at_best, at_end = (steps[[best, -1]] + 1.0) * scale - 1
        before, after = _level_near(loss, at_best), _level_near(loss, at_end)
        rise = values[-max(2, len(values) // 10) :].min() - lowest
        # A slight rise beside a slight fall may be the learning rate's doing.
        least_fall = LEAST_FALL if rise > TOLERANCE * abs(lowest) else PLAIN_FALL
        if rise > margin and after < before - least_fall * abs(before):
            yield Verdict(
                "fault",
                f"{key} rises while {evidence.loss_key} falls",
                f"It goes from {lowest:.4g} at step {steps[best]} to {values[-1]:.4g} at step "
                f"{steps[-1]}, and {evidence.loss_key} from around {before:.4g} to {after:.4g}."
                + " One of them seems to count epochs, so each is taken to span the whole run."
                * (scale != 1),
                f"This looks like overfitting. Keep the checkpoint nearest to step {steps[best]}"
                + f" of {key}" * (scale != 1)
                + ", and stop earlier, regularize, or add data.",
                [int(steps[best]), int(steps[-1])],
                key,
            )


def _scale(evidence: Evidence, key: str) -> float:
    """The training loss's steps in one of `key`. Curves that end far apart count differently."""
    ours, theirs = (int(evidence.series[str(k)].last.steps[0]) for k in (evidence.loss_key, key))
    scale = (ours + 1) / (theirs + 1)
    return 1.0 if 0.5 < scale < 2 else scale


def _level_near(series: Series, step: float) -> float:
    """The level of the twentieth of `series` that is nearest to `step`."""
    nearest = np.argsort(np.abs(series.steps - step), kind="stable")[: len(series.steps) // 20 + 1]
    return level(series.values[nearest])
