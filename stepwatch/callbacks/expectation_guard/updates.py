"""Tells whether any optimizer step was applied, and not left out, dropped or skipped."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from stepwatch.compat.barrier import remove_step_hook
from stepwatch.compat.ops import not_compiled
from stepwatch.core.state import RunScoped, State
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.shard import Shard
from stepwatch.distributed.stand_in import has_overflowed
from stepwatch.metrics import NamedSums, StepAccumulator


class Updates(StepAccumulator, RunScoped):
    """Counts this rank's updates on the device, where a graph's replays count too.

    Attributes:
        count: How many times an optimizer has applied gradients.
        reached: The parameters that have had their first gradient on this rank.
    """

    count: Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        self.add_state("count", torch.zeros((), dtype=torch.float64, device=state.device), "sum")
        self.reached = NamedSums()
        self._state = state
        self._shards: list[Shard] = []
        self._unreached: list[Shard] = []
        self._with_gradients: list[Optimizer] = []
        self._stopped = False
        hook = register_optimizer_step_post_hook(self._after_step)
        state.cleanup.callback(remove_step_hook, hook)

    def update(self, applied: Tensor | int) -> None:
        self.count.add_(applied)

    def compute(self) -> tuple[bool, list[str]]:
        return bool(self.count), list(self.reached.compute())

    def stop(self) -> None:
        """The hook stays, since a step may end while the optimizer goes through its hooks."""
        self._stopped = True

    def see_optimizers(self) -> None:
        """Look before the step too, since an optimizer may clear the gradients that it used."""
        self._with_gradients = list(filter(self._has_gradients, self._state.updating))

    def see_parameters(self) -> None:
        inventory = self._state.inventory
        if self._shards is not inventory.shards:
            self._shards = self._unreached = inventory.shards
        own = filter(inventory.trained, self._unreached)
        new = {s.name: 1 for s in own if inventory.gradient_of(s.parameter) is not None}
        self._unreached = [shard for shard in self._unreached if shard.name not in new]
        self.reached.update(new)

    @not_compiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._stopped or optimizer not in self._state.optimizers or self._state.progress.dropped:
            return
        if has_overflowed(optimizer):
            return
        if optimizer in self._with_gradients or self._has_gradients(optimizer):
            # A scaler calls a fused optimizer even on an overflow, and leaves it this flag.
            overflow: Tensor | None = getattr(optimizer, "found_inf", None)
            if overflow is None:
                overflow = self._state.progress.skip_flag
            self.update(1 if overflow is None else torch.as_tensor(overflow == 0).to(self.count))

    def _has_gradients(self, optimizer: Optimizer) -> bool:
        return any(self._state.inventory.gradient_of(p) is not None for p in held_by(optimizer))
