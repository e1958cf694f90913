"""The signs of life that ranks leave for each other in the store."""

import pickle
import time
from dataclasses import dataclass, field
from typing import Any

from stepwatch.core.state import RankGroup

Counts = dict[str, int]  # How many collectives a rank has begun, by process group.

# Heartbeats come at least four times in this many seconds.
SILENCE = 2.0


@dataclass(frozen=True)
class Heartbeat:
    """What a rank says of itself.

    Attributes:
        place: Where it is, as in "in the train loader, before step 3".
        idle: For how many seconds it has been there.
        remaining: How much longer it may stay.
        ended: Whether its run is over or failing, so that it may rightly fall silent.
    """

    step: int
    place: str
    idle: float
    remaining: float
    ended: bool = False
    collectives: Counts = field(default_factory=dict)
    stack: str = ""


@dataclass
class Heard:
    """A rank's latest heartbeat, and since when we know it. Clocks differ, so that is by ours."""

    heartbeat: Heartbeat
    since: float
    raw: bytes = b""

    @property
    def age(self) -> float:
        return time.monotonic() - self.since

    @property
    def silent(self) -> bool:
        return self.age > SILENCE

    @property
    def overdue(self) -> bool:
        return self.heartbeat.remaining <= 0 or self.age > self.heartbeat.remaining + SILENCE


class Heartbeats:
    """This rank's line to the store. It never raises, and stops trying once the store is lost."""

    def __init__(self, ranks: RankGroup, unknown: Heartbeat) -> None:
        self.lost = False
        self._unknown = unknown
        self._rank = ranks.rank
        self._peers = [rank for rank in range(ranks.size) if rank != ranks.rank]
        self._heard: dict[int, Heard] = {}
        # A connection of its own, since the training thread may be stuck in the shared one.
        self._store = ranks.store.clone() if self._peers else None

    def send(self, heartbeat: Heartbeat) -> None:
        self._ask("set", f"heartbeat/{self._rank}", pickle.dumps(heartbeat))

    def listen(self) -> dict[int, Heard]:
        """Return what is known of each other rank."""
        for rank in self._peers:
            self._heard.setdefault(rank, Heard(self._unknown, time.monotonic()))
        # Getting a key that is not there would block.
        heard = self._heard
        known = [r for r in self._peers if heard[r].raw or self._ask("check", [f"heartbeat/{r}"])]
        answers = self._ask("multi_get", [f"heartbeat/{rank}" for rank in known]) if known else None
        for rank, raw in zip(known, answers or (), strict=False):
            if raw != self._heard[rank].raw:
                self._heard[rank] = Heard(pickle.loads(raw), time.monotonic(), raw)
        return dict(self._heard)

    def agree_on(self, verdict: BaseException) -> BaseException:
        """Return the verdict of whichever rank came to one first."""
        first = self._ask("compare_set", "heartbeat/verdict", b"", pickle.dumps(verdict))
        return pickle.loads(first) if first else verdict

    def verdict(self) -> BaseException | None:
        raw = self._ask("check", ["heartbeat/verdict"]) and self._ask("get", "heartbeat/verdict")
        return pickle.loads(raw) if raw else None

    def _ask(self, method: str, *args: Any) -> Any:
        if self._store is None or self.lost:
            return None
        try:
            return getattr(self._store, method)(*args)
        except RuntimeError:
            self.lost = True
            return None
