"""Delivers the finished steps' rows on SIGTERM, which would otherwise end the process at once."""

import _thread
import ctypes
import os
import select
import signal
import threading
import time
from contextlib import suppress
from types import FrameType

from stepwatch.distributed.side_group import wait_until
from stepwatch.run import active, failure
from stepwatch.run.run import Run
from stepwatch.run.signals import in_bookkeeping

_HALT_PATIENCE = 0.5
_RANK_PATIENCE = 1.6
_DEADLINE = 4.0  # Seconds from the signal to the end of the process.


class _Listener:
    """A handler, and a thread for when the main one is blocked and cannot run it."""

    def __init__(self) -> None:
        self._handled, self._halted, self._ending = (threading.Event() for _ in range(3))
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._their_handler = signal.signal(signal.SIGTERM, self._handle)
        self._their_pipe = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        self._thread = threading.Thread(target=self._listen, name="stepwatch-sigterm", daemon=True)
        self._thread.start()

    def stop(self, *, forked: bool = False) -> None:
        """Put back what was there, unless someone has replaced ours since."""
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._their_handler)
        if (pipe := signal.set_wakeup_fd(self._their_pipe)) != self._write:
            signal.set_wakeup_fd(pipe)
        if not forked:
            os.write(self._write, b"\0")
            self._thread.join()
        os.close(self._read)
        os.close(self._write)

    @property
    def _fatal(self) -> bool:
        """Whether SIGTERM would end the process, were it not for us."""
        ours = signal.getsignal(signal.SIGTERM) == self._handle
        return ours and self._their_handler == signal.SIG_DFL

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not (self._fatal or self._handled.is_set()):
            self._pass_on(number, frame)
        elif not self._thread.is_alive():  # Someone has put this handler back after the run.
            _die()
        else:
            self._handled.set()
            with suppress(BlockingIOError):
                os.write(self._write, bytes([number]))  # The wakeup pipe may be another's by now.
            while self._ending.is_set() or not in_bookkeeping(frame):
                self._halted.set()
                with suppress(BaseException):  # A loader raises here when its workers die.
                    self._thread.join()

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        """Another handler decides, and it may end the process with no further ado."""
        try:
            for run in active.runs:
                if run.ranks.size == 1 and not (in_bookkeeping(frame) or run.capture.active):
                    run.settle_for_checkpoint(interrupted=True)
                    run.report()
        finally:
            if callable(self._their_handler):
                self._their_handler(number, frame)

    def _listen(self) -> None:
        numbers = b""
        while 0 not in numbers:
            was_fatal = self._fatal  # A handler may put ours back before this thread wakes.
            came = select.select([self._read], [], [], 0.25)[0]
            numbers = os.read(self._read, 64) if came else b""
            if self._handled.is_set() or (signal.SIGTERM in numbers and was_fatal and self._fatal):
                self._end_process()
            if self._their_pipe != -1:
                with suppress(OSError):
                    os.write(self._their_pipe, numbers.replace(b"\0", b""))

    def _end_process(self) -> None:
        began = time.monotonic()
        try:
            self._handled.set()
            while not self._halted.wait(0.002) and time.monotonic() < began + _HALT_PATIENCE:
                _thread.interrupt_main(signal.SIGTERM)  # Until it falls between two events.
            for run in active.runs[::-1]:
                self._wind_down(run, began + _DEADLINE - time.monotonic())
        finally:
            _die()

    def _wind_down(self, run: Run, seconds: float) -> None:
        if run.ending:
            wait_until(lambda: run.progress.closed, seconds)
        else:
            self._ending.set()
            error = SystemExit("The process was ended by SIGTERM.")
            failure.wind_down_within(run, error, seconds, _RANK_PATIENCE)


_listeners: list[_Listener] = []  # At most one, for all runs of the process.


def listen(run: Run) -> None:
    """Until the end of the run. Only the main thread can have a say in signals."""
    handler = signal.getsignal(signal.SIGTERM)
    if _in_main_thread() and not _listeners and (callable(handler) or handler == signal.SIG_DFL):
        _listeners.append(_Listener())
    run.cleanup.callback(_stop_after_last_run)


def _stop_after_last_run() -> None:
    if _listeners and _in_main_thread() and all(run.progress.closed for run in active.runs):
        _listeners.pop().stop()


def _stop_in_child() -> None:
    """Or the signal that ends a worker would reach the parent's thread, through the pipe."""
    if _listeners:
        _listeners.pop().stop(forked=True)


def _in_main_thread() -> bool:
    return os.name == "posix" and threading.current_thread() is threading.main_thread()


def _die() -> None:
    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # Python's is for the main thread alone.
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process ignores it.


if os.name == "posix":
    os.register_at_fork(after_in_child=_stop_in_child)
