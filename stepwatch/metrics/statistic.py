"""The class that users subclass for a new statistic."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor
from torchmetrics import Metric

from stepwatch.metrics.reductions import Reduction

Request = Reduction | tuple[Reduction, ...]


class Statistic:
    """A number about a tensor, written once and exact however the tensor is split.

    The methods see float64 pieces of the tensor, as `[rows, columns]`. They do elementwise work,
    and ask for everything else: `Sum`, `Count`, `Max`, `Min`, `Moments` or `Sample`.

    Attributes:
        name: The statistic's part of a logged key. By default the class name in snake case.
        degree: `k`, if multiplying the tensor by any `c > 0` multiplies the statistic by `c**k`.
            Optional: it saves memory on `output_grad`, whose scale is known only after the step.

    Examples:
        >>> import torch
        >>> from stepwatch.metrics import Count, Sum
        >>> class PositiveShare(Statistic):
        ...     def reduce(self, x):
        ...         return Sum(x > 0), Count(x)
        ...
        ...     def finish(self, positive, count):
        ...         return positive / count
        >>> PositiveShare().as_metric()(torch.tensor([-1.0, 2.0, 3.0, 4.0])).item()
        0.75
    """

    name: str
    degree: ClassVar[int | None] = None
    _metric_class: ClassVar[Callable[..., Metric]]  # Set where it is defined: it needs this class.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if "degree" not in vars(cls):
            cls.degree = None  # A subclass may compute something that scales differently.

    def slices(self, x: Tensor) -> Request | None:
        """Optionally reduce each row (`dim=-1`) or column (`dim=0`), across all its shards."""
        return None

    def reduce(self, *args: Any, **kwargs: Any) -> Request:
        """Ask for reductions of the elements, or of the results of `slices`."""
        raise NotImplementedError(f"{type(self).__name__} must define reduce().")

    def finish(self, *args: Any, **kwargs: Any) -> Tensor | float | None:
        """Make the number from the merged reductions, or `None` if there is none to be had."""
        if len(args) > 1:
            raise NotImplementedError(f"{type(self).__name__} must define finish().")
        return args[0]

    def as_metric(self, **kwargs: Any) -> Metric:
        """Return a torchmetrics `Metric` with `update(tensor, mask=None)` for this statistic."""
        return Statistic._metric_class(self, **kwargs)
