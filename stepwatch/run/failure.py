"""The end of a run that failed. Nothing here may hide the error, or wait long for another rank."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from stepwatch.callbacks.row_guard import RowGuard
from stepwatch.core.errors import GuardError
from stepwatch.run import checkpoint
from stepwatch.run.failure_notice import Notice
from stepwatch.run.reports import ledger
from stepwatch.run.reports.reporter import Waiting, headline

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class LastWords(NamedTuple):
    notice: Notice
    time: float
    waiting: Waiting
    state: bytes | None

    @property
    def cause(self) -> str:
        return f"{self.notice.error}: {self.notice.message}"


def wind_down(run: "Run", error: BaseException) -> None:
    """Deliver the rows so far, keep the state for a last checkpoint, and tell of the failure."""
    step, failed_at = run.state.step, time.time()
    with best_effort():
        if run.ready and run.gradients.stepped and not run.capture.active:
            run.close_step()
    state = None
    with best_effort():
        state = checkpoint.own_share(run) if run.started else None
    waiting: Waiting = [], ledger.pack([])
    with best_effort():  # The device may be what has failed.
        waiting = run.reporter.waiting()
    with best_effort():
        heard = run.ranks.last_words(LastWords(Notice.of(error, step), failed_at, waiting, state))
        with best_effort():
            _salvage(run, error, heard)
        if not isinstance(error, SystemExit) or error.code:
            _announce_first_cause(run, heard)
    for callback in run.dispatcher.listeners("on_exception"):
        with best_effort():
            callback.on_exception(run.state, error)
    run.reporter.close()
    run.ranks.leave_together()


def announce(run: "Run", notice: Notice) -> None:
    """Write the failure file and the annotation, where they are wanted. It needs no other rank."""
    if run.settings.failure_file is not None:
        with best_effort():
            notice.write(run.settings.failure_file, run.reporter.recent)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        with best_effort():
            # It must begin a line, and a progress bar may have left one open.
            print(f"\n{notice.annotation()}", flush=True)


def _announce_first_cause(run: "Run", heard: list[LastWords | None]) -> None:
    """Rank 0 speaks, unless it is stuck or dead. Later errors tend to be echoes of the first."""
    failed = {rank: words for rank, words in enumerate(heard) if words is not None}
    if run.ranks.rank != min(failed):
        return
    first = min(failed.values(), key=lambda words: words.time)
    sharing = [rank for rank, words in failed.items() if words.cause == first.cause]
    notice = first.notice
    if notice.rank is None and len(sharing) == 1:
        notice = notice._replace(rank=sharing[0])
    announce(run, notice)


def _salvage(run: "Run", error: BaseException, heard: list[LastWords | None]) -> None:
    own = heard[run.ranks.rank]
    assert own is not None
    causes = {own.cause}
    for rank, words in enumerate(heard):
        if words is not None and words.cause not in causes:
            causes.add(words.cause)
            error.add_note(f"Rank {rank} failed with {words.cause}")
    states = [words.state for words in heard if words is not None and words.state is not None]
    if run.started:
        run.last_state = checkpoint.assemble(run, states if len(states) == len(heard) else [])
    pages, _ = own.waiting
    if None not in heard:
        try:
            run.publisher.deliver(run.reporter.salvage([w.waiting for w in heard if w is not None]))
        except GuardError as finding:
            error.add_note(f"The last rows also show {headline(finding)}")
        _update_row_guards(run)
    elif pages and run.ranks.rank == 0:
        warnings.warn(
            f"The rows from step {pages[0].step} on are lost: they need values from rank "
            f"{heard.index(None)}, which did not answer. Lower report_every to lose fewer.",
            stacklevel=2,
        )


def _update_row_guards(run: "Run") -> None:
    """The ranks' states were taken before these guards saw the last rows."""
    for share in run.last_state["ranks"] if run.last_state else ():
        for name, callback in run.dispatcher.built_ins.items():
            if isinstance(callback, RowGuard):
                share[name]["state"] = callback.state_dict()


@contextmanager
def best_effort() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"While stepwatch ended a failed run: {headline(error)}", stacklevel=3)
