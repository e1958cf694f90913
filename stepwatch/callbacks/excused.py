"""What a guard that judges rows must not hold against a run."""

import math

from stepwatch.core.state import Row, State

SKIPPED_STEPS, SKIP_MARK = "nonfinite/skipped_steps", "skip/step"

_GRADIENTS = ("grad/", "output_grad/")
# An evaluation's row has the number of the step before it, but none of these keys.
_OF_A_STEP = (SKIPPED_STEPS, SKIP_MARK, "train/weight")


def without_excused(state: State, row: Row) -> Row:
    """Leave out the non-finite values of a dropped step, and those of a scaler's overflow."""
    if row["step"] in state.progress.skipped and any(key in row for key in _OF_A_STEP):
        return {key: value for key, value in row.items() if math.isfinite(value)}
    if not state.losses.may_overflow:
        return row
    return {k: v for k, v in row.items() if math.isfinite(v) or not k.startswith(_GRADIENTS)}
