"""Finds the weights that are no longer finite."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from stepwatch.core.errors import listed
from stepwatch.distributed.shard import Shard
from stepwatch.loss.rescale import stored_values

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class Spoiled(NamedTuple):
    """The names of parameters, and the ranks that hold a bad part of them."""

    names: list[str]
    ranks: list[int]

    def __str__(self) -> str:
        return listed(self.names, most=5)

    @property
    def advice(self) -> str:
        return (
            "Check the learning rate and its schedule, and the optimizer's precision: in fp16, "
            "Adam's eps rounds to 0. Go back to an earlier checkpoint."
        )


class Weights:
    """Passes over infinities that the run began with, such as a CRF's forbidden transitions."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._infinities = {s: values.isinf().count_nonzero() for s, values in self._values()}

    def spoiled(self, occasion: str) -> Spoiled | None:
        """Look at the parameters that an optimizer holds. All ranks must ask."""
        run = self._run
        flags = [
            (shard.name, self._is_spoiled(shard, values).to(run.device))
            for shard, values in self._values()
            if id(shard.parameter) in run.gradients.held
        ]
        found = torch.stack([flag for _, flag in flags]).tolist() if flags else []
        own = [name for (name, _), bad in zip(flags, found, strict=True) if bad]
        by_rank = run.ranks.gather(occasion, own)
        bad_anywhere = set().union(*by_rank)
        names = [name for name in run.inventory.aliases if name in bad_anywhere]
        ranks = [rank for rank, theirs in enumerate(by_rank) if theirs]
        return Spoiled(names, ranks) if names else None

    def _is_spoiled(self, shard: Shard, values: Tensor) -> Tensor:
        infinities = values.isinf().count_nonzero()
        return values.isnan().any() | (infinities > self._infinities.get(shard, 0))

    def _values(self) -> Iterator[tuple[Shard, Tensor]]:
        for shard in self._run.inventory.shards:
            parameter = shard.parameter
            if not (nn.parameter.is_lazy(parameter) or parameter.is_meta):
                values = stored_values(shard.own_part(parameter))
                if values.dtype.itemsize > 1:  # Quantized and float8 weights lack these operations.
                    yield shard, values
