"""What a host needs of a run when it has to infer its events."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.compat.distributed import joinable
from stepwatch.integrations.host import Host
from stepwatch.loss import weighted
from stepwatch.run import active, lifecycle
from stepwatch.taps.delivery import deliveries


class WatchingHost(Host):
    """Has calls for what a trainer would know by itself."""

    _infers_passes = True
    _exit_patience = 20.0  # Seconds for the other ranks, one of which may be saving the model.

    @property
    def listening(self) -> bool:
        """False inside a hook too: what a callback does with the model is not the script's work."""
        return self._run is not None and self.running and self._run.dispatcher.running is None

    def bring_forward(self) -> None:
        """Have `weighted_loss`, `record` and their kin speak to this run, of several."""
        if active.runs[-1] is not (run := self._running()) and active.runs[-1].setup.inferred:
            _move_to_end(active.runs, run)
            _move_to_end(weighted.scalers, run.loss)
            _move_to_end(deliveries, run.delivery)

    def begin_epoch(self, loader: object) -> None:
        """A checkpoint after an epoch's last step was taken before its end could be seen."""
        run = self._running()
        if run.ranks.size > 1 and joinable(run.setup.model) is not None:
            raise RuntimeError(
                "Under DDP's join() the ranks' steps differ. LoopAdapter follows it."
            )
        if run.resumed.epoch and run.resumed.epoch["complete"]:
            run.end_resumed_epoch()
        self.begin_pass("train", loader)

    def failing(self) -> AbstractContextManager[None]:
        """End the run if the block raises."""
        return lifecycle.failing(self._running())

    def drop_microbatch(self) -> None:
        """As `cancel_microbatch`, even if the batch has had a forward pass."""
        self._running().cancel_microbatch(used_too=True)

    def supply_differentiated(self, loss: Tensor, seed: Tensor) -> None:
        """Give the microbatch a scalar that its backward pass began from."""
        self._running().loss.see_differentiated(loss, seed)

    def before_backward(self, roots: Sequence[object]) -> None:
        """Forget the step's losses, if their gradients are gone."""
        run = self._running()
        if run.progress.last_backward == -1:  # Lazy modules had no parameters to hook until now.
            run.tracker.hook_optimizers()
        if run.inventory.flattened:  # With `use_orig_params`, no hook of a parameter is called.
            for root in roots:
                if isinstance(root, Tensor) and root.grad_fn is not None:
                    root.register_hook(lambda _: run.tracker.passes.hear())
        if run.tracker.were_zeroed():
            run.on_discard(torch.ones((), dtype=torch.bool, device=run.device))

    def take_in(self, optimizers: Sequence[Optimizer]) -> None:
        """Follow more optimizers, and the modules that the model has gained. It takes all ranks."""
        run = self._running()
        run.tracker.follow(optimizers)
        run.inventory.survey()
        run.tracker.hook_optimizers()  # Again, for the modules' other parameters.


def _move_to_end(items: list[Any], item: object) -> None:
    items.sort(key=lambda each: each is item)
