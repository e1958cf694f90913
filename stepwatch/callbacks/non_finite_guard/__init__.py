"""Stops a run at a NaN or an infinity."""

import os
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from stepwatch.callbacks.arguments import flag
from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.callbacks.excused import SKIPPED_STEPS
from stepwatch.callbacks.non_finite_guard.evidence import (
    BROKEN,
    COLUMN,
    HEALTHY,
    OVERFLOW,
    Evidence,
)
from stepwatch.callbacks.non_finite_guard.finding import Finding, save_batches
from stepwatch.callbacks.non_finite_guard.weights import Spoiled, Weights
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import GuardError, listed, warn
from stepwatch.core.hooks import early, late, told_of
from stepwatch.core.progress import Event
from stepwatch.core.schedule import at_least_one
from stepwatch.core.state import Row, State

_READS_EACH_STEP = (
    "NonFiniteGuard(check='step') reads a scalar from the device in every step, which a graph "
    "cannot capture. Use NonFiniteGuard(check='report')."
)


class NonFiniteError(GuardError):
    """The loss, a gradient or a weight is NaN or infinite.

    Attributes:
        ranks: The ranks on which it began. `rank` is the first, or `None` if it is all of several.
        loss: That rank's loss if it is non-finite, and otherwise `None`.
        parameters: The names of those with a non-finite gradient.
        weights: The names of the parameters that were themselves found non-finite.
        module: With `locate=True`, the name of the first module that went bad.
        direction: With `locate=True`, `"forward"` or `"backward"`.
        batch_files: What `save_batch` wrote.
    """


@dataclass
class _Tally:
    skipped: int = 0
    overflows: int = 0
    overflows_in_a_row: int = 0


class NonFiniteGuard(Callback):
    """Raises `NonFiniteError` at a non-finite training loss or gradient, before any weight changes.

    A step that a `GradScaler` skips, with a finite loss, is an overflow and is only counted. The
    weights themselves are checked before each checkpoint and at the end of the run.

    | Key | Value |
    |---|---|
    | `nonfinite/skipped_steps` | With `action="skip"`: how many steps were dropped so far. |
    | `nonfinite/overflows` | With a `GradScaler`: how many steps overflowed so far. |
    | `nonfinite/found` | 1 in the row of a bad step that is found only at the report. |

    Args:
        check: `"step"` reads one scalar an update. `"report"` reads nothing and can be captured in
            a graph, but finds out at the next report or checkpoint, when the weights have changed.
        action: `"skip"` drops a bad update on all ranks, by setting its gradients to `None`.
        max_skips: How many steps may be dropped in the whole run.
        max_overflows: How many steps in a row may overflow.
        locate: Also name the first module that went bad. It checks every operation, so it is slow.
        save_batch: A folder. A rank at fault saves the list of the step's microbatches in it.

    Examples:
        >>> callback = NonFiniteGuard(action="skip", max_skips=3, save_batch="bad-batches")
    """

    def __init__(
        self,
        *,
        check: Literal["step", "report"] = "step",
        action: Literal["raise", "skip"] = "raise",
        max_skips: int = 10,
        max_overflows: int = 30,
        locate: bool = False,
        save_batch: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if check not in ("step", "report"):
            raise ValueError(f"check must be 'step' or 'report', not {check!r}.")
        if action not in ("raise", "skip"):
            raise ValueError(f"action must be 'raise' or 'skip', not {action!r}.")
        if not isinstance(save_batch, str | os.PathLike | None):
            raise TypeError(f"save_batch must be the path of a folder, not {save_batch!r}.")
        if check == "report" and (action == "skip" or save_batch is not None):
            raise ValueError(
                "check='report' finds a bad step when it is over, too late to skip it or to save "
                "its batch. Use check='step'."
            )
        self._each_step, self._may_drop = check == "step", action == "skip"
        self._max_skips = at_least_one("max_skips", max_skips)
        self._max_overflows = at_least_one("max_overflows", max_overflows)
        self._locate = flag("locate", locate)
        self._folder = None if save_batch is None else Path(save_batch).expanduser().absolute()
        self._tally = _Tally()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._tally)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._tally = _Tally(**state_dict)

    def declare(self) -> Declaration:
        settings = (
            f"check={'step' if self._each_step else 'report'!r}, "
            f"max_skips={self._max_skips * self._may_drop}, max_overflows={self._max_overflows}, "
            f"locate={self._locate}, save_batch={self._folder is not None}"
        )
        return Declaration(
            settings=settings,
            keys=(SKIPPED_STEPS, "nonfinite/overflows", "nonfinite/found"),
            skips_steps=self._may_drop,
            not_capturable=_READS_EACH_STEP if self._each_step else None,
            replicated=True,
            summarizes=[COLUMN],
        )

    @early
    def on_run_start(self, state: State) -> None:
        self._tally = _Tally()
        self._verdict: NonFiniteError | None = None
        self._batches: list[Any] = []
        self._found: set[int] = set()  # How bad the step's updates were, if at all.
        self._evidence = Evidence(state, locate=self._locate)
        self._weights = Weights(state)
        drop_at_end(state, self, "_evidence", "_weights", "_batches")

    @early
    def on_epoch_start(self, state: State) -> None:
        self._evidence.own_gradients.hook_trainable()

    @early
    def on_microbatch_start(self, state: State) -> None:
        if self._folder is not None and state.phase == "train":
            self._batches.append(state.batch)

    @told_of("withdrawn")
    def on_progress(self, state: State, event: Event) -> None:
        self._evidence.withdraw(event.detail)

    @late
    def on_gradients_ready(self, state: State) -> None:
        if self._each_step and state.graph.active:
            raise RuntimeError(_READS_EACH_STEP)
        self._evidence.update()
        if not self._each_step:
            return
        worst = self._evidence.judge_update()
        if state.ranks.size > 1 and not state.progress.dropped:
            state.ranks.all_reduce_in_step(worst, dist.ReduceOp.MAX)
        found = HEALTHY if state.progress.dropped else int(worst.item())
        if found != HEALTHY:
            self._act(state, found)
        if (found != HEALTHY or state.progress.dropped) and len(state.optimizers) > 1:
            self._evidence.clear()

    def _act(self, state: State, found: int) -> None:
        """Deal with a bad update. A step counts once, however many it has."""
        spoiled = None
        if found == BROKEN:
            spoiled = self._weights.spoiled(f"the non-finite step {state.step}")
        if found in self._found and not spoiled:
            state.skip_step(found == BROKEN and self._may_drop)
            return
        self._found.add(found)
        skipped = self._tally.skipped
        # No dropped step can mend the weights.
        outcome = spoiled.blame(state.progress.steps) if spoiled else self._count(found)
        if outcome is None:
            return
        finding = Finding.read(self._evidence.of_all_ranks(), state.step)
        finding.batch_files = self._save_batches(state, finding)
        error = self._error(state, finding, outcome, spoiled)
        if self._tally.skipped == skipped:
            state.report()  # Another guard may have a verdict on an earlier step.
            raise error
        state.skip_step()
        if state.ranks.rank == 0:
            warn(f"NonFiniteGuard: {error}")

    @late
    def on_train_step_end(self, state: State) -> None:
        self._evidence.end_step()
        self._batches.clear()
        if self._each_step and not (self._found or state.progress.skipping):
            self._count(HEALTHY)
        self._found.clear()
        finish = partial(self._judge, state, replace(self._tally))
        state.log("nonfinite", self._evidence, exact=True, finish=finish)

    @late
    def on_report(self, state: State, rows: list[Row]) -> None:
        verdict, self._verdict = self._verdict, None
        if verdict is not None:
            raise verdict

    @early
    def on_checkpoint(self, state: State) -> None:
        self._check_weights(state, "the checkpoint", "This checkpoint was not written. ")

    @early
    def on_run_end(self, state: State) -> None:
        steps, tally = state.progress.steps, self._tally
        self._check_weights(state, "the end of the run")
        together = state.progress.training and not state.progress.take_turns
        if together and 0 < steps == tally.skipped + tally.overflows:
            warn(
                f"NonFiniteGuard: none of the {steps} steps changed a weight: {tally.overflows} "
                f"overflowed, and {tally.skipped} were skipped."
            )

    def _judge(self, state: State, tally: _Tally, merged: Evidence, step: int) -> Row:
        """At a report. `tally` is from the step's end."""
        worst = HEALTHY if step in state.progress.skipped else merged.compute()
        if self._each_step:
            after = "The step function returned this loss after its optimizer's step."
            outcome = after if worst == BROKEN else None
        else:
            outcome, tally = self._count(worst), self._tally
        row: Row = {"skipped_steps": tally.skipped} if self._may_drop else {}
        if state.losses.may_overflow:
            row["overflows"] = tally.overflows
        if outcome:
            row["found"] = 1
            finding = Finding.read(merged, step)
            self._verdict = self._verdict or self._error(state, finding, outcome)
        return row

    def _check_weights(self, state: State, occasion: str, outcome: str = "") -> None:
        steps = state.progress.steps
        if not state.progress.training:
            return
        if spoiled := self._weights.spoiled(f"{occasion} after step {steps} (its weights)"):
            state.report()  # An earlier verdict would be the cause.
            message = f"the weights are not finite after step {steps}: {spoiled}.\n{outcome}"
            raise _located(state, message + spoiled.advice, Finding(steps, spoiled.ranks), spoiled)

    def _count(self, worst: int) -> str | None:
        """Count a step. If it has to be dropped or to stop the run, say what comes of it."""
        tally = self._tally
        if worst == HEALTHY:
            tally.overflows_in_a_row = 0
            return None
        if worst == OVERFLOW:
            tally.overflows += 1
            tally.overflows_in_a_row += 1
            if tally.overflows_in_a_row <= self._max_overflows:
                return None
            return (
                f"The loss scaler has now skipped {tally.overflows_in_a_row} steps in a row "
                f"(max_overflows={self._max_overflows}), so a lower scale is not the cure."
            )
        if not self._each_step:
            return "check='report' found it afterwards, so the weights may be spoiled."
        if not self._may_drop:
            return "The optimizer has not applied this step."
        if tally.skipped >= self._max_skips:
            return f"It is one bad step more than max_skips={self._max_skips}, and was not applied."
        tally.skipped += 1
        return f"The step is skipped ({tally.skipped} of at most {self._max_skips})."

    def _save_batches(self, state: State, finding: Finding) -> list[str]:
        if self._folder is None:
            return []
        ranks = state.ranks
        path = self._folder / f"step{finding.step}-rank{ranks.rank}.pt"
        saved = save_batches(self._batches, path) if ranks.rank in finding.ranks else None
        return [file for file, _ in ranks.distinct(saved, "saving a bad batch") if file]

    def _error(
        self, state: State, found: Finding, outcome: str, spoiled: Spoiled | None = None
    ) -> NonFiniteError:
        advice = [outcome, (spoiled or found).advice]
        if not (self._locate or spoiled):
            advice.append("NonFiniteGuard(locate=True) names the module.")
        if found.batch_files:
            advice.append(f"The step's microbatches are in {listed(found.batch_files)}.")
        return _located(state, f"{found}\n{' '.join(advice)}", found, spoiled)


def _located(state: State, message: str, found: Finding, spoiled: Spoiled | None) -> NonFiniteError:
    rank = None if 1 < len(found.ranks) == state.ranks.size else found.ranks[0]
    names = "step", "ranks", "loss", "parameters", "module", "direction", "batch_files"
    details = {name: getattr(found, name) for name in names}
    return NonFiniteError(message, rank=rank, **details, weights=spoiled.names if spoiled else [])
