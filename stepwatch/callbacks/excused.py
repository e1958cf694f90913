"""What a guard that judges rows must not hold against a run."""

import math

from stepwatch.core.state import Row, State

SKIPPED_STEPS = "nonfinite/skipped_steps"

_GRADIENTS = ("grad/", "output_grad/")


def without_excused(state: State, row: Row) -> Row:
    """Leave out the non-finite values of a dropped step, and those of a scaler's overflow."""
    # An evaluation's row has the number of the step before it, but neither of these keys.
    if row["step"] in state.progress.skipped and (SKIPPED_STEPS in row or "train/weight" in row):
        return {key: value for key, value in row.items() if math.isfinite(value)}
    if not state.losses.may_overflow:
        return row
    return {k: v for k, v in row.items() if math.isfinite(v) or not k.startswith(_GRADIENTS)}
