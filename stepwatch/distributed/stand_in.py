"""What callbacks see of an optimizer that holds other tensors than the model's parameters."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class StandInOptimizer(Optimizer):
    """Has the model's parameters, with the real optimizer's settings as they are at each moment.

    Attributes:
        overflowed: Whether the latest step was left out for gradients that were not finite.

    Args:
        real: The one with master weights or flat buffers, to which schedulers belong.
        groups: The model's parameters behind each of its groups.

    Examples:
        >>> weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        >>> real = torch.optim.SGD([weight.detach().float()], lr=0.5)
        >>> (group,) = StandInOptimizer(real, [[weight]]).param_groups
        >>> group["lr"], group["params"][0] is weight
        (0.5, True)
    """

    def __init__(self, real: Optimizer, groups: Sequence[Sequence[Tensor]]) -> None:
        super().__init__([torch.empty(0)], {})
        self.real, self.defaults, self.overflowed = real, real.defaults, False
        self.param_groups: list[Any] = [_Group(real, *each) for each in enumerate(groups)]

    def step(self, *, apply: Callable[[], object]) -> None:  # type: ignore[override]
        """Call `apply` between this optimizer's hooks. It returns true after an overflow."""
        self.overflowed = bool(apply())


class _Group(ChainMap[str, Any]):
    """It looks the real group up each time, since loading a state replaces that."""

    def __init__(self, real: Optimizer, index: int, parameters: Sequence[Tensor]) -> None:
        self._real, self._index, self._own = real, index, {"params": list(parameters)}

    @property
    def maps(self) -> list[Any]:  # type: ignore[override]
        return [self._own, self._real.param_groups[self._index]]

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[key != "params"][key] = value


def real_optimizer(optimizer: Optimizer) -> Optimizer:
    return optimizer.real if isinstance(optimizer, StandInOptimizer) else optimizer


def has_overflowed(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, StandInOptimizer) and optimizer.overflowed
