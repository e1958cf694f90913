"""A step's arguments, taken apart into the tensors that a graph copies and the rest."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten


class _Opaque(NamedTuple):
    """Compared by its address first, so that no object's own == is ever called."""

    address: int
    value: Any


def map_tensors(
    function: Callable[[Tensor], Any], tree: Any, note: Callable[[Any], None] = lambda _: None
) -> Any:
    """Replace each tensor in containers and dataclasses, and `note` all else that is in there."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
        elif isinstance(leaf, Mapping) and isinstance(getattr(leaf, "data", None), dict):
            fields = {"data": vars(leaf)["data"]}  # A UserDict, as from a tokenizer.
        else:
            note(
                leaf if isinstance(leaf, numbers.Number | str | bytes) else _Opaque(id(leaf), leaf)
            )
            return leaf
        leaf = copy.copy(leaf)
        for name, value in map_tensors(function, fields, note).items():
            object.__setattr__(leaf, name, value)
        return leaf

    leaves, structure = tree_flatten(tree)
    note(structure)
    return tree_unflatten(list(map(visit, leaves)), structure)


def cloned(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), tree)


class Inputs:
    """The arguments of one call.

    Attributes:
        tensors: Each one once.
        signature: Equal for calls that one graph can serve.
    """

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._positions: dict[int, int] = {}
        self.tensors: list[Tensor] = []
        self.signature: list[Any] = []
        map_tensors(self._add, tree, self.signature.append)

    def opaque_objects(self) -> list[Any]:
        """Return those that the signature knows by their identity alone."""
        return [each.value for each in self.signature if isinstance(each, _Opaque)]

    def with_tensors(self, tensors: list[Tensor]) -> Any:
        return map_tensors(lambda tensor: tensors[self._positions[id(tensor)]], self._tree)

    def _add(self, tensor: Tensor) -> Tensor:
        position = self._positions.setdefault(id(tensor), len(self.tensors))
        if position == len(self.tensors):
            self.tensors.append(tensor)
        self.signature.append((position, tensor.shape, tensor.dtype, tensor.requires_grad))
        return tensor
