"""A log's values in a file, by key."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from stepwatch.cli import series
from stepwatch.cli.lines import MAX_STEP, Row
from stepwatch.cli.series import Series

RECORD = np.dtype([("row", np.int64), ("step", np.int64), ("value", np.float64)])
_Tables = dict[tuple[str, ...], tuple[list[int], list[int], list[float]]]
Filter = Callable[[np.ndarray], np.ndarray]


class Store:
    """Has a record of `row`, `step` and `value` for each value. The key `None` has each row's.

    Attributes:
        counts: How many records each key of the log has.
    """

    def __init__(self, rows: Iterable[Row], file: IO[bytes]) -> None:
        self.counts: Counter[str] = Counter()
        self._file = file
        # Four numbers for each chunk: its offset and size, and its lowest and highest step.
        self._chunks: dict[str | None, array[int]] = defaultdict(lambda: array("q"))
        # Rows with the same keys form a table, which spares a loop over each row's values.
        tables: _Tables = defaultdict(lambda: ([], [], []))
        waiting = 0
        for number, (step, values) in enumerate(rows):
            numbers, steps, cells = tables[tuple(values)]
            numbers.append(number)
            steps.append(step)
            cells.extend(values.values())
            if (waiting := waiting + len(values) + 2) >= series.MOST_VALUES:
                self._write(tables)
                tables.clear()
                waiting = 0
        self._write(tables)

    def as_written(self, key: str | None) -> Iterator[np.ndarray]:
        """The records of `key` in the log's order, a chunk at a time."""
        for offset, size, _, _ in self._index(key):
            yield np.frombuffer(self._read(offset, size), RECORD)

    def by_step(self, key: str, keep: Filter = lambda records: records) -> Iterator[Series]:
        """What `keep` leaves of `key`, in pieces. Of two values for one step, the later counts."""
        start = 0
        while start <= MAX_STEP:
            piece, start = self._piece(key, keep, start)
            if len(piece.steps):
                yield piece

    def _piece(self, key: str, keep: Filter, start: int) -> tuple[Series, int]:
        """The first values from step `start` on, and the step at which the next piece starts."""
        piece, end, packed = series.join([]), MAX_STEP + 1, bytearray()

        def merge() -> tuple[Series, int]:
            records = keep(np.frombuffer(packed, RECORD))
            new = Series(records["step"], records["value"])
            both = series.join([piece, new.pick((start <= new.steps) & (new.steps < end))])
            if not (both.steps[1:] > both.steps[:-1]).all():
                both = both.pick(np.argsort(both.steps, kind="stable"))
                both = both.pick(np.diff(both.steps, append=end) > 0)
            most = series.MOST_VALUES
            return both.pick(slice(most)), int(both.steps[most]) if len(both.steps) > most else end

        for offset, size, lowest, highest in self._index(key):
            if highest >= start and lowest < end:
                packed += self._read(offset, size)
                if 2 * len(packed) > series.MOST_VALUES * RECORD.itemsize:
                    (piece, end), packed = merge(), bytearray()
        return merge() if packed else (piece, end)

    def _index(self, key: str | None) -> Iterator[tuple[int, ...]]:
        return zip(*[iter(self._chunks.get(key, ()))] * 4, strict=True)

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def _write(self, tables: _Tables) -> None:
        parts: dict[str | None, list[np.ndarray]] = defaultdict(list)
        for keys, (numbers, steps, cells) in tables.items():
            table = np.zeros((1 + len(keys), len(numbers)), RECORD)
            table["row"], table["step"] = numbers, steps
            table["value"][1:] = np.reshape(cells, (len(numbers), len(keys))).T
            for key, column in zip((None, *keys), table, strict=True):
                parts[key].append(column)
            self.counts.update(dict.fromkeys(keys, len(numbers)))
        for key, columns in parts.items():
            records = columns[0]
            if len(columns) > 1:
                records = np.concatenate(columns)
                records = records[np.argsort(records["row"], kind="stable")]
            lowest, highest = records["step"].min(), records["step"].max()
            self._chunks[key].extend((self._file.tell(), records.nbytes, lowest, highest))
            self._file.write(records.tobytes())
        self._file.flush()
