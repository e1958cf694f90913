"""The errors that stop a run."""

from typing import Any


class GuardError(RuntimeError):
    """Stops the run on every rank. Raise it, or a subclass, from a hook of your own guard.

    Attributes:
        step: The step at which the guard tripped. The run fills it in.
        rank: The rank at fault, or `None` if it is no single rank.
        details: The other keyword arguments. Each is an attribute too.

    Example:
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
    """The ranks are set up differently, or have reached different points of the run."""


def name_ranks(ranks: list[int]) -> str:
    """Return "rank 1", or "ranks 1, 2 and 5"."""
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"


def name_loader(phase: str, name: str | None) -> str:
    """Return "train loader", or "eval loader 'wiki'"."""
    return f"{phase} loader" + (f" {name!r}" if name else "")


def listed(items: list[Any], most: int = 8) -> str:
    """Join items into a phrase, cut short after `most`."""
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
