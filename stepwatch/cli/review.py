"""What `report` and `check` both know of a run: its latest attempt, and the verdicts on it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from stepwatch.cli.attempt import Attempt, Rewind, open_attempt
from stepwatch.cli.errors import InputError
from stepwatch.cli.failure import Failure, read_failure
from stepwatch.cli.folder import RunFolder
from stepwatch.cli.formats import read_rows
from stepwatch.cli.text import listing, plural
from stepwatch.cli.verdicts import Judgement, Verdict, judge

_CLOSING_SECONDS = 2  # For which a failed run may still write to its log.


@dataclass
class Review:
    """One log, judged.

    Attributes:
        failure: How the run failed, unless that was an earlier attempt. It is not a verdict.
    """

    path: Path
    attempt: Attempt
    judgement: Judgement
    failure: Failure | None = None

    @property
    def has_fault(self) -> bool:
        return bool(self.failure) or any(v.severity == "fault" for v in self.judgement.verdicts)

    @property
    def all_clear(self) -> bool:
        return not self.failure and all(v.severity == "note" for v in self.judgement.verdicts)


@contextmanager
def open_reviews(path: Path, failure_file: Path | None = None) -> Iterator[list[Review]]:
    """Review a log, or each log in a folder of `stepwatch run`. A failure goes with the last.

    A run can fail before it has a log, and then its attempt is empty.
    """
    folder = RunFolder(path) if path.is_dir() else None
    is_current = bool(folder and folder.has_record and not failure_file)
    failure_file = failure_file or (folder.failure if folder else None)
    failure = read_failure(failure_file) if failure_file else None
    with ExitStack() as cleanup:
        reviews = []
        for log in folder.logs if folder else [path]:
            record = folder.record_of(log) if folder else None
            may_be_empty = bool(
                failure or (record and record.findings) or (folder and folder.faults)
            )
            is_absent = may_be_empty and not log.exists()
            attempt = cleanup.enter_context(open_attempt(() if is_absent else read_rows(log)))
            if not attempt and not may_be_empty:
                raise InputError(
                    f"{log} has {'steps, but no values' if attempt.span else 'no rows'}. "
                    "Check that the run took a step, and that it logs to this path."
                )
            reviews.append(review := Review(log, attempt, judge(attempt, record)))
            if attempt.rewinds:
                review.judgement.add(_went_back(attempt.rewinds))
            if is_absent:
                review.judgement.add(Verdict("note", "No rows", f"There is no log at {log}."))
        for fault in folder.faults if folder else ():
            review.judgement.add(Verdict("warning", "The watching ended early", fault))
        if failure and failure_file:
            if not is_current and (reason := _outlived(review, failure, failure_file)):
                evidence = f"{failure_file.name} tells of {failure.headline}, but {reason}."
                title = "The failure file is of an earlier attempt"
                review.judgement.add(Verdict("note", title, evidence))
            else:
                review.failure = failure
        yield reviews


def _outlived(review: Review, failure: Failure, file: Path) -> str | None:
    """How the log shows that it was written after `failure`, if it does."""
    attempt, key = review.attempt, review.attempt.pacing_key
    if not attempt:
        return None
    newer_by = review.path.stat().st_mtime - file.stat().st_mtime
    end, last = max([failure.step or 0, *failure.rows]), attempt.span[-1]
    # With no rows in the file, only the time tells it from a later attempt that logged nothing.
    if last > end and ((failure.rows and failure.step is not None) or newer_by > _CLOSING_SECONDS):
        return f"the log goes on to step {last}"
    if not failure.rows or not any(each.left >= max(failure.rows) for each in attempt.rewinds):
        return None
    if key not in attempt:
        return "the latest attempt does not have its rows"
    steps, values = attempt[key].at(list(failure.rows))
    ours = dict(zip(steps.tolist(), values.tolist(), strict=True))
    if any(key in row and not _alike(ours.get(at), row[key]) for at, row in failure.rows.items()):
        return "the latest attempt does not have its rows"
    return "the log was written later" if newer_by > _CLOSING_SECONDS else None


def _alike(ours: float | None, theirs: object) -> bool:
    if ours is not None and isinstance(theirs, float) and math.isfinite(ours):
        return math.isclose(ours, theirs, rel_tol=1e-3)  # Hosts round what they log.
    return ours == theirs or str(ours) == str(theirs)


def _went_back(rewinds: list[Rewind]) -> Verdict:
    places = [f"from step {left} to step {to}" for left, to in rewinds[:3]]
    return Verdict(
        "note",
        f"The log goes back {plural(len(rewinds), 'time')}",
        f"It goes {listing(places, len(rewinds))}. Only the latest attempt counts.",
        steps=[rewinds[-1].to],
    )
