"""Rows in a JSON Lines file."""

import json
import math
import os
from pathlib import Path
from typing import BinaryIO

from stepwatch.core.state import Row

_BLOCK = 1 << 16


class JsonlSink:
    """Appends one strict JSON object a row to `path`, and flushes at each report.

    Non-finite values are written as `"nan"`, `"inf"` and `"-inf"`. A resumed run adds to the same
    file, after removing a last line that a killed job left unfinished. Rows that could not be
    written are tried again at the next report.

    Args:
        path: The file.

    Examples:
        >>> sink = JsonlSink("runs/baseline.jsonl")
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.is_dir():
            raise IsADirectoryError(f"JsonlSink needs the path of a file, and {path} is a folder.")
        self._unwritten = b""

    def write(self, rows: list[Row]) -> None:
        lines = (json.dumps({k: _strict(v) for k, v in row.items()}) + "\n" for row in rows)
        self._unwritten += "".join(lines).encode()
        self._flush()

    def close(self) -> None:
        if self._unwritten:
            self._flush()

    def _flush(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.is_file():
            with self.path.open("r+b") as file:
                _end_last_line(file)
        with self.path.open("ab", buffering=0) as raw:
            written = 0
            try:
                while written < len(self._unwritten):
                    written += raw.write(self._unwritten[written:])
            finally:
                self._unwritten = self._unwritten[self._unwritten.rfind(b"\n", 0, written) + 1 :]


def _strict(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _end_last_line(file: BinaryIO) -> None:
    start = file.seek(0, os.SEEK_END)
    tail = b""
    while start and b"\n" not in tail:
        size = min(start, _BLOCK if tail else 1)
        start = file.seek(start - size)
        tail = file.read(size) + tail
    line = tail[tail.rfind(b"\n") + 1 :]
    end = file.seek(0, os.SEEK_END)
    torn = line and line.startswith(b'{"step"'[: len(line)]) and not _is_json(line)
    if torn:
        file.truncate(end - len(line))
    elif line:  # A whole row, or something that is not ours to remove.
        file.write(b"\n")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
