"""Kernels that reduce many tensors to a few float64 numbers each, in about one read of them."""

from stepwatch.metrics.kernels.columns import MOMENTS as MOMENTS, PEAKS as PEAKS, SUMS as SUMS
from stepwatch.metrics.kernels.summarizer import Summarizer as Summarizer
