"""The built-in statistics."""

import difflib
from collections.abc import Iterable

import torch
from torch import Tensor

from stepwatch.metrics import reductions
from stepwatch.metrics.reductions import CentralMoments, Count, Moments, Sample, SoftmaxEntropy, Sum
from stepwatch.metrics.statistic import Request, Statistic


class L2(Statistic):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return Sum(x * x)

    def finish(self, squares: Tensor) -> Tensor:
        return squares.sqrt()


class Rms(Statistic):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return Sum(x * x), Count(x)

    def finish(self, squares: Tensor, count: Tensor) -> Tensor:
        return (squares / count).sqrt()


class _Average(Statistic):
    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return total / count


class Mean(_Average):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return Sum(x), Count(x)


class Absmean(_Average):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return Sum(x.abs()), Count(x)


class Min(Statistic):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return reductions.Min(x)


class Max(Statistic):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return reductions.Max(x)


class Absmax(Statistic):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return reductions.Max(x.abs())


class Std(Statistic):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return Moments(x)

    def finish(self, moments: CentralMoments) -> Tensor:
        return moments.variance.sqrt()


class Kurtosis(Statistic):
    degree = 0

    def reduce(self, x: Tensor) -> Request:
        return Moments(x)

    def finish(self, moments: CentralMoments) -> Tensor | None:
        return None if moments.variance == 0 else moments.fourth / moments.variance**2


class ZeroFraction(_Average):
    degree = 0

    def reduce(self, x: Tensor) -> Request:
        return Sum(x == 0), Count(x)


class Nonfinite(Statistic):
    degree = 0

    def reduce(self, x: Tensor) -> Request:
        return Sum(~x.isfinite())


class UnderflowFraction(_Average):
    """The share of values that are not zero, yet smaller in magnitude than `threshold`.

    It is the one built-in statistic that takes an argument, and logs `<source>/underflow_fraction`.

    Args:
        threshold: By default the smallest subnormal of FP8 E4M3.

    Examples:
        >>> UnderflowFraction(1e-3).as_metric()(torch.tensor([0.0, 1e-4, 0.5, 1.0])).item()
        0.25
    """

    def __init__(self, threshold: float = 2.0**-9) -> None:
        if not threshold > 0:
            raise ValueError(f"threshold must be above 0, but is {threshold!r}.")
        self.threshold = threshold

    def reduce(self, x: Tensor) -> Request:
        return Sum((x != 0) & (x.abs() < self.threshold)), Count(x)


class MeanRowL2(_Average):
    degree = 1

    def slices(self, x: Tensor) -> Request:
        return Sum(x * x, dim=-1)

    def reduce(self, squares: Tensor) -> Request:
        return Sum(squares.sqrt()), Count(squares)


class MeanColumnL2(MeanRowL2):
    degree = 1

    def slices(self, x: Tensor) -> Request:
        return Sum(x * x, dim=0)


class Entropy(Statistic):
    def slices(self, x: Tensor) -> Request:
        return SoftmaxEntropy(x, dim=-1), Count(x, dim=-1)

    def reduce(self, nats: Tensor, size: Tensor) -> Request:
        has_choice = size > 1
        return Sum(torch.where(has_choice, nats / size.log(), 0.0)), Sum(has_choice)

    def finish(self, total: Tensor, rows: Tensor) -> Tensor | None:
        return total / rows if rows else None


class Median(Statistic):
    degree = 1

    def reduce(self, x: Tensor) -> Request:
        return Sample(x)

    def finish(self, sample: Tensor) -> Tensor:
        return (sample.median() - (-sample).median()) / 2  # torch takes the lower middle value.


class ReplicaDrift(Max):
    """The maximum of a tensor that the caller supplies: each element's spread between copies."""


class UpdateRatio(L2):
    """The norm of an update, which the caller divides by that of the parameters."""


CATALOGUE: dict[str, type[Statistic]] = {
    kind.name: kind
    for kind in (
        *(L2, Rms, Mean, Absmean, Std, Min, Max, Absmax, Kurtosis, ZeroFraction, Nonfinite),
        *(UnderflowFraction, MeanRowL2, MeanColumnL2, Entropy, Median, ReplicaDrift, UpdateRatio),
    )
}

GRADIENT_STATISTICS = ("l2", "mean", "absmax", "zero_fraction", "nonfinite")

StatisticChoice = str | Statistic | type[Statistic]
Choices = StatisticChoice | Iterable[StatisticChoice]


def choose(stats: Choices) -> list[Statistic]:
    """Return instances for names, classes and instances of statistics."""
    choices = [stats] if isinstance(stats, str) or not isinstance(stats, Iterable) else stats
    chosen = [_instance(choice) for choice in choices]
    if not chosen:
        raise ValueError(f"stats is empty. Name at least one of: {', '.join(CATALOGUE)}.")
    names = [statistic.name for statistic in chosen]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"stats has {name!r} twice. Remove one, or give it another `name`.")
    return chosen


def _instance(choice: object) -> Statistic:
    if isinstance(choice, str):
        if choice not in CATALOGUE:
            close = difflib.get_close_matches(choice, CATALOGUE, cutoff=0.5)
            nearest = ["l2"] if choice.endswith("norm") else close or CATALOGUE
            raise ValueError(f"There is no statistic {choice!r}. Try: {', '.join(nearest)}.")
        choice = CATALOGUE[choice]
    if isinstance(choice, type) and issubclass(choice, Statistic):
        return choice()
    if not isinstance(choice, Statistic):
        raise TypeError(f"stats takes names and instances of Statistic, not {choice!r}.")
    return choice
