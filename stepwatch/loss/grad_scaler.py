"""Unscaled gradients for callbacks, whichever way the training uses its `GradScaler`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from stepwatch.compat.modules import scale_of, states_by_optimizer, unwrap_optimizer
from stepwatch.compat.patches import wrap_method

Listener = Callable[[Any], None]
Stages = tuple[dict[int, dict[str, Any]], list[Optimizer]]


class Scaler:
    """Unscales early, and makes the training's own later `unscale_` harmless."""

    def __init__(self, scaler: GradScaler | None, optimizers: Sequence[Optimizer]) -> None:
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._optimizers = optimizers
        self._unscaled_by_us: list[Optimizer] = []

    @property
    def enabled(self) -> bool:
        return self._scaler is not None

    @property
    def scale(self) -> Tensor | None:
        return None if self._scaler is None else scale_of(self._scaler)

    @property
    def _states(self) -> dict[int, Any]:
        return {} if self._scaler is None else states_by_optimizer(self._scaler)

    def attach(
        self,
        cleanup: ExitStack,
        around_unscale: Listener,
        before_step: Listener,
        after_step: Listener,
    ) -> None:
        """Listen to the scaler's steps too, since it skips the optimizer's on an overflow."""

        def unscale(original: Callable[..., None], optimizer: Optimizer) -> None:
            self._share_state(optimizer)
            if unwrap_optimizer(optimizer) not in self._unscaled_by_us:
                around_unscale(lambda: original(optimizer))

        def step(original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
            inner = unwrap_optimizer(optimizer)
            if inner not in self._optimizers:
                return original(optimizer, *args, **kw)
            before_step(inner)
            self._share_state(optimizer)
            result = original(optimizer, *args, **kw)
            after_step(inner)
            return result

        if self._scaler is not None:
            wrap_method(cleanup, self._scaler, "unscale_", unscale)
            wrap_method(cleanup, self._scaler, "step", step)

    def unscale(self) -> None:
        if self._scaler is None or self.scale is None:
            return
        for optimizer in self._optimizers:
            if self._states[id(optimizer)]["stage"] is OptState.READY:
                self._scaler.unscale_(optimizer)
                self._unscaled_by_us.append(optimizer)

    def end_step(self) -> None:
        """Forget our `unscale_` if the training dropped the step without telling the scaler."""
        for optimizer in self._unscaled_by_us:
            if self._states[id(optimizer)]["stage"] is OptState.UNSCALED:
                del self._states[id(optimizer)]
        self._unscaled_by_us = []

    def stages(self) -> Stages:
        """Return how far the scaler is with each optimizer, which a replay would not tell it."""
        return {key: dict(state) for key, state in self._states.items()}, list(self._unscaled_by_us)

    def restore(self, stages: Stages) -> None:
        if self._scaler is not None:
            states, unscaled_by_us = stages
            self._states.clear()
            self._states.update({k: dict(s) for k, s in states.items()})
            self._unscaled_by_us = list(unscaled_by_us)

    def _share_state(self, optimizer: Optimizer) -> None:
        """A scaler knows optimizers by id, and must not take a host's proxy for another one."""
        self._states[id(optimizer)] = self._states[id(unwrap_optimizer(optimizer))]
