"""What the built-in callbacks need of a run beyond the public hooks."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepwatch.core.callback import Callback, Row
from stepwatch.metrics.grouped import Cell

if TYPE_CHECKING:
    from stepwatch.core.progress import Pass
    from stepwatch.run.run import Run

Cells = dict[Hashable, Cell]


class BuiltIn(Callback):
    """A callback with private hooks, which leaves the public ones free for a user's subclass.

    Private hooks ignore the schedule, and run in an order that does not depend on the user's list.
    A `GuardError` from one must be raised by all ranks at once.
    """

    _run: "Run"
    _needs_gradients = False

    def _identity(self) -> str:
        """Tell this callback apart from the others of its run."""
        return type(self).__name__

    def _settings(self) -> str:
        """Describe whatever all ranks must agree on."""
        return str(self._schedule)

    def _claims(self) -> Iterable[str]:
        """Return the keys that are known to be this callback's before the run starts."""
        return ()

    def _not_capturable(self) -> str | None:
        """Say why a graph cannot hold this callback's part of a step, and what to use instead."""
        return None

    def _start(self) -> None:
        """Forget any earlier run, and attach to `self._run`, whose `cleanup` undoes that."""

    def _on_prelude(self, place: str) -> None:
        """Progress ahead of the run. A callback with this hook is also started for a `Prelude`."""

    def _on_evaluation_due(self, length: int) -> None:
        """The host will evaluate after the coming microbatch, of an epoch of this `length`."""

    def _on_evaluation_setup(self) -> None:
        """The host has left off training, and opens its evaluation loaders ahead of their pass."""

    def _on_pass_start(self, current: "Pass") -> None:
        """Like `on_epoch_start`, but also for an epoch that is resumed in its middle."""

    def _on_fetch(self) -> None:
        """The host asks the loader for a batch. An adapter that cannot tell leaves it out."""

    def _on_microbatch_start(self, current: "Pass") -> None:
        """After the loader gave a batch, and before the forward pass."""

    def _on_loss(self, entry: Tensor) -> None:
        """Once a microbatch that has a loss. See `stepwatch.loss.entry` for the fields."""

    def _on_discard(self, discarded: Tensor) -> None:
        """Before a backward pass: whether the step's gradients so far were zeroed with no step."""

    def _on_gradients(self) -> None:
        """Before any `on_gradients_ready`."""

    def _before_optimizer(self) -> None:
        """After every `on_gradients_ready`."""

    def _on_item_end(self) -> None:
        """The host is done with the loader's item, and has stepped if it was going to."""

    def _on_checkpoint(self) -> None:
        """The host is about to write a checkpoint. It may say so twice."""

    def _before_report(self) -> None:
        """The last moment to fill in posted cells, and the only one to wait for the device."""

    def _on_failure(self, error: BaseException) -> None:
        """Before a failed run is wound down. It must not raise."""

    def _on_pass_end(self, current: "Pass") -> None:
        """Before any `on_epoch_end`."""

    def _post_step(self) -> Cells:
        """Hand over float64 cells for the row of the step that ends. They must not change later."""
        return {}

    def _post_pass(self, current: "Pass") -> Cells:
        """The same for the row of a pass."""
        return {}

    def _finish(self, cells: Cells, step: int) -> Row:
        """At a report, make values of the cells of one row, merged over ranks and on the CPU."""
        return {}

    def _annotate(self, rows: list[Row]) -> None:
        """Add to finished rows before anyone else sees them."""

    def _on_rows(self, rows: list[Row]) -> None:
        """After the rows have reached the sinks."""

    def _on_run_end(self) -> None:
        """After the last report of a run that did not fail."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_run"}
