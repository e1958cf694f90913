"""Stand-ins that tell what a `compute_loss` did with the Trainer's count and its settings."""

from typing import Any

import torch
from torch import Tensor

# A number that was read out is taken to be read for a division.
_DIVISIONS = frozenset(
    {"div", "div_", "divide", "true_divide", "reciprocal", "pow", "item", "__float__"}
    | {"__int__", "__truediv__", "__rtruediv__", "__itruediv__", "__rdiv__", "__idiv__"}
)


class WatchedCount(Tensor):
    """A `num_items_in_batch` that remembers whether anything was divided by it.

    Attributes:
        divided: Whether anything may have been.
        divided_a_loss: Whether something that needs a gradient certainly was.
    """

    divided = divided_a_loss = False  # On the class, since a move to a device makes another tensor.

    @classmethod
    def of(cls, count: Tensor) -> "WatchedCount":
        WatchedCount.divided = WatchedCount.divided_a_loss = False
        return count.as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _DIVISIONS:
            return super().__torch_function__(func, types, args, kwargs)
        WatchedCount.divided = True
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and result.requires_grad:
                WatchedCount.divided_a_loss = True
        return result


class WatchedFalse(int):
    """A setting that is off, and remembers whether anything asked."""

    asked = False

    def __bool__(self) -> bool:
        self.asked = True
        return False
