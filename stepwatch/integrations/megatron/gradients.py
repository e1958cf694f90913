"""Megatron's gradients, which are in `main_grad`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepwatch.integrations.host import GradientSource, Portion


class MainGradients(GradientSource):
    """Under the distributed optimizer only this rank's run is reduced, and only that is read."""

    weighed_injections = ("MoEAuxLossAutoScaler",)

    def __init__(self, chunks: list[Any], portions: Mapping[Tensor, Portion]) -> None:
        self.is_exact = chunks[0].config.calculate_per_token_loss
        self._data_size = chunks[0].dp_cp_group.size()
        self._scale: Tensor | None = None
        self._views: dict[int, Tensor] = {}
        self._narrow: list[Any] = []  # Those whose master copy gets a copy of the gradient.
        for parameter in (p for chunk in chunks for p in chunk.parameters() if p.requires_grad):
            gradient, run = parameter.main_grad, portions.get(parameter, Portion()).run
            self._views[id(parameter)] = gradient if run is None else gradient.view(-1)[run]
            master = getattr(parameter, "main_param", None)
            if master is not None and master.dtype != gradient.dtype:
                self._narrow.append(parameter)

    def read(self, parameter: Tensor) -> Tensor | None:
        return self._views.get(id(parameter))

    def weights(self, parameter: Tensor) -> Tensor:
        master = getattr(parameter, "main_param", None)
        return parameter if master is None else master

    def loss_scale(self) -> Tensor | None:
        return self._scale

    def see_scaling(self, factor: Tensor | float) -> None:
        """Under per-token loss, the passes of all ranks are added up, and divided afterwards."""
        self._scale = torch.as_tensor(factor * self._data_size).reciprocal().reshape(())

    @contextmanager
    def as_applied(self) -> Iterator[None]:
        """Read the gradients that Megatron has clipped, also where they are copies."""
        stored = self._views
        if self._narrow:
            self._views = stored | {id(p): p.main_param.grad for p in self._narrow}
        try:
            yield
        finally:
            self._views = stored
