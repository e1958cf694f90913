"""Finds the moments at which a rank begins to wait for the others.

Collectives make every rank's step equally long. The straggler is the rank that spends most of it
on its own work, and least in them.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stepwatch.callbacks.throughput.timeline import Activity, Timeline
from stepwatch.compat.patches import wrap_method
from stepwatch.distributed.holdings import is_fsdp1, is_fsdp2
from stepwatch.loss.scaler import in_backward

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class Waits:
    """Marks a timeline around the collectives of DDP, FSDP2 and stepwatch itself.

    Attributes:
        seen_backward: Whether the wait for gradients was found. A replayed graph hides it.
    """

    def __init__(self, run: "Run", timeline: Timeline) -> None:
        self.seen_backward = False
        self._run, self._timeline = run, timeline

    def attach(self) -> None:
        run = self._run
        modules = list(run.setup.model.modules())
        wrap_method(run.cleanup, run.ranks, "stack", self._waiting)
        if run.topology.stage_size < run.ranks.size or any(map(is_fsdp1, modules)):
            return  # Their waits cannot be told from work.
        if sharded := list(filter(is_fsdp2, modules)):
            for module in sharded:
                self._attach_to_sharded(module)
            return
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel) and module.modules_buffers:
                wrap_method(run.cleanup, module, "_sync_buffers", self._waiting)
        # The first parameter's gradient comes last. After it only the all-reduce is left.
        trained = (p for p in run.setup.model.parameters() if p.requires_grad)
        if (first := next(trained, None)) is not None:
            run.cleanup.enter_context(first.register_post_accumulate_grad_hook(self._in_backward))

    def _attach_to_sharded(self, module: nn.Module) -> None:
        """FSDP gathers in a pre-hook. All its backward pass counts as waiting."""
        keep = self._run.cleanup.enter_context
        keep(module.register_forward_pre_hook(self._before_gather, prepend=True))
        keep(module.register_forward_pre_hook(self._after_gather))
        keep(module.register_forward_hook(self._after_forward, prepend=True))

    @torch.compiler.disable
    def _before_gather(self, *_: Any) -> None:
        if not in_backward():
            self._begin(Activity.WAITING)

    @torch.compiler.disable
    def _after_gather(self, *_: Any) -> None:
        if not in_backward():
            self._begin(Activity.WORKING)

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        for leaf in tree_leaves(output) if self._timeline.recording else ():
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._in_backward)

    def _in_backward(self, _: Tensor) -> None:
        self.seen_backward |= not self._run.capture.active
        self._begin(Activity.WAITING)

    @torch.compiler.disable
    def _waiting(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self._timeline.activity
        self._begin(Activity.WAITING)
        try:
            return collective(*args, **kwargs)
        finally:
            self._begin(before)

    def _begin(self, activity: Activity) -> None:
        if self._timeline.activity != Activity.PAUSED and not self._run.capture.active:
            self._timeline.begin(activity)
