"""One key's values, with their steps."""

from typing import NamedTuple

import numpy as np


class Series(NamedTuple):
    """`steps` (int64) rise strictly. `values` (float64) may be NaN or infinite."""

    steps: np.ndarray
    values: np.ndarray

    def pick(self, which: np.ndarray | slice) -> "Series":
        return Series(self.steps[which], self.values[which])

    def finite(self) -> "Series":
        return self.pick(np.isfinite(self.values))
