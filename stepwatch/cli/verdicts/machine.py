"""Verdicts on memory and speed."""

import math
from collections.abc import Iterator

import numpy as np

from stepwatch.cli.keys import is_throughput
from stepwatch.cli.series import Series
from stepwatch.cli.verdicts.evidence import Evidence, level
from stepwatch.cli.verdicts.scans import turning_step
from stepwatch.cli.verdicts.verdict import Verdict
from stepwatch.curves.memory import (
    LEAST_IN_PROCESS,
    LEAST_ON_DEVICE,
    MIB,
    MUCH,
    MUCH_AT_END,
    READINGS,
    Growth,
)

_SIZES = {"memory/allocated": LEAST_ON_DEVICE, "memory/resident": LEAST_IN_PROCESS}
_STEP_RATE = "throughput/steps_per_second"
_FEWEST_RATES = 20
_SLOWER, _FAR_SLOWER = 0.75, 0.6
_SECONDS_TO_WARN, _SECONDS_FOR_A_FAULT = 2, 10  # A busy machine slows any job for a moment.


def memory_growth(evidence: Evidence) -> Iterator[Verdict]:
    keys = [key for key in _SIZES if key in evidence.series]
    evidence.finite(evidence.fullest(keys), " or ".join(_SIZES), READINGS + 1)
    for key in keys:
        sizes = evidence.series[key].finite()
        # All through the last quarter, or by much in the last few hundred values.
        apart = max(1, len(sizes.steps) // (4 * READINGS))
        leak = _leak(sizes, apart, _SIZES[key], MUCH_AT_END)
        if leak := leak or _leak(sizes, min(apart, 25), _SIZES[key], MUCH):
            since, last = leak[0], int(sizes.steps[-1])
            yield Verdict(
                "fault",
                f"{key} keeps growing",
                f"It grows steadily from {sizes.values[sizes.steps == since][0] / MIB:,.0f} MiB at "
                f"step {since} to {sizes.values[-1] / MIB:,.0f} MiB at step {last}.",
                "Look for tensors that are kept from step to step, such as a list of losses "
                "that were not detached.",
                [since, last],
                key,
            )


def _leak(sizes: Series, apart: int, least: int, much: int) -> tuple[int, float] | None:
    """A reading is the lowest of `apart` values, which leaves out what is freed again."""
    growth, spare = Growth(), len(sizes.steps) % apart
    lowest = sizes.values[spare:].reshape(-1, apart).min(axis=1)
    for step, used in zip(sizes.steps[spare::apart].tolist(), lowest.tolist(), strict=True):
        growth.add(step, used, least)
    return growth.leak(much)


def slowdown(evidence: Evidence) -> Iterator[Verdict]:
    """All rates must fall: steps alone get slower when the batch grows, tokens when it shrinks."""
    keys = sorted(filter(is_throughput, evidence.series), key=lambda key: -evidence.counts[key])
    key = next(iter(keys), None)
    steps, values = evidence.finite(key, _STEP_RATE, _FEWEST_RATES)
    rates = (evidence.series[each].finite().values for each in keys)
    share = max(_share_left(each) for each in rates if len(each) >= _FEWEST_RATES)
    if share >= _SLOWER:
        return
    fifth = len(values) // 5
    before, after = level(values[:fifth]), level(values[-fifth:])
    # The first step of those that are mostly nearer to the slow level.
    pieces = evidence.series[keys[0]].finite_pieces()
    turn = turning_step(pieces, lambda rates: np.where(rates < (before + after) / 2, 1, -1))
    pace = evidence.series[_STEP_RATE].finite().values if _STEP_RATE in keys else values[:0]
    seconds = (steps[-1] - turn) / level(pace[-fifth:]) if len(pace) else math.inf
    if seconds >= _SECONDS_TO_WARN:
        yield Verdict(
            "fault" if share < _FAR_SLOWER and seconds >= _SECONDS_FOR_A_FAULT else "warning",
            f"Throughput falls by {1 - after / before:.0%}",
            f"{key} is around {before:.4g} up to step {steps[fifth - 1]}, and around {after:.4g} "
            f"from step {steps[-fifth]} on. It is halfway down at step {turn}.",
            "See whether throughput/data_wait_share or memory rises there, and whether "
            "throughput/slowest_rank names one rank.",
            [turn],
            key,
        )


def _share_left(rates: np.ndarray) -> float:
    """Of the first fifth's rate, in all but the fastest steps of the last fifth."""
    fifth = len(rates) // 5
    before = level(rates[:fifth])
    return float(np.quantile(rates[-fifth:], 0.8)) / before if before > 0 else 1.0
