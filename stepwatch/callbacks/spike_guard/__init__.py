"""Spikes, and rises that last."""

from stepwatch.callbacks.spike_guard.callback import DivergenceError, SpikeGuard

__all__ = ["DivergenceError", "SpikeGuard"]
