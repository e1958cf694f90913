"""The signs of life that ranks leave for each other in the store."""

import pickle
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepwatch.callbacks.stall_guard.summary import RankSet, Status, Summary
from stepwatch.core.state import RankGroup
from stepwatch.distributed.side_group import wait_until

Counts = dict[str, int]  # How many collectives a rank has begun, by process group.

# Heartbeats come at least four times in this many seconds.
SILENCE = 2.0


@dataclass
class _Heard:
    """A block's latest summary, and since when we know it. Clocks differ, so that is by ours."""

    raw: bytes | None
    since: float
    has_changed: bool = False


class Heartbeats:
    """This rank's line to the store. It never raises, and stops trying once the store is lost.

    The ranks form blocks of 1, 2, 4 and so on, each with a summary in the store. The lowest rank
    that is alive writes it, from those of the two halves. So a rank reads one summary a level at
    most, two in all on average, and a dead rank hides no other.

    Attributes:
        levels: How often the ranks must be halved to get to a single one.
    """

    def __init__(self, ranks: RankGroup, unknown: Status, allowance: float) -> None:
        self.lost = False
        self.levels = (ranks.size - 1).bit_length()
        self._unknown, self._allowance = unknown, allowance
        self._rank, self._size = ranks.rank, ranks.size
        self._heard: dict[int, _Heard] = {}  # Of the other half, by level.
        self._counts: Counts = {}
        # A connection of its own, since the training thread may be stuck in the shared one.
        self._store = ranks.store.clone() if ranks.size > 1 else None

    def send(self, summary: Summary, *, to_the_top: bool = False) -> Summary | None:
        """Send this rank's summary. Return that of all ranks, unless a lower rank makes it."""
        for level in range(self.levels + 1):
            self._ask("set", _key(level, self._rank), pickle.dumps(summary))
            start = ((self._rank >> level) ^ 1) << level
            if start >= self._size:
                continue
            heard = self._listen(level, start)
            age = time.monotonic() - heard.since
            if start < self._rank and heard.has_changed and age < SILENCE / 2 and not to_the_top:
                self._heard = {at: each for at, each in self._heard.items() if at <= level}
                return None
            theirs = pickle.loads(heard.raw) if heard.raw else self._not_begun(level, start)
            # Where a block's writer has died, the next one needs time to take over.
            summary = summary.joined(theirs.aged(age, 2 * SILENCE if level else SILENCE))
        return summary

    def of_all_ranks(self) -> Summary | None:
        return self._read(_key(self.levels, 0))

    def count_failures(self, new: int = 0) -> int:
        return self._ask("add", "heartbeat/failures", new) or 0

    def compare(self, counts: Counts) -> tuple[bool, bool]:
        """Return whether this rank is behind, and ahead of, another that is showing its counts.

        The store has each group's lowest and highest count. A rank whose count has changed clears
        them, and the others fill them in again.
        """
        for group, count in self._counts.items():
            if counts.get(group) != count:
                self._ask("set", f"heartbeat/counts/{group}", "")
        self._counts = counts
        behind = ahead = False
        for group, count in counts.items():
            key, own = f"heartbeat/counts/{group}", f"{count} {count}".encode()
            shown = self._ask("compare_set", key, b"", own) or own
            lowest, highest = map(int, shown.split())
            if not lowest <= count <= highest:
                wider = f"{min(lowest, count)} {max(highest, count)}".encode()
                self._ask("compare_set", key, shown, wider)
            behind, ahead = behind or count < highest, ahead or count > lowest
        return behind, ahead

    def agree_on(self, verdict: Summary) -> Summary:
        """Return the verdict of whichever rank came to one first."""
        first = self._ask("compare_set", "heartbeat/verdict", b"", pickle.dumps(verdict))
        return pickle.loads(first) if first else verdict

    def verdict(self) -> Summary | None:
        return self._read("heartbeat/verdict")

    def wait_until_known(self, verdict: Summary) -> None:
        """A rank that has yet to hear the verdict would take this one's exit for the failure."""
        alive = sum(ranks.size for s, ranks in verdict.ranks.items() if not (s.silent or s.ended))
        if self._ask("add", "heartbeat/informed", 1):
            informed = partial(self._ask, "add", "heartbeat/informed", 0)
            wait_until(lambda: (informed() or alive) >= alive, SILENCE, pause=0.1)

    def _listen(self, level: int, start: int) -> _Heard:
        key, earlier = _key(level, start), self._heard.get(level)
        # Getting a key that is not there would block.
        exists = (earlier and earlier.raw) or self._ask("check", [key])
        raw = self._ask("get", key) if exists else None
        if earlier is None or (raw and raw != earlier.raw):
            self._heard[level] = _Heard(raw, time.monotonic(), has_changed=earlier is not None)
        return self._heard[level]

    def _not_begun(self, level: int, start: int) -> Summary:
        ranks = RankSet.between(start, min(start + 2**level, self._size))
        return Summary({self._unknown: ranks}, 0, self._allowance)

    def _read(self, key: str) -> Summary | None:
        raw = self._ask("check", [key]) and self._ask("get", key)
        return pickle.loads(raw) if raw else None

    def _ask(self, method: str, *args: Any) -> Any:
        if self._store is None or self.lost:
            return None
        try:
            return getattr(self._store, method)(*args)
        except RuntimeError:
            self.lost = True
            return None


def _key(level: int, rank: int) -> str:
    return f"heartbeat/{level}/{rank >> level}"
