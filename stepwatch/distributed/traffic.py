"""How many collectives this rank has begun, which shows who waits for whom."""

import contextlib
from collections.abc import Mapping

import torch.distributed as dist

Counts = dict[str, int]


def collectives_begun() -> Counts:
    """Return the count of each process group, by name. It exchanges nothing, and never waits."""
    counts: Counts = {}
    if dist.is_available() and dist.is_initialized():
        for group, name in list(dist.distributed_c10d._world.pg_names.items()):
            with contextlib.suppress(RuntimeError):  # Not every backend counts.
                counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def behind_and_ahead(counts: Mapping[int, Counts]) -> tuple[set[int], set[int]]:
    """Return the ranks that have yet to join a collective, and those that have begun one."""
    lowest: Counts = {}
    highest: Counts = {}
    for own in counts.values():
        for group, count in own.items():
            lowest[group] = min(count, lowest.get(group, count))
            highest[group] = max(count, highest.get(group, count))
    behind = {rank for rank, own in counts.items() if any(own[g] < highest[g] for g in own)}
    ahead = {rank for rank, own in counts.items() if any(own[g] > lowest[g] for g in own)}
    return behind, ahead
