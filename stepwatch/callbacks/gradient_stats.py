"""The five gradient statistics."""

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

    With `by="layer"`, `"tensor"` or `"optimizer"`, each also comes as `<key>/<group>`. The
    arguments are those of `TensorStats`.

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
    ) -> None:
        super().__init__(
            "grad", GRADIENT_STATISTICS, match=match, by=by, name=name, every=every, at=at
        )
