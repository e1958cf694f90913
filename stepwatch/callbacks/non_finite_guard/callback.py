"""Stops a run at a NaN or an infinity."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from stepwatch.callbacks.non_finite_guard.batches import save_batches
from stepwatch.callbacks.non_finite_guard.evidence import (
    BROKEN,
    HEALTHY,
    OVERFLOW,
    Evidence,
    severity,
)
from stepwatch.callbacks.non_finite_guard.finding import Finding
from stepwatch.callbacks.non_finite_guard.weights import Spoiled, Weights
from stepwatch.callbacks.row_guard import SKIPPED_STEPS, RowGuard, step_is_dropped
from stepwatch.core.arguments import flag
from stepwatch.core.builtin import Cells
from stepwatch.core.callback import Row
from stepwatch.core.errors import GuardError, listed
from stepwatch.core.progress import Pass
from stepwatch.core.schedule import at_least_one
from stepwatch.metrics.grouped import Cell
from stepwatch.metrics.reductions import maxima

_OVERFLOWS = "nonfinite/overflows"
_FOUND = "nonfinite/found"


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


class NonFiniteGuard(RowGuard):
    """Raises `NonFiniteError` at a non-finite training loss or gradient, before any weight changes.

    A step that a `GradScaler` skips, with a finite loss, is an overflow and is only counted. The
    weights themselves are checked before each checkpoint and at the end of the run.

    | Key | Value |
    |---|---|
    | `nonfinite/skipped_steps` | With `action="skip"`: how many steps were dropped so far. |
    | `nonfinite/overflows` | With a `GradScaler`: how many steps overflowed so far. |
    | `nonfinite/found` | 1 in the row of a bad step that is found only at the report. |

    Args:
        check: `"step"` reads one scalar a step. `"report"` reads nothing and can be captured in a
            graph, but finds out at the next report or checkpoint, when the weights have changed.
        action: `"skip"` drops a bad step on all ranks, by setting its gradients to `None`.
        max_skips: How many steps may be dropped in the whole run.
        max_overflows: How many steps in a row may overflow.
        locate: Also name the first module that went bad. It checks every operation, so it is slow.
        save_batch: A folder. A rank at fault saves the list of the step's microbatches in it.

    Example:
        >>> callback = NonFiniteGuard(action="skip", max_skips=3, save_batch="bad-batches")
    """

    _knows_cause = True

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

    def _settings(self) -> str:
        return (
            f"check={'step' if self._each_step else 'report'!r}, "
            f"max_skips={self._max_skips * self._may_drop}, max_overflows={self._max_overflows}, "
            f"locate={self._locate}, save_batch={self._folder is not None}"
        )

    def _claims(self) -> Iterable[str]:
        return SKIPPED_STEPS, _OVERFLOWS, _FOUND

    def _not_capturable(self) -> str | None:
        if not self._each_step:
            return None
        return (
            "NonFiniteGuard(check='step') reads a scalar from the device in every step, which a "
            "graph cannot capture. Use NonFiniteGuard(check='report')."
        )

    def _start(self) -> None:
        self._tally = _Tally()
        self._dropped_steps: set[int] = set()
        self._checkpoint_is_next = False
        self._verdict: NonFiniteError | None = None
        self._batches: list[Any] = []
        self._evidence = Evidence(self._run, locate=self._locate)
        self._run.cleanup.callback(vars(self).pop, "_evidence")
        self._run.cleanup.callback(self._batches.clear)
        if self._run.setup.training:
            self._weights = Weights(self._run)
            self._run.cleanup.callback(vars(self).pop, "_weights")

    def _on_pass_start(self, current: Pass) -> None:
        self._evidence.begin_pass()

    def _on_microbatch_start(self, current: Pass) -> None:
        if self._folder is not None and current.phase == "train":
            self._batches.append(self._run.state.batch)

    def _before_optimizer(self) -> None:
        run = self._run
        if run.capture.active and (reason := self._not_capturable()):
            raise RuntimeError(reason)
        worst = self._evidence.examine()
        if not self._each_step:
            return
        if run.ranks.size > 1:
            dist.all_reduce(worst, dist.ReduceOp.MAX)
        found = int(worst.item())
        spoiled = None
        if found == BROKEN:
            spoiled = self._weights.spoiled(f"the non-finite step {run.state.step}")
        # No dropped step can mend the weights.
        outcome = self._blame_weights(spoiled) if spoiled else self._count(found)
        if outcome is None:
            return
        finding = Finding.read(self._evidence, self._evidence.cells_of_all_ranks(), run.state.step)
        error = self._error(finding, outcome, self._save_batches(finding), spoiled)
        if not step_is_dropped(run):
            run.publisher.report()  # Another guard may have a verdict on an earlier step.
            raise error
        for parameter in run.gradients.parameters:
            parameter.grad = None
        if run.ranks.rank == 0:
            warnings.warn(f"NonFiniteGuard: {error}", stacklevel=2)

    def _post_step(self) -> Cells:
        cells = self._evidence.cells()
        if self._each_step:
            counts = [step_is_dropped(self._run), self._tally.skipped, self._tally.overflows]
            cells["tally"] = Cell(
                maxima(3), torch.tensor(counts, dtype=torch.float64, device="cpu")
            )
        self._evidence.end_step()
        self._batches.clear()
        return cells

    def _finish(self, cells: Cells, step: int) -> Row:
        worst = int(severity(cells["ranks"].values))
        if self._each_step:
            dropped, skipped, overflows = cells["tally"].values.tolist()
            late = worst == BROKEN and not dropped
            outcome = "The step function returned this loss after its optimizer's step." * late
        else:
            outcome = self._count(worst) or ""
            skipped, overflows = self._tally.skipped, self._tally.overflows
        row: Row = {SKIPPED_STEPS: skipped} if self._may_drop else {}
        if self._run.gradients.scaler.enabled:
            row[_OVERFLOWS] = float(overflows)
        if outcome:
            row[_FOUND] = 1.0
            finding = Finding.read(self._evidence, cells, step)
            self._verdict = self._verdict or self._error(finding, outcome, [])
        return row

    def _judge(self, rows: list[Row]) -> GuardError | None:
        verdict, self._verdict = self._verdict, None
        return verdict

    def _on_checkpoint(self) -> None:
        # The step is still open, and it is not yet known that all ranks have come.
        self._checkpoint_is_next = True

    def _before_report(self) -> None:
        if self._checkpoint_is_next:
            self._checkpoint_is_next = False
            self._check_weights("the checkpoint", "This checkpoint was not written. ")

    def _on_run_end(self) -> None:
        run, tally = self._run, self._tally
        self._check_weights("the end of the run")
        if run.setup.training and 0 < run.step == tally.skipped + tally.overflows:
            warnings.warn(
                f"NonFiniteGuard: none of the {run.step} steps changed a weight: {tally.overflows} "
                f"overflowed, and {tally.skipped} were skipped.",
                stacklevel=2,
            )

    def _check_weights(self, occasion: str, outcome: str = "") -> None:
        run = self._run
        if not run.setup.training:
            return
        if spoiled := self._weights.spoiled(f"{occasion} after step {run.step} (its weights)"):
            run.publisher.report()  # An earlier verdict would be the cause.
            raise self._located(
                f"the weights are not finite after step {run.step}: {spoiled}.\n"
                f"{outcome}{spoiled.advice}",
                run.step,
                spoiled.ranks,
                weights=spoiled.names,
            )

    def _blame_weights(self, spoiled: Spoiled) -> str:
        step = self._run.step
        when = f"the previous update (step {step}) spoiled them" if step else "they began that way"
        return f"The weights were already non-finite, so {when}: {spoiled}."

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
                f"The GradScaler has now skipped {tally.overflows_in_a_row} steps in a row "
                f"(max_overflows={self._max_overflows}), so a lower scale is not the cure."
            )
        if not self._each_step:
            return "check='report' found it afterwards, so the weights may be spoiled."
        if not self._may_drop:
            return "The optimizer has not applied this step."
        if tally.skipped >= self._max_skips:
            return f"It is one bad step more than max_skips={self._max_skips}, and was not applied."
        tally.skipped += 1
        self._dropped_steps.add(self._run.step + 1)
        return f"The step is skipped ({tally.skipped} of at most {self._max_skips})."

    def _save_batches(self, finding: Finding) -> list[str]:
        if self._folder is None:
            return []
        ranks = self._run.ranks
        path = self._folder / f"step{finding.step}-rank{ranks.rank}.pt"
        saved = save_batches(self._batches, path) if ranks.rank in finding.ranks else None
        return list(filter(None, ranks.gather("saving a bad batch", saved)))

    def _error(
        self, finding: Finding, outcome: str, files: list[str], spoiled: Spoiled | None = None
    ) -> NonFiniteError:
        advice = [outcome, (spoiled or finding).advice]
        if not (self._locate or spoiled):
            advice.append("NonFiniteGuard(locate=True) names the module.")
        if files:
            advice.append(f"The step's microbatches are in {listed(files)}.")
        return self._located(
            f"{finding}\n{' '.join(advice)}",
            finding.step,
            finding.ranks,
            loss=finding.loss,
            parameters=finding.parameters,
            module=finding.module,
            direction=finding.direction,
            batch_files=files,
            weights=spoiled.names if spoiled else [],
        )

    def _located(self, message: str, step: int, ranks: list[int], **known: Any) -> NonFiniteError:
        rank = None if 1 < len(ranks) == self._run.ranks.size else ranks[0]
        blank: dict[str, Any] = {
            "loss": None,
            "parameters": [],
            "module": None,
            "direction": None,
            "batch_files": [],
        }
        return NonFiniteError(message, step=step, rank=rank, ranks=ranks, **blank | known)
