"""Verdicts on a training loss that never falls."""

import math
from collections.abc import Iterator

import numpy as np

from stepwatch.cli.keys import is_learning_rate
from stepwatch.cli.series import Series
from stepwatch.cli.verdicts.evidence import (
    FEWEST_EVALUATIONS,
    LEAST_FALL,
    MOST_OVERFLOWS_IN_A_ROW,
    NOISE_WIDTHS,
    PLAIN_FALL,
    Evidence,
    lacks_start,
    level,
)
from stepwatch.cli.verdicts.verdict import CannotCheck, Verdict
from stepwatch.curves.instability import SHORTEST_SPAN, noise_of

_FEWEST_VALUES, _FEWEST_FOR_A_FAULT, _FEWEST_STEPS = 8, 2 * SHORTEST_SPAN, 100
_SURE_WIDTHS = 5.0  # Of the many comparisons in a flat curve, one may pass `NOISE_WIDTHS`.
_COIN_TOSS = 0.65  # Just under the cross-entropy of guessing between two classes.
_FINE_TUNING_RATE = 1e-4


def never_falls(evidence: Evidence) -> Iterator[Verdict]:
    key = evidence.loss_key
    rates = [evidence.series[k].finite() for k in evidence.series if is_learning_rate(k)]
    rates = [each for each in rates if len(each.steps)]
    rate = max((float(each.values.max()) for each in rates), default=math.inf)
    # A warm-up stays at 0 for as long as a scaler skips the first steps.
    has_no_rate = rate == 0 and any(np.ptp(each.steps) > MOST_OVERFLOWS_IN_A_ROW for each in rates)
    loss = evidence.finite(key, "training loss", 2 if has_no_rate else _FEWEST_VALUES)
    steps, values = loss
    evaluations = (evidence.series[k].finite().values for k in evidence.evaluation_keys)
    fall, may_hide_one = _fall(values)
    fall = max([fall, *(_fall(each)[0] for each in evaluations if len(each) >= FEWEST_EVALUATIONS)])
    if fall > _SURE_WIDTHS:
        return
    if not has_no_rate:
        _require_a_fall(evidence, loss, rates)
        if may_hide_one:
            raise CannotCheck(f"{key} is too noisy")
    tenth = len(values) // 10 or 1
    first, last = level(values[:tenth]), level(values[-tenth:])
    is_stuck = has_no_rate or values.min() == values.max() != 0
    is_low, is_slow = first < _COIN_TOSS, rate <= _FINE_TUNING_RATE
    may_warm_up = not rates and steps[-1] < 2 * _FEWEST_STEPS
    is_unsure = is_slow or may_warm_up or fall > NOISE_WIDTHS or len(values) < _FEWEST_FOR_A_FAULT
    yield Verdict(
        "fault" if is_stuck else "note" if is_low else "warning" if is_unsure else "fault",
        f"{key} never falls",
        f"It begins around {first:.4g} at step {steps[0]}, ends around {last:.4g} at step "
        f"{steps[-1]}, and is never clearly lower."
        + " The learning rate is 0 throughout." * has_no_rate
        + " That is right if the model began converged." * ((is_low or is_slow) and not is_stuck),
        "Check the learning rate, that the optimizer holds the model's parameters, and that the "
        "labels belong to the inputs. Then try to overfit one batch.",
        [int(steps[0]), int(steps[-1])],
        key,
    )


def _require_a_fall(evidence: Evidence, loss: Series, rates: list[Series]) -> None:
    """Raises if a healthy run's log need not show one."""
    steps, values = loss
    if excuse := evidence.why_loss_need_not_fall:
        raise CannotCheck(excuse)
    if values.min() < 0 < values.max():
        raise CannotCheck(f"{evidence.loss_key} has both signs, and need not fall")
    if steps[-1] - steps[0] + 1 < _FEWEST_STEPS:
        raise CannotCheck(f"it takes {_FEWEST_STEPS} steps")
    if lacks_start(steps):
        raise CannotCheck("the log lacks the start of the run")
    if any(len(each) > 1 and each[-1] > each[:-1].max() for _, each in rates):
        raise CannotCheck("the learning rate is still warming up")


def _fall(values: np.ndarray) -> tuple[float, bool]:
    """By how many widths of the noise a quarter lies below the first values.

    Also returns whether the noise could hide a plain fall. One that shows is infinite.
    """
    values = values[np.argmax(values != 0) :] / (np.abs(values).max() or 1.0)
    if not (quarter := len(values) // 4):
        return 0.0, True
    lowest = min(float(part.mean()) for part in np.array_split(values, 4))
    # A fall may be over after one value, or show only in the mean of many.
    counts = np.array([*(2**power for power in range(quarter.bit_length())), quarter])
    falls = np.array([values[:count].mean() for count in counts]) - lowest
    widths = noise_of(values, lag=1) * np.sqrt(1 / counts + 1 / quarter)
    plain = PLAIN_FALL * abs(lowest)
    if (falls > np.maximum(NOISE_WIDTHS * widths, plain)).any():
        return math.inf, False
    most = (falls / widths)[falls > LEAST_FALL * abs(lowest)].max(initial=0)
    return float(most), bool(NOISE_WIDTHS * widths[-1] > plain)
