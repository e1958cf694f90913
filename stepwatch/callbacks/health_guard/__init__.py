"""Names the mistakes that let a run go on, and spoil it."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

from stepwatch.callbacks.arguments import as_names
from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.callbacks.health_guard.check import Check, Verdict
from stepwatch.callbacks.health_guard.checks import CHECKS
from stepwatch.callbacks.health_guard.evidence import OFF, Evidence, Facts
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import Finding, GuardError, listed, warn
from stepwatch.core.hooks import early, hook, late
from stepwatch.core.progress import Event
from stepwatch.core.schedule import at_least_one
from stepwatch.core.state import Row, State

_NAMES = [check.name for check in CHECKS]
_HOOKS = [name for name in vars(Check) if name.startswith("on_")]
_CAPTURED = "on_microbatch_end", "on_gradients_ready"


class HealthError(GuardError):
    """`HealthGuard(action="raise")` has named a mistake.

    Attributes:
        findings: All of the run's so far, each a `Finding`.
    """

    findings: list[Finding]


class HealthGuard(Callback):
    """Names a run's silent mistakes, with no reference run. It changes nothing of the training.

    | Key | Value |
    |---|---|
    | `health/<check>` | 1 in the row of a finding's step. |

    Args:
        action: `"raise"` stops the run with a `HealthError`, at the report after a finding.
        ignore: Names of checks to leave out.
        every: The checks that cost time look at a run's first steps, and then this often.

    Attributes:
        findings: Those of the latest run, each a `Finding`.
        unchecked: After a run, the checks that passed no judgement on it, and why.

    Examples:
        >>> guard = HealthGuard(action="raise", ignore=["eval_overlap"])
    """

    _checks: dict[str, Check]
    _listeners: dict[str, list[Check]]
    _findings: dict[tuple[str, str], Finding]  # By check and cause.
    _untold: list[Finding]

    def __init__(
        self,
        action: Literal["warn", "raise"] = "warn",
        *,
        ignore: str | Iterable[str] = (),
        every: int = 100,
    ) -> None:
        super().__init__()
        if action not in ("warn", "raise"):
            raise ValueError(f"action must be 'warn' or 'raise', not {action!r}.")
        self._raises, self._ignored = action == "raise", as_names("ignore", ignore)
        if unknown := [repr(name) for name in self._ignored if name not in _NAMES]:
            raise ValueError(
                f"ignore has {listed(unknown)}. The checks are {listed(_NAMES, len(_NAMES))}."
            )
        self._every, self._evidence = at_least_one("every", every), Evidence()
        self._forget()

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    def declare(self) -> Declaration:
        settings = f"raises={self._raises}, ignore={list(self._ignored)}, every={self._every}"
        return Declaration(settings=settings, keys=[f"health/{name}" for name in _NAMES])

    def state_dict(self) -> dict[str, Any]:
        checks: dict[str, Any] = {}
        for check in vars(self).get("_checks", {}).values():
            check.attempt(lambda each: checks.update({each.name: each.state_dict()}), check)
        return {
            "findings": [[cause, *finding] for (_, cause), finding in self._findings.items()],
            "passed": [name for name in _NAMES if name not in self.unchecked],
            "checks": checks,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._raises:  # Or a run that is resumed with no mend would pass.
            found = ((cause, Finding(*rest)) for cause, *rest in state_dict["findings"])
            self._findings = {(finding.check, cause): finding for cause, finding in found}
        for name, check in vars(self).get("_checks", {}).items():
            check.first_step = check.state.progress.steps + 1
            if name in state_dict["passed"]:
                check.unchecked = None
            if name in state_dict["checks"]:
                check.attempt(check.load_state_dict, state_dict["checks"][name])

    @early
    def on_run_start(self, state: State) -> None:
        self._forget()
        self._evidence.take()
        kinds = [kind for kind in CHECKS if kind.name not in self._ignored]
        self._checks = {kind.name: kind(state, self._evidence, self._every) for kind in kinds}
        self._listeners = {
            name: [check for check in self._checks.values() if _overrides(check, name)]
            for name in _HOOKS
        }
        drop_at_end(state, self, "_checks", "_listeners")

    @early
    def on_epoch_start(self, state: State) -> None:
        self._call("on_epoch_start")

    @early
    def on_microbatch_start(self, state: State) -> None:
        for name in _CAPTURED if state.graph.armed else ():
            for check in self._listeners[name]:
                if not check.is_off:
                    check.switch_off("It can't look into a step that a CUDA graph has captured.")
        self._call("on_microbatch_start")

    @early
    def on_microbatch_end(self, state: State) -> None:
        if not state.graph.armed:
            self._call("on_microbatch_end")

    @early
    def on_gradients_ready(self, state: State) -> None:
        if not state.graph.armed:
            self._call("on_gradients_ready")

    @early
    def on_progress(self, state: State, event: Event) -> None:
        if not state.graph.in_region:
            self._call("on_progress", event)

    @late
    def on_train_step_end(self, state: State) -> None:
        self._call("on_train_step_end")
        self._hand_in(state)

    @late
    def on_epoch_end(self, state: State) -> None:
        self._call("on_epoch_end")
        if state.ranks.size == 1 or not state.ranks.alone:  # Else the facts wait for a step's end.
            self._hand_in(state)

    @late
    def on_train_end(self, state: State) -> None:
        self._call("on_train_end")

    @late
    def on_run_end(self, state: State) -> None:
        self._hand_in(state, last=True)

    @hook(priority=1.5, managed=False)  # After a NaN's own guard, and before one of its effects.
    def on_report(self, state: State, rows: list[Row]) -> None:
        new, self._untold = self._untold, []
        said = [f"{each.check} at step {each.step}: {each.message}" for each in new]
        if new and self._raises:
            raise HealthError("\n".join(said), step=new[0].step, findings=self.findings)
        for message in said if state.ranks.rank == 0 else ():
            warn(f"HealthGuard: {message}")

    def _forget(self) -> None:
        self._findings, self._untold = {}, []
        self.unchecked = {
            name: "It is ignored." if name in self._ignored else str(Check.unchecked)
            for name in _NAMES
        }

    def _call(self, name: str, *args: Any) -> None:
        for check in self._listeners[name]:
            check.attempt(getattr(check, name), *args)

    def _hand_in(self, state: State, *, last: bool = False) -> None:
        state.log("health", self._evidence, exact=True, finish=partial(self._judge, last))

    def _judge(self, last: bool, merged: Evidence, step: int) -> Row:
        row: Row = {}
        found = merged.compute()
        for name, check in list(self._checks.items()):
            for cause, message, unless in self._verdicts(check, found.get(name, {}), step, last):
                is_effect = any(each.check == unless for each in self._findings.values())
                if not is_effect and (name, cause) not in self._findings:
                    self._findings[name, cause] = finding = Finding(name, step, message)
                    self._untold.append(finding)
                    row[name], check.unchecked = 1.0, None
            if check.unchecked is None:
                self.unchecked.pop(name, None)
            else:
                self.unchecked[name] = check.unchecked
        return row

    def _verdicts(self, check: Check, facts: Facts, step: int, last: bool) -> list[Verdict]:
        """A check that is off on this rank judges until all have heard of it, so they agree."""
        if OFF in facts:
            reason = min(facts[OFF])
        else:
            try:
                verdicts = list(check.judge(facts, step)) if facts else []
                return [*verdicts, *check.conclude()] if last else verdicts
            except Exception as error:
                reason = check.fail(error)
        check.is_off, check.unchecked = True, reason
        del self._checks[check.name]
        return []


def _overrides(check: Check, name: str) -> bool:
    return getattr(type(check), name) is not getattr(Check, name)
