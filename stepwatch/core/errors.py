"""The errors that stop a run, and the wording that messages share."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class GuardError(RuntimeError):
    """Stops the run on every rank. Raise it, or a subclass, from a hook of your own guard.

    Attributes:
        step: The step at which the guard tripped. The run fills it in.
        rank: The rank at fault, or `None` if it is no single rank.
        details: The other keyword arguments. Each is an attribute too.

    Examples:
        >>> error = GuardError("The loss is too good to be true.", loss=0.0)
        >>> error.loss
        0.0
    """

    def __init__(
        self, message: str, *, step: int | None = None, rank: int | None = None, **details: Any
    ) -> None:
        super().__init__(message)
        vars(self).update(details)
        self.step = step
        self.rank = rank
        self.details = details

    def __reduce__(self) -> tuple[Any, ...]:
        # A subclass may have any constructor, so unpickling must not call it.
        return _rebuild, (type(self), self.args), vars(self)


def _rebuild(kind: type[GuardError], args: tuple[Any, ...]) -> GuardError:
    error = kind.__new__(kind)
    error.args = args
    return error


class RankMismatchError(GuardError):
    """The ranks are set up differently, or out of step. Any run raises it, with no guard."""


class CaptureError(RuntimeError):
    """A replay would not do what the code does."""


class Finding(NamedTuple):
    """A fault that did not stop the run. For a guard's error, `check` is the name of its class.

    Examples:
        >>> finding = Finding("NonFiniteError", 12, "The loss is NaN.")
    """

    check: str
    step: int
    message: str


class WarnOnce:
    """Warns, unless it has given this warning, or one on this topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, message: str, *, topic: str | None = None, stacklevel: int = 2) -> None:
        if (topic := topic or message) not in self._topics:
            self._topics.add(topic)
            warnings.warn(message, stacklevel=stacklevel)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def name_ranks(ranks: list[int]) -> str:
    """Return "rank 1", or "ranks 1, 2 and 5"."""
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"


def ranks_by(values: Mapping[int, Any]) -> dict[Any, list[int]]:
    """Return the ranks that have each value."""
    ranks: dict[Any, list[int]] = {}
    for rank, value in values.items():
        ranks.setdefault(value, []).append(rank)
    return ranks


def name_loader(phase: str, name: str | None) -> str:
    """Return "train loader", or "eval loader 'wiki'"."""
    return f"{phase} loader" + (f" {name!r}" if name else "")


def nearest(word: str, names: Iterable[str]) -> str:
    """List the few names that are most like `word`."""
    return ", ".join(difflib.get_close_matches(word, sorted(filter(None, names)), 4, 0)) or "(none)"


def listed(items: list[Any], most: int = 8, word: str = "and") -> str:
    """Join items into a phrase, cut short after `most`."""
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return f" {word} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
