"""Guards that reach their verdict from reported rows."""

import math
from collections.abc import Set
from typing import TYPE_CHECKING

from stepwatch.core.builtin import BuiltIn
from stepwatch.core.callback import Row
from stepwatch.core.errors import GuardError

if TYPE_CHECKING:
    from stepwatch.run.run import Run

SKIPPED_STEPS = "nonfinite/skipped_steps"

_GRADIENTS = ("grad/", "output_grad/")


class RowGuard(BuiltIn):
    """Sees only what all ranks see, so they all have its state and its verdict without a word.

    One report may trip several guards. The earliest step wins, as it would with `report_every=1`.
    """

    _knows_cause = False  # At one step, a guard that knows the cause goes before any symptom.
    _may_drop = False
    _dropped_steps: Set[int] = frozenset()  # Those of this run that it kept from the optimizer.

    def _judge(self, rows: list[Row]) -> GuardError | None:
        """Return the first error that these rows show, with its step."""
        raise NotImplementedError

    def _without_excused(self, row: Row) -> Row:
        """Leave out the non-finite values of a dropped step, and those of a scaler's overflow."""
        # An evaluation's row has the number of the step before it, but not this key.
        if SKIPPED_STEPS in row and _is_dropped(self._run, int(row["step"])):
            return {key: value for key, value in row.items() if math.isfinite(value)}
        if not self._run.gradients.scaler.enabled:
            return row
        return {k: v for k, v in row.items() if math.isfinite(v) or not k.startswith(_GRADIENTS)}

    def _on_rows(self, rows: list[Row]) -> None:
        guards = _guards(self._run)
        if self is guards[0]:
            guards.sort(key=lambda guard: not guard._knows_cause)
            if errors := [error for guard in guards if (error := guard._judge(rows))]:
                raise min(errors, key=lambda error: error.step or 0)


def may_drop_steps(run: "Run") -> bool:
    return any(guard._may_drop for guard in _guards(run))


def step_is_dropped(run: "Run") -> bool:
    """Whether a guard has dropped the step in progress."""
    return _is_dropped(run, run.step + 1)


def _is_dropped(run: "Run", step: int) -> bool:
    return any(step in guard._dropped_steps for guard in _guards(run))


def _guards(run: "Run") -> list[RowGuard]:
    return [each for each in run.dispatcher.built_ins.values() if isinstance(each, RowGuard)]
