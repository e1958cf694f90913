"""Fails a run that did not do what a CI job expects of it."""

from stepwatch.callbacks.expectation_guard.callback import ExpectationError, ExpectationGuard

__all__ = ["ExpectationError", "ExpectationGuard"]
