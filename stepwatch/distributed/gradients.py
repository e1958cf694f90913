"""A step's final gradients, as the parts of them that this rank holds."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from stepwatch.distributed.collectives import laid_out_like
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.shard import Shard
from stepwatch.metrics.kernels.freed import require_memory


def name_freed_gradient(inventory: Inventory) -> None:
    """Raise an error with its parameter's name if a gradient has lost its memory."""
    found = {shard.name: inventory.gradient_of(shard.parameter) for shard in inventory.shards}
    held = {name: gradient for name, gradient in found.items() if gradient is not None}
    require_memory(list(held.values()), lambda index: f"The gradient of {list(held)[index]}")


def lay_out(inventory: Inventory, reduced: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Add to `reduced` the gradients that have to be laid out like their parameters, and return it.

    All ranks must ask.
    """
    if odd := [p for p in inventory.dtensors if p not in reduced and inventory.is_odd(p)]:
        gradients: list[Any] = list(map(inventory.gradient_of, odd))
        reduced.update(zip(odd, laid_out_like(gradients, odd), strict=True))
    return reduced


class GradientParts(Mapping[str, Tensor]):
    """By name, the parts that this rank should count. They share memory with the gradients.

    Args:
        reduced: Keeps, for later readers, what had to be laid out like its parameter.
    """

    def __init__(self, inventory: Inventory, reduced: dict[Tensor, Tensor]) -> None:
        inventory.source.unscale()
        self._inventory, self._reduced = inventory, lay_out(inventory, reduced)

    def of(self, shards: Sequence[Shard]) -> list[Tensor | None]:
        """Return the values of any of `state.inventory.shards`, also of spare copies."""
        read = self._inventory.gradient_of
        if self._inventory.simple:
            return [read(shard.parameter) for shard in shards]
        found = [self._reduced.get(shard.parameter, read(shard.parameter)) for shard in shards]
        pairs = zip(shards, found, strict=True)
        return [None if whole is None else shard.own_part(whole) for shard, whole in pairs]

    def __getitem__(self, name: str) -> Tensor:
        return self._counted[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._counted)

    def __len__(self) -> int:
        return len(self._counted)

    @cached_property
    def _counted(self) -> dict[str, Tensor]:
        inventory = self._inventory
        shards = [shard for shard in inventory.shards if shard.counts and inventory.trained(shard)]
        inventory.require_known_layout(list(inventory.aliases))
        pairs = zip(shards, self.of(shards), strict=True)
        return {shard.name: part for shard, part in pairs if part is not None}
