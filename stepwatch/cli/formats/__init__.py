"""From a log of any format to checked rows, in the order in which they were written."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

from stepwatch.cli.errors import InputError
from stepwatch.cli.formats.jsonl import read_jsonl
from stepwatch.cli.formats.table import read_table
from stepwatch.cli.formats.trainer_state import read_trainer_state
from stepwatch.cli.lines import Row, open_bytes, read_lines

# A record's length, its checksum and a time, and then the version that every writer puts first.
_EVENTS_START = re.compile(rb".{4}\0{4}.{,24}brain\.Event:", re.DOTALL)
_DOCUMENT_START = re.compile(r'\{\s*\n|\{.*"log_history"\s*:\s*\[')


class Reading(NamedTuple):
    rows: Iterator[Row]
    is_jsonl: bool = False


@contextmanager
def open_rows(path: Path) -> Iterator[Reading]:
    """The content tells the format, since a pipe has no name. A folder is one of event files."""
    if path.is_dir():
        yield Reading(_read_events(path))
        return
    with open_bytes(path) as file, closing(read_lines(path, file)) as rest:
        if _EVENTS_START.match(file.peek(64)):
            yield Reading(_read_events(path))
            return
        number, first = next((each for each in rest if each[1].strip()), (1, ""))
        start, lines = first.lstrip(), chain([(number, first)], rest)
        if _DOCUMENT_START.match(start):
            text = chain(repeat("\n", number - 1), (line for _, line in lines))
            yield Reading(read_trainer_state(path, text))
        elif start[:1] in ("", "{", "[", "\0"):
            yield Reading(read_jsonl(path, lines), is_jsonl=True)
        else:
            yield Reading(read_table(path, lines))


def read_rows(path: Path) -> Iterator[Row]:
    """Yield each row's step and values."""
    with open_rows(path) as reading:
        yield from reading.rows


def _read_events(path: Path) -> Iterator[Row]:
    try:
        from stepwatch.cli.formats.events import read_events
    except ModuleNotFoundError as error:
        raise InputError(f"can't read {path}. {error}") from error
    return read_events(path)
