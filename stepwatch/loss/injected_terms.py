"""Finds losses that a model injects in the backward pass, as routers do with their balance loss.

Such a term never passes the microbatch's loss, so it misses its weight and gets the correction.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from stepwatch.compat.autograd import nodes_behind
from stepwatch.compat.ops import compiled_only_inline

Gradients = Sequence[Tensor | None]


def watch_for_injection(roots: Sequence[Any], tell: Callable[[str], None]) -> Iterator[Any]:
    """Yield hooks by which the pass from `roots` tells the name of each injecting function."""
    for node in nodes_behind(*(getattr(root, "grad_fn", None) for root in roots)):
        if isinstance(node, BackwardCFunction) and len(node.next_functions) > 1:
            # A scalar that is a leaf is a parameter, such as a temperature.
            computed = [not hasattr(earlier, "variable") for earlier, _ in node.next_functions]
            found = partial(tell, type(node).__name__.removesuffix("Backward"))
            yield node.register_hook(partial(_see, computed, found))


@compiled_only_inline
def _see(computed: list[bool], found: Callable[[], None], given: Gradients, got: Gradients) -> None:
    """An injector hands on the very gradient that it got, and makes one up for a scalar."""
    known = {id(gradient) for gradient in got if gradient is not None}
    made_up = (g for g in compress(given, computed) if g is not None and id(g) not in known)
    if known.intersection(map(id, given)) and any(g.numel() == 1 for g in made_up):
        found()
