"""A log by key, without what a later attempt has done again."""

import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple

import numpy as np

from stepwatch.cli.errors import InputError
from stepwatch.cli.keys import loss_key
from stepwatch.cli.lines import MAX_STEP, Row
from stepwatch.cli.series import Series

_VALUES_IN_MEMORY = 2**18
_RECORD = np.dtype([("row", np.int64), ("value", np.float64)])


class Rewind(NamedTuple):
    """After step `left`, the log went on with step `to`."""

    left: int
    to: int


class Attempt(Mapping[str, Series]):
    """The latest attempt's series, by key. Of two values for one step, the later counts.

    Where the log goes back, all that was logged before is dropped from that step on. The values
    wait in `file`, and each lookup reads one key's, so memory holds only the series in use.

    Attributes:
        steps: Every step that has a row, in order.
        rewinds: Where the log went back.
        pacing_key: Whose steps tell that: the loss, or else the key with the most values. One key
            decides, because hosts mix the rows of writers that count steps in their own ways.
    """

    def __init__(self, rows: Iterable[Row], file: IO[bytes]) -> None:
        self._file = file
        self._chunks: dict[str, list[tuple[int, int]]] = defaultdict(list)  # Offsets and sizes.
        self._counts: Counter[str] = Counter()
        self._row_steps = self._store(rows)
        self.pacing_key = loss_key(self._counts) or max(
            self._counts, key=self._counts.__getitem__, default=""
        )
        self.rewinds, self._is_kept = self._find_rewinds()
        self.steps = np.unique(self._row_steps[self._is_kept])
        self._keys = {
            key: None
            for key in self._counts
            if not self.rewinds or self._is_kept[self._read(key)["row"]].any()
        }

    def __getitem__(self, key: str) -> Series:
        if key not in self._keys:
            raise KeyError(key)
        records = self._read(key)
        if self.rewinds:
            records = records[self._is_kept[records["row"]]]
        series = Series(self._row_steps[records["row"]], records["value"].copy())
        if (np.diff(series.steps) > 0).all():
            return series
        series = series.pick(np.argsort(series.steps, kind="stable"))
        return series.pick(np.diff(series.steps, append=MAX_STEP + 1) > 0)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def _store(self, rows: Iterable[Row]) -> np.ndarray:
        """Rows with the same keys form a table, which spares a loop over each row's values."""
        steps, waiting = array("q"), 0
        tables: dict[tuple[str, ...], tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        for step, values in rows:
            numbers, cells = tables[tuple(values)]
            numbers.append(len(steps))
            cells.extend(values.values())
            steps.append(step)
            if (waiting := waiting + len(values) + 1) >= _VALUES_IN_MEMORY:
                self._write(tables)
                tables.clear()
                waiting = 0
        self._write(tables)
        return np.array(steps, np.int64)

    def _write(self, tables: dict[tuple[str, ...], tuple[list[int], list[float]]]) -> None:
        parts = defaultdict(list)
        for keys, (numbers, cells) in tables.items():
            table = np.empty((len(keys), len(numbers)), _RECORD)
            table["row"], table["value"] = numbers, np.reshape(cells, table.shape[::-1]).T
            for key, column in zip(keys, table, strict=True):
                parts[key].append(column)
        for key, columns in parts.items():
            records = np.concatenate(columns)
            records = records[np.argsort(records["row"], kind="stable")]
            self._chunks[key].append((self._file.tell(), records.nbytes))
            self._counts[key] += len(records)
            self._file.write(records.tobytes())
        self._file.flush()

    def _read(self, key: str) -> np.ndarray:
        packed = bytearray()
        for offset, size in self._chunks.get(key, ()):
            self._file.seek(offset)
            packed += self._file.read(size)
        return np.frombuffer(packed, _RECORD)

    def _find_rewinds(self) -> tuple[list[Rewind], np.ndarray]:
        """Return them, and for each row whether it is of the latest attempt."""
        rows = self._read(self.pacing_key)["row"]
        steps = self._row_steps[rows]
        moves = np.diff(steps)
        # A writer that logs each microbatch repeats every step, and has not gone back.
        is_turn = moves < 0 if 2 * (moves == 0).sum() >= len(moves) > 1 else moves <= 0
        # If no step was done twice, the rows are merely sorted by something else.
        turns = np.flatnonzero(is_turn) if len(np.unique(steps)) < len(steps) else moves[:0]
        redone_from = np.full(len(self._row_steps), MAX_STEP + 1)
        # The new attempt may have logged other keys of its first step just before the pacing key.
        redone_from[rows[turns + 1] - 1] = steps[turns + 1] + 1
        redone_from[rows[turns]] = steps[turns + 1]
        redone_from = np.minimum.accumulate(redone_from[::-1])[::-1]
        rewinds = list(map(Rewind, steps[turns].tolist(), steps[turns + 1].tolist()))
        return rewinds, self._row_steps < redone_from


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
