"""The thread that notices when the training thread, and those of all other ranks, stand still."""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType

from stepwatch.callbacks.stall_guard.heartbeats import SILENCE, Heard, Heartbeat, Heartbeats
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
    _judge: Callable[[Mapping[int, Heard]], BaseException]  # Makes the error.
    _end: Callable[[BaseException], None]  # Ends the process.

    def __post_init__(self) -> None:
        position, timeout = self.position, self._timeout
        self.heartbeats = Heartbeats(self._ranks, Heartbeat(0, position.place, 0, timeout))
        self._interval = min(timeout / 10, SILENCE / 4)
        self._watched = threading.get_ident()
        self._armed_at = 0.0
        self._stopping = threading.Event()
        self._ending = False
        self._thread = threading.Thread(target=self._watch, name="stepwatch-stall", daemon=True)
        self._arm(position.allowance)
        self.heartbeats.send(self._heartbeat())
        self._thread.start()

    def move(self, position: Position) -> None:
        """Hear of progress, from the training thread."""
        if self._ending and threading.get_ident() == self._watched:
            self._thread.join()  # Too late: the process is about to exit.
        earlier, self.position = self.position, position
        if self._ending:
            return
        if position.allowance != earlier.allowance or position.ended:
            # What comes next may hold the GIL from its start, and peers go by the last heartbeat.
            self._arm(position.allowance)
            self.heartbeats.send(self._heartbeat())
        elif position.since > self._armed_at + SILENCE / 2:
            self._arm(position.allowance)  # A store that holds up the thread must not end the job.

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        while not self._stopping.wait(self._interval):
            if (error := self._look()) is not None:
                self._ending = True
                self._end(error)

    def _look(self) -> BaseException | None:
        position = self.position
        if (frame := sys._current_frames().get(self._watched)) is not None:
            position.allowance = max(position.allowance, self._excuse(frame))
        del frame  # It keeps the step's tensors alive.
        own = self._heartbeat()
        self._arm(own.remaining if own.remaining > 0 else self._timeout)
        self.heartbeats.send(own)
        if (verdict := self.heartbeats.verdict()) is not None:
            return verdict
        # Listening begins early, because it takes time to tell that a rank is silent.
        if own.idle < own.remaining:
            return None
        heard = self.heartbeats.listen() | {self._ranks.rank: Heard(own, time.monotonic())}
        if all(each.overdue for each in heard.values()) and self.position is position:
            return self.heartbeats.agree_on(self._judge(heard))
        return None

    def _heartbeat(self) -> Heartbeat:
        position = self.position
        idle = time.monotonic() - position.since
        said = position.step, position.place, idle, position.allowance - idle, position.ended
        if idle < position.allowance:
            return Heartbeat(*said)
        frame = sys._current_frames().get(self._watched)
        stack = "".join(traceback.format_stack(frame, limit=8)) if frame else ""
        return Heartbeat(*said, collectives_begun(), stack)

    def _arm(self, seconds: float) -> None:
        self._armed_at = time.monotonic()
        faulthandler.dump_traceback_later(seconds + 2 * SILENCE, file=STDERR, exit=True)
