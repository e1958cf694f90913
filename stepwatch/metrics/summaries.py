"""The statistics that come from the kernels' one-pass summaries.

They are finished in Python floats: a torch call costs as much as dozens of groups do.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import truediv
from typing import Any, NamedTuple

from torch import Tensor

from stepwatch.metrics import catalogue, reductions
from stepwatch.metrics.kernels import MOMENTS, PEAKS, SUMS
from stepwatch.metrics.plan import StatisticPlan
from stepwatch.metrics.statistic import Statistic

_PLACES = {name: [place] for place, name in enumerate(SUMS + PEAKS)}
_PLACES[MOMENTS] = [len(_PLACES) + n for n in range(len(reductions.Moments.identity))]


class Formula(NamedTuple):
    """What a statistic's `finish` gives, as a function of a summary's columns."""

    function: Callable[..., float | None]
    columns: tuple[str, ...]


def _rms(squares: float, count: float) -> float:
    return math.sqrt(squares / count)


def _min(negated: float) -> float:
    return 0.0 - negated


def _absmax(largest: float, negated_min: float) -> float:
    return abs(largest if largest > negated_min or math.isnan(largest) else negated_min)


def _std(count: float, mean: float, second: float, third: float, fourth: float) -> float | None:
    return math.sqrt(max(second, 0.0) / count) if count else None


def _kurtosis(
    count: float, mean: float, second: float, third: float, fourth: float
) -> float | None:
    if not count or (variance := second / count) <= 0:
        return None
    return fourth / count / (variance * variance or math.nan)


# The keys are exact types, since a subclass may reduce something else.
FUSED: dict[type[Statistic], Formula] = {
    catalogue.L2: Formula(math.sqrt, ("square_sum",)),
    catalogue.UpdateRatio: Formula(math.sqrt, ("square_sum",)),
    catalogue.Rms: Formula(_rms, ("square_sum", "count")),
    catalogue.Mean: Formula(truediv, ("sum", "count")),
    catalogue.Absmean: Formula(truediv, ("abs_sum", "count")),
    catalogue.Min: Formula(_min, ("negated_min",)),
    catalogue.Max: Formula(float, ("max",)),
    catalogue.ReplicaDrift: Formula(float, ("max",)),
    catalogue.Absmax: Formula(_absmax, PEAKS),
    catalogue.ZeroFraction: Formula(truediv, ("zeros", "count")),
    catalogue.Nonfinite: Formula(float, ("nonfinite",)),
    catalogue.Std: Formula(_std, (MOMENTS,)),
    catalogue.Kurtosis: Formula(_kurtosis, (MOMENTS,)),
}


class Summary:
    """The state that some fused statistics share: a row of the kernels for each group.

    Attributes:
        columns: Those that the statistics read.
        name: Says what it holds, so that neither a checkpoint nor a `MetricCollection` gives it to
            a metric that needs other columns.
        bundle: How rows merge.
    """

    def __init__(self, statistics: Sequence[Statistic]) -> None:
        self._statistics = statistics
        needed = {column for each in statistics for column in FUSED[type(each)].columns}
        self.columns = [column for column in _PLACES if column in needed]
        self.name = "_".join(["summary", *self.columns])
        kinds = (reductions.Sum,) * len(SUMS) + (reductions.Max,) * len(PEAKS)
        self.bundle = reductions.Bundle((*kinds, *[reductions.Moments] * (MOMENTS in needed)))
        self._read = {0, *_places(self.columns)}
        self._formulas = [(each.name, *_placed(FUSED[type(each)])) for each in statistics]

    def finish(self, state: Tensor, labels: Sequence[str | None]) -> dict[str, dict[Any, Any]]:
        """Return each statistic's values by group. The overall one replaces the first group's."""
        if len(labels) == 1:
            return self._finish_one(*state.tolist())
        columns = state.t().tolist()
        _join_into_first(columns, self._read)
        if not all(counts := columns[0]):
            labels = list(compress(labels, counts))
            for place in self._read:
                columns[place] = list(compress(columns[place], counts))
        values, column = {}, columns.__getitem__
        for name, function, places in self._formulas:
            values[name] = own = dict(zip(labels, map(function, *map(column, places)), strict=True))
            if function in (_std, _kurtosis):
                values[name] = {label: value for label, value in own.items() if value is not None}
        return values

    def _finish_one(self, row: list[float]) -> dict[str, dict[Any, Any]]:
        values: dict[str, dict[Any, Any]] = {}
        for name, function, places in self._formulas:
            value = function(*map(row.__getitem__, places)) if row[0] else None
            values[name] = {} if value is None else {None: value}
        return values

    def stored_parts(self) -> dict[str, list[int]]:
        """Return the names under which a `state_dict` has the state, and the columns of each."""
        plain = [column for column in self.columns if column != MOMENTS]
        parts = {
            "_".join(["summary", part, *plain]): _places(columns)
            for part, columns in (("sums", SUMS), ("peaks", PEAKS))
            if plain
        }
        for statistic in self._statistics:
            if MOMENTS in FUSED[type(statistic)].columns:
                count = _PLACES[MOMENTS][0] if plain else _PLACES["count"][0]
                parts[f"state_{StatisticPlan(statistic).key}"] = [*_PLACES[MOMENTS], count]
        return parts


def _places(columns: Iterable[str]) -> list[int]:
    return [place for column in columns for place in _PLACES[column]]


def _placed(formula: Formula) -> tuple[Callable[..., float | None], list[int]]:
    return formula.function, _places(formula.columns)


def _join_into_first(columns: list[list[float]], places: Iterable[int]) -> None:
    first_moment = _PLACES[MOMENTS][0]
    for place in places:
        column = columns[place]
        if place < len(SUMS):
            column[0] = sum(column)
        elif place < first_moment:
            column[0] = math.nan if any(map(math.isnan, column)) else max(column)
    if moments := columns[first_moment:]:
        for column, joint in zip(moments, _joined_moments(moments), strict=True):
            column[0] = joint


def _joined_moments(columns: list[list[float]]) -> tuple[float, ...]:
    counts, means = columns[:2]
    total, pivot = sum(counts), means[counts.index(max(counts))]  # Equal means stay as they are.
    gaps = [count * (mean - pivot) for count, mean in zip(counts, means, strict=True)]
    joint_mean = pivot + sum(gaps) / (total or 1)
    moved = [
        reductions.Moments.shifted(count, mean - joint_mean, second, third, fourth)
        for count, mean, second, third, fourth in zip(*columns, strict=True)
        if count
    ]
    return total, joint_mean, *map(sum, zip((0.0, 0.0, 0.0), *moved, strict=True))
