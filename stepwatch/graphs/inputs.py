"""A step's arguments, taken apart into the tensors that a graph copies and the rest."""

import numbers
from typing import Any, NamedTuple

from torch import Tensor

from stepwatch.compat.trees import TreeSpec, map_tensors


class _Opaque(NamedTuple):
    """Compared by its address first, so that no object's own == is ever called."""

    address: int
    value: Any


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
        map_tensors(self._add, tree, self._note)

    def opaque_objects(self) -> list[Any]:
        """Return those that the signature knows by their identity alone."""
        return [each.value for each in self.signature if isinstance(each, _Opaque)]

    def with_tensors(self, tensors: list[Tensor]) -> Any:
        return map_tensors(lambda tensor: tensors[self._positions[id(tensor)]], self._tree)

    def _note(self, value: Any) -> None:
        comparable = isinstance(value, numbers.Number | str | bytes | TreeSpec)
        self.signature.append(value if comparable else _Opaque(id(value), value))

    def _add(self, tensor: Tensor) -> Tensor:
        position = self._positions.setdefault(id(tensor), len(self.tensors))
        if position == len(self.tensors):
            self.tensors.append(tensor)
        self.signature.append((position, tensor.shape, tensor.dtype, tensor.requires_grad))
        return tensor
