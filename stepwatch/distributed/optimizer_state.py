"""Where an optimizer keeps its state for a shard of a parameter, and which rank counts it."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.compat.distributed import is_dtensor, zero_parts
from stepwatch.compat.trees import local, whole
from stepwatch.distributed.collectives import is_partial, settled
from stepwatch.distributed.shard import Shard
from stepwatch.distributed.stand_in import real_optimizer
from stepwatch.metrics.pieces import Piece, as_real

_NO_PLACE = (
    "{name} of {parameter} has the shape {shape}, which is not that of this rank's part of the "
    "parameter, so stepwatch cannot tell how the ranks' parts of it fit together. Measure another "
    "state, or leave the parameter out with match=."
)


class OptimizerState:
    """One optimizer's state on this rank, as it is now.

    Attributes:
        is_spread: Whether each parameter's is on one rank, though others have copies of it.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        real = real_optimizer(optimizer)
        self._by_address = real is not optimizer
        real, group = zero_parts(real)
        self.is_spread = group is not None
        self._peers = set(dist.get_process_group_ranks(group)) if self.is_spread else set()
        self._states: Mapping[Any, Any] = real.state
        held = (each for each in self._states if isinstance(each, Tensor) and each.numel())
        self._masters = sorted(held, key=Tensor.data_ptr) if self._by_address else []

    def names(self) -> set[str]:
        states = (each for each in self._states.values() if isinstance(each, Mapping))
        return {str(name) for each in states for name, value in each.items() if _is_numeric(value)}

    def pieces(self, shard: Shard, name: str, group: int) -> list[Piece] | None:
        """Return what this rank counts, or `None` if it has no such state. All ranks must ask."""
        master, run = self._master_of(shard)
        value = self._states.get(master, {}).get(name) if master is not None else None
        if master is None or not _is_numeric(value):
            return None
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        counts = shard.copies[0] in self._peers if self.is_spread else shard.counts
        if value.shape == master.shape:
            if run is not None:
                value = value.view(-1)[run].view(shard.weights().shape)
            value = _laid_out(value, master)
            return shard.pieces(shard.own_part(value), group) if counts else []
        # A counter or a factor is a tensor of its own, which one rank counts for the parameter.
        if (run is not None or shard.is_split) and value.numel() > 1 and not is_dtensor(value):
            found = {"name": name, "parameter": shard.name, "shape": tuple(value.shape)}
            raise ValueError(_NO_PLACE.format(**found))
        value = settled(whole(value))
        return [Piece(as_real(value), group)] if counts and shard.is_first else []

    def _master_of(self, shard: Shard) -> tuple[Tensor | None, slice | None]:
        """Return the tensor that the optimizer updates, and where in it the shard is, if flat.

        An engine's master weights are views of what its optimizer holds, so their address tells.
        """
        if not self._by_address:
            return shard.parameter, None
        weights = shard.weights()
        index = bisect_right(self._masters, weights.data_ptr(), key=Tensor.data_ptr) - 1
        if index < 0 or not shard.size:
            return None, None
        master = self._masters[index]
        start = (weights.data_ptr() - master.data_ptr()) // master.element_size()
        if start + shard.size > master.numel():
            return None, None
        is_all = master.shape == weights.shape
        return master, None if is_all else slice(start, start + shard.size)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor | int | float)


def _laid_out(value: Any, parameter: Any) -> Tensor:
    """A DTensor's state may be laid out like a gradient that is yet to be reduced."""
    if not is_dtensor(value) or not (is_partial(value) or value.placements != parameter.placements):
        return local(value)
    from torch.distributed.tensor import Replicate

    wanted = [Replicate() if each.is_partial() else each for each in parameter.placements]
    return settled(value.redistribute(placements=wanted).to_local())
