"""Reads the JSON files that a run leaves beside its rows."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepwatch.cli.errors import InputError
from stepwatch.cli.lines import open_text
from stepwatch.cli.outputs import FORMAT

MAX_LENGTH = 64 * 2**20


@contextmanager
def reading(path: Path, kind: str, advice: str) -> Iterator[dict[str, Any]]:
    """Yield the file's fields. A `ValueError` from the block says what is wrong with them."""
    with open_text(path) as file:
        text = file.read(MAX_LENGTH + 1)
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is over the limit of {MAX_LENGTH:,} characters")
        fields = json.loads(text)
        if not isinstance(fields, dict) or "format" not in fields:
            raise ValueError('it has no "format"')
        if (given := fields["format"]) != FORMAT:
            raise ValueError(f"it has format {given!r}, and this stepwatch reads {FORMAT}")
        yield fields
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not a {kind} file: {reason}. {advice}") from None
