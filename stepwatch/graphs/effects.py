"""What a hook does to tensors, and how a schedule takes that back in a step that is not due."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepwatch.compat import tensors
from stepwatch.compat.tensors import TorchDispatchMode, storage_id
from stepwatch.compat.trees import local, tensors_in, tree_leaves
from stepwatch.graphs.hazards import Line, calling_lines


class Traced(NamedTuple):
    operation: str
    lines: list[Line]


class Tracer(TorchDispatchMode):
    """Lists a hook's operations with their Python arguments, and can take back what they wrote.

    Attributes:
        draws: Those that draw random numbers.
    """

    def __init__(self, due: Tensor | None) -> None:
        super().__init__()
        self.trace: list[Traced] = []
        self.draws: list[Traced] = []
        self._due = due
        self._made: set[int] = set()
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        numbers = [a for a in tree_leaves((args, kwargs)) if isinstance(a, int | float | complex)]
        if func is torch.ops.aten.lift_fresh.default and args[0].is_cpu:
            with tensors.no_torch_function():
                numbers = args[0].flatten().tolist()
        self.trace.append(Traced(f"{func}{numbers or ''}", calling_lines()))
        if _draws(func, args, kwargs):
            self.draws.append(Traced(str(func), calling_lines()))
        for tensor in () if self._due is None else _written(func, args, kwargs):
            if not self.has_made(tensor):
                self._overwritten.append((tensor, tensor.clone()))
        inputs = {storage_id(t) for t in tensors_in((args, kwargs)) if _is_plain(t)}
        results = func(*args, **kwargs)
        self._made |= {storage_id(t) for t in tensors_in(results) if _is_plain(t)} - inputs
        return results

    def has_made(self, tensor: Tensor) -> bool:
        return _is_plain(tensor) and storage_id(tensor) in self._made

    def undo_unless_due(self) -> None:
        for tensor, old in reversed(self._overwritten):
            assert self._due is not None
            tensor.data.copy_(torch.where(self._due, tensor.data, old))


class Assignments(TorchFunctionMode):
    """Sees a hook assign to the `.grad` or `.data` of a tensor that it did not make."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._first: dict[tuple[int, str], tuple[Tensor, Tensor | None, list[Line]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__set__":
            tensor, field = args[0], getattr(func.__self__, "__name__", "")
            if field in ("grad", "data") and not self._tracer.has_made(tensor):
                before = tensor, getattr(tensor, field), calling_lines()
                self._first.setdefault((id(tensor), field), before)
        return func(*args, **(kwargs or {}))

    def lasting(self) -> Iterator[tuple[str, list[Line]]]:
        """Leave out a swap that the hook took back, and `*=`, which assigns the same memory."""
        for (_, field), (tensor, old, lines) in self._first.items():
            if _memory(getattr(tensor, field)) != _memory(old):
                yield field, lines


def _memory(tensor: Tensor | None) -> int | None:
    tensor = None if tensor is None else local(tensor)
    return tensor.data_ptr() if tensor is not None and _is_plain(tensor) else id(tensor)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def _by_name(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    declared = tensors.declared_arguments(operator)
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return {argument.name: argument.default_value for argument in declared} | given


def _draws(operator: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    # Attention and recurrent layers carry the tag even with their dropout switched off.
    given = _by_name(operator, args, kwargs)
    return all(given.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if torch.Tag.inplace_view in operator.tags:
        return []
    declared, given = tensors.declared_arguments(operator), _by_name(operator, args, kwargs)
    written = [given[a.name] for a in declared if a.alias_info and a.alias_info.is_write]
    return list(tensors_in(written))
