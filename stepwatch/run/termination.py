"""Delivers the finished steps' rows on SIGTERM, which would otherwise end the process at once.

A Python handler would not run while the main thread waits in a collective, and code that asks for
the present handler would take ours for someone's wish. So faulthandler hears the signal: it is
native, `signal.getsignal` does not show it, and it writes to a pipe on which a thread waits.
"""

import faulthandler
import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from signal import SIGTERM
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., None])

_HALT_PATIENCE = 0.5
_DEADLINE = 4.0  # Seconds from the signal to the end of the process.


class Rescue(NamedTuple):
    """What a run can do for its rows.

    Attributes:
        wind_down: Ends it from another thread, within so many seconds.
        report: Delivers what it can from a signal handler, and goes on.
    """

    wind_down: Callable[[float], None]
    report: Callable[[], None]


class _Listener:
    """There is one for all runs of the process."""

    def __init__(self) -> None:
        self.rescues: list[Rescue] = []
        self.holds, self.held_back = 0, False
        self.main_thread = threading.get_ident()
        self._halted = threading.Event()
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._thread = threading.Thread(target=self._listen, name="stepwatch-sigterm", daemon=True)
        self._thread.start()

    def follow(self) -> None:
        """Take the signal if nobody handles it, and else come ahead of their handler."""
        handler = signal.getsignal(SIGTERM)
        if handler == signal.SIG_DFL:
            faulthandler.unregister(SIGTERM)  # A handler that came and went has displaced it.
            faulthandler.register(SIGTERM, self._write)
        elif callable(handler) and not isinstance(handler, _AfterTheRows):
            signal.signal(SIGTERM, _AfterTheRows(handler))

    def halt_if_signalled(self) -> None:
        pipe = select.poll()  # A new one, since a handler may come here from inside a poll.
        pipe.register(self._read, select.POLLIN)
        while pipe.poll(0):
            self._halted.set()
            with suppress(BaseException):  # A loader raises here when its workers die.
                self._thread.join()

    def stop(self, *, forked: bool = False) -> None:
        handler = signal.getsignal(SIGTERM)
        faulthandler.unregister(SIGTERM)  # It also takes down a handler that was set later.
        if handler is not None:
            signal.signal(SIGTERM, getattr(handler, "their_handler", handler))
        if not forked:
            self.halt_if_signalled()
            os.write(self._write, b"\0")
            self._thread.join()
        os.close(self._read)
        os.close(self._write)

    def _listen(self) -> None:
        if os.read(self._read, 1) == b"\0":  # Otherwise the rest stays, for the main thread to see.
            return
        deadline = time.monotonic() + _DEADLINE
        try:
            self._halted.wait(_HALT_PATIENCE)
            for rescue in self.rescues[::-1]:
                rescue.wind_down(deadline - time.monotonic())
        finally:
            faulthandler.unregister(SIGTERM)
            signal.raise_signal(SIGTERM)
            os._exit(128 + SIGTERM)  # A container's first process ignores it.


class _AfterTheRows:
    """Someone's handler, which may end the process with no further ado."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.their_handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _listener is not None and _listener.holds:
            _listener.held_back = True
            return
        try:
            for rescue in _listener.rescues if _listener else ():
                rescue.report()
        finally:
            self.their_handler(number, frame)


_listener: _Listener | None = None


def listen(cleanup: ExitStack, rescue: Rescue) -> None:
    """Until `cleanup` closes. Only the main thread has a say in signals."""
    global _listener
    if os.name == "posix" and _in_main_thread():
        _listener = _listener or _Listener()
        _listener.rescues.append(rescue)
        _listener.follow()
        cleanup.callback(_stop, rescue)


def follow() -> None:
    """Catch up with handlers that were set or removed since the last call."""
    if _listener is not None and _in_main_thread():
        _listener.follow()


def halt_if_signalled() -> None:
    """Stop the training for good if the process is about to end."""
    if _listener is not None and threading.get_ident() == _listener.main_thread:
        _listener.halt_if_signalled()


def held(method: Method) -> Method:
    """Have a handler wait for the end of a method, in which rows are on their way."""

    @functools.wraps(method)
    def holding(*args: Any) -> None:
        if (listener := _listener) is None or threading.get_ident() != listener.main_thread:
            return method(*args)
        listener.halt_if_signalled()
        listener.holds += 1
        try:
            return method(*args)
        finally:
            listener.holds -= 1
            if listener.held_back and not listener.holds:
                listener.held_back = False
                signal.raise_signal(SIGTERM)

    return cast(Method, holding)


def _stop(rescue: Rescue) -> None:
    global _listener
    if _listener is not None and rescue in _listener.rescues:
        _listener.rescues.remove(rescue)
        if not _listener.rescues and _in_main_thread():
            _listener.stop()
            _listener = None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


_masks: dict[int, Any] = {}  # By the thread that forks.


def _before_fork() -> None:
    """A signal for the child must wait until that has let go of the parent's pipe."""
    if _listener is not None:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])


def _after_fork() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    global _listener
    if _listener is not None:
        _listener.stop(forked=True)
        _listener = None
    _after_fork()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
