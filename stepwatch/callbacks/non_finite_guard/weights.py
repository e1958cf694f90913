"""Finds the weights that are no longer finite."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stepwatch.core.errors import listed
from stepwatch.core.state import RunScoped, State
from stepwatch.distributed.gradient_source import stored_values
from stepwatch.distributed.shard import Shard
from stepwatch.metrics.kernels.freed import is_freed


class Spoiled(NamedTuple):
    """The names of parameters, and the ranks that hold a bad part of them."""

    names: list[str]
    ranks: list[int]

    def __str__(self) -> str:
        return listed(self.names, most=5)

    def blame(self, steps: int) -> str:
        when = (
            f"the previous update (step {steps}) spoiled them" if steps else "they began that way"
        )
        return f"The weights were already non-finite, so {when}: {self}."

    @property
    def advice(self) -> str:
        return (
            "Check the learning rate and its schedule, and the optimizer's precision: in fp16, "
            "Adam's eps rounds to 0. Go back to an earlier checkpoint."
        )


class Weights(RunScoped):
    """Passes over infinities that the run began with, such as a CRF's forbidden transitions."""

    def __init__(self, state: State) -> None:
        self._state = state
        at_start = self._values() if state.progress.training else ()
        self._infinities = {s.name: values.isinf().count_nonzero() for s, values in at_start}

    def spoiled(self, occasion: str) -> Spoiled | None:
        """Look at the parameters that an optimizer holds. All ranks must ask."""
        state = self._state
        flags = [
            (shard.name, self._is_spoiled(shard, values).to(state.device))
            for shard, values in self._values()
            if id(shard.parameter) in state.inventory.optimized
        ]
        found = torch.stack([flag for _, flag in flags]).tolist() if flags else []
        own = [name for (name, _), bad in zip(flags, found, strict=True) if bad]
        answers = state.ranks.distinct(own, occasion)
        bad_anywhere = {name for theirs, _ in answers for name in theirs}
        names = [name for name in state.inventory.aliases if name in bad_anywhere]
        ranks = sorted(rank for theirs, holders in answers if theirs for rank in holders)
        return Spoiled(names, ranks) if names else None

    def _is_spoiled(self, shard: Shard, values: Tensor) -> Tensor:
        infinities = values.isinf().count_nonzero()
        return values.isnan().any() | (infinities > self._infinities.get(shard.name, 0))

    def _values(self) -> Iterator[tuple[Shard, Tensor]]:
        for shard in self._state.inventory.shards:
            parameter = self._state.inventory.source.weights(shard.parameter)
            if not (nn.parameter.is_lazy(parameter) or parameter.is_meta or is_freed(parameter)):
                values = stored_values(shard.own_part(parameter))
                if values.dtype.itemsize > 1:  # Quantized and float8 weights lack these operations.
                    yield shard, values
