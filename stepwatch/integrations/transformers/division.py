"""Who divides a microbatch's loss by the number of microbatches: the Trainer, or a subclass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from stepwatch.compat.autograd import nodes_behind
from stepwatch.compat.patches import wrap_method
from stepwatch.core.state import State
from stepwatch.integrations.transformers.watched import Window

_ADDED_TERM = (
    "Your training_step adds a term to the loss after compute_loss. Unless that term is 0, its "
    "gradient has a wrong weight, and train/loss leaves it out. Add it in compute_loss."
)


class Division:
    """Follows the division by the window, in `compute_loss` and in `training_step`."""

    def __init__(self, trainer: Any, state: State, *, own_step: bool) -> None:
        self._trainer, self._state = trainer, state
        self._awaited: Any = None  # The node of the weighed loss, until its backward pass.
        if own_step:
            wrap_method(state.cleanup, trainer.accelerator, "backward", self._backward)

    def left_to_trainer(self, *, counted: bool) -> bool:
        """Mirror `Trainer.training_step`. Should the two disagree, the run's audit raises."""
        trainer = self._trainer
        # An older Trainer ignores the attribute, even if a subclass sets it.
        if hasattr(Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
            return not trainer.loss_is_scaled_for_ga
        by_count = trainer.model_accepts_loss_kwargs and counted
        return not by_count and trainer.compute_loss_func is None

    def left_to_subclass(self, *, counted: bool) -> bool:
        """Whether there are microbatches to divide by, and the Trainer does not."""
        accumulates = self._trainer.args.gradient_accumulation_steps > 1
        return accumulates and not self.left_to_trainer(counted=counted)

    @property
    def declared(self) -> bool:
        """Whether the subclass says that its loss is divided, however it does that."""
        trainer = self._trainer
        if (scaled := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
            return bool(scaled)
        # Before that attribute, a placeholder here was the way to turn the Trainer's division off.
        return trainer.compute_loss_func is not None and not callable(trainer.compute_loss_func)

    @contextmanager
    def marking_windows(self) -> Iterator[None]:
        """Make the real window and the configured one a `Window` each, for one `compute_loss`."""
        places = [
            (vars(self._trainer), "current_gradient_accumulation_steps"),
            (vars(self._trainer.args), "gradient_accumulation_steps"),
        ]
        places = [(owner, name) for owner, name in places if name in owner]
        for owner, name in places:
            owner[name] = Window(owner[name])
        try:
            yield
        finally:
            for owner, name in places:  # The subclass may have set another number meanwhile.
                owner[name] = int(owner[name])

    def window_between(self, divided: Tensor, whole: Tensor) -> Tensor:
        """Return the real or the configured window if that is their ratio, and else 1."""
        trainer, factor = self._trainer, torch.ones_like(divided)
        configured = trainer.args.gradient_accumulation_steps
        for window in {configured, getattr(trainer, "current_gradient_accumulation_steps", 1)}:
            ratio = whole.to(divided) / (divided * window)
            factor = torch.where(
                (ratio - 1).abs() <= 4 * torch.finfo(ratio.dtype).eps, window, factor
            )
        return factor

    def undo_in_backward(self, loss: Tensor) -> None:
        """Cancel a later division of this loss by the window. Other factors are left to the audit.

        The gradient tells, since a subclass's `training_step` can divide in any way, or not at all.
        """
        trainer, seed = self._trainer, torch.ones_like(loss)
        if trainer.accelerator.scaler is not None:
            seed = trainer.accelerator.scaler.scale(seed)
        elif (scale := self._state.inventory.source.loss_scale()) is not None:
            seed = seed * scale
        real = trainer.current_gradient_accumulation_steps
        windows = {real, trainer.args.gradient_accumulation_steps} - {1}
        loss.register_hook(partial(_undivided, seed, windows))
        self._awaited = loss.grad_fn

    def _backward(self, backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        awaited, self._awaited = self._awaited, None
        if awaited is not None and _is_one_of_several_terms(awaited, loss.grad_fn):
            self._state.warn_once(_ADDED_TERM)
        backward(loss, **options)


def _is_one_of_several_terms(term: Any, node: Any) -> bool:
    while node is not None and node is not term:
        earlier = [each for each, _ in node.next_functions if each is not None]
        if len(earlier) != 1:
            return term in nodes_behind(node)
        (node,) = earlier
    return False


def _undivided(seed: Tensor, windows: set[int], gradient: Tensor) -> Tensor:
    for window in windows:
        gradient = torch.where(torch.isclose(gradient * window, seed), seed, gradient)
    return gradient
