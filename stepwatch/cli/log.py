"""A log as one row a step, in order of step."""

import marshal
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from stepwatch.cli.errors import InputError
from stepwatch.cli.formats import Reading, open_rows
from stepwatch.cli.lines import Row, Values
from stepwatch.cli.search import find_log


class Log:
    """Iterates over a file's steps in order. Rows of one step merge by key; the later value wins.

    The last line of a file can change its first step, so no step is final until all is read. The
    rows wait in a temporary database on disk, which keeps memory flat whatever their order.

    Attributes:
        is_jsonl: Whether it is in stepwatch's own format.
        keys: Every key in the file.
        step_count: The number of distinct steps.
    """

    def __init__(self, path: Path, reading: Reading, database: sqlite3.Connection) -> None:
        self.path = path
        self.is_jsonl = reading.is_jsonl
        self.keys: set[str] = set()
        self._database = database
        database.execute("CREATE TABLE rows (step INTEGER, packed BLOB)")
        database.executemany("INSERT INTO rows VALUES (?, ?)", self._pack(reading.rows))
        database.execute("CREATE INDEX by_step ON rows (step)")
        counted = database.execute("SELECT count(DISTINCT step) FROM rows")
        self.step_count: int = counted.fetchone()[0]

    def __iter__(self) -> Iterator[Row]:
        rows = self._database.execute("SELECT step, packed FROM rows ORDER BY step, rowid")
        for step, rows_of_step in groupby(rows, itemgetter(0)):
            values: Values = {}
            for _, packed in rows_of_step:
                values.update(marshal.loads(packed))
            yield step, values

    def require_rows(self) -> None:
        """Refuse a log with nothing in it."""
        if not self.step_count:
            raise InputError(
                f"{self.path} has no rows. Check that the run took a step, "
                "and that it logs to this path."
            )

    def _pack(self, rows: Iterable[Row]) -> Iterator[tuple[int, bytes]]:
        for step, values in rows:
            self.keys.update(values)
            yield step, marshal.dumps(values)


@contextmanager
def open_log(path: Path, rows: Iterator[Row] | None = None) -> Iterator[Log]:
    """Read and check the whole of `path`, once, so it may be a pipe or still be growing.

    Given `rows`, nothing is read, and `path` is only their name.
    """
    try:
        with closing(sqlite3.connect("")) as database:  # no name: on disk, and gone when closed
            if rows is None:
                with open_rows(path := find_log(path)) as reading:
                    log = Log(path, reading, database)
            else:
                log = Log(path, Reading(rows), database)
            yield log
    except sqlite3.OperationalError as error:
        raise InputError(
            f"can't sort {path} in the temporary folder: {error}. "
            "Set TMPDIR to a folder with room for a copy of the log."
        ) from error
