"""At which steps a callback measures."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Text is allowed because launchers and YAML files pass it.
Every = int | str | None
At = int | list[int] | tuple[int, ...] | range | str | None


@dataclass(frozen=True)
class Schedule:
    every: int | None = 1
    at: frozenset[int] = frozenset()

    @classmethod
    def parse(cls, every: Every, at: At) -> "Schedule":
        """Read the arguments of a callback. `every="auto"` stands for one that was not given."""
        if every == "auto":
            every = 1 if is_unset(at) else None
        steps: Iterable[Any]
        if is_unset(at):
            steps = ()
        elif isinstance(at, str):
            steps = filter(str.strip, at.strip(" []").split(","))
        else:
            steps = at if isinstance(at, Iterable) else [at]
        return cls(
            None if is_unset(every) else at_least_one("every", every),
            frozenset(at_least_one("Each step in at", step) for step in steps),
        )

    @property
    def never(self) -> bool:
        return self.every is None and not self.at

    def due(self, step: int) -> bool:
        return (self.every is not None and step % self.every == 0) or step in self.at

    def __str__(self) -> str:
        return f"every={self.every}, at={sorted(self.at) or None}"


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none"))


def at_least_one(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as a whole number, or raise an error that names the argument."""
    message = f"{name} must be a whole number of {least} or more, not {value!r}."
    if isinstance(value, bool):
        raise TypeError(message)
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError) as error:
        raise type(error)(message) from None
    if number < least:
        raise ValueError(message)
    return number
