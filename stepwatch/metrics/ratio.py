"""A mean whose parts have unequal weights."""

from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.tensors import widen
from stepwatch.metrics.accumulator import Accumulator


class RatioOfSums(Accumulator):
    """`sum(total) / sum(weight)` over all updates and ranks, in float64.

    Non-finite totals are kept, not dropped. With no weight at all the result is NaN.

    Examples:
        >>> loss = RatioOfSums()
        >>> loss.update(total=5.0, weight=1)
        >>> loss.update(total=3.0, weight=3)
        >>> loss.compute().item()
        2.0
    """

    total: Tensor
    weight: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._add_wide_state("total", torch.zeros(()), "sum")
        self._add_wide_state("weight", torch.zeros(()), "sum")

    def update(self, total: Tensor | float, weight: Tensor | float = 1) -> None:
        """Add to both sums. A tensor with several elements adds all of them."""
        if not isinstance(weight, Tensor) and weight < 0:
            raise ValueError(f"weight must not be negative, but is {weight}.")
        self.total.add_(_summed(total))
        self.weight.add_(_summed(weight))

    def compute(self) -> Tensor:
        return self.total / self.weight

    def has_data(self) -> Tensor:
        return self.weight != 0


def _summed(value: Tensor | float) -> Tensor | float:
    if not isinstance(value, Tensor):
        return value
    if value.ndim or value.is_mps:
        return widen(value).sum()
    return value.detach() if value.requires_grad else value
