"""The scalar arithmetic of the loss, in torch operations that work anywhere.

On scalars the cost is the number of calls, so `float_ledger.py` and `triton_ledger.py` do each
method in one go, with the same bits.
"""

from typing import Literal

import torch
from torch import Tensor

from stepwatch.compat.tensors import on_wide_device, widen
from stepwatch.core.progress import DIVISOR, FIELDS, TOTAL, WEIGHT

# After the window come the findings, which merge by their maximum: the negated lowest and the
# highest weight, the same of the factor on the loss, and three flags of misuse.
WEIGHTS, FACTORS, CARRIED, OUTSIDE, OTHER_VALUE = (FIELDS + n for n in (0, 2, 4, 5, 6))
START = (0.0,) * FIELDS + (-1.0, 1.0) * 2 + (0.0,) * 3

Power = Literal[-1, 0, 1]


def loss_dtype(total: Tensor) -> torch.dtype:
    """Half precision cannot hold a count of tokens, nor the gradient of a mean over them."""
    return torch.float64 if total.dtype == torch.float64 else torch.float32


def mean_of(entry: Tensor) -> Tensor:
    return (entry[TOTAL] / entry[DIVISOR]).masked_fill(entry[DIVISOR] == 0, 0.0)


def times(value: Tensor, number: float) -> Tensor:
    """Spare the device a multiplication by 1."""
    return value if number == 1 else value * number


class Ledger:
    """A step's sums and findings, in one float64 buffer.

    Attributes:
        window: The sum of the entries so far.
        reference: What weights are divided by, until the step's is known.
        factor: The latest result of `settle`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._start = torch.tensor(START, dtype=torch.float64, device=device)
        self.buffer = self._start.clone()
        self.window, self._findings = self.buffer[:FIELDS], self.buffer[FIELDS:]
        self._weights, self._factors = self._findings[:4].split(2)
        self._signs = self._start[WEIGHTS:FACTORS]
        self.reference, self.factor = (self._start.new_ones(()) for _ in range(2))

    def open(self, total: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return a call's entry and its mean loss. With a weight of 0, the total is 0 too."""
        wide = on_wide_device(total)
        entry = torch.ones(FIELDS, dtype=torch.float64, device=wide.device)
        weights = entry[DIVISOR : WEIGHT + 1]
        if isinstance(weight, Tensor):
            weights.copy_(on_wide_device(weight), non_blocking=weight.is_cpu)
        else:
            weights.fill_(weight)
        empty = weights[0].logical_not()
        mean = entry[TOTAL].copy_(wide).masked_fill_(empty, 0.0) / weights[0]
        return entry, mean.masked_fill(empty, 0.0).to(total.device, loss_dtype(total))

    def pass_back(
        self, entry: Tensor, gradient: Tensor, number: float, power: Power, *, relative: bool
    ) -> Tensor:
        """Return `gradient * number * weight**power`, or 0 for a weight of 0.

        It is rounded as torch's own `total / weight` would be. If `relative`, it is over the
        reference, which as a power of two adds no rounding.
        """
        weight, like = entry[WEIGHT], (gradient.device, gradient.dtype)
        empty = weight.logical_not()
        passed = (
            gradient * times(weight, number).to(*like) if power == 1 else times(gradient, number)
        )
        if power == -1:
            passed = passed / (weight + empty).to(*like)
        if relative:
            passed = passed / self.reference.to(*like)
        return passed.masked_fill(empty.to(gradient.device), 0.0)

    def see(self, entry: Tensor) -> None:
        """Keep the evidence of a bad weight."""
        weight = entry[WEIGHT].to(self.device)  # A model may span devices.
        torch.maximum(self._weights, self._signs * weight, out=self._weights)

    def count(
        self, entry: Tensor, gradient: Tensor | None, number: float, scale: Tensor | None
    ) -> None:
        """Add an entry to the window. `gradient * number / scale` has to be 1, if it is given."""
        self.window.add_(entry.to(self.device))
        self.see(entry)
        if gradient is not None:
            factor = times(widen(gradient).to(self.device), number)
            factor = factor if scale is None else factor / scale.to(self.device)
            torch.maximum(self._factors, self._signs * factor, out=self._factors)

    def compare(
        self, entry: Tensor, gradient: Tensor, loss: Tensor, seed: Tensor, tolerance: float
    ) -> None:
        """Keep whether `loss * seed` is another value than the entry's mean times its gradient."""
        found = (widen(loss) * on_wide_device(seed)).to(self.device).reshape(())
        expected = (mean_of(entry) * on_wide_device(gradient)).to(self.device)
        differs = (found - expected).abs() > tolerance * expected.abs()
        self.flag(OTHER_VALUE, differs & found.isfinite())

    def flag(self, field: int, condition: Tensor) -> None:
        self.buffer[field].masked_fill_(condition.to(self.device), 1.0)

    def settle(self, weight: Tensor, number: float, ranks: int) -> None:
        """Make the factor `number * reference / weight`, and move the reference to a rank's part.

        It falls slowly, so that one short window does not make the next one overflow.
        """
        ratio = self.reference / weight  # Not finite after an empty window.
        torch.nan_to_num(times(ratio, number), 1.0, 1.0, 1.0, out=self.factor)
        halvings = times(ratio, ranks).log2_().round_().nan_to_num_(0.0, 0.0, 0.0)
        self.reference.div_(halvings.clamp_max_(1).exp2_())

    def copy_window(self) -> Tensor:
        return self.window.clone()

    def is_factor_one(self) -> bool:
        """Whether that is known with no read from a device."""
        return False

    def drop_if_clean(self, first: int) -> bool:
        """Do as `take` if it is known that the findings show no misuse, and say whether it is."""
        return False

    def take(self, first: int) -> Tensor:
        """Return the findings, and start the buffer again from that field on."""
        findings = self._findings.clone()
        self.buffer[first:].copy_(self._start[first:])
        return findings
