"""torchmetrics accumulators, and the parts of a statistic."""

from stepwatch.metrics.accumulator import Accumulator, StepAccumulator
from stepwatch.metrics.catalogue import UnderflowFraction
from stepwatch.metrics.named_sums import NamedSums
from stepwatch.metrics.ratio import RatioOfSums
from stepwatch.metrics.reductions import Count, Max, Min, Moments, Sample, Sum
from stepwatch.metrics.statistic import Statistic
from stepwatch.metrics.tensor_statistics import GradientStatistics, TensorStatistics

__all__ = [
    "Accumulator",
    "Count",
    "GradientStatistics",
    "Max",
    "Min",
    "Moments",
    "NamedSums",
    "RatioOfSums",
    "Sample",
    "Statistic",
    "StepAccumulator",
    "Sum",
    "TensorStatistics",
    "UnderflowFraction",
]
