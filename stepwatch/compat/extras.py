"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller

open_file_writer = methodcaller("_get_file_writer")  # Of torch's SummaryWriter.


@contextmanager
def needs_extra(extra: str, *packages: str) -> Iterator[None]:
    """Turn a failed import of one of `packages` into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        raise ModuleNotFoundError(
            f"This part of stepwatch needs {error.name}, which is not installed. "
            f"Install the '{extra}' extra: pip install 'stepwatch[{extra}]'",
            name=error.name,
        ) from error
