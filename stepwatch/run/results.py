"""Takes a microbatch's outputs and loss, from the host and from `sw.record`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.trees import detached
from stepwatch.core.progress import Progress
from stepwatch.loss.call import scalar
from stepwatch.loss.ledger import loss_dtype
from stepwatch.loss.scaler import LossScaler
from stepwatch.run import active

_TOO_LATE = (
    "sw.record() came after on_microbatch_end. Call it before sw.gradients_ready(), clipping and "
    "the optimizer's step."
)
_TWICE = (
    "sw.record(outputs=...) was called twice for one item of the loader, and callbacks would see "
    "only the last. Join the outputs, or let the loader give the chunks."
)


@dataclass(eq=False)
class Results:
    """Gives the microbatch in progress what is known of it."""

    _progress: Progress
    _loss: LossScaler
    _outputs_are_read: bool
    _before_record: Callable[[], None]  # Is told of each call of `sw.record`.
    _notify: Callable[[str], None]  # Tells the callbacks of an event.

    def supply(
        self, outputs: Any = None, loss: Tensor | float | None = None, *, guess: bool = False
    ) -> None:
        """Take the host's outputs and undivided mean loss. `sw.record` overrides both."""
        if (microbatch := self._progress.microbatch) is None:
            return
        if outputs is not None and not (microbatch.ended and microbatch.outputs is not None):
            microbatch.outputs = detached(outputs)
        if loss is not None and microbatch.entry is None:
            if not isinstance(loss, Tensor):
                loss = torch.full((), loss, device=self._loss.window.device, dtype=torch.float64)
            microbatch.recorded_loss = scalar(loss.detach() if loss.requires_grad else loss)
            microbatch.dtype, microbatch.loss_is_guess = loss_dtype(loss), guess
            if microbatch.ended:  # The step function stepped its optimizer before it returned.
                self._loss.close_microbatch(microbatch)
                self._notify("late_loss")

    def supply_returned(self, result: Any) -> None:
        """Take the loss in what a step function returned: a scalar, alone or under "loss"."""
        named, microbatch = isinstance(result, Mapping), self._progress.microbatch
        loss = result.get("loss") if named else result
        if not (isinstance(loss, Tensor) and loss.is_floating_point()):
            return
        # With no name and no weighted_loss, one element may be the prediction for a batch of one.
        expected = named or bool(microbatch and microbatch.calls)
        if not loss.ndim or (expected and loss.numel() == 1):
            self.supply(loss=loss, guess=not named)

    def supply_differentiated(self, loss: Tensor) -> None:
        """Take the loss of a finished backward pass, unless the user has given another."""
        microbatch = self._progress.microbatch
        if not microbatch or microbatch.ended or not microbatch.backward or loss.numel() != 1:
            return
        if (earlier := microbatch.recorded_loss) is None:
            self.supply(loss=loss)
            microbatch.averaged = 1
        elif microbatch.averaged:
            microbatch.averaged += 1
            self.supply(loss=earlier + (scalar(loss.detach()) - earlier) / microbatch.averaged)

    def admit_record(self, *, repeats_outputs: bool) -> bool:
        """Return whether a call of `sw.record` belongs to a microbatch."""
        self._progress.tell("record")
        self._before_record()
        if (microbatch := self._progress.microbatch) is None:
            return False
        if microbatch.ended and not self._progress.all_stepped:
            raise RuntimeError(_TOO_LATE)
        if repeats_outputs and self._outputs_are_read:
            raise RuntimeError(_TWICE)
        microbatch.begun = True
        return True

    def collect_record(self) -> None:
        """Give the microbatch what `sw.record` has left for it."""
        outputs, loss = active.take_recorded()
        if outputs is None and loss is None:
            return
        microbatch = self._progress.microbatch
        if microbatch and microbatch.ended and outputs is not None and self._outputs_are_read:
            raise RuntimeError(_TOO_LATE)
        self.supply(outputs, loss)
