"""What ranks tell each other through the store, where a collective might never return."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from stepwatch.distributed.side_group import wait_until

T = TypeVar("T")

_FAILURE_PATIENCE = 5.0
_MOST_CAUSES = 8
_CHUNK = 4 * 2**20  # A TCPStore drops a client that sends more than 8 MiB at once.


class Mailbox:
    """Nothing here waits for another rank beyond its patience.

    The store goes when the rank that serves it goes. What serves a failing run then does without.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size

    def attend(self, moment: str) -> None:
        """Count for the ranks that ask if this moment is `unanimous`, without waiting."""
        if self._size > 1:
            with contextlib.suppress(RuntimeError):
                self._store.add(f"came/{moment}", 1)

    def attended(self, moment: str) -> bool:
        """Whether any rank is known to have come to this moment."""
        with contextlib.suppress(RuntimeError):
            return self._size > 1 and self._store.check([f"came/{moment}"])
        return False

    def unanimous(self, moment: str, patience: float) -> bool:
        """Return whether all ranks come to this moment in time. All get the same answer."""
        if self._size == 1:
            return True
        self.attend(moment)
        with contextlib.suppress(RuntimeError):
            everyone = wait_until(
                lambda: self._store.add(f"came/{moment}", 0) >= self._size, patience
            )
            # The first verdict binds all, or a straggler could meet while the others train on.
            return self._store.compare_set(f"verdict/{moment}", "", str(everyone)) == b"True"
        return False

    def unanimous_anew(self, moment: str, patience: float) -> bool:
        """The same for a moment that lasts or returns: a verdict binds only those it was for."""
        number = 0
        with contextlib.suppress(RuntimeError):
            while self._size > 1 and self._store.check([f"verdict/{moment}/{number}"]):
                number += 1
        return self.unanimous(f"{moment}/{number}", patience)

    def tell(self, cause: str, detail: Any) -> None:
        """Say why this rank fails. The store keeps the first few different causes."""
        if self._size > 1:
            with contextlib.suppress(RuntimeError):
                first = self._store.add(_counter_of(cause), 1) == 1
                if first and (number := self._store.add("causes", 1)) <= _MOST_CAUSES:
                    self.put(f"causes/{number}", (cause, detail, self._rank))

    def causes(self) -> list[tuple[Any, int, int]]:
        """Return each cause's detail, the first rank to tell it, and how many did, oldest first."""
        with contextlib.suppress(RuntimeError):
            numbers = range(1, _MOST_CAUSES + 1) if self._size > 1 else ()
            told = filter(None, (self.get(f"causes/{number}") for number in numbers))
            return [(*said, self._store.add(_counter_of(cause), 0)) for cause, *said in told]
        return []

    def reduce(self, value: T, combine: Callable[[T, T], T], patience: float | None) -> T | None:
        """In a failing run: combine all ranks' values in their order, or return `None`.

        At each node of a tree, the rank that comes second combines and climbs on. So a rank that
        has given up and gone still counts for those that come later.
        """
        if self._size == 1:
            return value
        with contextlib.suppress(RuntimeError):
            self._store.add("last/spoken", 1)
            self._lower("last/lowest")
            self.offer(value, combine)
            root = _node(self._height, 0)
            if _wait(lambda: self._store.check([root]), patience):
                return self.get(root)
        return None

    def is_wanted(self) -> bool:
        """Whether any rank has come to `reduce`."""
        return self._store.check(["last/spoken"])

    def is_lowest(self) -> bool:
        """After `reduce`: whether no lower rank has come to it."""
        with contextlib.suppress(RuntimeError):
            return self._size == 1 or self._lower("last/lowest") == self._rank
        return True

    def absentee(self) -> int | None:
        """After a `reduce` that came to nothing: a rank that it lacks, if the store can tell."""
        with contextlib.suppress(RuntimeError):
            index = 0
            for level in reversed(range(self._height)):
                index = 2 * index + self._store.check([_node(level, 2 * index)])
            if index < self._size and not self._store.check([_node(0, index)]):
                return index
        return None

    def leave_together(self, patience: float | None) -> None:
        """After `reduce`: wait a little, as a launcher ends all ranks once one exits."""
        if self._size > 1:
            with contextlib.suppress(RuntimeError):
                self._store.add("last/left", 1)
                spoken = self._store.add("last/spoken", 0)
                _wait(lambda: self._store.add("last/left", 0) >= spoken, patience)

    def put(self, key: str, value: Any) -> None:
        payload = pickle.dumps(value)
        starts = range(0, len(payload), _CHUNK)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", payload[start : start + _CHUNK])
        self._store.set(key, str(len(starts)))

    def get(self, key: str) -> Any:
        """Return what has been `put` there, or `None`."""
        if not self._store.check([key]):
            return None
        chunks = range(int(self._store.get(key)))
        return pickle.loads(b"".join(self._store.get(f"{key}/{number}") for number in chunks))

    @property
    def _height(self) -> int:
        return (self._size - 1).bit_length()

    def offer(self, value: T, combine: Callable[[T, T], T]) -> None:
        """Give this rank's value to the others' `reduce`. Offering it again does no harm."""
        for level in range(self._height):
            index = self._rank >> level
            self.put(_node(level, index), value)
            if (index ^ 1) << level < self._size:
                sibling, claim = _node(level, index ^ 1), f"{_node(level + 1, index // 2)}/claims"
                if not self._store.check([sibling]) or self._store.add(claim, 1) > 1:
                    return
                theirs = self.get(sibling)
                value = combine(theirs, value) if index % 2 else combine(value, theirs)
        self.put(_node(self._height, 0), value)

    def _lower(self, key: str) -> int:
        """Bring the number there down to this rank, and return it."""
        seen = ""
        while not seen or int(seen) > self._rank:
            seen = self._store.compare_set(key, seen, str(self._rank)).decode()
        return int(seen)


def _wait(condition: Callable[[], bool], patience: float | None) -> bool:
    return wait_until(condition, _FAILURE_PATIENCE if patience is None else patience)


def _node(level: int, index: int) -> str:
    return f"last/{level}.{index}"


def _counter_of(cause: str) -> str:
    return f"cause/{hashlib.sha256(cause.encode(errors='replace')).hexdigest()}"
