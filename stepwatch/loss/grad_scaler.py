"""Unscaled gradients for callbacks, whichever way the training uses its `GradScaler`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from stepwatch.compat.autograd import version_of
from stepwatch.compat.modules import (
    scale_of,
    scales_by_powers_of_two,
    skips_overflow_on_device,
    states_by_optimizer,
    unwrap_optimizer,
)
from stepwatch.compat.patches import before_method, wrap_method
from stepwatch.distributed.gradient_source import stored_values
from stepwatch.distributed.holdings import held_by

Listener = Callable[[Any], None]
Stages = tuple[dict[int, dict[str, Any]], list[Optimizer]]


class Scaler:
    """Unscales early, and makes the training's own later `unscale_` harmless.

    Attributes:
        current: The scaler that was given, or else the one last found at work on the run.
        given: Whether the host or the user has named it.
        unclipped: By clipped parameter, its gradient or an earlier copy, which is unscaled with it.
    """

    def __init__(self, scaler: GradScaler | None, optimizers: Sequence[Optimizer]) -> None:
        self.current = scaler if scaler is not None and scaler.is_enabled() else None
        self.given = self.enabled
        self.unclipped: dict[Tensor, Tensor] = {}
        self._optimizers = optimizers
        self._followed: list[GradScaler] = []
        self._stepped_by: dict[Optimizer, GradScaler | None] = {}
        self._stepping: Optimizer | None = None
        self._unscaled_by_us: list[Optimizer] = []
        # Those of them whose gradients the training still takes for scaled. Where unscaling
        # rounds, each has the values that its gradients had, which hold for one version of them.
        self._scaled: dict[Optimizer, dict[Tensor, Tensor]] = {}
        self._versions: dict[Tensor, int] = {}

    @property
    def enabled(self) -> bool:
        return self.current is not None

    @property
    def is_stepping(self) -> bool:
        return self._stepping is not None

    @property
    def scale(self) -> Tensor | None:
        return None if self.current is None else scale_of(self.current)

    @property
    def _states(self) -> dict[int, Any]:
        return {} if self.current is None else states_by_optimizer(self.current)

    def attach(
        self,
        cleanup: ExitStack,
        around_unscale: Listener,
        before_step: Listener,
        after_step: Listener,
        before_update: Callable[[], None],
    ) -> None:
        """Listen to the scaler's steps too, since it skips the optimizer's on an overflow."""
        self._cleanup, self._around_unscale = cleanup, around_unscale
        self._before_step, self._after_step = before_step, after_step
        self._before_update = before_update
        cleanup.callback(self.rescale)  # A shield may end the run in the middle of a step.
        if self.current is not None:
            self.follow(self.current)

    def follow(self, scaler: GradScaler) -> bool:
        """Take this for the run's scaler, and return whether it is new."""
        self.current = scaler
        if new := not self.follows(scaler):
            self._followed.append(scaler)
            wrap_method(self._cleanup, scaler, "unscale_", partial(self._unscale, scaler))
            wrap_method(self._cleanup, scaler, "step", partial(self._step, scaler))
            before_method(self._cleanup, scaler, "update", self._before_update)
        return new

    def follows(self, scaler: GradScaler) -> bool:
        return scaler in self._followed

    def see_step(self, optimizer: Optimizer) -> None:
        """An optimizer that steps with no help from a scaler that we found is not that one's."""
        if not self.given and self._stepping is None and self.is_scaled(optimizer):
            self._stepped_by[optimizer] = None

    def unscale(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            self._unscale_early(optimizer)

    def hand_over(self, optimizer: Optimizer) -> None:
        """Let a fused optimizer divide by the scale itself, which rounds otherwise than we did."""
        fused = optimizer is self._stepping and vars(optimizer).get("grad_scale", 1) is None
        if fused and self._scaled.get(optimizer) and self._restore_scaled(optimizer):
            vars(optimizer)["grad_scale"] = self.scale
            del self._scaled[optimizer]

    def rescale(self) -> None:
        """Take back our unscaling, for training code that expects scaled gradients."""
        for optimizer in [each for each in self._scaled if each is not self._stepping]:
            if self._restore_scaled(optimizer):
                self._forget(optimizer)

    def withdraw(self, optimizers: Sequence[Optimizer]) -> None:
        """Take back our unscaling for optimizers that did not step after all."""
        for optimizer in [each for each in optimizers if each in self._scaled]:
            self._restore_scaled(optimizer)
            self._forget(optimizer)

    def see_correction(self, *, changed: bool) -> None:
        """Hear that the loss's correction is done, which may have multiplied by 1."""
        if changed:
            self._scaled = {optimizer: {} for optimizer in self._scaled}
        self._versions = {g: version_of(g) for kept in self._scaled.values() for g in kept}

    def end_step(self) -> None:
        """Forget our `unscale_` if the training dropped the step without telling the scaler."""
        for optimizer in list(self._unscaled_by_us):
            self._forget(optimizer)
        self._versions = {}

    def stages(self) -> Stages:
        """Return how far the scaler is with each optimizer, which a replay would not tell it."""
        return {key: dict(state) for key, state in self._states.items()}, list(self._unscaled_by_us)

    def restore(self, stages: Stages) -> None:
        if self.current is not None:
            states, unscaled_by_us = stages
            self._states.clear()
            self._states.update({k: dict(s) for k, s in states.items()})
            self._unscaled_by_us, self._scaled = list(unscaled_by_us), {}

    def _unscale(
        self, scaler: GradScaler, original: Callable[..., None], optimizer: Optimizer
    ) -> None:
        if (inner := self._claim(scaler, optimizer)) is None:
            original(optimizer)
        elif inner in self._unscaled_by_us:
            self._scaled.pop(inner, None)
        else:
            self._around_unscale(lambda: original(optimizer))
            copies = [
                self.unclipped[p]
                for p in held_by(inner)
                if self.unclipped.get(p, p.grad) is not p.grad
            ]
            if copies and (scale := scale_of(scaler)) is not None:
                _multiply(copies, scale.reciprocal())

    def _step(
        self,
        scaler: GradScaler,
        original: Callable[..., Any],
        optimizer: Optimizer,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if (inner := self._claim(scaler, optimizer)) is None:
            return original(optimizer, *args, **kwargs)
        self._stepping = inner
        try:
            self._before_step(inner)
            if skips_overflow_on_device(inner):  # Anew after `rescale`, for `before_applying`.
                self._unscale_early(inner)
            self._claim(scaler, optimizer)
            result = original(optimizer, *args, **kwargs)
        finally:
            self._stepping = None
        self._scaled.pop(inner, None)
        self._after_step(inner)
        return result

    def _claim(self, scaler: GradScaler, optimizer: Optimizer) -> Optimizer | None:
        """Return the run's optimizer behind this one, if there is any, which is the scaler's."""
        if (inner := unwrap_optimizer(optimizer)) not in self._optimizers:
            return None
        self.current = self._stepped_by[inner] = scaler
        # A scaler knows optimizers by id, and must not take a host's proxy for another one.
        self._states[id(optimizer)] = self._states[id(inner)]
        return inner

    def _scaler_of(self, optimizer: Optimizer) -> GradScaler | None:
        return self._stepped_by.get(optimizer, self.current)

    def is_scaled(self, optimizer: Optimizer) -> bool:
        if (scaler := self._scaler_of(optimizer)) is None or scale_of(scaler) is None:
            return False
        state = states_by_optimizer(scaler).get(id(optimizer))
        return state is None or state["stage"] is OptState.READY

    def _unscale_early(self, optimizer: Optimizer) -> None:
        if not self.is_scaled(optimizer) or (scaler := self._scaler_of(optimizer)) is None:
            return
        rounded = [] if scales_by_powers_of_two(scaler) else _gradients(optimizer)
        before = {gradient: gradient.clone() for gradient in rounded}
        current, stepped_by = self.current, dict(self._stepped_by)
        scaler.unscale_(optimizer)
        self.current, self._stepped_by = current, stepped_by  # Our own call proves nothing.
        self._unscaled_by_us.append(optimizer)
        self._scaled[optimizer] = before
        self._versions |= {gradient: version_of(gradient) for gradient in before}

    def _restore_scaled(self, optimizer: Optimizer) -> bool:
        gradients, scaler = _gradients(optimizer), self._scaler_of(optimizer)
        if not gradients or scaler is None or (scale := scale_of(scaler)) is None:
            return False  # After a skip the scaler needs what `unscale_` found.
        kept, changed = self._scaled[optimizer], []
        for gradient in gradients:
            if gradient in kept and self._versions.pop(gradient, None) == version_of(gradient):
                stored_values(gradient).copy_(stored_values(kept[gradient]))
            else:
                changed.append(gradient)
        _multiply(changed, scale)
        return True

    def _forget(self, optimizer: Optimizer) -> None:
        self._unscaled_by_us.remove(optimizer)
        self._scaled.pop(optimizer, None)
        if (scaler := self._scaler_of(optimizer)) is not None:
            states = states_by_optimizer(scaler)
            if states[id(optimizer)]["stage"] is OptState.UNSCALED:
                del states[id(optimizer)]


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p.grad for p in held_by(optimizer) if p.grad is not None]


def _multiply(gradients: list[Tensor], factor: Tensor) -> None:
    for values in map(stored_values, gradients):
        torch.atleast_1d(values).mul_(factor.to(values.device).view(1))
