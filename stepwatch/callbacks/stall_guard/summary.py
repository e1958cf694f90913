"""Where the ranks of a block are, in a size that does not grow with the block."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from stepwatch.core.errors import listed, name_ranks

_MOST_RUNS = 32
_MOST_PLACES = 8
_NAMED = 8


@dataclass(frozen=True)
class RankSet:
    """`size` ranks, of which the lowest runs of neighbours are known, as `(start, stop)`."""

    size: int
    runs: tuple[tuple[int, int], ...]

    @classmethod
    def between(cls, start: int, stop: int) -> "RankSet":
        return cls(stop - start, ((start, stop),))

    @classmethod
    def union(cls, sets: Iterable["RankSet"]) -> "RankSet":
        sets = list(sets)
        runs: list[tuple[int, int]] = []
        for start, stop in sorted(run for each in sets for run in each.runs):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, stop))
        return cls(sum(each.size for each in sets), tuple(runs[:_MOST_RUNS]))

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(range(*run) for run in self.runs)

    def __str__(self) -> str:
        first = list(islice(self, _NAMED))
        if self.size == len(first):
            return name_ranks(first)
        return f"ranks {listed([*first, f'{self.size - len(first)} more'], most=_NAMED + 1)}"


class Status(NamedTuple):
    """What a rank says of itself.

    Attributes:
        place: Where it is, as in "in the train loader, before step 3".
        ended: Whether its run is over or failing, so that it may rightly fall silent.
        behind: Whether it has yet to join a collective that another rank has begun.
        ahead: Whether it has begun one that another rank has yet to join.
        silent: Whether all this is only the last that was heard of it.
    """

    step: int
    place: str
    stack: str = ""
    ended: bool = False
    behind: bool = False
    ahead: bool = False
    silent: bool = False


class Summary(NamedTuple):
    """The heartbeat of one rank, or of a block of them.

    Attributes:
        ranks: By status, in the order of their lowest rank.
        idle: For how many seconds none of them has moved.
        remaining: In how many seconds all of them will be overdue.
        failures_seen: How many failures all of them have outlived, unless ended or silent.
    """

    ranks: dict[Status, RankSet]
    idle: float
    remaining: float
    failures_seen: float = 0

    def joined(self, other: "Summary") -> "Summary":
        return Summary(
            _grouped([*self.ranks.items(), *other.ranks.items()]),
            min(self.idle, other.idle),
            max(self.remaining, other.remaining),
            min(self.failures_seen, other.failures_seen),
        )

    def aged(self, age: float, silence: float) -> "Summary":
        """Return what follows from its having had no successor for `age` seconds."""
        if age <= silence:
            return self._replace(idle=self.idle + age)
        ranks = [(s._replace(silent=not s.ended), ranks) for s, ranks in self.ranks.items()]
        return Summary(_grouped(ranks), self.idle + age, self.remaining + silence - age, math.inf)


def _grouped(entries: list[tuple[Status, RankSet]]) -> dict[Status, RankSet]:
    """Keep a few places apart for each kind of rank, so that no culprit is lost among waiters."""
    groups: dict[Status, list[RankSet]] = {}
    places: Counter[Status] = Counter()
    for status, ranks in sorted(entries, key=lambda entry: entry[1].runs):
        if status not in groups:
            kind = status._replace(step=0, place="elsewhere", stack="")
            places[kind] += 1
            status = status if places[kind] <= _MOST_PLACES else kind
        groups.setdefault(status, []).append(ranks)
    return {status: RankSet.union(sets) for status, sets in groups.items()}
