"""Puts the result of Megatron's `loss_func` through `weighted_loss`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from stepwatch.core.state import State
from stepwatch.integrations.host import Host
from stepwatch.integrations.megatron.support import check_correction, refusal
from stepwatch.loss.weighted import weighted_loss


class Loss:
    """Takes `(total, tokens, logged)`, or `(mean, logged)`, which weighs 1."""

    def __init__(self, host: Host, state: State, config: Any) -> None:
        self._host, self._state, self._config = host, state, config
        self._routers: Any = None
        if state.losses.scaling is not None:
            check_correction(config)
            if config.num_moe_experts:
                moe = import_module("megatron.core.transformer.moe.moe_utils")
                self._routers = moe.MoEAuxLossAutoScaler

    def __call__(self, loss_func: Callable[..., Any], output: Any, **options: Any) -> Any:
        state, microbatch = self._state, self._state.progress.microbatch
        if options.get("non_loss_data") or microbatch is None:
            return loss_func(output, **options)
        calls = microbatch.marks, len(microbatch.calls)
        result = loss_func(output, **options)
        if calls != (microbatch.marks, len(microbatch.calls)):
            raise refusal("weighted_loss in a loss_func", "Return (total, tokens, logged).")
        total, *rest = result
        weight, parts = (rest[0], 1) if len(rest) == 2 else (1, self._config.context_parallel_size)
        if state.phase != "train":
            weighted_loss(total, weight)
        elif state.losses.scaling is not None:
            return self._weighed(total, weight, parts), *rest
        elif not state.losses.logged:
            self._host.supply(loss=total.detach() / torch.as_tensor(weight).clamp_min(1))
        elif total.requires_grad:
            total = total.clone()  # The schedule divides in place, which takes a view's hooks away.
            state.losses.count_as(total, total, weight)
        return total, *rest

    def _weighed(self, total: Tensor, weight: Tensor | int, parts: int) -> Tensor:
        if parts > 1 and total.requires_grad:
            # The schedule takes a mean to be the whole context's, with the gradient of one part.
            total = total.clone()
            total.register_hook(lambda gradient: gradient * parts)
        if self._routers is not None and total.requires_grad:
            # Their gradients begin further on in this pass, from a scale that Megatron has set.
            total = total.clone()
            total.register_hook(lambda gradient: self._routers.set_loss_scale(gradient * weight))
        loss = weighted_loss(total, weight).clone()
        if loss.requires_grad:
            loss.register_hook(self._undivided)
        return loss

    def _undivided(self, gradient: Tensor) -> Tensor:
        """The schedule divides by the tokens and the microbatches, and tells nobody how many."""
        one, scale = torch.ones_like(gradient), self._config.grad_scale_func
        return one if scale is None else scale(one).reshape(())
