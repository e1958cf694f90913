"""Reads a run's callbacks once: their names, their declarations, and the order of their hooks."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from types import MethodType
from typing import NamedTuple

from stepwatch.core.callback import HOOKS, Callback, Declaration
from stepwatch.core.hooks import Hook
from stepwatch.core.schedule import Schedule
from stepwatch.distributed.gradient_pass import Reader
from stepwatch.distributed.gradient_summary import check_columns
from stepwatch.run.open_schedule import OpenSchedule

# A managed hook is taken to read whatever it can.
_IMPLIED = {
    "gradients": ("on_gradients_ready",),
    "outputs": ("on_microbatch_end", "on_gradients_ready", "on_train_step_end"),
}


class Bound(NamedTuple):
    callback: Callback
    hook: str
    function: Callable[..., None]
    priority: float = 0
    managed: bool = True
    read_only: bool = False
    events: Collection[str] | None = None


class Callbacks:
    """What the run knows of its callbacks.

    Attributes:
        named: The callbacks, under the names by which a checkpoint knows them.
        declared: Their declarations, under the same names.
        kinds: By id, those names without the number that tells equal ones apart.
        hooks: By hook, what to call, in order.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.named: dict[str, Callback] = {}
        self.declared: dict[str, Declaration] = {}
        self.kinds: dict[int, str] = {}
        self._owners: dict[str, Callback | None] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            declared = _declaration(callback)
            if declared.extends_schedule:  # Each run begins with none added.
                callback._schedule = OpenSchedule(callback._schedule.every, callback._schedule.at)
            name = declared.name or type(callback).__name__
            self.kinds[id(callback)] = name
            seen[name] += 1
            name += f"#{seen[name]}" * (seen[name] > 1)
            self.named[name], self.declared[name] = callback, declared
            for key in declared.keys:
                self.reserve(key, callback)
        self.hooks = {hook: self._in_order(hook) for hook in HOOKS}

    def reserve(self, key: str, callback: Callback | None) -> None:
        """Keep a key for a callback, or with `None` for `sw.log`."""
        owner = self._owners.setdefault(key, callback)
        if owner is not callback:
            names = ("sw.log" if c is None else type(c).__name__ for c in (owner, callback))
            raise ValueError(
                f"{' and '.join(names)} both log the key {key!r}. "
                "Remove one, or rename its key; TensorStats takes name= for that."
            )

    def managed(self, *hooks: str) -> list[Callback]:
        """Return those that have one of these hooks, and leave it to the run to manage."""
        return [bound.callback for hook in hooks for bound in self.hooks[hook] if bound.managed]

    def declaring(self, wanted: Callable[[Declaration], object]) -> dict[str, Callback]:
        return {name: each for name, each in self.named.items() if wanted(self.declared[name])}

    def readers(self, what: str, *hooks: str) -> list[Callback]:
        """Return those that read `what`: by their word, or in these hooks, by default in any."""
        declaring = self.declaring(lambda declared: what in declared.reads)
        return [*declaring.values(), *self.managed(*hooks or _IMPLIED[what])]

    def summary_readers(self) -> list[Reader]:
        pairs = ((each, self.declared[name].summarizes) for name, each in self.named.items())
        return [(each._schedule, frozenset(columns)) for each, columns in pairs if columns]

    def need_whole_gradients(self) -> list[Schedule]:
        """Return the schedules of those that may do more with gradients than read their summary."""
        content = set(map(id, self.declaring(lambda declared: declared.summarizes).values()))
        readers = [each for each in self.readers("gradients") if id(each) not in content]
        hooks = [bound for bound in self.hooks["on_gradients_ready"] if not bound.read_only]
        return [each._schedule for each in (*readers, *(bound.callback for bound in hooks))]

    def settings(self) -> set[str]:
        """Describe what all ranks must agree on."""
        shared = {
            f"{name}({declared.settings or ''})"
            for name, declared in self.declared.items()
            if declared.settings is not None
        }
        skippers = self.declaring(lambda declared: declared.skips_steps)
        return shared | {f"{name} skips steps ({c._schedule})" for name, c in skippers.items()}

    def _in_order(self, hook: str) -> list[Bound]:
        """Unmanaged hooks may meet other ranks, whose lists may be in another order."""
        found = [(n, bound) for n, each in self.named.items() for bound in _bound(each, hook)]
        found.sort(key=lambda pair: (pair[1].priority, "" if pair[1].managed else pair[0]))
        return [bound for _, bound in found]


def _bound(callback: Callback, hook: str) -> Iterator[Bound]:
    for kind in reversed(type(callback).__mro__):
        if isinstance(marked := vars(kind).get(hook), Hook):
            function = _as_called(hook, MethodType(marked.function, callback))
            ways = marked.priority, marked.managed, marked.read_only, marked.events
            yield Bound(callback, hook, function, *ways)
    method = getattr(callback, hook)
    if getattr(method, "__func__", None) is not getattr(Callback, hook):
        yield Bound(callback, hook, _as_called(hook, method))


def _as_called(hook: str, method: Callable[..., None]) -> Callable[..., None]:
    """At a report, each gets rows of its own."""
    if hook != "on_report":
        return method
    return lambda state, rows: method(state, [dict(row) for row in rows])


def _declaration(callback: Callback) -> Declaration:
    declared = callback.declare()
    if not isinstance(declared, Declaration):
        raise TypeError(f"{type(callback).__name__}.declare() must return a sw.Declaration.")
    if isinstance(declared.keys, str) or not set(declared.reads) <= _IMPLIED.keys():
        raise ValueError(
            f"In {type(callback).__name__}.declare(), keys must be a list, and reads a list of "
            "'gradients' or 'outputs'."
        )
    check_columns(declared.summarizes, f"In {type(callback).__name__}.declare(), summarizes")
    # One rank alone may skip a step, so the others must know beforehand that they are to ask.
    members = [m for owner in (callback, *type(callback).__mro__) for m in vars(owner).values()]
    members = [m.function if isinstance(m, Hook) and m.managed else m for m in members]
    skips = any("skip_step" in m.__code__.co_names for m in members if inspect.isfunction(m))
    # A callback whose hooks are all unmanaged has to say so itself, as it may depend on arguments.
    skips = skips and any(bound.managed for hook in HOOKS for bound in _bound(callback, hook))
    return declared._replace(skips_steps=declared.skips_steps or skips)
