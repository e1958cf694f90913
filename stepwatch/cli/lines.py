"""From the bytes of a file to lines of text, and what the rows of every format share."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from stepwatch.cli.errors import InputError
from stepwatch.cli.progress import with_progress

Values = dict[str, float]
Row = tuple[int, Values]
Lines = Iterable[tuple[int, str]]

MAX_LINE_LENGTH = 16 * 2**20
MAX_DOCUMENT_LENGTH = 64 * 2**20
MAX_STEP = 2**53  # the last integer that the page's JavaScript holds exactly
UNDECODABLE = "\ufffd"
_GZIP_START = b"\x1f\x8b"


class BadRow(Exception):
    """A line or a record is not a row. Its reader adds where it is."""


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, and unpack it if it is gzipped."""
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(_GZIP_START)
            yield cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if is_packed else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged or unfinished gzip file: {error}.") from error
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from error


def decode(file: io.BufferedReader) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, as `json.loads` takes them. Other bytes become `UNDECODABLE`."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")


def read_lines(path: Path, file: io.BufferedReader) -> Generator[tuple[int, str], None, None]:
    """Yield each line, with its line end, after its number."""
    size = path.stat().st_size if path.is_file() else 0
    lines = with_progress(
        iter(partial(decode(file).readline, MAX_LINE_LENGTH + 1), ""),
        f"reading {path}",
        lambda _: os.lseek(file.fileno(), 0, os.SEEK_CUR) / size if size else 0.0,
    )
    with closing(lines):
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
                limit = f"{MAX_LINE_LENGTH:,} characters"
                raise InputError(f"{path}:{number}: the line is over the limit of {limit}.")
            yield number, line.lstrip("\ufeff")  # logs joined with `cat` keep each one's mark


def parse_document(pieces: Iterable[str]) -> Any:
    """Parse a whole JSON file, or raise a `ValueError` that says why not."""
    text = io.StringIO()
    for piece in pieces:
        text.write(piece)
        if text.tell() > MAX_DOCUMENT_LENGTH:
            raise ValueError(f"it is over the limit of {MAX_DOCUMENT_LENGTH:,} characters")
    try:
        return json.loads(text.getvalue())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_step(step: object) -> int:
    if (type(step) is int or type(step) is float) and 0 <= step <= MAX_STEP and step == int(step):
        return int(step)
    raise BadRow(f'"step" is {excerpt(step)}. It must be a whole number from 0 to 2**53.')


def excerpt(value: object) -> str:
    """`value` for a message: short, and with no control character."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value, default=repr)
    return text if len(text) <= 80 else f"{text[:77]}..."
