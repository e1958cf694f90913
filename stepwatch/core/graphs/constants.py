"""The Python values that a step's code reads, which its graph holds as they were in the capture.

They are found in the bytecode. Watching the reads themselves would make compiled code recompile.
"""

import dis
import inspect
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from types import CodeType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from stepwatch.core.graphs.attributes import is_library

_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_FLIPPED_BY_EVALUATION = "require_forward_param_sync"  # DDP's, about buffers alone.


class _Code(NamedTuple):
    """`chains` are like `self.config.beta`. `carried` names are read and then assigned."""

    chains: list[list[str]]
    carried: set[str]
    texts: set[str]
    globals: set[str]


class _Constant(NamedTuple):
    path: str
    read: Callable[[], Any]
    value: Any
    carried: bool

    def has_changed(self) -> bool:
        return (value := self.read()) is not self.value and not _equal(value, self.value)


class Constants:
    """What a function reads of closures, globals, its arguments and the model's attributes."""

    def __init__(self, function: Any, arguments: list[Any], model: nn.Module) -> None:
        self._found: dict[Hashable, _Constant] = {}
        self._parsed: dict[CodeType, _Code] = {}
        self._scanned: set[tuple[int, int]] = set()
        # What is passed around as a whole, and the names that are read from local variables.
        self._passed: dict[int, tuple[str, Any]] = {}
        self._names: set[str] = set()
        self._enter("self", function)
        self._enter("model", model)
        for argument in arguments:
            self._enter(type(argument).__name__, argument)
        for path, holder in list(self._passed.values()):
            fields = {*getattr(holder, "__dict__", ()), *getattr(holder, "_buffers", ())}
            for name in sorted(fields & self._names):
                self._follow(path, holder, [name], _Code([], set(), set(), set()))

    def settle(self) -> str | None:
        """Drop what the capture itself changed. Return one whose next value a replay would need."""
        own = [
            self._found.pop(key) for key, each in list(self._found.items()) if each.has_changed()
        ]
        return next((c.path for c in own if c.carried or isinstance(c.value, Number)), None)

    def changed(self) -> str | None:
        return next((each.path for each in self._found.values() if each.has_changed()), None)

    def _enter(self, path: str, value: Any) -> None:
        """Take in a value that the code calls, or hands on."""
        if isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._enter(path, part)
        elif inspect.ismethod(value):
            self._scan(value.__func__, path, value.__self__)
        elif inspect.isfunction(value):
            self._scan(value, path, None)
        elif _is_open(value) and id(value) not in self._passed:
            self._passed[id(value)] = path, value
            is_module = isinstance(value, nn.Module)
            self._scan_method(path, value, "forward" if is_module else "__call__")
            for name, child in value.named_children() if is_module else ():
                self._enter(f"{path}.{name}", child)

    def _scan_method(self, path: str, holder: Any, name: str) -> None:
        for kind in type(holder).__mro__:
            member = vars(kind).get(name)
            self._scan(member.fget if isinstance(member, property) else member, path, holder)

    def _scan(self, function: Any, path: str, holder: Any) -> None:
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if not inspect.isfunction(function) or (id(function), id(holder)) in self._scanned:
            return
        self._scanned.add((id(function), id(holder)))
        own = not is_library(function)
        if not own and not isinstance(holder, nn.Module):
            return
        source = function.__code__
        code = self._parsed.get(source) or self._parsed.setdefault(source, _parse(source))
        cells = dict(zip(source.co_freevars, function.__closure__ or (), strict=True))
        for variable, *names in code.chains:
            if holder is not None and (variable,) == source.co_varnames[:1]:
                self._follow(path, holder, names, code)
            elif variable in cells:
                read = partial(_contents, cells[variable])
                value = self._note(id(cells[variable]), variable, read, variable in code.carried)
                self._follow(variable, value, names, code)
            elif own and variable not in code.globals:
                self._names.update(names[:1])
            elif own and variable in (scope := function.__globals__):
                read = partial(scope.get, variable)
                value = self._note((id(scope), variable), variable, read, variable in code.carried)
                self._follow(variable, value, names, code)

    def _follow(self, path: str, value: Any, names: list[str], code: _Code) -> None:
        for name in names:
            if not _is_open(value) or name == _FLIPPED_BY_EVALUATION:
                break
            member = inspect.getattr_static(type(value), name, None)
            if hasattr(member, "__get__") and not isinstance(member, MemberDescriptorType):
                self._scan_method(path, value, name)
                break
            path, read = f"{path}.{name}", partial(_attribute, value, name)
            if isinstance(child := read(), nn.Module | nn.Parameter):  # Many, and they stay.
                value = child
            else:
                value = self._note((id(value), name), path, read, name in code.carried)
        else:
            self._enter(path, value)
        for key in sorted(code.texts & value.keys()) if isinstance(value, dict) else ():
            self._note((id(value), key), f"{path}[{key!r}]", partial(value.get, key), False)

    def _note(self, key: Hashable, path: str, read: Callable[[], Any], carried: bool) -> Any:
        if carried or key not in self._found:
            self._found[key] = _Constant(path, read, read(), carried)
        return self._found[key].value


def _parse(source: CodeType) -> _Code:
    code, chain, loaded = _Code([], set(), set(), set()), None, set()
    assigned: set[str] = set()
    for each in _instructions(source):
        # Newer Pythons join two instructions into one, with a pair of names.
        name = each.argval[-1] if isinstance(each.argval, tuple) and each.argval else each.argval
        if any(kind in each.opname for kind in _VARIABLES):
            code.chains.append(chain := [name])
            code.globals.update([name] if each.opname == "LOAD_GLOBAL" else [])
            loaded.add(name)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and chain is not None:
            chain.append(name)
            loaded.add(name)
        elif each.opname not in ("COPY", "EXTENDED_ARG"):
            if each.opname == "STORE_ATTR" and chain is not None and len(chain) == 1:
                code.chains.pop()  # Assigning to an object's attribute does not hand the object on.
            if each.opname.startswith("STORE_"):
                (code.carried if name in loaded - assigned else assigned).add(name)
            if each.opname == "LOAD_CONST" and isinstance(each.argval, str):
                code.texts.add(name)
            chain = None
    return code


def _instructions(source: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(source)
    for inner in source.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_open(value: Any) -> bool:
    """Whether its attributes may be the user's settings."""
    if isinstance(value, nn.Module | Namespace | SimpleNamespace):
        return True
    return not is_library(value if isinstance(value, ModuleType | type) else type(value))


def _contents(cell: Any) -> Any:
    with suppress(ValueError):  # It has no value yet.
        return cell.cell_contents


def _attribute(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name)
    except Exception:  # A configuration object may raise anything for a name that it lacks.
        return None


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_equal, first, second))
    plain = isinstance(first, Number | str) and isinstance(second, Number | str)
    return first is second or (plain and bool(first == second))
