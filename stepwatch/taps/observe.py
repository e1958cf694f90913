"""`observe`, by which a model offers tensors of its own choice."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stepwatch.compat.ops import ordered_op, rebuilt
from stepwatch.taps.delivery import deliveries
from stepwatch.taps.module_hooks import inside_transform

# Compiled code guards on whether a name is in here, so an unwatched `observe` compiles to nothing.
_observed: dict[str, bool] = {}
_watchers_of: Counter[str] = Counter()


def observe(name: str, tensor: Tensor, mask: Tensor | None = None) -> None:
    """Offer a tensor from inside a forward pass to whoever watches the source `name`.

    It does next to nothing when nobody watches, and never keeps the tensor.

    Args:
        name: The source's name, which the logged keys begin with.
        tensor: Any tensor.
        mask: False for padding. It has the tensor's leading dimensions, or all of them.

    Examples:
        >>> scores = torch.zeros(2, 5, 5)
        >>> observe("attention_scores", scores, mask=torch.ones(2, 5, dtype=torch.bool))
    """
    if name not in _observed:
        return
    if not isinstance(tensor, Tensor) or not (mask is None or isinstance(mask, Tensor)):
        raise TypeError(f"sw.observe({name!r}) takes a tensor, and a tensor or None as its mask.")
    if inside_transform():
        return
    if torch.compiler.is_compiling():
        _observe_op(tensor.detach(), "", [0], name, mask, torch.is_grad_enabled())
    elif deliveries:
        deliveries[-1].observe(name, tensor, mask)


@ordered_op("observe")
def _observe_op(
    tensor: Tensor,
    layout: str,
    shape: list[int],
    name: str,
    mask: Tensor | None,
    grad_enabled: bool,
) -> None:
    with torch.set_grad_enabled(grad_enabled):
        if deliveries:
            deliveries[-1].observe(name, rebuilt(tensor, layout, shape), mask)


@contextmanager
def observing(name: str) -> Iterator[None]:
    _watchers_of[name] += 1
    _observed[name] = True
    try:
        yield
    finally:
        _watchers_of[name] -= 1
        if not _watchers_of[name]:
            del _watchers_of[name], _observed[name]
