"""Verdicts on the training and evaluation losses."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.cli.keys import is_evaluation_loss, is_learning_rate
from stepwatch.cli.series import Series, StoredSeries
from stepwatch.cli.text import natural_order
from stepwatch.cli.verdicts.evidence import Evidence, is_converged, level, opening
from stepwatch.cli.verdicts.scans import stretch_at_end, turning_step
from stepwatch.cli.verdicts.verdict import CannotCheck, Verdict
from stepwatch.curves.instability import (
    PATIENCE,
    SHORTEST_SPAN,
    TOLERANCE,
    WINDOW,
    Divergence,
    Rise,
    is_recovering,
    noise_of,
)
from stepwatch.curves.loss import LossCurve

_FEWEST_FOR_A_TREND, _FEWEST_STEPS, _FEWEST_EVALUATIONS = 2 * SHORTEST_SPAN, 100, 4
_MOST_JUDGED = 4000
_NOISE_WIDTHS, _LEAST_FALL, _PLAIN_FALL = 3.0, 0.01, 0.1
_COIN_TOSS = 0.65  # Just under the cross-entropy of guessing between two classes.
_FINE_TUNING_RATE = 1e-4
_LEAST_EVALUATION_RISE, _LEAST_SHARE_OF_FALL = 0.1, 0.03
_GO_BACK = (
    "Go back to a checkpoint from before the rise, lower the learning rate, or check the data."
)


class _Episode(NamedTuple):
    """A rise, the step at which it was found, and that at which it was over."""

    rise: Rise
    found: int
    over: int | None


def divergence(evidence: Evidence) -> Iterator[Verdict]:
    """SpikeGuard would stop the run at a rise, but a log may go on to show a recovery."""
    key = evidence.loss_key
    matters = not is_converged(evidence.finite(key, "training loss", 2).values)
    loss = evidence.series[str(key)]
    excuse = evidence.why_loss_need_not_fall
    episodes = [] if excuse else list(_episodes(loss))
    lasting = episodes.pop() if episodes and episodes[-1].over is None else None
    verdict = _lasting_rise(key, loss, lasting) if lasting and matters else None
    if verdict is None or verdict.severity != "fault":
        verdict = _blow_up(key, loss, only_vast=bool(excuse)) or verdict
    if verdict is None and not excuse and matters:
        verdict = _relapse(key, loss)
    if verdict:
        yield verdict
    elif excuse:
        raise CannotCheck(excuse)
    else:
        evidence.finite(key, "training loss", _FEWEST_FOR_A_TREND)
    if episodes:
        rise, found, over = episodes[0]
        yield Verdict(
            "note",
            f"{key} rose for a while, and came back",
            f"By step {found} it was around {rise.level:.4g}, up from {rise.best:.4g}, "
            f"and by step {over} it was down again."
            + f" It rose {len(episodes)} times."
            * (len(episodes) > 1),
            "Look at the data and the learning rate there. SpikeGuard stops a run at such a rise.",
            [step for each in episodes for step in (each.found, each.over) if step is not None],
            key,
        )


def _episodes(loss: StoredSeries) -> Iterator[_Episode]:
    # The guard's patience is in steps, of which a row may stand for many.
    intervals = [level(np.diff(steps)) for steps, _ in loss.finite_pieces() if len(steps) > 1]
    patience = max(SHORTEST_SPAN, round(PATIENCE / level(np.array(intervals or [PATIENCE]))))
    rule, count = Divergence(WINDOW, patience, TOLERANCE), loss.finite_size
    # A rise lasts for many values, so a long log need not be judged at each.
    every = min(math.ceil(count / _MOST_JUDGED), PATIENCE // 2)
    rise, found = None, 0
    for place, (step, value) in enumerate(loss.finite_items()):
        is_due = (count - 1 - place) % every == 0
        if is_due and not rise:
            rise, found = rule.add(value), step
            continue
        rule.take(value)
        if is_due and rise and rule.is_back_at(rise.best or 0.0, rise.span):
            yield _Episode(rise, found, step)
            rise = None
    if rise := rise or rule.at_end():
        yield _Episode(rise, found, None)


def _lasting_rise(key: str | None, loss: StoredSeries, episode: _Episode) -> Verdict:
    (steps, values), (rise, found, _) = loss.finite(), episode
    best = rise.best or 0.0
    start = _start_of_rise(loss, found, best)
    end = level(values[-SHORTEST_SPAN:])
    since = values[steps >= start]
    # On its way down, and more than halfway from where it was found.
    recovers = end - best < (rise.level - best) / 2 and len(since) > 2 * SHORTEST_SPAN
    recovers = recovers and is_recovering(since[len(since) // 2 :], best)
    return Verdict(
        "warning" if recovers else "fault",
        f"{key} {'is still coming back from a rise' if recovers else 'diverges'} from step {start}",
        f"It was around {best:.4g}, and by step {found} around {rise.level:.4g}. It has "
        f"not come back, and ends at {values[-1]:.4g} at step {steps[-1]}.",
        _GO_BACK,
        sorted({start, found}),
        key,
    )


def _start_of_rise(loss: StoredSeries, until: int, best: float) -> int:
    """The step from which on the most values are above `best`, less those that are not."""
    [reached] = loss.at([until]).values
    bound = best + min(TOLERANCE * abs(best) or math.inf, (reached - best) / 2)
    return turning_step(loss.finite_pieces(), lambda values: np.where(values > bound, 1, -3), until)


def _blow_up(key: str | None, loss: StoredSeries, *, only_vast: bool) -> Verdict | None:
    """HealthGuard's rule, and its bound for a log that ends before any patience runs out."""
    (steps, values), curve = loss.finite(), LossCurve()
    for step, value in loss.finite_items():
        curve.add(value, step)
    if not curve.count:
        return None
    first = max(1, int(steps[0]))
    is_judged = not (only_vast or curve.has_both_signs) and curve.count >= SHORTEST_SPAN
    if is_judged and (trouble := curve.trouble(first, ["dataset"], at_end=True)):
        title = f"{key} diverges from step {trouble.step}"
        return Verdict("fault", title, trouble.evidence, trouble.advice, [trouble.step], key)
    vast = stretch_at_end(loss.finite_pieces(), lambda values: np.abs(values) > curve.vast)
    if not vast or vast.opens:
        return None
    start = steps.searchsorted(vast.first)
    # The first value may be low by chance, and one bad batch may be the last.
    if abs(values[-1]) > 1000 * level(np.abs(values[:start])):
        return Verdict(
            "fault" if steps[-1] - steps[start - 1] > 1 or len(values) < PATIENCE else "warning",
            f"{key} diverges from step {vast.first}",
            f"It began at {values[0]:.4g}, and ends at {values[-1]:.4g} at step {steps[-1]}.",
            _GO_BACK,
            [vast.first],
            key,
        )
    return None


def _relapse(key: str | None, loss: StoredSeries) -> Verdict | None:
    """A young run that has lost all it had learned. SpikeGuard takes its steep fall for noise."""
    steps, values = loss.finite()
    size = max(SHORTEST_SPAN, len(values) // 20)
    if len(values) < 4 * size or values.min() <= 0 or _lacks_start(steps):
        return None
    began, recent = values[: SHORTEST_SPAN // 2].max(), values[-2 * size :]
    parts = values[: len(values) // size * size].reshape(-1, size)
    best = float(np.quantile(parts, 0.8, axis=1).min())
    if best > began / 2 or np.quantile(recent, 0.2) < 0.9 * began:
        return None
    start = _start_of_rise(loss, int(steps[-1]), best)
    return Verdict(
        "fault",
        f"{key} diverges from step {start}",
        f"It fell from {began:.4g} to under {best:.4g}, and is back around {level(recent):.4g} at "
        f"step {steps[-1]}.",
        _GO_BACK,
        [start],
        key,
    )


def never_falls(evidence: Evidence) -> Iterator[Verdict]:
    key = evidence.loss_key
    steps, values = evidence.finite(key, "training loss", _FEWEST_FOR_A_TREND)
    evaluations = [evidence.series[k].finite().values for k in _evaluation_keys(evidence)]
    falls = _ever_falls(values)
    if falls or any(len(each) >= _FEWEST_EVALUATIONS and _ever_falls(each) for each in evaluations):
        return
    if excuse := evidence.why_loss_need_not_fall:
        raise CannotCheck(excuse)
    if values.min() < 0 < values.max():
        raise CannotCheck(f"{key} has both signs, and need not fall")
    if steps[-1] - steps[0] + 1 < _FEWEST_STEPS:
        raise CannotCheck(f"it takes {_FEWEST_STEPS} steps")
    if _lacks_start(steps):
        raise CannotCheck("the log lacks the start of the run")
    rates = [evidence.series[k].finite().values for k in evidence.series if is_learning_rate(k)]
    if any(len(each) > 1 and each[-1] > each[:-1].max() for each in rates):
        raise CannotCheck("the learning rate is still warming up")
    if falls is None:
        raise CannotCheck(f"{key} is too noisy")
    tenth = len(values) // 10
    first, last = level(values[:tenth]), level(values[-tenth:])
    rate = max((float(each.max()) for each in rates if len(each)), default=math.inf)
    is_stuck = rate == 0 or (values.min() == values.max() != 0)
    may_be_converged = not is_stuck and (first < _COIN_TOSS or rate <= _FINE_TUNING_RATE)
    may_warm_up = not (is_stuck or rates) and steps[-1] < 2 * _FEWEST_STEPS
    yield Verdict(
        "note" if may_be_converged else "warning" if may_warm_up else "fault",
        f"{key} never falls",
        f"It begins around {first:.4g} at step {steps[0]}, ends around {last:.4g} at step "
        f"{steps[-1]}, and is never clearly lower."
        + " The learning rate is 0 throughout." * (rate == 0)
        + " That is right if the model began converged." * may_be_converged,
        "Check the learning rate, that the optimizer holds the model's parameters, and that the "
        "labels belong to the inputs. Then try to overfit one batch.",
        [int(steps[0]), int(steps[-1])],
        key,
    )


def _lacks_start(steps: np.ndarray) -> bool:
    return bool(steps[0] > steps[-1] / 10)


def _ever_falls(values: np.ndarray) -> bool | None:
    """Whether any quarter lies below the first values. `None` if noise could hide a plain fall."""
    values = values[np.argmax(values != 0) :] / (np.abs(values).max() or 1.0)
    if not (quarter := len(values) // 4):
        return None
    lowest = min(float(part.mean()) for part in np.array_split(values, 4))
    noise = noise_of(values, lag=1)

    def margin(count: int) -> float:
        return _NOISE_WIDTHS * noise * math.sqrt(1 / count + 1 / quarter)

    # A fall may be over after one value, or show only in the mean of many.
    for count in (*(2**power for power in range(quarter.bit_length())), quarter):
        if values[:count].mean() - lowest > max(margin(count), _LEAST_FALL * abs(lowest)):
            return True
    return False if margin(quarter) <= _PLAIN_FALL * abs(lowest) else None


def overfitting(evidence: Evidence) -> Iterator[Verdict]:
    keys = _evaluation_keys(evidence)
    fullest = max(keys, key=evidence.counts.__getitem__, default=None)
    evidence.finite(fullest, "evaluation loss", _FEWEST_EVALUATIONS)
    loss = evidence.finite(evidence.loss_key, "training loss", _FEWEST_EVALUATIONS)
    for key in keys:
        steps, values = evidence.series[key].finite()
        if len(steps) < _FEWEST_EVALUATIONS:
            continue
        best = int(values.argmin())
        lowest = values[best]
        # The lowest of noisy values is low by chance. A smooth curve has no second differences.
        noise = level(np.abs(np.diff(values, 2))) if len(values) >= SHORTEST_SPAN else 0.0
        margin = max(
            _LEAST_EVALUATION_RISE * abs(lowest),
            _LEAST_SHARE_OF_FALL * (max(values[0], opening(loss.values)) - lowest),
            _NOISE_WIDTHS * noise,
        )
        before, after = _level_near(loss, steps[best]), _level_near(loss, steps[-1])
        rise = values[-max(2, len(values) // 10) :].min() - lowest
        # A slight rise beside a slight fall may be the learning rate's doing.
        least_fall = _LEAST_FALL if rise > TOLERANCE * abs(lowest) else _PLAIN_FALL
        if rise > margin and after < before - least_fall * abs(before):
            yield Verdict(
                "fault",
                f"{key} rises while {evidence.loss_key} falls",
                f"It goes from {lowest:.4g} at step {steps[best]} to {values[-1]:.4g} at step "
                f"{steps[-1]}, and {evidence.loss_key} from around {before:.4g} to {after:.4g}.",
                f"This looks like overfitting. Keep the checkpoint nearest to step {steps[best]}, "
                "and stop earlier, regularize, or add data.",
                [int(steps[best]), int(steps[-1])],
                key,
            )


def _evaluation_keys(evidence: Evidence) -> list[str]:
    return sorted(filter(is_evaluation_loss, evidence.series), key=natural_order)


def _level_near(series: Series, step: int) -> float:
    """The level of the twentieth of `series` that is nearest to `step`."""
    nearest = np.argsort(np.abs(series.steps - step), kind="stable")[: len(series.steps) // 20 + 1]
    return level(series.values[nearest])
