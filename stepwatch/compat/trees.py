"""Tensors inside tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map


def detached(tree: Any) -> Any:
    return tree_map(_detached_leaf, tree)


def _detached_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach()
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        leaf = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            object.__setattr__(leaf, field.name, detached(getattr(leaf, field.name, None)))
    return leaf


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping):
        yield from tensors_in(list(tree.values()))
    elif isinstance(tree, tuple | list):
        for branch in tree:
            yield from tensors_in(branch)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        yield from tensors_in([getattr(tree, f.name, None) for f in dataclasses.fields(tree)])


def whole(tensor: Tensor) -> Tensor:
    """Return the full value of a small tensor that may be a DTensor."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor that may be a DTensor, in the same storage."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)
