"""The code that people write to watch a run themselves. It keeps tensors, and reads them later."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm


class ByHand:
    """Keeps each step's loss and gradient norm, and what its hooks add."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._kept = model, list[Tensor]()

    def after_backward(self, loss: Tensor) -> None:
        norm = nn.utils.get_total_norm([p.grad for p in self._model.parameters()])  # type: ignore[misc]
        self._kept.extend([loss.detach(), norm])

    def watch_outputs(self, modules: Iterable[nn.Module], *, moments: bool = False) -> None:
        """Keep each output's L2 norm and largest magnitude, and perhaps its std and kurtosis."""

        def hook(module: nn.Module, inputs: object, output: Tensor) -> None:
            values = output.detach()
            self._kept.extend([vector_norm(values), vector_norm(values, math.inf)])
            if moments:
                variance, mean = torch.var_mean(values, correction=0)
                self._kept.extend([variance.sqrt(), (values - mean).pow(4).mean() / variance**2])

        for module in modules:
            module.register_forward_hook(hook)

    def watch_updates(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep the norm of each update over that of the parameters before it."""
        parameters = [parameter.detach() for parameter in self._model.parameters()]
        copies = [parameter.clone() for parameter in parameters]

        def after(*_: object) -> None:
            before = nn.utils.get_total_norm(copies)
            torch._foreach_sub_(copies, parameters)
            self._kept.append(nn.utils.get_total_norm(copies) / before)

        def copy(*_: object) -> None:
            torch._foreach_copy_(copies, parameters)

        optimizer.register_step_pre_hook(copy)
        optimizer.register_step_post_hook(after)

    def read(self) -> list[float]:
        values = torch.stack(self._kept).tolist()
        self._kept.clear()
        return values
