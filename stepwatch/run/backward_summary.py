"""`state.summarize_backward`: a rank's gradients, before they are added up or reduced."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from stepwatch.compat import distributed as compat
from stepwatch.compat.autograd import begins_accumulation
from stepwatch.compat.barrier import contained
from stepwatch.compat.ops import never_a_frame, not_compiled
from stepwatch.core.capture import Capture
from stepwatch.core.errors import CaptureError
from stepwatch.core.progress import Progress
from stepwatch.core.state import RunScoped
from stepwatch.distributed.gradient_source import fingerprint
from stepwatch.distributed.inventory import Inventory
from stepwatch.metrics.kernels import PEAKS, SUMS, Summarizer
from stepwatch.metrics.pieces import as_real

Rows = dict[Tensor, Tensor | None]  # By parameter. `None` is for one that cannot be had.

_IN_PARTS = (
    "{owner} leaves out step {step}: a parameter got one microbatch's gradient in several parts, "
    "and they cannot be added up without a copy. Call backward() once for each item of the loader, "
    "and checkpoint shared parameters with use_reentrant=False."
)


class BackwardSummary(RunScoped):
    """Reduces each gradient on its way into `.grad`, and keeps only a row of numbers.

    Attributes:
        active: Whether to read the backward passes that begin from now on.
        passes: How many passes of the training have ended since `reset`, read or not.
        edited: Whether the gradients were zeroed or changed between two of those.
    """

    def __init__(
        self,
        owner: str,
        column: str,
        progress: Progress,
        capture: Capture,
        inventory: Inventory,
        warn: Callable[..., None],
    ) -> None:
        self._owner, self._position, self._warn = owner, (SUMS + PEAKS).index(column), warn
        self._progress, self._capture, self._inventory = progress, capture, inventory
        self._sharded, self._in_grad = inventory.fsdp2_modules, inventory.in_grad
        if unsupported := self._unsupported():
            raise RuntimeError(
                f"{owner} does not support {unsupported}. It needs each rank's own gradient of "
                "the whole model, as on one process, or under DDP, FSDP2 or ZeRO up to stage 2."
            )
        self.active, self._summarize = False, Summarizer([column])
        self.reset()

    def reset(self) -> None:
        self.passes, self.edited = 0, False
        self._rows: Rows = {}
        self._left: tuple[Tensor, object] | None = None  # One gradient, as the last pass left it.

    def take(self) -> Tensor:
        """Return the column's value for the sum of the passes since the last call, or NaN."""
        rows, self._rows = list(self._rows.values()), {}
        known = [row.to(self._capture.device) for row in rows if row is not None]
        total = self._summarize.new_state(1, self._capture.device)
        if len(known) < len(rows):
            step = self._progress.steps + 1
            self._warn(_IN_PARTS.format(owner=self._owner, step=step), topic=f"{self._owner} parts")
        if not rows or len(known) < len(rows):
            return total[0, 0].fill_(math.nan)
        self._summarize.merge_into(total, torch.cat(known), (0,) * len(known))
        return total[0, self._position]

    @never_a_frame
    def run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps autograd's entry, where lazy, unfrozen and gathered parameters are all there."""
        if not begins_accumulation(kwargs):
            return original(*args, **kwargs)
        rows: Rows = {}
        hooks = self._begin(rows)
        try:
            result = original(*args, **kwargs)
        finally:
            for _, handle in hooks:
                handle.remove()
        self._keep(rows)
        return result

    @not_compiled
    def _keep(self, rows: Rows) -> None:
        if self._progress.phase == "train":  # Under `sw.watch`, that shows only in the pass.
            self.passes += 1
            self._rows |= rows if self.active else {}
            parameters = self._inventory.parameters if self._in_grad else ()
            reached = (p for p in parameters if p.grad is not None)
            self._left = next(((p, fingerprint(p)) for p in reached), None)

    @not_compiled
    def _begin(self, rows: Rows) -> list[tuple[Any, RemovableHandle]]:
        """Unlike a tensor's hooks, these come after the user's. A node lasts while it is held."""
        if self._capture.in_region or self._capture.active:
            raise CaptureError(
                f"{self._owner} does not support a CUDA graph of the backward pass, whose replays "
                "run no hooks. Leave it out of a run that captures its steps."
            )
        self.edited |= self._left is not None and fingerprint(self._left[0]) != self._left[1]
        nodes = {p: get_gradient_edge(p).node for p in self._leaves()} if self.active else {}
        read = contained(self._read)
        return [(node, node.register_prehook(partial(read, rows, p))) for p, node in nodes.items()]

    def _leaves(self) -> list[Tensor]:
        inventory = self._inventory
        gathered = dict(pair for each in self._sharded for pair in compat.fsdp2_gathered(each))
        held = [p for p in inventory.parameters if id(p) in inventory.optimized]
        leaves = (gathered.get(p, p) for p in held or inventory.parameters)
        return [p for p in leaves if p.requires_grad and not torch.nn.parameter.is_lazy(p)]

    @not_compiled
    @torch.no_grad()
    def _read(self, rows: Rows, leaf: Tensor, given: tuple[Tensor | None]) -> None:
        if (gradient := given[0]) is None:
            return
        if leaf in rows or leaf in self._rows:
            # In a step's first microbatch `.grad` is the earlier parts, unless ranks have met.
            unmixed = self._inventory.ranks.size == 1 or leaf not in self._rows
            lost = rows.get(leaf, self._rows.get(leaf)) is None or not self._in_grad
            if lost or leaf.grad is None or not unmixed or self._progress.microbatches > 1:
                rows[leaf] = None
                return
            gradient = gradient + leaf.grad if leaf.grad.is_sparse else leaf.grad + gradient
        rows[leaf] = self._summarize([as_real(gradient.detach())])

    def _unsupported(self) -> str | None:
        inventory, topology = self._inventory, self._inventory.topology
        size = inventory.ranks.size
        if not self._in_grad:
            hosts = "ZeRO stage 3, Megatron or another host that makes gradients in its own way"
            return None if inventory.source.follows_autograd else hosts
        if inventory.flattened:
            return "FSDP1 (FullyShardedDataParallel)"
        if topology.stage_size < size:
            return "pipeline parallelism"
        groups = [group for each in self._sharded for group in compat.fsdp2_groups(each)]
        managed = {p for each in self._sharded for _, _, p in compat.fsdp2_places(each)}
        others = [shard for shard in inventory.shards if shard.parameter not in managed]
        if (
            topology.copies > 1
            or any(group.mesh_info.mesh.size() < size for group in groups)
            or any(len(shard.copies) < size or not shard.simple for shard in others)
        ):
            return "tensor or expert parallelism"
        if size > 1 and not topology.is_declared:
            return "ranks that may not average their gradients (pass data_parallel_group=)"
        return None
