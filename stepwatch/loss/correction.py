"""Makes an update's gradient that of the joined batch, once its whole weight is known."""

from dataclasses import dataclass

from torch.optim import Optimizer

from stepwatch.core.capture import Capture
from stepwatch.core.errors import WarnOnce
from stepwatch.core.progress import DIVISOR, Progress
from stepwatch.distributed.gradient_pass import GradientPass
from stepwatch.distributed.inventory import Inventory
from stepwatch.loss import misuse
from stepwatch.loss.scaler import LossScaler


@dataclass(eq=False)
class Corrector:
    """Multiplies gradients by `reference / weight`, and leaves that factor in `loss.correction`."""

    _progress: Progress
    _capture: Capture
    _inventory: Inventory
    _loss: LossScaler
    _pass: GradientPass
    _warn: WarnOnce
    _inferred: bool  # If so, plain losses must take no collective in the job's own group.

    def __post_init__(self) -> None:
        self._size = self._inventory.ranks.size
        self._divisor = self._loss.window[DIVISOR]

    def correct(self, *, had_gradients: bool) -> None:
        """Give the gradients their final scale, with one scalar collective and one pass."""
        loss = self._loss
        if loss.scaling is None:
            is_split = self._progress.microbatches > 1 or self._inventory.topology.data_size > 1
            if loss.weighted and is_split and not loss.logged:
                self._warn(misuse.NO_MICROBATCH_LOSS)
            return
        if loss.kinds:  # Only one step looks for injected losses, which takes a walk of the graph.
            loss.outside_terms.on_injection = None
        alone = self._size == 1 or (self._inferred and not loss.reference.seeded)
        if not loss.weighted and alone and not (loss.by_share and loss.reference.seeded):
            return
        if loss.by_share:
            self._correct_shares()
        else:
            self._correct_all(had_gradients=had_gradients)

    def undo(self, idle: list[Optimizer]) -> None:
        """Let optimizers that did not step after all go on accumulating."""
        loss = self._loss
        if loss.correction is not None:
            loss.reference.go_back()
            loss.shares.undo(idle, self._progress.updating, loss.correction)

    def _correct_all(self, *, had_gradients: bool) -> None:
        loss, inventory, topology = self._loss, self._inventory, self._inventory.topology
        total = self._divisor
        if loss.shares.are_apart(self._progress.updating):
            self._warn(misuse.JOINED_WEIGHTS)
        if self._size > 1:
            # A rank with no loss of its own, such as an early pipeline stage, takes part too.
            total = total * loss.weighted
            inventory.ranks.all_reduce_in_step(total)
        if "plain" in loss.kinds and not loss.weighted:
            return
        if len(self._progress.updating) > 1 and not self._capture.armed:
            loss.reference.keep()
        loss.ledger.settle(total, topology.gradient_divisor * topology.copies, topology.stage_size)
        loss.correction = loss.ledger.factor
        # A stage with no loss has the same reference as the last, and has to save it too.
        loss.reference.seeded |= not loss.weighted and topology.stage_size < self._size
        if had_gradients and loss.ledger.is_factor_one():
            return
        # Gradients that were there and are gone have been dropped on purpose.
        any_now = self._pass.multiply(loss.correction)
        if any_now is False and not had_gradients and loss.weighted and self._size == 1:
            raise RuntimeError(misuse.NO_GRADIENTS)

    def _correct_shares(self) -> None:
        """The reference stays as it is, since others' gradients may be waiting in its units."""
        loss = self._loss
        loss.reference.keep()
        entries = {each: loss.entry_of(each) for each in self._progress.updating}
        loss.correction = loss.shares.correct(entries, loss.reference.value)
        if any(entry is not None for entry in entries.values()):
            loss.kinds |= {"weighted"}
