"""A log by key, without what a later attempt has done again."""

import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from stepwatch.cli.errors import InputError
from stepwatch.cli.keys import is_learning_rate, loss_key
from stepwatch.cli.lines import MAX_STEP, Row
from stepwatch.cli.series import StoredSeries
from stepwatch.cli.store import RECORD, Store


class Rewind(NamedTuple):
    """After step `left`, the log went on with step `to`."""

    left: int
    to: int


class Attempt(Mapping[str, StoredSeries]):
    """The latest attempt's series, by key. Of two values for one step, the later counts.

    Where the log goes back, all that was logged before is dropped from that step on. The values
    wait in `file`, so memory holds only the piece of a series that is in use.

    Attributes:
        span: The first and the last step that has a row, or nothing.
        rewinds: Where the log went back.
        pacing_key: Whose steps tell that: the loss, or else the key with the most values. One key
            decides, because hosts mix the rows of writers that count steps in their own ways.
            The learning rate only tells of it sooner.
    """

    def __init__(self, rows: Iterable[Row], file: IO[bytes]) -> None:
        store = Store(rows, file)
        counts = store.counts
        self.pacing_key = loss_key(counts) or max(counts, key=counts.__getitem__, default="")
        turns = _find_turns(store, self.pacing_key)
        if rate := max(filter(is_learning_rate, counts), key=counts.__getitem__, default=None):
            turns = _told_sooner(turns, store, self.pacing_key, rate)
        self.rewinds = list(map(Rewind, turns["step"][:, 0].tolist(), turns["step"][:, 1].tolist()))
        # The new attempt may have logged other keys of its first step just before the pacing key.
        self._last_rows = (turns["row"] - [0, 1]).ravel()
        redone_from = np.append(turns["step"][:, 1:] + [0, 1], MAX_STEP + 1)
        self._redone_from = np.minimum.accumulate(redone_from[::-1])[::-1]
        self.span: list[int] = []
        for records in map(self._latest, store.as_written(None)):
            if len(steps := np.append(records["step"], np.array(self.span, np.int64))):
                self.span = [int(steps.min()), int(steps.max())]
        stored = {key: StoredSeries(partial(store.by_step, key, self._latest)) for key in counts}
        self._series = {key: series for key, series in stored.items() if series.size}

    def __getitem__(self, key: str) -> StoredSeries:
        return self._series[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def _latest(self, records: np.ndarray) -> np.ndarray:
        if not self.rewinds:
            return records
        redone_from = self._redone_from[self._last_rows.searchsorted(records["row"])]
        return records[records["step"] < redone_from]


def _find_turns(store: Store, key: str) -> np.ndarray:
    """The records of `key` before and after each place where the log goes back."""

    def neighbours() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        last = None
        for records in store.as_written(key):
            records = records if last is None else np.concatenate([last, records])
            last = records[-1:]
            yield records[:-1], records[1:]

    turns, count = [np.empty((0, 2), RECORD)], store.counts[key]
    # If no step was done twice, the rows are at most sorted by something else.
    if sum(len(piece.steps) for piece in store.by_step(key)) < count:
        repeats = sum((after["step"] == before["step"]).sum() for before, after in neighbours())
        # A writer that logs each microbatch repeats every step, and has not gone back.
        goes_back = np.less if 2 * repeats >= count - 1 > 1 else np.less_equal
        for before, after in neighbours():
            is_turn = goes_back(after["step"], before["step"])
            turns.append(np.stack([before[is_turn], after[is_turn]], axis=1))
    return np.concatenate(turns)


def _told_sooner(turns: np.ndarray, store: Store, key: str, rate: str) -> np.ndarray:
    """A resumed run may log its `rate` long before its next `key`. No evaluation logs a rate."""
    # After the last record of `key`, a turn may be still to come.
    ahead = np.array([[(0, 0, 0), (MAX_STEP, MAX_STEP, 0)]], RECORD)
    ahead[0, 0] = deque(store.as_written(key), maxlen=1)[0][-1]
    gaps, sooner, replaced = np.concatenate([turns, ahead]), [], []
    for turn in _find_turns(store, rate):
        place = gaps["row"][:, 1].searchsorted(turn["row"][0], side="right")
        (left, to), (its_left, its_to) = turn, gaps[place]
        is_in_gap = its_left["row"] < to["row"] < its_to["row"]
        counts_steps = left["step"] > its_left["step"] // 2  # And not epochs.
        if is_in_gap and counts_steps and to["step"] < min(left["step"], its_to["step"]):
            for field in "row", "step":
                left[field] = max(left[field], its_left[field])
            sooner.append(turn[None])
            replaced.append(place)
    turns = np.concatenate([np.delete(gaps, [*replaced, len(turns)], axis=0), *sooner])
    return turns[turns["row"][:, 1].argsort()]


@contextmanager
def open_attempt(rows: Iterable[Row]) -> Iterator[Attempt]:
    """Read all of `rows`, in the file's order. The attempt can be used until the block ends."""
    with ExitStack() as cleanup:
        try:
            attempt = Attempt(rows, cleanup.enter_context(tempfile.TemporaryFile()))
        except OSError as error:
            raise InputError(
                f"can't write to the temporary folder: {error.strerror}. "
                "Set TMPDIR to a folder with room for a copy of the log."
            ) from error
        yield attempt
