"""Statistics of any tensor of a model."""

from stepwatch.callbacks.tensor_stats.callback import TensorStats

__all__ = ["TensorStats"]
