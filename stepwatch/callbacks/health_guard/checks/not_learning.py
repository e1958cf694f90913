"""A loss that has blown up, or that climbs."""

import math
from collections.abc import Iterator
from typing import Any

from stepwatch.callbacks.health_guard.check import EARLY_STEPS, Check, Verdict
from stepwatch.callbacks.health_guard.evidence import Facts
from stepwatch.callbacks.health_guard.loops import is_acting, reads_dataset
from stepwatch.callbacks.non_finite_guard import NonFiniteGuard
from stepwatch.core.progress import DIVISOR, TOTAL
from stepwatch.curves.loss import TOO_FAST, LossCurve

_LOST, _LOST_AT_END = 8, 3  # Steps in a row with no finite loss.


class NotLearning(Check):
    name = "not_learning"
    unchecked: str | None = "The run was too short, or gave no loss."

    def start(self) -> None:
        self._curve, self._lost, self._first = LossCurve(), 0, self.first_step
        self._signs: set[str] = set()  # Of any rank.
        self._is_guarded = any(isinstance(each, NonFiniteGuard) for each in self.state.callbacks)

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self._curve.state_dict(), "signs": sorted(self._signs), "at": self._first}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._curve.load_state_dict(state_dict["curve"])
        self._signs, self._first = set(state_dict["signs"]), state_dict["at"]

    def on_epoch_start(self) -> None:
        if is_acting(self.state, self.first_step):
            self.note("signs", 1, ["acts"])

    def on_microbatch_start(self) -> None:
        state = self.state
        if state.step == self.first_step and state.phase == "train" and reads_dataset(state):
            self.note("signs", 1, ["dataset"])

    def on_train_step_end(self) -> None:
        progress = self.state.progress
        if progress.take_turns and "turns" not in self._signs:
            self.note("signs", 1, ["turns"])
        self.note("loss", progress.unless_skipped(self.state.losses.window))

    def judge(self, facts: Facts, step: int) -> Iterator[Verdict]:
        self._signs.update(facts.get("signs", ()))
        if "loss" not in facts or not (sums := facts["loss"][None])[DIVISOR]:
            return
        if math.isfinite(loss := sums[TOTAL] / sums[DIVISOR]):
            self._lost = 0
            self._curve.add(loss, step)
            yield from self._verdicts(at_end=False)
            return
        self._lost += 1
        if self._lost == 1:
            self._lost_since = step
        yield from self._not_finite(_LOST)

    def conclude(self) -> Iterator[Verdict]:
        yield from self._not_finite(_LOST_AT_END)
        yield from self._verdicts(at_end=True)

    def _not_finite(self, steps: int) -> Iterator[Verdict]:
        if self._lost >= steps and not self._is_guarded:
            yield Verdict(
                "loss",
                f"The loss has been NaN or infinite since step {self._lost_since}. {TOO_FAST}, "
                "and look for a log or a division of 0. sw.NonFiniteGuard tells where it began.",
            )

    def _verdicts(self, *, at_end: bool) -> Iterator[Verdict]:
        curve = self._curve
        if "turns" in self._signs or curve.has_both_signs:
            why = "It has both signs" if curve.has_both_signs else "Optimizers take turns"
            self.unchecked = self.unchecked and f"The loss need not fall. {why}."
            return
        if curve.count < EARLY_STEPS:
            return
        self.unchecked = None
        if trouble := curve.trouble(self._first, self._signs, at_end=at_end):
            yield Verdict("loss", f"{trouble.evidence} {trouble.advice}")
