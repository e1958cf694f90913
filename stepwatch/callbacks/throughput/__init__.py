"""Where the time of a step goes."""

from stepwatch.callbacks.throughput.callback import Throughput

__all__ = ["Throughput"]
