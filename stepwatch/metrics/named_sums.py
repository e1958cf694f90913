"""Numbers that the host knows, summed over ranks."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import torch

from stepwatch.compat.metrics import unsynced_copy
from stepwatch.metrics.accumulator import Partial, Partials, StepAccumulator
from stepwatch.metrics.reductions import sums


class NamedSums(StepAccumulator):
    """Sums of Python numbers by name. Ranks may use different names, and a graph sees none.

    Examples:
        >>> retries = NamedSums()
        >>> retries.update({"disk": 1, "network": 2})
        >>> retries.update({"disk": 1})
        >>> retries.compute()
        {'disk': 2.0, 'network': 2.0}
    """

    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[Any, float] = {}

    def update(self, numbers: Mapping[Any, float]) -> None:
        for name, number in numbers.items():
            self._sums[name] = self._sums.get(name, 0.0) + number

    def compute(self) -> dict[Any, float]:
        return dict(self._sums)

    def reset(self) -> None:
        self._sums.clear()

    def take(self) -> Partials:
        if not self._sums:
            return {}
        values = torch.from_numpy(np.fromiter(map(float, self._sums.values()), float)[:, None])
        names: tuple[Hashable, ...] = tuple(self._sums)
        self.reset()
        return {"sums": Partial(sums(1), values, names)}

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        copy = unsynced_copy(self, {})
        found = vars(copy)["_sums"] = {}
        for _, values, names in merged.values():
            for name, (number,) in zip(names or (), values.tolist(), strict=True):
                found[name] = number
        return copy
