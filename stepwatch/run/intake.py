"""Takes a microbatch's outputs and loss, from the host and from `sw.record`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepwatch.compat.trees import detached
from stepwatch.core.progress import Microbatch
from stepwatch.loss.call import loss_dtype
from stepwatch.loss.scaler import scalar_loss
from stepwatch.run import active

if TYPE_CHECKING:
    from stepwatch.run.run import Run

_TOO_LATE = (
    "sw.record() came after on_microbatch_end. Call it before sw.gradients_ready() and the "
    "optimizer's step."
)
_TWICE = (
    "sw.record(outputs=...) was called twice for one item of the loader, and callbacks would see "
    "only the last. Join the outputs, or let the loader give the chunks."
)


class Intake:
    def __init__(self, run: "Run") -> None:
        self._run = run

    def supply(
        self, outputs: Any = None, loss: Tensor | float | None = None, *, guess: bool = False
    ) -> None:
        """Take the host's outputs and undivided mean loss. `sw.record` overrides both."""
        if (microbatch := self._run.microbatch) is None:
            return
        if outputs is not None and not (microbatch.ended and microbatch.outputs is not None):
            microbatch.outputs = detached(outputs)
        if loss is not None and microbatch.entry is None:
            if not isinstance(loss, Tensor):
                loss = torch.full((), loss, device=self._run.device, dtype=torch.float64)
            microbatch.recorded_loss = scalar_loss(loss.detach() if loss.requires_grad else loss)
            microbatch.dtype, microbatch.loss_is_guess = loss_dtype(loss), guess
            if microbatch.ended:  # The step function stepped its optimizer before it returned.
                self.count_loss(microbatch)

    def admit_record(self, *, repeats_outputs: bool) -> bool:
        """Return whether a call of `sw.record` belongs to a microbatch."""
        run = self._run
        run.end_abandoned(training_too=False)
        if (microbatch := run.microbatch) is None:
            return False
        if microbatch.ended and not (run.ready and run.gradients.all_stepped):
            raise RuntimeError(_TOO_LATE)
        if repeats_outputs and self._outputs_are_read:
            raise RuntimeError(_TWICE)
        microbatch.begun = True
        return True

    def collect_record(self) -> None:
        """Give the microbatch what `sw.record` has left for it."""
        outputs, loss = active.take_recorded()
        microbatch = self._run.microbatch
        if microbatch and microbatch.ended and outputs is not None and self._outputs_are_read:
            raise RuntimeError(_TOO_LATE)
        if outputs is not None or loss is not None:
            self.supply(outputs, loss)

    def count_loss(self, microbatch: Microbatch) -> None:
        self._run.loss.close_microbatch(microbatch)
        if microbatch.entry is not None:
            self._run.dispatcher.private("_on_loss", microbatch.entry)

    @property
    def _outputs_are_read(self) -> bool:
        return bool(self._run.dispatcher.listeners("on_microbatch_end"))
