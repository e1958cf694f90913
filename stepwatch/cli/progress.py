"""Output to a terminal. The progress bar is our own because `compare` runs without any extra."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from stepwatch.cli.text import printable

Item = TypeVar("Item")

BAR_WIDTH = 24
REDRAW_SECONDS = 0.1


def with_progress(
    items: Iterable[Item], label: str, share_done: Callable[[int], float]
) -> Generator[Item, None, None]:
    """Yield `items`, under a bar on standard error if that is a terminal.

    `share_done` is given the number of items so far, and returns a share between 0 and 1.
    """
    if not sys.stderr.isatty():
        yield from items
        return
    line = ""
    next_draw = time.monotonic()
    try:
        for count, item in enumerate(items):
            if time.monotonic() >= next_draw:
                next_draw = time.monotonic() + REDRAW_SECONDS
                line = _bar(label, min(share_done(count), 1.0))
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Print a line to standard error, in place of a bar that may be there."""
    wipe = f"\r{' ' * (shutil.get_terminal_size().columns - 1)}\r" if sys.stderr.isatty() else ""
    print(wipe + printable(message), file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    try:
        print("\n".join(lines), flush=True)
    except BrokenPipeError:  # As under `| head`. The verdict stands, and the exit must not flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _bar(label: str, share: float) -> str:
    line = f"[{'#' * round(share * BAR_WIDTH):-<{BAR_WIDTH}}] {share:4.0%} {printable(label)}"
    return line[: shutil.get_terminal_size().columns - 1]  # a wrapped line can't be redrawn
