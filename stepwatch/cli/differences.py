"""What differs between a run and its golden run."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from stepwatch.cli.lines import Row, Values
from stepwatch.cli.text import StepTally, listing, natural_order, plural, printable

MOST_KEYS_SHOWN = 20
SIDES = ("the run", "the golden run")


@dataclass(frozen=True)
class Tolerance:
    """A value agrees when it is within `atol + rtol * abs(golden)` of the golden one."""

    rtol: float
    atol: float

    def allowance(self, golden: float) -> float:
        return self.atol + self.rtol * abs(golden)

    def accepts(self, value: float, golden: float) -> bool:
        if math.isfinite(value) and math.isfinite(golden):
            return abs(value - golden) <= self.allowance(golden)
        return value == golden or (math.isnan(value) and math.isnan(golden))


def pair_steps(run: Iterable[Row], golden: Iterable[Row]) -> Iterator[tuple[int, Values, Values]]:
    """Yield each step of either log, with the values of both: none where a log lacks the step."""
    rows = heapq.merge(
        ((step, 0, values) for step, values in run), ((step, 1, values) for step, values in golden)
    )
    for step, rows_of_step in groupby(rows, itemgetter(0)):
        by_side = {side: values for _, side, values in rows_of_step}
        yield step, by_side.get(0, {}), by_side.get(1, {})


class Differences:
    """Compares the keys that have a tolerance, step by step, in memory that grows with the keys."""

    def __init__(self, tolerances: Mapping[str, Tolerance]) -> None:
        self.values_compared = 0
        self._tolerances = tolerances
        self._steps_compared = 0
        self._keys_compared: set[str] = set()
        self._nonfinite_matches = 0
        self._differing_steps = StepTally()
        self._first_differences: dict[str, tuple[float, float]] = {}
        self._differing_keys: set[str] = set()
        self._missing_steps = {side: StepTally() for side in SIDES}
        self._missing_keys = {side: defaultdict[str, StepTally](StepTally) for side in SIDES}

    @property
    def found(self) -> bool:
        missing = [*self._missing_steps.values(), *self._missing_keys.values()]
        return bool(self._differing_steps) or any(missing)

    def add(self, step: int, run: Values, golden: Values) -> None:
        run_keys = run.keys() & self._tolerances.keys()
        golden_keys = golden.keys() & self._tolerances.keys()
        if run_keys != golden_keys:
            self._note_missing(step, SIDES[0], run, golden_keys - run_keys)
            self._note_missing(step, SIDES[1], golden, run_keys - golden_keys)

        shared = run_keys & golden_keys
        self.values_compared += len(shared)
        self._steps_compared += bool(shared)
        self._keys_compared |= shared
        differing = {}
        for key in shared:
            if not self._tolerances[key].accepts(run[key], golden[key]):
                differing[key] = (run[key], golden[key])
            elif not math.isfinite(run[key]):
                self._nonfinite_matches += 1
        if differing:
            self._first_differences = self._first_differences or differing
            self._differing_steps.add(step)
            self._differing_keys.update(differing)

    def describe(self) -> Iterator[str]:
        """The verdict, then the reasons for it, as lines."""
        scope = (
            f"{plural(self.values_compared, 'value')} of {plural(len(self._keys_compared), 'key')} "
            f"over {plural(self._steps_compared, 'step')}"
        )
        yield f"The runs {'differ' if self.found else 'agree'}. Compared {scope}."
        if self._nonfinite_matches:
            yield f"Not finite in both runs alike: {plural(self._nonfinite_matches, 'value')}."
        if self._differing_steps:
            yield from self._describe_values()
        for side in SIDES:
            if steps := self._missing_steps[side]:
                yield f"\nMissing from {side}: {steps}."
            if keys := self._missing_keys[side]:
                yield f"\nKeys missing from {side}:"
                yield from _by_key({key: f"at {steps}" for key, steps in keys.items()})

    def _note_missing(self, step: int, side: str, present: Values, missing: set[str]) -> None:
        if missing and not present:
            self._missing_steps[side].add(step)
            return
        for key in missing:
            self._missing_keys[side][key].add(step)

    def _describe_values(self) -> Iterator[str]:
        yield f"\nFirst difference, at step {self._differing_steps.first[0]}:"
        yield from _by_key({key: self._describe_first(key) for key in self._first_differences})
        if self._differing_steps.count > 1:
            yield f"Values differ at {self._differing_steps}."
        if later := self._differing_keys - self._first_differences.keys():
            yield f"Keys that differ only later: {listing(sorted(later, key=natural_order))}."

    def _describe_first(self, key: str) -> str:
        value, golden = self._first_differences[key]
        text = f"run {value!r}, golden {golden!r}"
        if math.isfinite(value) and math.isfinite(golden):
            allowed = self._tolerances[key].allowance(golden)
            text += f" (off by {abs(value - golden):.3g}, allowed {allowed:.3g})"
        return text


def _by_key(texts: Mapping[str, str]) -> Iterator[str]:
    """An indented line a key. Overall values come first, so that layers don't crowd them out."""
    keys = sorted(texts, key=lambda key: (key.count("/"), natural_order(key)))
    for key in keys[:MOST_KEYS_SHOWN]:
        yield f"  - {printable(key)}: {texts[key]}"
    if len(keys) > MOST_KEYS_SHOWN:
        yield f"  and {len(keys) - MOST_KEYS_SHOWN:,} more"
