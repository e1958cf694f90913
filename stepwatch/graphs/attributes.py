"""A callback's Python state: what it holds, and where its code touches that."""

import dis
import inspect
import itertools
import numbers
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from stepwatch.compat.metrics import CACHES
from stepwatch.core.callback import Callback
from stepwatch.core.hooks import Hook
from stepwatch.core.state import RunScoped
from stepwatch.graphs.hazards import Line

_DEPTH = 6
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "stepwatch", "torch", "torchmetrics"}
_SCALAR = numbers.Number | str | bytes | np.generic | itertools.count
_KEY = int | str | _SCALAR  # The first two spare most keys the slow check for a Number.
_CONTAINER = list | tuple | deque | set


class Entry(NamedTuple):
    """One value. `holders` are the objects on the way to it, each with its attribute's name."""

    value: Any
    holders: tuple[tuple[object, str], ...]

    def differs_from(self, other: "Entry | None") -> bool:
        if other is None or isinstance(self.value, Tensor) or isinstance(other.value, Tensor):
            return other is None or self.value is not other.value
        return bool(self.value != other.value)


Snapshot = dict[str, Entry]


def contents(path: str, container: Any) -> Iterator[tuple[str, Any, Any]]:
    """List the path, the key and the value of each item."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(container, dict):
        pairs = dict.items(container)  # A subclass's own items() may load or make things.
    else:
        pairs = container.items() if isinstance(container, Mapping) else enumerate(container)
    for index, (key, item) in enumerate(pairs):
        # A parameter's repr would read its values, which change.
        label = repr(key) if isinstance(key, _KEY) else f"<key {index}>"
        yield f"{path}[{label}]", key, item


def snapshot(
    owner: object, wanted: Callable[[object, str], bool] = lambda *_: True, path: str = "self"
) -> Snapshot:
    """List the tensors, numbers and lengths in an object, by path.

    `wanted` is asked about each attribute and text key, with the object that has it.
    """
    found: Snapshot = {}
    seen: set[int] = set()

    def visit(path: str, value: Any, holders: tuple[tuple[object, str], ...]) -> None:
        if isinstance(value, Tensor):
            found[path] = Entry(value, holders)
        elif isinstance(value, np.ndarray):
            found[path] = Entry(value.tobytes(), holders)
        elif value is None or isinstance(value, _SCALAR):
            found[path] = Entry(repr(value), holders)
        elif id(value) not in seen and len(holders) < _DEPTH:
            seen.add(id(value))
            descend(path, value, holders)

    def descend(path: str, value: Any, holders: tuple[tuple[object, str], ...]) -> None:
        if isinstance(value, _CONTAINER):
            found[path] = Entry(len(value), holders)
        if isinstance(value, _CONTAINER | Mapping):
            for inner, key, item in contents(path, value):
                if not isinstance(key, str) or wanted(value, key):
                    visit(inner, item, holders)
        elif value is owner or not _is_opaque(value):
            for name, item in (_class_data(type(value)) | fields_of(value)).items():
                if name not in CACHES and wanted(value, name):  # The run keeps those right.
                    visit(f"{path}.{name}", item, (*holders, (value, name)))

    descend(path, owner, ())
    return found


def model_snapshot(model: nn.Module) -> Snapshot:
    """List what the model's own code keeps on its modules."""
    return snapshots(modules_by_path(model), lambda holder, name: not is_torchs(holder, name))


def snapshots(roots: Mapping[str, object], wanted: Callable[[object, str], bool]) -> Snapshot:
    each = (snapshot(root, wanted, path) for path, root in roots.items())
    return {path: entry for found in each for path, entry in found.items()}


def modules_by_path(model: nn.Module) -> dict[str, nn.Module]:
    return dict(model.named_modules(prefix="state.model"))


def is_torchs(holder: object, name: str) -> bool:
    return name in _MODULE_FIELDS and isinstance(holder, nn.Module)


def is_library(code: Any) -> bool:
    """Say it of a class, a function or a Python module."""
    module = code.__name__ if isinstance(code, ModuleType) else code.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def fields_of(value: object) -> dict[str, Any]:
    """Return an object's attributes. A library's slots are left out, as many are caches."""
    fields = dict(getattr(value, "__dict__", {}))
    for name, member in class_members(type(value)):
        if isinstance(member, MemberDescriptorType):
            with suppress(AttributeError):
                fields[name] = member.__get__(value)
    return fields


def _class_data(kind: type) -> dict[str, Any]:
    data = _SCALAR | _CONTAINER | dict | Tensor | np.ndarray
    return {name: member for name, member in class_members(kind) if isinstance(member, data)}


def class_members(kind: type) -> list[tuple[str, Any]]:
    own = [base for base in reversed(kind.__mro__) if not is_library(base)]
    return [item for base in own for item in vars(base).items() if not item[0].startswith("__")]


def changes(before: Snapshot, after: Snapshot) -> Iterator[tuple[str, Entry]]:
    return ((path, entry) for path, entry in after.items() if entry.differs_from(before.get(path)))


def same_value(first: Any, second: Any) -> bool:
    """Compare numbers and text by value, and all else by identity."""
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(same_value, first, second))
    plain = isinstance(first, numbers.Number | str) and isinstance(second, numbers.Number | str)
    return first is second or (plain and bool(first == second))


def names_used(owner: object, method: str) -> set[str]:
    """Return the attribute names and texts in a method, and in the owner's others that it calls."""
    return {
        name
        for code in _reachable_code(owner, method)
        for name in (*code.co_names, *code.co_consts)
        if isinstance(name, str)
    }


def lines_touching(entry: Entry, callback: object, hook: str) -> list[Line]:
    """Return where the hook, and the `update` of a metric on the way, touch this value."""
    lines = []
    for position, (holder, name) in enumerate(entry.holders):
        if position == 0 or isinstance(holder, Metric):
            uses = [
                (each.opname != "STORE_ATTR", Line(code.co_filename, each.positions.lineno or 0))
                for code in _reachable_code(*((holder, "update") if position else (callback, hook)))
                for each in dis.get_instructions(code)
                if each.argval == name and each.positions
            ]
            lines += [min(uses, key=lambda use: use[0])[1]] if uses else []
    return [line for line in lines if not line.is_machinery]


def _is_opaque(value: Any) -> bool:
    is_code = isinstance(value, type | ModuleType) or inspect.isroutine(value)
    module = type(value).__module__
    # Of our own objects, only metrics, callbacks and sinks can hold what a user's hook changes.
    is_users = isinstance(value, nn.Module | Callback) or hasattr(type(value), "write")
    is_ours = module.startswith("stepwatch.") and not is_users
    is_machinery = is_ours or module.startswith("logging")
    return is_code or is_machinery or isinstance(value, Optimizer | RunScoped)


def _reachable_code(owner: object, method: str) -> Iterator[CodeType]:
    names = [method]
    for name in names:
        for kind in type(owner).__mro__:
            function = vars(kind).get(name)
            function = function.function if isinstance(function, Hook) else function
            function = function.fget if isinstance(function, property) else function
            codes = [inspect.unwrap(function).__code__] if inspect.isfunction(function) else []
            for code in codes:
                yield code
                codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
                names += [used for used in code.co_names if used not in names]
