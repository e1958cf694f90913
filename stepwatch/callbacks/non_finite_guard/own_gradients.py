"""A rank's gradients before DDP or FSDP mix them with those of the others."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from stepwatch.distributed.holdings import is_fsdp1, is_fsdp2
from stepwatch.loss.rescale import stored_values
from stepwatch.taps.site import _Inert

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class OwnGradients:
    """Adds up, into `total`, every gradient that this rank's backward passes give a parameter.

    A total may overflow where its terms do not, so it only says who is to blame for a bad step.
    """

    def __init__(self, run: "Run", total: Tensor) -> None:
        self._run, self._total = run, total
        self._hooked: set[Tensor] = set()
        self._parameters: list[Tensor] = []
        if run.ranks.size == 1 or not run.setup.training:
            return
        self._parameters += run.inventory.parameters
        for entry in run.inventory.modules:
            for module in (*entry.wrappers, entry.module):
                if is_fsdp1(module) and (handle := getattr(module, "_handle", None)):
                    self._parameters.append(handle.flat_param)
                elif is_fsdp2(module):
                    run.cleanup.enter_context(module.register_forward_pre_hook(_Gathered(self)))

    def hook_trainable(self) -> None:
        self.hook(self._parameters)

    def hook(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            wanted = parameter.requires_grad and not nn.parameter.is_lazy(parameter)
            if wanted and parameter not in self._hooked:
                self._hooked.add(parameter)
                self._run.cleanup.enter_context(parameter.register_hook(self._add))

    def _add(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            values = stored_values(gradient)
            total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
            self._total.add_(total.real.to(self._total.device))


class _Gathered:
    """FSDP2 computes with gathered parameters, which a module shows only while it runs."""

    def __init__(self, gradients: OwnGradients) -> None:
        self._gradients = gradients

    def __call__(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._gradients.hook(module.parameters())

    def __reduce__(self) -> tuple[Any, ...]:
        return _Inert, ()
