"""How many collectives this rank has begun, which shows who waits for whom."""

from collections.abc import Mapping

from stepwatch.compat.distributed import collectives_begun as collectives_begun

Counts = dict[str, int]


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
