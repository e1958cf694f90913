"""Verdicts on a training loss that rises."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.cli.series import StoredSeries
from stepwatch.cli.verdicts.evidence import Evidence, is_converged, lacks_start, level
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
)
from stepwatch.curves.loss import LossCurve

_FEWEST_FOR_A_TREND, _MOST_JUDGED = 2 * SHORTEST_SPAN, 4000
_ENDS = 3  # Values that tell where a short log begins, and where it ends.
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
        verdict = _relapse(key, loss) or _ends_high(key, loss)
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
    if len(values) < 4 * size or values.min() <= 0 or lacks_start(steps):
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


def _ends_high(key: str | None, loss: StoredSeries) -> Verdict | None:
    """The guards' rules wait for more values than a log with few rows may have."""
    steps, values = loss.finite()
    if not 2 * _ENDS <= len(values) < PATIENCE or values.min() <= 0:
        return None
    began, end = values[:_ENDS].max(), values[-_ENDS:].min()
    is_sure = end > 10 * max(began, 1)
    if not is_sure and (end <= max(2 * began, 0.1) or len(values) >= 2 * _FEWEST_FOR_A_TREND):
        return None
    start = int(steps[np.flatnonzero(values <= began)[-1] + 1])
    return Verdict(
        "fault" if is_sure else "warning",
        f"{key} {'diverges' if is_sure else 'may be diverging'} from step {start}",
        f"It began at {values[0]:.4g}, and ends at {values[-1]:.4g} at step {steps[-1]}.",
        _GO_BACK,
        [start],
        key,
    )
