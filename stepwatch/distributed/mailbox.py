"""What ranks tell each other through the store, where a collective might never return."""

import contextlib
import pickle
from typing import Any, TypeVar

from stepwatch.distributed.side_group import wait_until

T = TypeVar("T")

_FAILURE_PATIENCE = 5.0


class Mailbox:
    """Nothing here waits for another rank beyond its patience."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size

    def unanimous(self, moment: str, patience: float) -> bool:
        """Return whether all ranks come to this moment in time. All get the same answer."""
        self._store.add(f"came/{moment}", 1)
        everyone = self._poll(f"came/{moment}", patience)
        # The first verdict binds all, or a straggler could meet while the others train on.
        return self._store.compare_set(f"verdict/{moment}", "", str(everyone)) == b"True"

    def gather_unwaited(self, value: T) -> list[T | None]:
        """In a failing run: return what ranks leave in the store."""
        heard: list[T | None] = [None] * self._size
        heard[self._rank] = value
        if self._size == 1:
            return heard
        with contextlib.suppress(RuntimeError):  # The store goes when the rank that serves it goes.
            self._store.set(f"last/{self._rank}", pickle.dumps(value))
            self._store.add("last/spoken", 1)
            everyone = self._poll("last/spoken", _FAILURE_PATIENCE)
            for rank in range(self._size):
                if everyone or self._store.check([f"last/{rank}"]):
                    heard[rank] = pickle.loads(self._store.get(f"last/{rank}"))
        return heard

    def leave_together(self) -> None:
        """After `gather_unwaited`: wait a little, as a launcher ends all ranks once one exits."""
        if self._size > 1:
            with contextlib.suppress(RuntimeError):
                self._store.add("last/left", 1)
                spoken = self._store.add("last/spoken", 0)
                wait_until(lambda: self._store.add("last/left", 0) >= spoken, _FAILURE_PATIENCE)

    def _poll(self, counter: str, patience: float) -> bool:
        return wait_until(lambda: self._store.add(counter, 0) >= self._size, patience)
