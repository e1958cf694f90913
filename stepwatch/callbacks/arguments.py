"""Checks of the arguments that several callbacks take."""

import math
import numbers
from collections.abc import Iterable
from typing import Any


def as_names(name: str, given: Any) -> tuple[str, ...]:
    """Return one text, or several, as a tuple with no repeats."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) and each for each in names):
        raise TypeError(f"{name} must be a name or a list of names, not {given!r}.")
    return tuple(sorted(set(names)))


def positive(name: str, value: Any, default: float | None = None) -> float:
    if value is None and default is not None:
        return default
    message = f"{name} must be a number above 0, not {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if not 0 < float(value) < math.inf:
        raise ValueError(message)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value
