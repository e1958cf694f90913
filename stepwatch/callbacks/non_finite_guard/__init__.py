"""Finding NaN and infinity in a step, and where they began."""

from stepwatch.callbacks.non_finite_guard.callback import NonFiniteError, NonFiniteGuard

__all__ = ["NonFiniteError", "NonFiniteGuard"]
