"""The end of a run that failed. Nothing here may hide the error, or wait long for another rank."""

import os
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stepwatch.core.errors import GuardError, headline, warn
from stepwatch.run import checkpoint
from stepwatch.run.failure_notice import Notice
from stepwatch.run.reports import exchange
from stepwatch.run.reports.reporter import Waiting
from stepwatch.run.run import Run


class RankFailure(NamedTuple):
    """What a failing rank leaves for the others."""

    notice: Notice
    time: float
    waiting: Waiting
    state: bytes | None

    @property
    def cause(self) -> str:
        return f"{self.notice.error}: {self.notice.message}"


def wind_down(run: Run, error: BaseException) -> None:
    """Deliver the rows so far, keep the state for a last checkpoint, and tell of the failure."""
    run.dispatcher.running = None  # A thread that is stuck may be in a hook.
    step, failed_at = run.state.step, time.time()
    with best_effort():
        if run.progress.ready and run.progress.stepped and not run.capture.active:
            run.close_step(managed=False)
    state = None
    with best_effort():
        state = checkpoint.own_share(run) if run.started else None
    waiting: Waiting = [], exchange.pack([])
    with best_effort():  # The device may be what has failed.
        waiting = run.reporter.waiting()
    with best_effort():
        own = RankFailure(Notice.of(error, step), failed_at, waiting, state)
        heard = run.ranks.mailbox.gather_unwaited(own)
        with best_effort():
            _salvage(run, error, heard)
        if not isinstance(error, SystemExit) or error.code:
            _announce_first_cause(run, heard)
    for bound in run.callbacks.hooks["on_exception"]:
        with best_effort():
            bound.function(run.state, error)
    run.reporter.close()
    run.ranks.mailbox.leave_together()


def wind_down_within(run: Run, error: BaseException, patience: float) -> None:
    """In yet another thread, since reading the rows from a stuck device never ends."""
    closer = threading.Thread(target=wind_down, args=(run, error), daemon=True)
    closer.start()
    closer.join(patience)
    innocent = set(range(run.ranks.size)) - set(vars(error).get("ranks", ()))
    if closer.is_alive() and run.ranks.rank == min(innocent, default=0):
        _announce(run, Notice.of(error, run.progress.steps))


def _announce(run: Run, notice: Notice) -> None:
    """Write the failure file and the annotation, where they are wanted. It needs no other rank."""
    if run.settings.failure_file is not None:
        with best_effort():
            notice.write(run.settings.failure_file, run.reporter.recent)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        with best_effort():
            # It must begin a line, and a progress bar may have left one open.
            print(f"\n{notice.annotation()}", flush=True)


def _announce_first_cause(run: Run, heard: list[RankFailure | None]) -> None:
    """Rank 0 speaks, unless it is stuck or dead. Later errors tend to be echoes of the first."""
    failed = {rank: theirs for rank, theirs in enumerate(heard) if theirs is not None}
    if run.ranks.rank != min(failed):
        return
    first = min(failed.values(), key=lambda theirs: theirs.time)
    sharing = [rank for rank, theirs in failed.items() if theirs.cause == first.cause]
    notice = first.notice
    if notice.rank is None and len(sharing) == 1:
        notice = notice._replace(rank=sharing[0])
    _announce(run, notice)


def _salvage(run: Run, error: BaseException, heard: list[RankFailure | None]) -> None:
    own = heard[run.ranks.rank]
    assert own is not None
    causes = {own.cause}
    for rank, theirs in enumerate(heard):
        if theirs is not None and theirs.cause not in causes:
            causes.add(theirs.cause)
            error.add_note(f"Rank {rank} failed with {theirs.cause}")
    states = [theirs.state for theirs in heard if theirs is not None and theirs.state is not None]
    if run.started:
        run.last_state = checkpoint.assemble(run, states if len(states) == len(heard) else [])
    rows, _ = own.waiting
    if None not in heard:
        try:
            run.deliver(run.reporter.salvage([w.waiting for w in heard if w is not None]))
        except GuardError as finding:
            error.add_note(f"The last rows also show {headline(finding)}")
        _update_replicated(run)
    elif rows and run.ranks.rank == 0:
        warn(
            f"The rows from step {rows[0].step} on are lost: they need values from rank "
            f"{heard.index(None)}, which did not answer. Lower report_every to lose fewer."
        )


def _update_replicated(run: Run) -> None:
    """The ranks' states were taken before these callbacks saw the last rows."""
    for share in run.last_state["ranks"] if run.last_state else ():
        for name, callback in run.callbacks.declaring(lambda each: each.replicated).items():
            share[name]["state"] = callback.state_dict()


@contextmanager
def best_effort() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"While stepwatch ended a failed run: {headline(error)}", stacklevel=3)
