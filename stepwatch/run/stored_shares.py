"""The ranks' shares of a failed run's checkpoint, which wait in the store until they are read."""

import contextlib
from typing import Any

from stepwatch.core.errors import warn
from stepwatch.distributed.ranks import Ranks
from stepwatch.run.checkpoint import read_shares


class StoredShares:
    """Stands in for a checkpoint's list of shares. A slice of it is a list.

    Attributes:
        alike: Whether all ranks have this rank's share.
        newer: States that replace those of these callbacks in every share.
    """

    def __init__(self, ranks: Ranks, own: bytes) -> None:
        self._mailbox, self._rank, self._size = ranks.mailbox, ranks.rank, ranks.size
        self._own = own
        self.alike = False
        self.newer: dict[str, Any] = {}
        if ranks.size > 1:
            with contextlib.suppress(RuntimeError):
                self._mailbox.put(f"share/{ranks.rank}", own)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, ranks: slice) -> list[Any]:
        try:
            payloads = list(map(self._read, range(self._size)[ranks]))
        except RuntimeError:
            warn(
                f"Rank {self._rank} can no longer read the other ranks' state of the failed run, "
                "so its checkpoint has none for the callbacks. Save rank 0's."
            )
            return []
        shares = read_shares(payloads)
        for share in shares:
            for name, state in self.newer.items():
                share[name]["state"] = state
        return shares

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def _read(self, rank: int) -> bytes:
        if self.alike or rank == self._rank:
            return self._own
        if (share := self._mailbox.get(f"share/{rank}")) is None:
            raise RuntimeError(f"The store has nothing of rank {rank}.")
        return share
