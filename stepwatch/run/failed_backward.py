"""Backward passes that raise, and leave a part of their gradients behind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepwatch.compat.ops import compiled_only_inline
from stepwatch.core.capture import Capture
from stepwatch.core.progress import Progress
from stepwatch.distributed.gradient_source import stored_values
from stepwatch.distributed.inventory import Inventory
from stepwatch.run import active

# Without the error's own text, which handlers search for "out of memory".
_UNUSABLE = (
    "A backward pass of step {step} raised {error}, and may have added only a part of its "
    "gradients, so the gradients are unusable. Call zero_grad() where you catch the error. The "
    "step is then that of the microbatches that follow."
)


@dataclass(eq=False)
class FailedBackward:
    """Starts the step again when a pass raises, and lets it go on only from zeroed gradients."""

    _progress: Progress
    _capture: Capture
    _inventory: Inventory
    _restart_step: Callable[[], None]
    _error: str | None = None  # Only its name: the error would keep the pass's memory alive.

    @compiled_only_inline
    def require_zeroed(self) -> None:
        """Call it before anything adds to the gradients, or uses them."""
        if self._error is not None and self._progress.phase == "train":
            if not gradients_are_zero(self._inventory):
                step = self._progress.steps + 1
                raise RuntimeError(_UNUSABLE.format(step=step, error=self._error))
            self._error = None

    @compiled_only_inline
    def forfeit(self, error: str, roots: Sequence[Any]) -> None:
        progress = self._progress
        if not any(getattr(root, "requires_grad", True) for root in roots):
            return  # It never began.
        if progress.phase != "train" or not progress.microbatches or self._capture.active:
            return
        if not progress.ready:
            self._error = error
            self._restart_step()
        elif progress.all_stepped:  # It would have begun another step within the item.
            active.take_recorded()


def gradients_are_zero(inventory: Inventory) -> bool:
    """Whether the optimizers have nothing to apply. It may read from the device."""
    held = (p for p in inventory.parameters if id(p) in inventory.optimized)
    gradients = map(inventory.gradient_of, held)
    return not any(stored_values(each).any() for each in gradients if each is not None)
