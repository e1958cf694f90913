"""The modules and tensors that a step can reach, which its graph holds by their addresses.

They are found by walking. A dispatch mode would be exact, but it does not see into compiled code
or extensions, and it changes which kernels get captured.
"""

from collections import UserDict, deque
from collections.abc import Callable, Iterable
from itertools import compress
from operator import attrgetter, getitem, is_not, ne
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.compat.modules import own_buffers, own_modules, own_parameters
from stepwatch.compat.tensors import is_wrapper_subclass, no_torch_function
from stepwatch.core.errors import CaptureError
from stepwatch.graphs.attributes import contents

_MOST_ITEMS = 10_000  # More than these are data, and would slow every replay.
_ITERATED = nn.Sequential | nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict
_READS: tuple[Callable[[Tensor], Any], ...] = (
    Tensor.data_ptr,
    Tensor.stride,
    attrgetter("shape"),
    attrgetter("dtype"),
)

_MOVES = (
    "A graphed step gives {} other memory, as an assignment to .data does, and every replay would "
    "start from the old memory again. Change it in place, with copy_ or lerp_."
)


class _Slot(NamedTuple):
    """An entry of a container. `is_state` says that it outlasts a step, as a buffer does."""

    path: str
    holder: Any
    key: Any
    value: Any
    is_state: bool

    def has_changed(self) -> bool:
        try:
            return self.holder[self.key] is not self.value
        except LookupError:
            return True


class _Size(NamedTuple):
    path: str
    holder: Any
    length: int

    def has_changed(self) -> bool:
        return len(self.holder) != self.length


class _Aspect(NamedTuple):
    """One thing about many tensors, such as their addresses."""

    read: Callable[[Tensor], Any]
    paths: list[str]
    tensors: list[Tensor]
    values: list[Any]


class Memory:
    """Which module or tensor is in each place, and where each tensor's elements are.

    Nothing is read from the device. Memory that a tensor leaves is not kept, so offloading frees
    it: if the tensor comes back to the same address, the graph is right again.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._slots: list[_Slot] = []
        self._sizes: list[_Size] = []
        self._aspects = [_Aspect(read, [], [], []) for read in _READS]
        self._wrappers: list[tuple[str, Tensor, Any]] = []
        self._columns: list[list[Any]] = [[], [], []]

    def hold(self, path: str, value: Any, *, is_state: bool = False) -> None:
        """Take in a tensor, or all that is in a module, an optimizer or a container.

        `is_state` marks an optimizer's state, which is large, and is not laid out anew in place.
        """
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._hold_tensor(path, value, address_only=is_state)
        elif isinstance(value, nn.Module):
            self._hold_module(path, value)
        elif isinstance(value, Optimizer):
            self.hold(f"{path}.state", value.state, is_state=True)
            for index, group in enumerate(value.param_groups):  # The region checks the rest.
                for name, _, setting in entries(f"{path}.param_groups[{index}]", group):
                    self.hold(name, setting)
        else:
            held = [each for each in entries(path, value) if _holds_tensors(each[2])]
            for name, _, item in held:
                self.hold(name, item, is_state=is_state)
            if held and not isinstance(value, tuple):
                self._sizes += [] if is_state else [_Size(path, value, len(value))]
                self._slots += [_Slot(name, value, key, item, is_state) for name, key, item in held]

    def aliases(self) -> list[Tensor]:
        """Return what `settle` needs, to give back memory that a capture takes from a tensor."""
        return [tensor.data for tensor in self._aspects[0].tensors]

    def settle(self, aliases: list[Tensor]) -> str | None:
        """Drop what the capture itself replaced. Return one whose next value a replay needs."""
        if path := self._moved():
            for tensor, alias in zip(self._aspects[0].tensors, aliases, strict=False):
                if _place(tensor) != _place(alias):  # A capture leaves new memory unwritten.
                    tensor.data = alias
            raise CaptureError(_MOVES.format(path))
        own = [slot for slot in self._slots if slot.has_changed()]
        # A container that the step fills is for its results, which the loop may change.
        filled = {id(slot.holder) for slot in own}
        filled |= {id(size.holder) for size in self._sizes if size.has_changed()}
        self._sizes = [size for size in self._sizes if id(size.holder) not in filled]
        self._slots = [
            slot
            for slot in self._slots
            if id(slot.holder) not in filled or (slot.is_state and not slot.has_changed())
        ]
        fields = map(attrgetter, ("holder", "key", "value"))
        self._columns = [list(map(field, self._slots)) for field in fields]
        return next((slot.path for slot in own if slot.is_state), None)

    def changed(self) -> str | None:
        resized = next((size.path for size in self._sizes if size.has_changed()), None)
        return resized or self._replaced() or self._moved()

    # These two run before each replay, over thousands of entries, so their loops stay in C.

    def _replaced(self) -> str | None:
        holders, keys, values = self._columns
        try:
            if not any(map(is_not, map(getitem, holders, keys), values)):
                return None
        except LookupError:
            pass
        return next(slot.path for slot in self._slots if slot.has_changed())

    def _moved(self) -> str | None:
        with no_torch_function():
            for read, paths, tensors, values in self._aspects:
                for path in compress(paths, map(ne, map(read, tensors), values)):
                    return path
        return next((path for path, each, place in self._wrappers if _place(each) != place), None)

    def _hold_tensor(self, path: str, tensor: Tensor, *, address_only: bool) -> None:
        if is_wrapper_subclass(tensor):
            self._wrappers.append((path, tensor, _place(tensor)))
        elif place := _place(tensor):
            values = place[:1] if address_only else place
            for aspect, value in zip(self._aspects, values, strict=False):
                aspect.paths.append(path)
                aspect.tensors.append(tensor)
                aspect.values.append(value)

    def _hold_module(self, path: str, module: nn.Module) -> None:
        for registry in (own_modules(module), own_parameters(module), own_buffers(module)):
            self._seen[id(registry)] = registry
            if isinstance(module, _ITERATED):
                self._sizes.append(_Size(path, registry, len(registry)))
            for name, item in registry.items():
                self._slots.append(_Slot(f"{path}.{name}", registry, name, item, is_state=True))
                self.hold(f"{path}.{name}", item)


def entries(path: str, value: Any) -> Iterable[tuple[str, Any, Any]]:
    """List the path, the key and the value of each item, if this is a container."""
    value = value.data if isinstance(value, UserDict) else value
    is_held = isinstance(value, dict | list | tuple | deque) and len(value) <= _MOST_ITEMS
    return contents(path, value) if is_held else ()


def _holds_tensors(value: Any, depth: int = 3) -> bool:
    if isinstance(value, Tensor | nn.Module):
        return True
    return depth > 0 and any(_holds_tensors(item, depth - 1) for *_, item in entries("", value))


def _place(tensor: Any) -> tuple[Any, ...]:
    """Return nothing for one with no single block of memory, such as a sparse or lazy tensor."""
    if is_wrapper_subclass(tensor):
        return tuple(_place(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
        return ()
    try:
        with no_torch_function():
            return tuple(read(tensor) for read in _READS)
    except RuntimeError:
        return ()
