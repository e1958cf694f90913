"""Hooks with a place of their own in the order of calls."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., None])


@dataclass
class Hook:
    """The run calls `function`. To a subclass it is not there: `super()` passes over it."""

    function: Callable[..., None]
    priority: float
    managed: bool
    read_only: bool = False
    events: Collection[str] | None = None

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner: Any = owner
        self._name = name

    def __get__(self, callback: Any, kind: type | None = None) -> Any:
        return self if callback is None else getattr(super(self._owner, callback), self._name)

    def __call__(self, callback: Any, *args: Any) -> None:
        self.__get__(callback)(*args)


def hook(
    *,
    priority: float = 0,
    managed: bool = True,
    read_only: bool = False,
    events: Collection[str] | None = None,
) -> Callable[[Method], Method]:
    """Mark a hook that runs once, in its place, whatever a subclass overrides or calls.

    Args:
        priority: Lower ones run first. An unmarked hook has 0.
        managed: If false, the hook does for itself what the run otherwise does for it: it keeps to
            `state.schedule`, masks its work in a graph by `state.graph`, and raises a `GuardError`
            or calls `skip_step` on all ranks at once. It also hears of a resumed epoch's start.
        read_only: A promise that it changes no gradient. It then shares the pass behind
            `state.summarize_gradients` with the hooks around it.
        events: For `on_progress`: the names of those that it is told of. By default all.

    Examples:
        >>> import stepwatch as sw
        >>> class ClipsLast(sw.Callback):
        ...     @sw.hook(priority=0.5)
        ...     def on_gradients_ready(self, state):
        ...         for parameter in state.model.parameters():
        ...             parameter.grad.clamp_(-1, 1)
    """
    marked: Any = partial(
        Hook, priority=priority, managed=managed, read_only=read_only, events=events
    )
    return marked


early = hook(priority=-1, managed=False, read_only=True)
late = hook(priority=1, managed=False, read_only=True)


def told_of(*events: str) -> Callable[[Method], Method]:
    """As `early`, for an `on_progress` that most steps need not call."""
    return hook(priority=-1, managed=False, read_only=True, events=events)
