"""Gives each of the checker's runs the same start, and leaves the caller's objects alone."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stepwatch.graphs.attributes import contents, fields_of, is_library

T = TypeVar("T")


def copied(original: T) -> T:
    """Copy deeply, but share what has no copy, such as a lock or an open file."""
    shared: dict[int, Any] = {}
    seen: dict[int, Any] = {}
    waiting: list[Any] = [original]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, dict | list | tuple | set | deque):
            waiting += [item for *_, item in contents("", value)]
        elif _is_made_of_fields(value):
            waiting += fields_of(value).values()
        else:
            try:
                copy.deepcopy(value)
            except Exception:
                shared[id(value)] = value
    return copy.deepcopy(original, shared)


def _is_made_of_fields(value: Any) -> bool:
    """A queue or a writer is shared whole: a copy of its parts would be cut off from its thread."""
    is_own = not is_library(type(value)) and bool(fields_of(value))
    is_ours = type(value).__module__.startswith("stepwatch.")
    return not isinstance(value, type) and (is_own or is_ours or isinstance(value, nn.Module))


@contextmanager
def same_start() -> Iterator[None]:
    """Put the random generators back afterwards, and clear uninitialized memory."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), _EmptyIsZero():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _EmptyIsZero(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("empty", "empty_like", "new_empty"):
            result.data.zero_()
        return result
