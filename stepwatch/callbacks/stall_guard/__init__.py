"""Finding out that a job has stopped, and which rank stopped it."""

from stepwatch.callbacks.stall_guard.callback import StallError, StallGuard

__all__ = ["StallError", "StallGuard"]
