"""The number that a microbatch's weight is divided by, until the step's whole weight is known."""

import math

import torch
from torch import Tensor

from stepwatch.compat.distributed import may_narrow_to_fp16
from stepwatch.distributed.inventory import Inventory

_WITHOUT_WEIGHT = 256.0


class Reference:
    """A power of two near a rank's weight in recent steps.

    It keeps fp16 gradients in range, and changes no bit of wider ones.

    Attributes:
        seeded: Whether it has been guessed or restored.
    """

    def __init__(self, inventory: Inventory, value: Tensor) -> None:
        self._inventory, self.value = inventory, value
        # Only a pipeline's last stage sees a weight, and all must begin alike.
        self._staged = inventory.topology.stage_size < inventory.ranks.size
        if self._staged:
            value.fill_(_WITHOUT_WEIGHT)
        self.seeded = self._saw_fp16 = False
        self._kept: Tensor | None = None

    def see_forward(self, device: torch.device) -> None:
        """Autocast is off again by the backward pass."""
        if not self.seeded and torch.is_autocast_enabled(device.type):
            self._saw_fp16 |= torch.get_autocast_dtype(device.type) == torch.float16

    def seed(self, weight: Tensor, *, scaled: bool) -> None:
        """Guess the first step's. `scaled` says that the loss has a scale, as under fp16."""
        self.seeded, ranks = True, self._inventory.ranks
        if self._staged or not (self._saw_fp16 or scaled or self._model_may_use_fp16()):
            return
        if ranks.size > 1:
            weight = weight.to(self.value.device) / ranks.size
            ranks.all_reduce_in_step(weight)
        usable = (weight > 0) & (weight < math.inf)
        self.value.copy_(torch.where(usable, 4 * weight.log2().round().exp2(), _WITHOUT_WEIGHT))

    def keep(self) -> None:
        self._kept = self.value.clone()

    def go_back(self) -> None:
        """Return to the value at `keep`, once."""
        kept, self._kept = self._kept, None
        if kept is not None:
            self.value.copy_(kept)

    def saved(self) -> float | None:
        return self.value.item() if self.seeded else None

    def restore(self, saved: float | None) -> None:
        if saved is not None:
            self.value.fill_(saved)
            self.seeded = True

    def _model_may_use_fp16(self) -> bool:
        in_parameters = any(p.dtype == torch.float16 for p in self._inventory.parameters)
        modules = (m for entry in self._inventory.modules for m in entry.with_wrappers)
        return in_parameters or any(map(may_narrow_to_fp16, modules))
