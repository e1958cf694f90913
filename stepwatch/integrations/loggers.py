"""Rows in a host's loggers, which are the user's too, and must come to no harm by them."""

import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from stepwatch.compat.patches import before_method, wrap_method
from stepwatch.core.errors import WarnOnce, headline
from stepwatch.core.state import Row, State
from stepwatch.sinks.background import BackgroundSink, Rows
from stepwatch.sinks.series import LastSteps

_SLOW_SECONDS, _SLOW_CALLS = 0.002, 3  # A logger is slow if so many calls in a row wait so long.
_RESCUE_SECONDS = 1.5
_KEY_ARGUMENTS = ("metrics", "payload", "logs", "key", "name", "tag", "data")


@dataclass
class History:
    """What is known of a logger, from this run and earlier ones.

    Attributes:
        theirs: The keys that the user logs.
        ours: The keys that we have logged.
        steps: Where, if the logger needs that to take a key back.
    """

    theirs: set[str] = field(default_factory=set)
    ours: set[str] = field(default_factory=set)
    steps: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    last_steps: LastSteps = field(default_factory=LastSteps)


class HostLogger:
    """One logger of a host. A subclass says how to write to it, and how the user does.

    Attributes:
        every_rank: Whether it gets rows on other ranks than 0.
        hides_later_steps: Whether a value for an earlier step hides the rest of its series.
        may_use_thread: Whether it may be called from another thread, if it turns out to be slow.
        takes_back: Whether `take_back` works, so that no row needs to wait for the user's keys.
    """

    every_rank = hides_later_steps = takes_back = False
    may_use_thread = True

    def __init__(self, logger: Any) -> None:
        self.logger, self.name = logger, type(logger).__name__
        self.history, self.warn = History(), WarnOnce()
        self._waiting: Rows = []
        self._lock = threading.RLock()
        self._training_thread = threading.get_ident()
        self._users_calls = 0  # In progress, in that thread.
        self._thread: _LoggerThread | None = None
        self._slow_calls = 0
        self._sending: int | None = None  # The thread whose calls are ours, and not the user's.

    def log(self, values: Row, step: int) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Put on disk what the logger holds, and leave it open."""

    def attach(self, cleanup: ExitStack) -> None:
        """Begin to `listen` to the user's calls."""

    def announced(self) -> Iterable[str]:
        """Return keys that the host has got from the user, and will log later."""
        return ()

    def take_back(self, key: str) -> None:
        """Remove the values that we have logged under this key."""

    def taken(self, keys: Iterable[str]) -> set[str]:
        """Return those of our keys that are in the way of the user's."""
        return self.history.theirs.intersection(keys)

    def listen(self, cleanup: ExitStack, owner: Any, *methods: str) -> None:
        """Take turns with calls of these methods, and hear of the key or keys that they get."""
        for method in methods:
            if hasattr(owner, method) and hasattr(owner, "__dict__"):
                wrap_method(cleanup, owner, method, self._on_call)

    def finish_before(self, cleanup: ExitStack, method: str) -> None:
        """Hand over all rows before this method closes the logger."""
        if hasattr(self.logger, method) and hasattr(self.logger, "__dict__"):
            before_method(cleanup, self.logger, method, self.drain)

    def hear(self, keys: Iterable[str]) -> None:
        """Leave these keys to the user."""
        if new := set(keys) - self.history.theirs:
            self.history.theirs |= new
            self._give_up(self.taken(tuple(self.history.ours)))

    def write(self, rows: Iterable[Row], *, wait: bool = False) -> None:
        self._waiting += rows
        if wait:
            return
        self.hear(self.announced())
        if self._thread is not None and self._thread.refused:
            self._end_thread()
        rows, self._waiting = self._waiting, []
        self._give_up(taken := self.taken(set().union(*rows) - {"step"}))
        rows = [{key: value for key, value in row.items() if key not in taken} for row in rows]
        self.history.ours.update(*(row.keys() - {"step"} for row in rows))
        if rows := [row for row in rows if len(row) > 1]:
            self.send(rows)

    def send(self, rows: Rows) -> None:
        """Log rows that have none of the user's keys."""
        self._call_each(rows)

    def _call_each(self, rows: Rows) -> None:
        for index, row in enumerate(rows):
            if self._slow_calls >= _SLOW_CALLS and self.may_use_thread and not _in_mlflow_run():
                self._thread = self._thread or _LoggerThread(self._call_when_free)
                with self.shielded("fell behind"):
                    self._thread.write(rows[index:])
                return
            # Only waiting counts: a thread would not spare the training any of Python's work.
            busy = time.perf_counter() - time.thread_time()
            with self.shielded(f"refused stepwatch's row of step {row['step']}"):
                self._call(row)
            waited = time.perf_counter() - time.thread_time() - busy
            self._slow_calls = self._slow_calls + 1 if waited > _SLOW_SECONDS else 0

    def drain(self) -> None:
        self.write([])
        # A signal's handler may have come between, and the thread would wait for this one.
        if not (self._users_calls and threading.get_ident() == self._training_thread):
            self._end_thread()

    def close(self) -> None:
        self.drain()
        with self.shielded("could not be flushed"), self._lock:
            self.flush()

    @contextmanager
    def shielded(self, what: str, culprit: Any = None) -> Iterator[None]:
        """Turn an error into a warning, one for each kind of error."""
        try:
            yield
        except Exception as error:
            name = self.name if culprit is None else type(culprit).__name__
            message = f"{name} {what}, and the training goes on: {headline(error)}"
            self.warn(message, topic=f"{name} {type(error)}")

    def _call(self, row: Row) -> None:
        values = dict(row)
        step = int(values.pop("step"))
        with self._lock:
            self._sending = threading.get_ident()
            try:
                self.log(values, step)
            finally:
                self._sending = None

    def _call_when_free(self, row: Row) -> None:
        while self._users_calls:  # The lock alone would let a backlog keep the user waiting.
            time.sleep(0.001)
        self._call(row)

    def _on_call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A logger may have a thread of its own, for which a call that holds the lock is waiting.
        if (caller := threading.get_ident()) == self._sending or caller != self._training_thread:
            return method(*args, **kwargs)
        given = (*args, *(kwargs[name] for name in _KEY_ARGUMENTS if name in kwargs))
        keys = next((each for each in given if isinstance(each, str | Mapping)), ())
        self._users_calls += 1
        try:
            with self._lock:
                self.hear([keys] if isinstance(keys, str) else keys)
                return method(*args, **kwargs)
        finally:
            self._users_calls -= 1

    def _give_up(self, keys: set[str]) -> None:
        written = keys & self.history.ours
        self.history.ours -= written
        for key in written:
            self.take_back(key)
        for key in sorted(keys):
            mixed = key in written and not self.takes_back
            self.warn(
                f"stepwatch's {key!r} clashes with a key that you log yourself, so it stays out of "
                f"the host's logger{', apart from its values so far' * mixed}. To keep both, "
                "rename yours, or give the adapter sinks=, which get all of stepwatch's keys.",
                topic=key,
            )

    def _end_thread(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            with self.shielded("fell behind"):
                thread.close()
            if thread.refused:  # It may be tied to its own thread, as an SQLite connection is.
                self.may_use_thread = False
                self._call_each(thread.refused)


class HostLoggers:
    """The sink that stands for a host's loggers in one run.

    Args:
        loggers: Those that get the rows.
        others: Those that hold only the user's values, and are flushed at the end too.
        earlier: The same of the adapter's last run.
    """

    every_rank = True

    def __init__(
        self,
        loggers: Sequence[HostLogger] = (),
        others: Sequence[HostLogger] = (),
        earlier: "HostLoggers | None" = None,
    ) -> None:
        self._loggers, self._others = loggers, others
        self._warn: WarnOnce = earlier._warn if earlier else WarnOnce()
        histories = earlier._histories if earlier else ()
        for each in (*loggers, *others):
            known = (history for one, history in histories if one is each.logger)
            each.history, each.warn = next(known, each.history), self._warn
        self._histories: list[tuple[Any, History]] = [(one.logger, one.history) for one in loggers]
        self._training_thread = threading.get_ident()
        self._holding = False

    def attach(self, state: State) -> None:
        """Once the run has started, begin to listen to the loggers that this rank writes to."""
        state.cleanup.callback(vars(self).update, _loggers=(), _others=())  # They hold the model.
        self._loggers = [each for each in self._loggers if each.every_rank or not state.ranks.rank]
        for each in self._loggers:
            each.history.last_steps.training = state.progress.training
            with each.shielded("could not be watched for your own keys"):
                each.attach(state.cleanup)

    def hold(self) -> None:
        """Keep rows back until `release`, since the user may be about to log the same keys."""
        self._holding = True

    def release(self) -> None:
        if self._holding:
            self._holding = False
            self.write([])

    def write(self, rows: list[Row]) -> None:
        # Another thread leaves it to `close`, as the training may be stuck inside a logger.
        elsewhere = threading.get_ident() != self._training_thread
        for each in self._loggers:
            own = each.history.last_steps.keep(rows) if each.hides_later_steps else rows
            each.write(own, wait=elsewhere or (self._holding and not each.takes_back))

    def close(self) -> None:
        """Flush all loggers. Another thread than the training's waits only briefly for that."""
        closes = [each.close for each in (*self._loggers, *self._others)]
        if threading.get_ident() == self._training_thread:
            for close in closes:
                close()
            return
        threads = [threading.Thread(target=close, daemon=True) for close in closes]
        deadline = time.monotonic() + _RESCUE_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _in_mlflow_run() -> bool:
    """A run is active in one thread alone. In another, a logger would begin a new one."""
    return "mlflow" in sys.modules and sys.modules["mlflow"].active_run() is not None


def kinds_of(logger: Any, *packages: str) -> dict[str, Any]:
    """Return, by name, those of a logger's classes that come from these packages."""
    kinds = type(logger).__mro__
    return {kind.__name__: kind for kind in kinds if kind.__module__.startswith(packages)}


class _LoggerThread(BackgroundSink):
    """Calls a slow logger. From its first error on, rows are kept in `refused` instead."""

    def __init__(self, call: Callable[[Row], None]) -> None:
        super().__init__()
        self._call = call
        self.refused: Rows = []

    def _destination(self) -> "_LoggerThread":
        return self

    def send(self, rows: Rows, wall_time: float) -> None:
        left = deque(rows)
        with suppress(Exception):
            while left and not self.refused:
                self._call(left[0])
                left.popleft()
        self.refused += left

    def release(self) -> None:
        """The logger is the host's to close."""
