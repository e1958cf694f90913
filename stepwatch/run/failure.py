"""The end of a run that failed. Nothing here may hide the error, or wait long for another rank."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stepwatch.core.errors import GuardError, headline, warn
from stepwatch.distributed.ranks import digest
from stepwatch.run import checkpoint
from stepwatch.run.failure_notice import Notice
from stepwatch.run.reports.reporter import Waiting
from stepwatch.run.run import Run
from stepwatch.run.stored_shares import StoredShares

# A launcher answers a lost rank with SIGTERM, which leaves the others 4 seconds.
_PATIENCE_AFTER_A_LOSS = 2.5


class Remains(NamedTuple):
    """What some failing ranks leave for the others.

    Attributes:
        saved: Whether each of them could take its share of the checkpoint.
        share: The digest of that share, if they all have the same.
    """

    waiting: Waiting
    saved: bool
    share: int | None

    def joined(self, other: "Remains") -> "Remains":
        share = self.share if self.share == other.share else None
        return Remains(self.waiting.joined(other.waiting), self.saved and other.saved, share)


def wind_down(
    run: Run, error: BaseException, patience: float | None = None, *, announce: bool = True
) -> None:
    """Deliver the rows so far, keep the state for a last checkpoint, and tell of the failure.

    Args:
        patience: The most seconds for each of two waits: for the other ranks to come, and to leave.
        announce: False if only the watching has failed, and the job goes on.
    """
    run.ending = True
    run.dispatcher.running = None  # A thread that is stuck may be in a hook.
    mailbox, step, notice = run.ranks.mailbox, run.state.step, None
    with best_effort():
        notice = Notice.of(error, step)
        mailbox.tell(notice.cause, notice)
        if patience is None and notice.is_lost_connection:
            patience = _PATIENCE_AFTER_A_LOSS
    with best_effort():
        if run.progress.ready and run.progress.stepped and not run.capture.active:
            run.close_step(managed=False)
    (own, shares), remains = own_remains(run), None
    with best_effort():
        remains = mailbox.reduce(own, Remains.joined, patience)
    with best_effort():
        if notice is not None:
            notice = _first_cause(run, error, notice, all_answered=remains is not None)
    with best_effort():
        _salvage(run, error, own.waiting, remains, shares)
    announce &= not isinstance(error, SystemExit) or bool(error.code)
    if notice and announce and mailbox.is_lowest():
        _announce(run, notice)  # Rank 0 speaks, unless it is stuck or dead.
    for bound in run.callbacks.hooks["on_exception"]:
        with best_effort():
            bound.function(run.state, error)
    run.reporter.close()
    if run.ranks.rank == 0 and run.last_state is not None:
        with best_effort():  # It is the one that saves, perhaps when the store has gone.
            run.last_state = checkpoint.complete(run.last_state)
    mailbox.leave_together(patience)


def own_remains(run: Run) -> tuple[Remains, StoredShares | None]:
    """Return this rank's waiting rows, and leave its share of the checkpoint in the store."""
    share, waiting, shares = None, Waiting.nothing(), None
    with best_effort():
        if run.started:
            shares = StoredShares(run.ranks, share := checkpoint.own_share(run))
    with best_effort():  # The device may be what has failed.
        waiting = run.reporter.waiting()
    return Remains(waiting, shares is not None, digest(share or b"")), shares


def wind_down_within(
    run: Run, error: BaseException, seconds: float, patience: float | None = None
) -> None:
    """In yet another thread, since reading the rows from a stuck device never ends."""
    closer = threading.Thread(target=wind_down, args=(run, error, patience), daemon=True)
    closer.start()
    closer.join(seconds)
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
            stream = sys.stderr if run.settings.shield else None  # A watched script's is its own.
            print(f"\n{notice.annotation()}", file=stream, flush=True)


def _first_cause(run: Run, error: BaseException, own: Notice, *, all_answered: bool) -> Notice:
    """Note the other ranks' causes on the error. Later ones tend to be echoes of the first."""
    told = run.ranks.mailbox.causes() or [(own, run.ranks.rank, 1)]
    for notice, rank, _ in told:
        if notice.cause != own.cause:
            error.add_note(f"Rank {rank} failed with {notice.cause}")
    first, rank, sharing = told[0]
    if not all_answered and first.is_lost_connection:
        # The store may have gone with the rank that served it.
        lost = 1 - rank if run.ranks.size == 2 else run.ranks.mailbox.absentee()
        first = first.as_echo_of(lost, seen_by=rank)
        error.add_note(first.message)
        return first
    if not all_answered and first.is_sigterm and (lost := run.ranks.mailbox.absentee()) is not None:
        why = f"Rank {lost} did not answer. A launcher ends the other ranks when one is killed."
        return first._replace(message=f"{first.message} {why}".strip(), rank=lost)
    return first._replace(rank=rank) if first.rank is None and sharing == 1 else first


def _salvage(
    run: Run,
    error: BaseException,
    own: Waiting,
    remains: Remains | None,
    shares: StoredShares | None,
) -> None:
    if run.started:
        run.last_state = checkpoint.assemble(run, [])
    if remains is None:
        if own.rows and run.ranks.rank == 0:
            absent = run.ranks.mailbox.absentee()
            warn(
                f"The rows from step {own.rows[0].step} on are lost: they need values from "
                f"{'a rank' if absent is None else f'rank {absent}'}, which did not answer. "
                "Lower report_every to lose fewer."
            )
        return
    if shares is not None and remains.saved and run.last_state is not None:
        shares.alike = remains.share is not None
        run.last_state["ranks"] = shares
    try:
        run.rows.deliver(run.reporter.salvage(remains.waiting))
    except GuardError as finding:
        error.add_note(f"The last rows also show {headline(finding)}")
    if shares is not None:  # They were taken before these callbacks saw the last rows.
        replicated = run.callbacks.declaring(lambda each: each.replicated)
        shares.newer = {name: callback.state_dict() for name, callback in replicated.items()}


@contextmanager
def best_effort() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"While stepwatch ended a failed run: {headline(error)}", stacklevel=3)
