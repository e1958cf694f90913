"""Finds terms that hand-written code adds to the result of `weighted_loss`.

Such a term would miss the microbatch's weight and still get the step's correction. The call's own
node cannot see it, and torch has no hook for the start of a backward pass, so its entry is wrapped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwatch.compat.autograd import BACKWARD_ENTRY, backward_accumulates, nodes_behind
from stepwatch.compat.ops import compiled_only_inline, never_a_frame
from stepwatch.compat.patches import wrap_method
from stepwatch.distributed.gradient_source import stored_values
from stepwatch.distributed.inventory import Inventory
from stepwatch.loss.call import Call
from stepwatch.loss.injected_terms import watch_for_injection
from stepwatch.loss.ledger import OUTSIDE, Ledger
from stepwatch.loss.weighted import is_call

_ROUNDINGS = 8


class OutsideTerms:
    """Tells the ledger when a backward pass starts from more than a call's result.

    Attributes:
        on_injection: While it is set, it is told of what injects a loss into a pass.
    """

    def __init__(
        self, ledger: Ledger, inventory: Inventory, is_awaited: Callable[[], bool]
    ) -> None:
        self._ledger, self._inventory, self._is_awaited = ledger, inventory, is_awaited
        self._start: tuple[Tensor, Tensor] | None = None  # The pass's loss, and its gradient.
        self.on_injection: Callable[[str], None] | None = None

    def watch(self, cleanup: ExitStack) -> None:
        """Look at every backward pass until the run ends."""
        wrap_method(cleanup, torch.autograd, BACKWARD_ENTRY, self._run_backward)

    def see_compiled_call(self, call: Call, summed_in: torch.dtype, gradient: Tensor) -> None:
        """Compiled code is one node, so only the value shows what else went into the loss."""
        if self._start is not None:
            loss, seed = self._start
            # The compiler may or may not round the total before it divides.
            rounding = max(torch.finfo(each).eps for each in (summed_in, loss.dtype, call.dtype))
            self._ledger.compare(call.entry, gradient, loss, seed, _ROUNDINGS * rounding)

    @never_a_frame
    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):  # From autograd.grad(), as when the compiler traces.
            return original(*args, **kwargs)
        outer = self._start
        hooks: list[RemovableHandle] = []
        try:
            self._look_at(args[0], args[1], hooks)
            return original(*args, **kwargs)
        finally:
            self._start = outer
            for hook in hooks:
                hook.remove()

    @compiled_only_inline
    def _look_at(self, roots: Sequence[Any], seeds: Sequence[Any], hooks: list[Any]) -> None:
        self._start = None
        if self.on_injection is not None:
            hooks += watch_for_injection(roots, self.on_injection)
        # Further roots come with gradients of their own, which may well have their weight already.
        if len(roots) == 1 and isinstance(loss := roots[0], Tensor) and loss.numel() == 1:
            self._start = loss, seeds[0]
            if (root := loss.grad_fn) is not None and not is_call(root) and self._is_awaited():
                for node, edges in _bypasses(root, self._inventory.parameters):
                    hooks.append(node.register_hook(partial(self._see_bypass, edges)))

    @compiled_only_inline
    def _see_bypass(self, edges: list[int], gradients: Sequence[Tensor | None], _: Any) -> None:
        """Go by the values, since `0 * term` is how people keep DDP from waiting for a layer."""
        if not backward_accumulates(self._inventory.parameters):
            return
        for edge in edges:
            if (gradient := gradients[edge]) is not None:
                # A NaN compares false: it is another guard's business.
                self._ledger.flag(OUTSIDE, stored_values(gradient).norm(1) > 0)


def _bypasses(root: Any, parameters: list[Tensor]) -> Iterator[tuple[Any, list[int]]]:
    """Yield the nodes, and their edges, that reach parameters other than through the call."""
    while not is_call(root):  # Most losses lead straight to it.
        earlier = [node for node, _ in root.next_functions if node is not None]
        if len(earlier) != 1:
            break
        (root,) = earlier
    if is_call(root) or (call := next(filter(is_call, nodes_behind(root)), None)) is None:
        return
    inside, corrected = set(nodes_behind(call)), set(map(id, parameters))

    def is_bypass(to: Any) -> bool:
        return to is not call and (to in inside or id(getattr(to, "variable", None)) in corrected)

    for node in nodes_behind(root, short_of=inside.__contains__):
        if edges := [edge for edge, (to, _) in enumerate(node.next_functions) if is_bypass(to)]:
            yield node, edges
