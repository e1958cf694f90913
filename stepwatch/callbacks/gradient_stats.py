"""The five gradient statistics."""

from typing import Any

from stepwatch.callbacks.tensor_stats import TensorStats
from stepwatch.core.schedule import At, Every
from stepwatch.metrics.catalogue import GRADIENT_STATISTICS
from stepwatch.taps.selection import By, Match


class GradientStats(TensorStats):
    """Statistics of a step's final gradients, unscaled and before clipping, in one pass.

    Tied weights and replicas count once. A parameter with no gradient is left out.

    | Key | Value |
    |---|---|
    | `grad/l2` | The norm of all gradients together. |
    | `grad/mean`, `grad/absmax` | Their mean, and their largest magnitude. |
    | `grad/zero_fraction` | The share of zeros. |
    | `grad/nonfinite` | How many are NaN or infinite. |
    | `grad/<statistic>/<group>` | Each of those five for one group, unless `by="all"`. |

    Args:
        by: `"all"`, `"layer"`, `"tensor"`, `"optimizer"`, or a function from a parameter's name
            to its group or `None`.
        match: A glob over parameter names, or a module class. By default all parameters.
        name: Replaces `grad` in the keys.
        every: Measure at steps that this divides. By default at every step.
        at: Measure at these steps.
        on_spike: Also measure this many steps after a spike or a skipped step is reported.

    Examples:
        >>> callback = GradientStats(by="layer", every=10)
    """

    def __init__(
        self,
        by: By = "all",
        *,
        match: Match = None,
        name: str | None = None,
        every: Every = "auto",
        at: At = None,
        on_spike: int | None = None,
    ) -> None:
        when: Any = {"every": every, "at": at, "on_spike": on_spike}
        super().__init__("grad", GRADIENT_STATISTICS, match=match, by=by, name=name, **when)
