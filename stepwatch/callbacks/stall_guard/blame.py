"""Tells the ranks that stopped a job from those that wait for them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stepwatch.callbacks.stall_guard.heartbeats import Counts, Heard
from stepwatch.core.errors import name_ranks, ranks_by

STORE_LOST = (
    "The store through which the ranks talk is gone. Its host, usually rank 0 or the launcher, "
    "was probably killed."
)


class Blame(NamedTuple):
    """The ranks at fault, which may be none, and the sentences that say so."""

    culprits: list[int]
    lines: list[str]


def blame(heard: Mapping[int, Heard]) -> Blame:
    """Judge a job in which every rank is overdue."""
    ended = [rank for rank, each in heard.items() if each.heartbeat.ended]
    dead = vanished(heard)
    behind, ahead = _behind_and_ahead({r: h.heartbeat.collectives for r, h in heard.items()})
    # A rank that is behind in one group and ahead in another is itself waiting.
    culprits = sorted(dead.culprits or ended or (behind - ahead if behind else heard))
    if not culprits:
        advice = "They wait for each other in different collectives."
        return Blame([], [*_sentences(heard, heard, "stopped"), advice])
    lines = dead.lines or _sentences(heard, culprits, "stopped")
    return Blame(culprits, lines + _sentences(heard, heard.keys() - culprits, "waited"))


def vanished(heard: Mapping[int, Heard]) -> Blame:
    """Name the ranks that fell silent without a word."""
    silent = sorted(r for r, each in heard.items() if each.silent and not each.heartbeat.ended)
    if not silent:
        return Blame([], [])
    advice = (
        "A silent rank was killed (for lack of memory, perhaps), has crashed, or is stuck in code "
        "that holds the GIL. Look at its log and its exit code."
    )
    return Blame(silent, [*_sentences(heard, silent, "fell silent, last seen"), advice])


def _behind_and_ahead(counts: Mapping[int, Counts]) -> tuple[set[int], set[int]]:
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


def _sentences(heard: Mapping[int, Heard], ranks: Iterable[int], verb: str) -> list[str]:
    places = ranks_by({rank: heard[rank].heartbeat.place for rank in sorted(ranks)})
    return [f"{name_ranks(alike)} {verb} {place}." for place, alike in places.items()]
