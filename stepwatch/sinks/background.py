"""Sending rows from a thread, so that a slow tracker does not hold up the training."""

import atexit
import hashlib
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

Rows = list[dict[str, float]]


class Destination(Protocol):
    """One tracker run. Its methods are called only from the sending thread."""

    def send(self, rows: Rows, wall_time: float) -> None: ...

    def release(self) -> None: ...


class BackgroundSink(ABC):
    """A sink that queues its rows for a thread, which lives from the first write until `close`.

    Every row that may not have arrived is counted in an error from `close`. The first loss of each
    kind is also raised by `write`, after that has queued its own rows.

    Args:
        max_queued_values: Beyond this many waiting values, the oldest writes are dropped.
        close_timeout: How many seconds `close` waits for a tracker that accepts nothing.
    """

    def __init__(self, *, max_queued_values: int = 1_000_000, close_timeout: float = 120.0) -> None:
        if not isinstance(max_queued_values, int) or max_queued_values < 1:
            raise ValueError(
                f"max_queued_values must be a whole number from 1 up, not {max_queued_values!r}."
            )
        if not isinstance(close_timeout, int | float) or not close_timeout > 0:
            raise ValueError(f"close_timeout must be seconds above 0, not {close_timeout!r}.")
        self._max_queued_values = max_queued_values
        self._close_timeout = min(close_timeout, threading.TIMEOUT_MAX)
        self._sender: _Sender | None = None

    @abstractmethod
    def _destination(self) -> Destination:
        """Find the user's run. Called by the first `write`, on its thread."""

    def write(self, rows: Rows) -> None:
        """Queue rows without waiting for the tracker."""
        if not rows:
            return
        batch = _Batch([dict(row) for row in rows], time.time())
        if self._sender is None:
            try:
                destination = self._destination()
            except Exception as error:
                self._raise([_Loss.of(batch).describe(str(error))], error)
            self._sender = _Sender(destination, self._max_queued_values)
            atexit.register(self.close)
        self._sender.put(batch)
        if news := self._sender.losses(only_new=True):
            self._raise(news, self._sender.error)

    def close(self) -> None:
        """Wait until the queued rows are sent. The user's run stays open."""
        sender, self._sender = self._sender, None
        if sender is None:
            return
        atexit.unregister(self.close)
        sender.drain(self._close_timeout)
        if losses := sender.losses(only_new=False):
            self._raise(losses, sender.error)

    def _raise(self, losses: list[str], cause: Exception | None) -> NoReturn:
        raise RuntimeError(f"{type(self).__name__}: {' '.join(losses)}") from cause

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_sender": None}


@dataclass(frozen=True)
class _Batch:
    rows: Rows
    wall_time: float

    @property
    def size(self) -> int:
        return sum(map(len, self.rows))


@dataclass(frozen=True)
class _Loss:
    rows: int
    first_step: float
    last_step: float

    @classmethod
    def of(cls, batch: _Batch) -> "_Loss":
        steps = [row["step"] for row in batch.rows]
        return cls(len(steps), min(steps), max(steps))

    def __add__(self, other: "_Loss") -> "_Loss":
        first, last = min(self.first_step, other.first_step), max(self.last_step, other.last_step)
        return _Loss(self.rows + other.rows, first, last)

    def describe(self, reason: str) -> str:
        if self.rows == 1:
            return f"1 row of step {self.first_step} may be missing: {reason}"
        steps = f"steps {self.first_step} to {self.last_step}"
        return f"{self.rows} rows from {steps} may be missing: {reason}"


_FULL = "the tracker fell behind and the queue filled up. Log less, or raise max_queued_values."
_STALLED = "closing gave up on the tracker. Check its connection, or raise close_timeout."
_FAILED = "the tracker failed with {error!r}."


class _Sender:
    """The queue and the thread of one run."""

    def __init__(self, destination: Destination, max_queued_values: int) -> None:
        self.error: Exception | None = None
        self._destination = destination
        self._max_queued_values = max_queued_values
        self._changed = threading.Condition()
        self._queue: deque[_Batch] = deque()
        self._queued_values = 0
        self._in_flight: _Batch | None = None
        self._last_sent: _Batch | None = None
        self._closing = False
        self._released = False
        self._losses: dict[str, _Loss] = {}
        self._told: set[str] = set()
        # A daemon, so that a tracker that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name="stepwatch-sink", daemon=True)
        self._thread.start()

    def put(self, batch: _Batch) -> None:
        with self._changed:
            # The newest rows stay, because they explain a run that is about to fail.
            while self._queue and self._queued_values + batch.size > self._max_queued_values:
                self._lose(self._take(), _FULL)
            self._queue.append(batch)
            self._queued_values += batch.size
            self._changed.notify_all()

    def drain(self, timeout: float) -> None:
        """Wait for the thread to end, for as long as the tracker keeps accepting rows."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            while not self._released and self._wait_for_progress(timeout):
                pass
            if not self._released:
                if unconfirmed := self._in_flight or self._last_sent:
                    self._lose(unconfirmed, _STALLED)
                while self._queue:
                    self._lose(self._take(), _STALLED)
                return
        self._thread.join()

    def losses(self, *, only_new: bool) -> list[str]:
        with self._changed:
            reasons = [reason for reason in self._losses if not (only_new and reason in self._told)]
            self._told.update(reasons)
            return [self._losses[r].describe(r.format(error=self.error)) for r in reasons]

    def _wait_for_progress(self, wait: float) -> bool:
        sent = self._last_sent
        return self._changed.wait_for(lambda: self._released or self._last_sent is not sent, wait)

    def _take(self) -> _Batch:
        batch = self._queue.popleft()
        self._queued_values -= batch.size
        return batch

    def _lose(self, batch: _Batch, reason: str) -> None:
        loss = _Loss.of(batch)
        self._losses[reason] = self._losses[reason] + loss if reason in self._losses else loss

    def _next(self) -> _Batch | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            self._in_flight = self._take() if self._queue else None
            return self._in_flight

    def _run(self) -> None:
        while batch := self._next():
            try:
                self._destination.send(batch.rows, batch.wall_time)
                self._settle(batch, None)
            except Exception as error:
                self._settle(batch, error)
        try:
            self._destination.release()
        except Exception as error:
            if self._last_sent:
                self._settle(self._last_sent, error)
        with self._changed:
            self._released = True
            self._changed.notify_all()

    def _settle(self, batch: _Batch, error: Exception | None) -> None:
        with self._changed:
            self._in_flight = None
            if error is None:
                self._last_sent = batch
            else:
                self.error = error
                self._lose(batch, _FAILED)
            self._changed.notify_all()


def stand_in(key: str, *, acceptable: str) -> str:
    """Mark `acceptable`, a mended `key`, so that it differs from that of any other key.

    The mark depends on the key alone, so a resumed run continues the same series.
    """
    return f"{acceptable}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
