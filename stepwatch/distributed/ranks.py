"""How the ranks of a run talk to each other, apart from the training's own collectives."""

import contextlib
import pickle
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stepwatch.compat.distributed import store_of, timeouts_of
from stepwatch.core.errors import GuardError, RankMismatchError, name_ranks, ranks_by, warn
from stepwatch.core.progress import Progress

T = TypeVar("T")

_HEADER_FIELDS = 4
_WARN_AFTER = timedelta(seconds=120)
_CALL_PATIENCE = 60.0
_UNANIMITY_PATIENCE = 1.0
_FAILURE_PATIENCE = 5.0


class Ranks:
    """A gloo group of all ranks, in which every exchange begins with a header of fixed size.

    The header says what the exchange is for. Ranks that come for different things therefore get an
    error, where mismatched collectives would hang or mix up values. It is on the CPU, so that a
    meeting never waits for the device.

    Attributes:
        raised: The error that a meeting has raised on all ranks, if any.
    """

    def __init__(
        self, progress: Progress, notify: Callable[[str], None], *, distributed: bool
    ) -> None:
        self._progress, self._notify = progress, notify
        distributed = distributed and dist.is_available() and dist.is_initialized()
        self.size = dist.get_world_size() if distributed else 1
        self.rank = dist.get_rank() if distributed else 0
        self._tripped: GuardError | None = None
        self.raised: GuardError | None = None
        self._calls: Counter[str] = Counter()
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=group_timeout())
            self.store = store_of(self._group)

    def close(self) -> None:
        if self.size > 1 and hasattr(self, "_group"):
            destroy_group(self._group)
            del self._group

    def meet(self, purpose: str, *numbers: int) -> list[list[int]]:
        """Return each rank's `numbers`, or raise on all ranks if a guard tripped on any of them."""
        if self.size == 1:
            return [list(numbers)]
        padding = [0] * (_HEADER_FIELDS - len(numbers))
        header = [zlib.crc32(purpose.encode()), self._tripped is not None, *numbers, *padding]
        headers = self.stack(torch.tensor(header, device="cpu"), purpose).tolist()
        if any(tripped or tag != header[0] for tag, tripped, *_ in headers):
            self.raised = self._shared_error(purpose)
            raise self.raised
        return [theirs[2 : 2 + len(numbers)] for theirs in headers]

    def gather(self, value: T, purpose: str = "state.ranks.gather()") -> list[T]:
        """Return each rank's `value`, in two collectives."""
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value)
        sizes = [size for (size,) in self.meet(purpose, len(payload))]
        return [pickle.loads(theirs) for theirs in self.swap_bytes(payload, sizes)]

    def stack(self, tensor: Tensor, purpose: str = "a report") -> Tensor:
        """After a meeting: stack a CPU tensor that has the same shape on all ranks."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self._notify("exchange")
        work: Any = dist.all_gather(list(stacked), tensor, self._group, async_op=True)
        try:
            work.wait(_WARN_AFTER)
        except RuntimeError:
            if not work.is_completed():
                warn(
                    f"Rank {self.rank} has waited {_WARN_AFTER.seconds} s for the other ranks at "
                    f"{purpose}. If the job hangs, UnevenDataGuard and StallGuard will say why."
                )
            work.wait()
        self._notify("exchanged")
        return stacked

    def add_up(self, tensor: Tensor) -> None:
        """After a meeting: sum a CPU tensor over ranks, in place."""
        dist.all_reduce(tensor, group=self._group)

    def swap_bytes(self, payload: bytes, sizes: Sequence[int]) -> list[bytes]:
        """After a meeting that told everyone the `sizes`: return each rank's payload."""
        padded = torch.frombuffer(bytearray(payload.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        stacked = self.stack(padded).numpy()
        return [row[:size].tobytes() for row, size in zip(stacked, sizes, strict=True)]

    def trip(self, error: GuardError, moment: str) -> None:
        """Raise `error` on all ranks: now if they all trip at this moment, else when next met."""
        if self.size == 1:
            raise error
        if self._tripped is not None:
            return
        self._tripped = error
        self.store.add(f"tripped/{moment}", 1)
        everyone = self._poll(f"tripped/{moment}", _UNANIMITY_PATIENCE)
        # The first verdict binds all, or a straggler could meet while the others train on.
        verdict = self.store.compare_set(f"verdict/{moment}", "", "now" if everyone else "later")
        if verdict == b"now":
            self.meet(moment)

    def expect_everyone(self, call: str, mend: str, *, judge: bool = True) -> None:
        """Fail, where `judge` is true, if not all ranks make this call, as under `if rank == 0`."""
        if self.size == 1:
            return
        self._calls[call] += 1
        key = f"{call}/{self._calls[call]}"
        self.store.add(key, 1)
        if judge and not self._poll(key, _CALL_PATIENCE):
            raise RankMismatchError(
                f"Rank {self.rank} {call}, and after {_CALL_PATIENCE:.0f} s not all ranks had. "
                f"{mend}"
            )

    def gather_unwaited(self, value: T) -> list[T | None]:
        """In a failing run, where a collective could hang: return what ranks leave in the store."""
        heard: list[T | None] = [None] * self.size
        heard[self.rank] = value
        if self.size == 1:
            return heard
        with contextlib.suppress(RuntimeError):  # The store goes when the rank that serves it goes.
            self.store.set(f"last/{self.rank}", pickle.dumps(value))
            self.store.add("last/spoken", 1)
            everyone = self._poll("last/spoken", _FAILURE_PATIENCE)
            for rank in range(self.size):
                if everyone or self.store.check([f"last/{rank}"]):
                    heard[rank] = pickle.loads(self.store.get(f"last/{rank}"))
        return heard

    def leave_together(self) -> None:
        """After `gather_unwaited`: wait a little, as a launcher ends all ranks once one exits."""
        if self.size > 1:
            with contextlib.suppress(RuntimeError):
                self.store.add("last/left", 1)
                spoken = self.store.add("last/spoken", 0)
                wait_until(lambda: self.store.add("last/left", 0) >= spoken, _FAILURE_PATIENCE)

    def _poll(self, counter: str, patience: float) -> bool:
        return wait_until(lambda: self.store.add(counter, 0) >= self.size, patience)

    def _shared_error(self, purpose: str) -> GuardError:
        payload = pickle.dumps((purpose, _portable(self._tripped), self._progress.step))
        sizes = self.stack(torch.tensor([len(payload)], device="cpu")).flatten().tolist()
        reports = [pickle.loads(theirs) for theirs in self.swap_bytes(payload, sizes)]
        own, self._tripped = self._tripped, None
        tripped = [(error.step, rank) for rank, (_, error, _) in enumerate(reports) if error]
        if tripped:
            _, first = min(tripped)
            error = reports[first][1]
            if error.rank is None and len(tripped) < self.size:
                error.rank = first
            return error.with_traceback(own.__traceback__ if own else None)
        places = ranks_by({rank: place for rank, (place, _, _) in enumerate(reports)})
        where = "; ".join(f"{name_ranks(ranks)} at {place}" for place, ranks in places.items())
        return RankMismatchError(
            f"The ranks are out of step: {where}. Give every rank the same number of training "
            "batches, and evaluate, checkpoint and log a Metric on all ranks together.",
            step=min(step for *_, step in reports),
            places=places,
        )


def wait_until(condition: Callable[[], bool], patience: float, pause: float = 0.005) -> bool:
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def group_timeout() -> timedelta:
    """Wait as long as the job's own group would, since a new group does not inherit that."""
    return max([dist.distributed_c10d.default_pg_timeout, *timeouts_of(dist.group.WORLD)])


def destroy_group(group: Any) -> None:
    # The user may already have destroyed all groups.
    with contextlib.suppress(ValueError, AssertionError, RuntimeError):
        dist.destroy_process_group(group)


def _portable(error: GuardError | None) -> GuardError | None:
    """Return an error that other ranks can unpickle, even if its class is a local one."""
    try:
        pickle.dumps(error)
    except (pickle.PicklingError, AttributeError, TypeError):
        assert error is not None
        return GuardError(f"{type(error).__name__}: {error}", step=error.step, rank=error.rank)
    return error
