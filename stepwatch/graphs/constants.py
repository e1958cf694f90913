"""The Python values that a step's code reads, which its graph holds as they were in the capture.

They are found in the bytecode. Watching the reads themselves would make compiled code recompile.
"""

import dis
import inspect
from argparse import Namespace
from collections import UserDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from numbers import Number
from types import CodeType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd import Function

from stepwatch.compat.modules import own_buffers, own_modules, own_parameters
from stepwatch.graphs.attributes import class_members, is_library, same_value
from stepwatch.graphs.inputs import Inputs
from stepwatch.graphs.memory import Memory, entries

_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_FLIPPED_BY_EVALUATION = "require_forward_param_sync"  # DDP's, about buffers alone.


class _Key(str):
    """A link of a chain that is written `["key"]` or `.get("key")`."""


class _Index(_Key):
    """One that is written `[0]` or `.get(0)`."""


_UNPACKED = _Key("**")  # The last link of `f(**options)`.


class _Method(str):
    """A link of a chain that is called at once."""


_Chain = tuple[str, ...]  # Such as `self.config["beta"]`.
_Bound = dict[str, Any] | None  # The step function's parameters, by name.


class _Code(NamedTuple):
    """`carried` chains are read and then assigned."""

    chains: list[_Chain]
    carried: set[_Chain]
    globals: set[str]


class _Constant(NamedTuple):
    path: str
    read: Callable[[], Any]
    value: Any
    carried: bool

    def has_changed(self) -> bool:
        return (value := self.read()) is not self.value and not same_value(value, self.value)


class Constants:
    """What a function reads of closures, globals, its arguments and the model's attributes.

    The modules and tensors that it meets on the way go to `memory`.
    """

    def __init__(
        self, function: Any, args: Any, kwargs: Any, model: nn.Module, memory: Memory
    ) -> None:
        self._memory = memory
        self._opened: dict[int, Any] = {}
        self._found: dict[Hashable, _Constant] = {}
        self._parsed: dict[CodeType, _Code] = {}
        self._scanned: set[tuple[int, int]] = set()
        # What is passed around as a whole, and the names that are read from local variables.
        self._passed: dict[int, tuple[str, Any]] = {}
        self._names: set[str] = set()
        # All else among the arguments is copied into the graph, or compared at every call.
        objects = {id(each): each for each in Inputs((args, kwargs)).opaque_objects()}
        bound: dict[str, Any] = {}
        with suppress(TypeError, ValueError):  # Not every callable has a signature.
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            bound = {name: value for name, value in given.items() if id(value) in objects}
        self._enter("self", function, bound)
        self._enter("model", model)
        for each in objects.values():
            if not any(each is value for value in bound.values()):
                self._enter(type(each).__name__, each)
        for path, holder in list(self._passed.values()):
            fields = {*getattr(holder, "__dict__", ())}
            fields.update(own_buffers(holder).keys() if isinstance(holder, nn.Module) else ())
            fields.update(name for name, _ in class_members(type(holder)))  # Defaults and slots.
            for name in sorted(fields & self._names):
                self._follow(path, holder, (path, name), ())

    def settle(self) -> str | None:
        """Drop what the capture itself changed. Return one whose next value a replay would need."""
        own = [self._found.pop(key) for key, one in list(self._found.items()) if one.has_changed()]
        return next((c.path for c in own if c.carried or isinstance(c.value, Number)), None)

    def changed(self) -> str | None:
        return next((each.path for each in self._found.values() if each.has_changed()), None)

    def _enter(self, path: str, value: Any, bound: _Bound = None) -> None:
        """Take in a value that the code calls, or hands on."""
        self._memory.hold(path, value)
        if isinstance(value, partial):
            self._enter(path, value.func, bound)
            for part in (*value.args, *value.keywords.values()):
                self._enter(path, part)
        elif inspect.ismethod(value):
            owner = value.__self__
            self._scan(value.__func__, path, owner, bound)
            if isinstance(owner, type) and issubclass(owner, Function):
                for method in (owner.forward, owner.setup_context, owner.backward):
                    self._scan(method, path, None, None)
        elif inspect.isfunction(value):
            self._scan(value, path, None, bound)
        elif _is_open(value) and id(value) not in self._passed:
            self._passed[id(value)] = path, value
            is_module = isinstance(value, nn.Module)
            self._scan_method(path, value, "forward" if is_module else "__call__", bound)
            for name, child in value.named_children() if is_module else ():
                self._enter(f"{path}.{name}", child)
        if id(value) not in self._opened:
            self._opened[id(value)] = value
            for name, _, item in entries(path, value):
                self._enter(name, item)

    def _scan_method(self, path: str, holder: Any, name: str, bound: _Bound = None) -> None:
        for kind in type(holder).__mro__:
            member = vars(kind).get(name)
            if isinstance(member, classmethod | staticmethod):
                self._enter(path, member.__get__(holder, type(holder)))
            self._scan(member.fget if isinstance(member, property) else member, path, holder, bound)

    def _scan(self, function: Any, path: str, holder: Any, bound: _Bound) -> None:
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
        defaults = _defaults(function) if own else {}
        for chain in code.chains:
            variable, carried = chain[0], chain[:1] in code.carried
            if holder is not None and (variable,) == source.co_varnames[:1]:
                self._follow(path, holder, chain, code.carried)
            elif bound and variable in bound:
                self._follow(variable, bound[variable], chain, code.carried)
            elif variable in cells:
                read = partial(_contents, cells[variable])
                value = self._note(id(cells[variable]), variable, read, carried)
                self._follow(variable, value, chain, code.carried)
            elif own and variable not in code.globals:
                self._names.update(n for n in chain[1:2] if not isinstance(n, _Key | _Method))
                if variable in defaults:
                    self._follow(variable, defaults[variable], chain, code.carried)
            elif own and variable in (scope := function.__globals__):
                read = partial(scope.get, variable)
                value = self._note((id(scope), variable), variable, read, carried)
                self._follow(variable, value, chain, code.carried)

    def _follow(self, path: str, value: Any, chain: _Chain, carried: Collection[_Chain]) -> None:
        """Note each link of a chain whose variable holds `value`."""
        for length, name in enumerate(chain[1:], 2):
            if isinstance(value, nn.Module | tuple):  # Methods and fields are not followed.
                self._memory.hold(path, value)
            if name is _UNPACKED and isinstance(value, Mapping):
                self._note((id(value), name), path, partial(_items, value), False)
                break
            if isinstance(name, _Key):
                if not isinstance(value, Mapping | list | tuple):
                    break
                key = int(name) if isinstance(name, _Index) else str(name)
                path, read = f"{path}[{key!r}]", partial(_item, value, key)
            elif name in ("items", "values") and isinstance(value, dict | UserDict):
                break
            elif not _is_open(value) or name == _FLIPPED_BY_EVALUATION:
                return
            else:
                member = inspect.getattr_static(type(value), name, None)
                if hasattr(member, "__get__") and not isinstance(member, MemberDescriptorType):
                    self._scan_method(path, value, name)
                    return
                path, read = f"{path}.{name}", partial(_attribute, value, name)
            if _is_registered(value, name):  # There are many, and `memory` checks them faster.
                value = read()
            else:
                link = id(value), name, isinstance(name, _Index)
                value = self._note(link, path, read, chain[:length] in carried)
        self._enter(path, value)

    def _note(self, key: Hashable, path: str, read: Callable[[], Any], carried: bool) -> Any:
        if carried or key not in self._found:
            self._found[key] = _Constant(path, read, read(), carried)
        if isinstance(value := self._found[key].value, Tensor):
            self._memory.hold(path, value)
        return value


def _parse(source: CodeType) -> _Code:
    code = _Code([], set(), set())
    chains, assigned, is_growing = code.chains, set[_Chain](), False
    pairs = pairwise(_instructions(source))
    for each, following in pairs:
        kind, name = each.opname, each.argval
        target: _Chain = ()
        if any(load in kind for load in _VARIABLES):
            # Newer Pythons join two instructions into one, with a pair of names.
            chains.extend((one,) for one in (name if isinstance(name, tuple) else [name]))
            code.globals.update([name] if kind == "LOAD_GLOBAL" else [])
            is_growing = True
            continue
        if kind in ("STORE_DEREF", "STORE_GLOBAL"):
            target = (name,)
        elif is_growing and kind in ("LOAD_ATTR", "LOAD_METHOD"):
            is_called = kind == "LOAD_METHOD" or "NULL|self" in each.argrepr
            chains[-1] += (_Method(name) if is_called else name,)
            continue
        elif is_growing and kind == "STORE_ATTR":
            target = (*chains[-1], name)
            if len(chains[-1]) == 1:
                chains.pop()  # Assigning to an object's attribute does not hand the object on.
        elif is_growing and kind == "DICT_MERGE":
            chains[-1] += (_UNPACKED,)
        elif is_growing and kind in _LITERALS and type(name) in (str, int):
            key = _Key(name) if isinstance(name, str) else _Index(name)
            if following.opname == "BINARY_SUBSCR" or following.argrepr == "[]":
                chains[-1] += (key,)
                next(pairs, None)
                continue
            if following.opname == "STORE_SUBSCR":
                target = (*chains[-1], key)
                chains[-1] += (_Method("__setitem__"),)  # This hands nothing on either.
            elif isinstance(chains[-1][-1], _Method) and chains[-1][-1] == "get":
                chains[-1] = (*chains[-1][:-1], key)
        if target and target not in assigned:
            was_read = any(chain[: len(target)] == target for chain in chains)
            (code.carried if was_read else assigned).add(target)
        is_growing = False
    return code


def _instructions(source: CodeType) -> Iterator[dis.Instruction]:
    yield from (i for i in dis.get_instructions(source) if i.opname not in ("COPY", "EXTENDED_ARG"))
    for inner in source.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_open(value: Any) -> bool:
    """Whether its attributes may be the user's settings."""
    if isinstance(value, nn.Module | Namespace | SimpleNamespace):
        return True
    return not is_library(value if isinstance(value, ModuleType | type) else type(value))


def _is_registered(holder: Any, name: str) -> bool:
    is_module = isinstance(holder, nn.Module)
    return is_module and (name in own_modules(holder) or name in own_parameters(holder))


def _defaults(function: Any) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _item(holder: Any, key: str | int) -> Any:
    with suppress(Exception):  # As in `_attribute`.
        return holder.get(key) if isinstance(holder, Mapping) else holder[key]


def _items(holder: Mapping[Any, Any]) -> list[Any]:
    return list(holder.items())


def _contents(cell: Any) -> Any:
    with suppress(ValueError):  # It has no value yet.
        return cell.cell_contents


def _attribute(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name)
    except Exception:  # A configuration object may raise anything for a name that it lacks.
        return None
