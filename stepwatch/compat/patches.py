"""Wrapping a method of one object for the length of a run."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from stepwatch.compat.ops import never_a_frame


def before_method(cleanup: ExitStack, owner: object, name: str, action: Callable[[], Any]) -> None:
    """Call `action` ahead of each `owner.name(...)` until `cleanup` closes."""

    def wrapper(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action()
        return method(*args, **kwargs)

    wrap_method(cleanup, owner, name, wrapper)


def wrap_method(cleanup: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route `owner.name(...)` through `wrapper(original, ...)` until `cleanup` closes."""
    original = getattr(owner, name, None)
    if original is None:
        raise RuntimeError(
            f"stepwatch needs {type(owner).__name__}.{name}, which this version of it lacks. "
            "Install a version from stepwatch's constraints.txt."
        )
    was_own = name in vars(owner)
    undone = False

    @never_a_frame
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if undone else wrapper(original, *args, **kwargs)

    def undo() -> None:
        nonlocal undone
        undone = True  # Enough, if someone else has wrapped our wrapper in the meantime.
        if vars(owner).get(name) is wrapped:
            del vars(owner)[name]
            if was_own:
                vars(owner)[name] = original

    wrapped.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    vars(owner)[name] = wrapped
    cleanup.callback(undo)
