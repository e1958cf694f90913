"""Finding the log that a folder stands for."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path

from stepwatch.cli.errors import InputError
from stepwatch.cli.formats import read_rows
from stepwatch.cli.formats.event_files import event_files
from stepwatch.cli.formats.trainer_state import TRAINER_STATE
from stepwatch.cli.lines import decode, open_bytes
from stepwatch.cli.outputs import FINDINGS, rows_files, rows_name
from stepwatch.cli.progress import warn
from stepwatch.cli.text import listing, natural_order

DEEPEST = 4  # As in outputs/<day>/<time>/lightning_logs/version_0, from `outputs`.
_TEXT_NAME = re.compile(r"[^.].*\.(jsonl|ndjson|csv|tsv)(\.gz)?", re.IGNORECASE)
_STEP = re.compile(r'"step"\s*:|(^|[,;\t|])[ "]*step[ "]*([,;\t|]|$)', re.IGNORECASE)
_VERSION = re.compile(r"version_[0-9]+")
_DATED = re.compile(r"[A-Z][a-z]{2}[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}_.*")


def find_log(path: Path) -> Path:
    """`path` itself, or the one log in that folder."""
    if not path.is_dir():
        return path
    if not (log := search(path)):
        raise no_log_in(path)
    return log


def search(folder: Path) -> Path | None:
    """The one log in `folder`, if it has any: a file, or a folder of event files."""
    try:
        logs = _logs_in(folder, DEEPEST)
    except OSError as error:
        raise InputError(f"can't read {error.filename}: {error.strerror}.") from error
    if len(logs) > 1:
        raise InputError(f"{folder} holds several logs: {listing(logs)}. Give one of them.")
    if logs and logs[0] not in (folder, folder / rows_name(1)):
        warn(f"{folder}: reading {logs[0]}")
    return logs[0] if logs else None


def no_log_in(folder: Path) -> InputError:
    return InputError(
        f"{folder} has no {rows_name(1)}, metrics.csv, {TRAINER_STATE}, event file or other log. "
        "Give the folder that the run wrote to, or the log itself."
    )


def _logs_in(folder: Path, depth: int) -> list[Path]:
    """A folder's own logs hide those below it. Text goes before events, which have fewer digits."""
    if (ours := rows_files(folder)) or (folder / FINDINGS).exists():
        return ours
    entries = sorted(folder.iterdir(), key=lambda each: natural_order(each.name))
    texts = list(filter(_is_text_log, entries))
    if texts and not (folder / TRAINER_STATE).is_file():
        return texts
    if states := _trainer_states(folder, entries):
        return texts + states
    if event_files(folder):
        return [folder]
    below = {each: logs for each in _folders(entries, depth) if (logs := _logs_in(each, depth - 1))}
    # The hosts number or date a folder for each run, and the latest stands for the rest.
    versions = [each for each in below if _VERSION.fullmatch(each.name)]
    dated = [each for each in below if _DATED.fullmatch(each.name) and below[each] == [each]]
    dated.sort(key=lambda each: natural_order(event_files(each)[-1].name))
    earlier = {*versions[:-1], *dated[:-1]}
    return [log for each, logs in below.items() if each not in earlier for log in logs]


def _folders(entries: list[Path], depth: int) -> Iterator[Path]:
    for each in entries if depth else ():
        if each.is_dir() and not each.name.startswith(".") and os.access(each, os.R_OK | os.X_OK):
            yield each


def _is_text_log(path: Path) -> bool:
    """A data set or a table of predictions has such a name too, but no steps."""
    if not (_TEXT_NAME.fullmatch(path.name) and path.is_file()):
        return False
    if path.name == "metrics.csv":
        return True
    with open_bytes(path) as file:
        start = decode(file).read(2**16).lstrip()
    return not start or bool(_STEP.search(start.partition("\n")[0]))


def _trainer_states(folder: Path, entries: list[Path]) -> list[Path]:
    """Each holds the history so far, so the last is enough, unless two runs shared the folder."""
    places = [each for each in entries if re.fullmatch(r"checkpoint-[0-9]+", each.name)]
    states = [file for each in [*places, folder] if (file := each / TRAINER_STATE).is_file()]
    if not states:
        return []
    last, newest = states[-1], max(reversed(states), key=os.path.getmtime)
    if newest == last:
        return [last]
    # A copy of the folder has its times in any order, so the histories decide.
    with redirect_stderr(io.StringIO()):
        history, part = (list(map(repr, read_rows(each))) for each in (last, newest))
    return [last] if history[: len(part)] == part else [newest, last]
