"""Which ranks see different data, and which see the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from stepwatch.compat import distributed as compat
from stepwatch.compat.modules import is_deepspeed_engine
from stepwatch.distributed.holdings import Holding
from stepwatch.distributed.names import NamedModule
from stepwatch.distributed.schemes import Along
from stepwatch.distributed.survey import Variant


@dataclass(frozen=True)
class Topology:
    """This rank's place among those of its pipeline stage.

    Attributes:
        stage_size: How many ranks hold this part of the model.
        data_size: How many different batches they see.
        gradient_divisor: What the sum of those batches' gradients is divided by.
        leads: Whether this rank is the one that counts, of those that see its batch.
        leader: That rank.
        is_declared: Whether a wrapper or the user has named the data-parallel ranks.
    """

    stage_size: int
    data_size: int
    gradient_divisor: float
    leads: bool
    leader: int
    is_declared: bool = False

    @property
    def copies(self) -> int:
        """How many ranks see each batch, as under tensor parallelism."""
        return self.stage_size // self.data_size


class DataRanks(NamedTuple):
    ranks: list[int]
    divisor: float | None = None


def wrapper_ranks(
    modules: Sequence[NamedModule], declared: dist.ProcessGroup | None, world_size: int
) -> DataRanks | None:
    """Return this rank's data-parallel peers, if the user or a wrapper names them."""
    if world_size == 1:
        return None
    layers = (module for entry in modules for module in entry.with_wrappers)
    found = (ranks for module in layers for ranks in _ranks_of(module))
    # Experts may be sharded over fewer ranks than the rest of the model.
    widest = max(found, key=lambda data: len(data.ranks), default=None)
    if declared is None:
        return widest
    return DataRanks(dist.get_process_group_ranks(declared), widest.divisor if widest else None)


def _ranks_of(module: Any) -> list[DataRanks]:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return [DataRanks(dist.get_process_group_ranks(module.process_group))]
    if is_deepspeed_engine(module):
        return [DataRanks(dist.get_process_group_ranks(module.data_parallel_group))]
    if compat.is_fsdp1(module):
        shards = dist.get_process_group_ranks(module.process_group)
        replica_group = compat.fsdp1_replica_group(module)
        if replica_group is None:
            return [DataRanks(shards)]
        shifts = [rank - dist.get_rank() for rank in dist.get_process_group_ranks(replica_group)]
        return [DataRanks([rank + shift for rank in shards for shift in shifts])]
    if compat.is_fsdp2(module):
        return [
            DataRanks(group.mesh_info.mesh.mesh.flatten().tolist(), group.gradient_divide_factor)
            for group in compat.fsdp2_groups(module)
        ]
    return []


def infer_topology(
    rank: int, variants: Sequence[Variant], holdings: list[Holding], data: DataRanks | None
) -> Topology:
    stage = _stage_of(rank, variants, holdings)
    if data is not None:
        stage |= set(data.ranks)
        # The data-parallel groups of a mesh are shifts of one another.
        size, leader = len(data.ranks), rank - (min(data.ranks) - min(stage))
    else:
        peers = _model_parallel_peers(rank, holdings, stage)
        stage |= peers
        size, leader = len(stage) // len(peers), min(peers)
    divisor = (data and data.divisor) or size
    return Topology(len(stage), size, divisor, rank == leader, leader, data is not None)


def _stage_of(rank: int, variants: Sequence[Variant], holdings: Sequence[Holding]) -> set[int]:
    """Return the ranks that share a parameter with this one."""
    namings = [naming for variant in variants for naming in variant.namings]
    own = {held.naming.name for held in holdings} - {n.name for n in namings if n.across_stages}
    sharing = (v for v in variants if not namings or any(n.name in own for n in v.namings))
    return {rank}.union(*(variant.ranks for variant in sharing))


def _model_parallel_peers(rank: int, holdings: Sequence[Holding], stage: set[int]) -> set[int]:
    """With no wrapper, ranks that split a tensor between them are taken to see one batch."""
    candidates = [{rank}]
    meshes = {h.parameter.device_mesh for h in holdings if compat.is_dtensor(h.parameter)}  # type: ignore[attr-defined]
    for mesh in meshes:
        names = mesh.mesh_dim_names or [""] * mesh.ndim
        index = tuple(
            coordinate if name.startswith(("dp", "data")) else slice(None)
            for name, coordinate in zip(names, mesh.get_coordinate(), strict=True)
        )
        candidates.append(set(mesh.mesh[index].flatten().tolist()))
    for team in dict.fromkeys(h.part.team for h in holdings if isinstance(h.part, Along)):
        candidates.append(set(team.members(rank)) if team else stage)
    return max(candidates, key=len)
