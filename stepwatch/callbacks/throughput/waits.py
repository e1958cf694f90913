"""Finds the moments at which a rank begins to wait for the others.

Collectives make every rank's step equally long. The straggler is the rank that spends most of it
on its own work, and least in them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.callbacks.throughput.timeline import Activity, Timeline
from stepwatch.compat.autograd import in_backward
from stepwatch.compat.distributed import DDP_BUFFER_SYNC, is_fsdp1, is_fsdp2
from stepwatch.compat.patches import wrap_method
from stepwatch.compat.trees import tensors_in
from stepwatch.core.state import RunScoped, State


class Waits(RunScoped):
    """Marks a timeline around the collectives of DDP, FSDP2 and stepwatch itself.

    Attributes:
        seen_backward: Whether the wait for gradients was found. A replayed graph hides it.
    """

    def __init__(self, state: State, timeline: Timeline) -> None:
        self.seen_backward = False
        self._state, self._timeline = state, timeline
        self._before = timeline.activity

    def attach(self) -> None:
        state = self._state
        modules = list(state.wrapped_model.modules())
        if state.inventory.topology.stage_size < state.ranks.size or any(map(is_fsdp1, modules)):
            return  # Their waits cannot be told from work.
        if sharded := list(filter(is_fsdp2, modules)):
            for module in sharded:
                self._attach_to_sharded(module)
            return
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel) and module.modules_buffers:
                wrap_method(state.cleanup, module, DDP_BUFFER_SYNC, self._waiting)
        # The first parameter's gradient comes last. After it only the all-reduce is left.
        trained = (p for p in state.wrapped_model.parameters() if p.requires_grad)
        if (first := next(trained, None)) is not None:
            state.cleanup.enter_context(first.register_post_accumulate_grad_hook(self._in_backward))

    def begin(self) -> None:
        self._before = self._timeline.activity
        self._begin(Activity.WAITING)

    def end(self) -> None:
        self._begin(self._before)

    def _attach_to_sharded(self, module: nn.Module) -> None:
        """FSDP gathers in a pre-hook. All its backward pass counts as waiting."""
        keep = self._state.cleanup.enter_context
        for activity, first in ((Activity.WAITING, True), (Activity.WORKING, False)):
            hook = partial(self._in_forward, activity)
            keep(module.register_forward_pre_hook(hook, prepend=first))
        keep(module.register_forward_hook(self._after_forward, prepend=True))

    @torch.compiler.disable
    def _in_forward(self, activity: Activity, *_: Any) -> None:
        if not in_backward():
            self._begin(activity)

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        for leaf in tensors_in(output) if self._timeline.recording else ():
            if leaf.grad_fn is not None:
                leaf.register_hook(self._in_backward)

    def _in_backward(self, _: Tensor) -> None:
        self.seen_backward |= not self._state.graph.active
        self._begin(Activity.WAITING)

    @torch.compiler.disable
    def _waiting(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.begin()
        try:
            return collective(*args, **kwargs)
        finally:
            self.end()

    def _begin(self, activity: Activity) -> None:
        if self._timeline.activity != Activity.PAUSED and not self._state.graph.active:
            self._timeline.begin(activity)
