"""Fails a run that did not do what a CI job expects of it."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from stepwatch.callbacks.arguments import as_names, flag
from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.callbacks.excused import without_excused
from stepwatch.callbacks.expectation_guard.updates import Updates
from stepwatch.callbacks.missing_keys import MissingKeys, keys_meant
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import GuardError, listed, warn
from stepwatch.core.hooks import early, hook, late
from stepwatch.core.progress import Event
from stepwatch.core.schedule import at_least_one
from stepwatch.core.state import Row, State
from stepwatch.distributed.names import without_fabric

Bounds = tuple[float | None, float | None]

_NO_OPTIMIZER = "no optimizer holds {}. Make the optimizer after the last change to the model."
_NO_GRADIENT = (
    "{} never got a gradient. Look for a detach(), a no_grad() or a module that is not called."
)
_BASELINE = (
    "That is no failure, since this evaluation at step 0 is taken for a baseline before training. "
    "In a job that only evaluates, pass min_steps=0 to make it one."
)
_MAYBE_BASELINE = (
    "This run only evaluated, at step 0. If it is a baseline before training, say that training "
    "follows, as with min_steps=1, and `ends` will wait for it."
)


class ExpectationError(GuardError):
    """A run missed an expectation. The message has all that were missed, the attributes the first.

    Attributes:
        expectation: `"min_steps"`, with `expected` and `actual`; `"updates"`, with `steps`;
            `"stays"` or `"ends"`, with `key`, `bounds` and `value` (`None` if it never appeared);
            or `"gradients"`, with `parameters`.
    """


class ExpectationGuard(Callback):
    """Raises `ExpectationError` if a run ends short, out of bounds, or with untrained parameters.

    Bounds are `(lowest, highest)`, both allowed, with `None` for an open side. NaN is within no
    bounds, and a key that never appears is a failure. A key may be a glob, such as
    `"grad/l2/*"`, which must match some key. It logs no keys.

    Args:
        min_steps: How many steps must have run, counting those before a resume. By default the
            host's `max_steps`, unless it was stopped early on purpose, or else 1. At least one of
            them must have updated the weights. With 0, neither is checked.
        stays: Bounds, by key, for every value. They are checked at each report.
        ends: Bounds, by key, for the last value. An evaluation at step 0 only warns, if
            `min_steps`, `gradients` or a bound on a `train/` key shows that training follows.
        gradients: Whether each trainable parameter must be in an optimizer, and get a gradient in
            some step, on some rank.
        unused: Globs over the names of parameters that need not.

    Examples:
        >>> callback = ExpectationGuard(
        ...     stays={"grad/l2": (0, 100)}, ends={"eval/loss": (None, 2.5)}, gradients=True
        ... )
    """

    def __init__(
        self,
        min_steps: int | None = None,
        *,
        stays: Mapping[str, Bounds] | None = None,
        ends: Mapping[str, Bounds] | None = None,
        gradients: bool = False,
        unused: str | Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._min_steps = min_steps and at_least_one("min_steps", min_steps)
        self._bounds = {"stays": _checked("stays", stays), "ends": _checked("ends", ends)}
        self._gradients = flag("gradients", gradients)
        self._unused = as_names("unused", unused)
        if self._unused and not gradients:
            raise ValueError("unused= makes exceptions to gradients=True. Pass that too.")
        self._last: dict[str, float] = {}
        self._reached: set[str] = set()
        self._updated, self._idle_steps = False, 0

    def state_dict(self) -> dict[str, Any]:
        # As text, because some hosts keep their state in JSON, which has no NaN.
        last = {key: str(value) for key, value in self._last.items()}
        return {
            "last": last,
            "reached": sorted(self._reached),
            "updated": self._updated,
            "idle_steps": self._idle_steps,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last = {key: float(value) for key, value in state_dict["last"].items()}
        self._reached = set(state_dict["reached"])
        self._updated, self._idle_steps = state_dict["updated"], state_dict["idle_steps"]

    def declare(self) -> Declaration:
        settings = (
            f"min_steps={self._min_steps}, {self._bounds}, gradients={self._gradients}, "
            f"unused={list(self._unused)}"
        )
        return Declaration(settings=settings, replicated=True)

    @early
    def on_run_start(self, state: State) -> None:
        self._last, self._reached = {}, set()
        self._updated, self._idle_steps = False, 0
        self._updates = Updates(state)
        self._missing = MissingKeys(self, state, [*self._bounds["stays"], *self._bounds["ends"]])
        drop_at_end(state, self, "_updates", "_missing")
        self._phases: set[str] = set()

    @early
    def on_progress(self, state: State, event: Event) -> None:
        self._missing.see_event(event)

    @early
    def on_epoch_start(self, state: State) -> None:
        self._phases.add(state.phase)

    @early
    def on_gradients_ready(self, state: State) -> None:
        if not self._updated:
            self._updates.see_optimizers()
        if self._gradients:
            self._updates.see_parameters()

    @late
    def on_train_step_end(self, state: State) -> None:
        if self._updated:  # One is enough, so the steps from here on cost nothing.
            self._updates.stop()
        if self._gradients or not self._updated:
            state.log("updates", self._updates, finish=self._note_updates)

    def _note_updates(self, merged: Updates, step: int) -> Row:
        applied, reached = merged.compute()
        self._reached.update(reached)
        self._updated |= applied
        self._idle_steps += not self._updated
        return {}

    @hook(priority=2, managed=False)  # After a guard that knows a cause.
    def on_report(self, state: State, rows: list[Row]) -> None:
        errors: list[ExpectationError] = []
        self._missing.see_rows(rows)
        for row in (without_excused(state, row) for row in rows):
            for kind, by_pattern in self._bounds.items():
                for pattern, bounds in by_pattern.items():
                    meant = [pattern] if pattern in self._last else keys_meant(pattern, row)
                    values = {key: row[key] for key in meant if key in row}
                    self._last |= values
                    if kind == "stays":
                        errors += _breaches(kind, values, bounds, int(row["step"]))
        if errors:
            raise errors[0]

    @early
    def on_run_end(self, state: State) -> None:
        checks = self._missed_steps, self._missed_updates, self._missed_bounds
        errors = [error for check in (*checks, self._missed_gradients) for error in check(state)]
        if not errors:
            return
        message = "\n".join(map(str, errors))
        if not (state.progress.training or state.progress.steps) and all(
            e.details["expectation"] == "ends" for e in errors
        ):
            if self._expects_training():
                if state.ranks.rank == 0:
                    warn(f"ExpectationGuard: {message} {_BASELINE}")
                return
            message += f"\n{_MAYBE_BASELINE}"
        raise ExpectationError(message, step=state.progress.steps, **errors[0].details)

    def _expects_training(self) -> bool:
        bounded = any(key.startswith("train/") for keys in self._bounds.values() for key in keys)
        return self._min_steps != 0 and bool(self._min_steps or self._gradients or bounded)

    def _missed_updates(self, state: State) -> Iterator[ExpectationError]:
        steps = self._idle_steps
        if state.progress.training and steps and not self._updated and self._min_steps != 0:
            yield ExpectationError(
                f"no update was applied in {steps} step{'s' * (steps != 1)}, so nothing was "
                "trained. Check that the step function returns its loss, that the optimizer holds "
                "the model's parameters and is stepped, and that a GradScaler or NonFiniteGuard "
                "does not skip every step.",
                expectation="updates",
                steps=steps,
            )

    def _missed_steps(self, state: State) -> Iterator[ExpectationError]:
        progress, done = state.progress, state.progress.steps
        if not progress.training or (progress.idle and self._min_steps is None):
            return
        if self._min_steps is not None:
            expected, source = self._min_steps, "min_steps asks for"
        elif (plan := progress.plan) is None:
            expected, source = 1, "a run needs at least"
        elif plan.stopped_on_purpose:
            return
        else:
            expected, done, source = plan.planned, plan.done, "the host's max_steps is"
        if done < expected:
            yield ExpectationError(
                f"the run ended after {done} step{'s' * (done != 1)}, and {source} {expected}. "
                "Check the limit on epochs, and whether the loader ran out, as a resumed one can.",
                expectation="min_steps",
                expected=expected,
                actual=done,
            )

    def _missed_bounds(self, state: State) -> Iterator[ExpectationError]:
        for kind, by_pattern in self._bounds.items():
            for pattern, bounds in by_pattern.items():
                if values := {key: self._last[key] for key in keys_meant(pattern, self._last)}:
                    yield from _breaches(kind, values, bounds, state.step) if kind == "ends" else ()
                # A run that only evaluates cannot have the keys of training.
                elif state.progress.training or pattern.partition("/")[0] in self._phases:
                    message = f"{pattern} never appeared in a row. {self._missing.cause(pattern)}"
                    yield ExpectationError(message, **_details(kind, pattern, None, bounds))

    def _missed_gradients(self, state: State) -> Iterator[ExpectationError]:
        if not (self._gradients and state.progress.training):
            return
        shards = [shard for shard in state.inventory.shards if shard.parameter.requires_grad]
        own = [(shard.name, id(shard.parameter) in state.inventory.optimized) for shard in shards]
        answers = state.ranks.distinct(own, "ExpectationGuard's gradients")
        every = {entry for theirs, _ in answers for entry in theirs}
        trainable, held = {name for name, _ in every}, {name for name, kept in every if kept}
        expected = [
            name
            for name, aliases in state.inventory.aliases.items()
            if name in trainable
            and not any(fnmatchcase(a, without_fabric(g)) for a in aliases for g in self._unused)
        ]
        loose = [name for name in expected if name not in held]
        missed = [name for name in expected if name in held and name not in self._reached]
        for names, cause in ((loose, _NO_OPTIMIZER), (missed, _NO_GRADIENT)):
            if names:
                message = f"{cause} If that is meant, freeze them or list them in unused=."
                details: Any = {"expectation": "gradients", "parameters": names}
                yield ExpectationError(message.format(listed(names)), **details)


def _checked(name: str, given: Mapping[str, Bounds] | None) -> dict[str, Bounds]:
    form = f"{name} maps keys to (lowest, highest), as in {{'train/loss': (None, 2.5)}}"
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{form}, and is not {given!r}.")
    checked = {}
    for key, bounds in (given or {}).items():
        is_pair = isinstance(bounds, Sequence) and len(bounds) == 2
        if not (isinstance(key, str) and is_pair and all(map(_is_bound, bounds))):
            raise TypeError(f"{form}, not {key!r} to {bounds!r}.")
        low, high = checked[key] = tuple(None if b is None else float(b) for b in bounds)
        if low is not None and high is not None and low > high:
            raise ValueError(f"{name}: no value of {key} is between {low} and {high}. Swap them.")
    return {key: (low, high) for key, (low, high) in sorted(checked.items())}


def _is_bound(bound: object) -> bool:
    return bound is None or (isinstance(bound, numbers.Real) and not math.isnan(bound))


def _within(value: float, bounds: Bounds) -> bool:
    low, high = bounds
    return (-math.inf if low is None else low) <= value <= (math.inf if high is None else high)


def _breaches(kind: str, values: Row, bounds: Bounds, step: int) -> Iterator[ExpectationError]:
    """Yield one error for all the keys of a glob that are out of bounds."""
    if not (outside := [key for key, value in values.items() if not _within(value, bounds)]):
        return
    (key, *others), value = outside, values[outside[0]]
    sides = zip(("at least", "at most"), bounds, strict=True)
    wanted = " and ".join(f"{side} {bound}" for side, bound in sides if bound is not None)
    found = f"is {value} at step {step}" if kind == "stays" else f"ended at {value}"
    message = f"{key} {found}, and should be {wanted or 'a number'}."
    message += f" So should {listed(others, 3)}." if others else ""
    yield ExpectationError(message, step=step, **_details(kind, key, value, bounds))


def _details(kind: str, key: str, value: float | None, bounds: Bounds) -> dict[str, Any]:
    return {"expectation": kind, "key": key, "bounds": bounds, "value": value}
