"""The thread that notices when the training thread, and those of all other ranks, stand still."""

import faulthandler
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

from stepwatch.callbacks.stall_guard.heartbeats import SILENCE, Heartbeats
from stepwatch.callbacks.stall_guard.summary import RankSet, Status, Summary
from stepwatch.compat.distributed import collectives_begun
from stepwatch.core.state import RankGroup, RunScoped

STDERR = 2  # faulthandler needs a descriptor, which a replaced sys.stderr may lack.


@dataclass
class Position:
    """Where the training thread is, and for how many seconds it may stay."""

    step: int
    place: str
    allowance: float
    ended: bool = False
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Watchdog(RunScoped):
    """Ends the process once no rank makes progress, with the same error on all of them.

    A Python thread cannot run while another holds the GIL. So faulthandler's timer, which needs no
    GIL, is kept a little behind it: it dumps the stacks and exits with code 1.
    """

    _ranks: RankGroup
    _timeout: float
    position: Position
    _excuse: Callable[[FrameType], float]  # The allowance that the training's stack earns, or 0.
    _judge: Callable[[Summary], BaseException]  # Makes the error.
    _end: Callable[[BaseException], None]  # Ends the process.

    def __post_init__(self) -> None:
        position, timeout = self.position, self._timeout
        self.heartbeats = Heartbeats(self._ranks, Status(0, position.place), timeout)
        self._interval = min(timeout / 10, SILENCE / 4)
        self._watched = threading.get_ident()
        self._armed_at = 0.0
        self._stopping = threading.Event()
        self._ending = False
        self._sending = threading.RLock()  # Or an old heartbeat could overwrite a newer one.
        self._looks_overdue = 0
        self._thread = threading.Thread(target=self._watch, name="stepwatch-stall", daemon=True)
        self._arm(position.allowance)
        self._send()
        self._thread.start()

    def move(self, position: Position) -> None:
        """Hear of progress, from the training thread."""
        self.hold_if_ending()
        earlier, self.position = self.position, position
        if self._ending:
            return
        if position.allowance != earlier.allowance or position.ended:
            # What comes next may hold the GIL from its start, and peers go by the last heartbeat.
            self._arm(position.allowance)
            self._send(to_the_top=position.allowance > earlier.allowance or position.ended)
        elif position.since > self._armed_at + SILENCE / 2:
            self._arm(position.allowance)  # A store that holds up the thread must not end the job.

    def hold_if_ending(self) -> None:
        if self._ending and threading.get_ident() == self._watched:
            self._thread.join()  # Too late: the process is about to exit.

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        if self.position.ended:  # Ranks that ended at one moment may have overwritten each other.
            self._send(to_the_top=True)
        faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        while not self._stopping.wait(self._interval):
            if (verdict := self._look()) is not None:
                self._ending, error = True, self._judge(verdict)
                self.heartbeats.wait_until_known(verdict)
                self._end(error)

    def _look(self) -> Summary | None:
        """Return where the ranks are, if they have stalled."""
        position = self.position
        if (frame := sys._current_frames().get(self._watched)) is not None:
            position.allowance = max(position.allowance, self._excuse(frame))
        del frame  # It keeps the step's tensors alive.
        remaining = position.allowance - (time.monotonic() - position.since)
        self._arm(remaining if remaining > 0 else self._timeout)
        everyone = self._send()
        if (verdict := self.heartbeats.verdict()) is not None:
            return verdict
        if everyone is None or everyone.remaining > 0 or self.position is not position:
            self._looks_overdue = 0
            return None
        # What the others make of the last rank's collectives takes a look a level to get here.
        self._looks_overdue += 1
        if self._looks_overdue <= self.heartbeats.levels:
            return None
        return self.heartbeats.agree_on(everyone)

    def _send(self, *, to_the_top: bool = False) -> Summary | None:
        with self._sending:
            position, rank = self.position, self._ranks.rank
            idle = time.monotonic() - position.since
            remaining = position.allowance - idle
            # Comparing begins early, so that the answers have settled by the verdict.
            standing = self.heartbeats.compare(collectives_begun() if idle > remaining else {})
            stack = "" if remaining > 0 else self._stack()
            status = Status(position.step, position.place, stack, position.ended, *standing)
            seen = math.inf if position.ended else self.heartbeats.count_failures()
            self.own = Summary({status: RankSet.between(rank, rank + 1)}, idle, remaining, seen)
            return self.heartbeats.send(self.own, to_the_top=to_the_top)

    def _stack(self) -> str:
        frame = sys._current_frames().get(self._watched)
        return "".join(traceback.format_stack(frame, limit=8)) if frame else ""

    def _arm(self, seconds: float) -> None:
        self._armed_at = time.monotonic()
        faulthandler.dump_traceback_later(seconds + 2 * SILENCE, file=STDERR, exit=True)
