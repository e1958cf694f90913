"""Tells the ranks that stopped a job from those that wait for them."""

from collections.abc import Iterable
from typing import NamedTuple

from stepwatch.callbacks.stall_guard.summary import RankSet, Status, Summary

STORE_LOST = (
    "The store through which the ranks talk is gone. Its host, usually rank 0 or the launcher, "
    "was probably killed."
)


class Blame(NamedTuple):
    """The statuses of the ranks at fault, which may be none, and the sentences that say so."""

    culprits: list[Status]
    lines: list[str]


def blame(summary: Summary) -> Blame:
    """Judge a job in which every rank is overdue."""
    every, dead = list(summary.ranks), vanished(summary)
    ended = [status for status in every if status.ended]
    behind = [status for status in every if status.behind]
    # A rank that is behind in one group and ahead in another is itself waiting.
    culprits = dead.culprits or ended or ([s for s in behind if not s.ahead] if behind else every)
    if not culprits:
        advice = "They wait for each other in different collectives."
        return Blame([], [*_sentences(summary, every, "stopped"), advice])
    lines = dead.lines or _sentences(summary, culprits, "stopped")
    others = [status for status in every if status not in culprits]
    return Blame(culprits, lines + _sentences(summary, others, "waited"))


def vanished(summary: Summary) -> Blame:
    """Name the ranks that fell silent without a word."""
    silent = [status for status in summary.ranks if status.silent]
    if not silent:
        return Blame([], [])
    advice = (
        "A silent rank was killed (for lack of memory, perhaps), has crashed, or is stuck in code "
        "that holds the GIL. Look at its log and its exit code."
    )
    return Blame(silent, [*_sentences(summary, silent, "fell silent, last seen"), advice])


def _sentences(summary: Summary, statuses: Iterable[Status], verb: str) -> list[str]:
    places: dict[str, list[RankSet]] = {}
    for status in statuses:
        places.setdefault(status.place, []).append(summary.ranks[status])
    return [f"{RankSet.union(alike)} {verb} {place}." for place, alike in places.items()]
