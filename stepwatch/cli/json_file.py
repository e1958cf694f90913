"""Reads the JSON files that a run leaves beside its rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepwatch.cli.errors import InputError
from stepwatch.cli.lines import MAX_DOCUMENT_LENGTH, decode, open_bytes, parse_document
from stepwatch.cli.outputs import FORMAT


@contextmanager
def reading(path: Path, kind: str, advice: str) -> Iterator[dict[str, Any]]:
    """Yield the file's fields. A `ValueError` from the block says what is wrong with them."""
    with open_bytes(path) as file:
        text = decode(file).read(MAX_DOCUMENT_LENGTH + 1)
    try:
        fields = parse_document([text])
        if not isinstance(fields, dict) or "format" not in fields:
            raise ValueError('it has no "format"')
        if (given := fields["format"]) != FORMAT:
            raise ValueError(f"it has format {given!r}, and this stepwatch reads {FORMAT}")
        yield fields
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not a {kind} file: {reason}. {advice}") from None
