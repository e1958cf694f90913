"""Tells whether any optimizer step was applied, and not left out, dropped or skipped."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from stepwatch.callbacks.row_guard import step_is_dropped

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class Updates:
    """Counts this rank's updates on the device, where a graph's replays count too.

    Attributes:
        count: How many times an optimizer has applied gradients in this run.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.count = torch.zeros(1, dtype=torch.float64, device=run.device)
        self._with_gradients: list[Optimizer] = []
        self._hook = register_optimizer_step_post_hook(self._after_step)
        run.cleanup.callback(self.stop)

    def stop(self) -> None:
        self._hook.remove()

    def see_gradients(self) -> None:
        """Look before the step too, since an optimizer may clear the gradients that it used."""
        self._with_gradients = list(filter(_has_gradients, self._run.setup.optimizers))

    @torch._disable_dynamo
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer not in self._run.setup.optimizers or step_is_dropped(self._run):
            return
        if optimizer in self._with_gradients or _has_gradients(optimizer):
            # A scaler calls a fused optimizer even on an overflow, and leaves it this flag.
            overflow: Tensor | None = getattr(optimizer, "found_inf", None)
            self.count.add_(
                1 if overflow is None else torch.as_tensor(overflow == 0).to(self.count)
            )


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
