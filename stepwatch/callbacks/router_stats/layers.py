"""The statistics of all routers, and their summary over layers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from stepwatch.core.state import Row
from stepwatch.distributed.names import layer_of
from stepwatch.metrics import NamedSums, StepAccumulator
from stepwatch.metrics.accumulator import Partial, Partials
from stepwatch.metrics.router import VALUES, RouterStatistics

_LOWEST_IS_WORST = {"boundary_margin", "dispatch_overlap"}
_ZERO_IS_BEST = {"bias_mean", "bias_dispatch_correlation"}
_MAXIMA = {"balance_loss_max", "bias_absmax"}


class Layers(StepAccumulator):
    """Gets an accumulator for each router as that first runs, so ranks may have different ones.

    Args:
        order: The names of all modules that may be routers, in the model's order.
    """

    def __init__(self, order: Collection[str], top_k: int) -> None:
        super().__init__()
        self._order, self.top_k = order, top_k
        self.routers: dict[str, RouterStatistics] = {}
        self.notes = NamedSums()

    def update(self, *, missed: bool) -> None:
        self.notes.update({"missed": missed})

    def take(self) -> Partials:
        taken = super().take()
        for name, router in self.routers.items():
            taken |= {("routers", name, key): state for key, state in router.take().items()}
        return taken

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        states: dict[str, Partials] = defaultdict(dict)
        for key, state in merged.items():
            if key[0] == "routers":
                states[key[1]][key[2]] = state
        copy = super().with_states(merged)
        copy.routers = {}
        for name in filter(states.__contains__, self._order):
            if (router := self.routers.get(name)) is None:
                router = RouterStatistics(states[name]["shares"].values.shape[-1], self.top_k)
            copy.routers[name] = router.with_states(states[name])
        return copy

    def compute(self, step: int = 0) -> Row:
        routers = {}
        for name, router in self.routers.items():
            with errors_located(name, step):
                routers[name] = router.compute()
        labels = _labels(routers)
        row: Row = {}
        for value in VALUES:
            found = {labels[name]: own[value] for name, own in routers.items() if value in own}
            if found:
                layers = torch.stack(list(found.values()))
                row[value] = (layers.amax() if value in _MAXIMA else layers.mean()).item()
                row[f"{value}/worst"] = _worst(value, layers).item()
                row |= {f"{value}/{label}": own.item() for label, own in found.items() if label}
        return row


@contextmanager
def errors_located(router: str, step: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        place = router or "the model's root"
        raise ValueError(f"RouterStats, in {place} at step {step}: {error}") from None


def _labels(routers: Collection[str]) -> dict[str, str]:
    """Name each router after its layer, if it has one to itself."""
    sharing = Counter(map(layer_of, routers))
    return {
        router: layer if (layer := layer_of(router)) and sharing[layer] == 1 else router
        for router in routers
    }


def _worst(value: str, layers: Tensor) -> Tensor:
    """Return the worst of the layers' values, or NaN if there is one."""
    if value in _ZERO_IS_BEST:
        return layers[layers.abs().argmax()]
    return layers.amin() if value in _LOWEST_IS_WORST else layers.amax()
