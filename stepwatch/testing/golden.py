"""A test's golden file, under the rules of `stepwatch compare`."""

import argparse
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stepwatch.cli.compare import add_options, compared_keys, find_differences
from stepwatch.cli.errors import InputError
from stepwatch.cli.formats.jsonl import parse_row
from stepwatch.cli.lines import BadRow, Row
from stepwatch.cli.log import Log, open_log

RowsOrPath = Iterable[Mapping[str, Any]] | str | os.PathLike[str]

_OPTIONS = ("rtol", "atol", "tolerance", "only", "include", "ignore", "steps")
_UPDATE = "`pytest --stepwatch-update`"


def find_problem(
    source: RowsOrPath, golden: Path, tolerances: dict[str, Any], update: bool
) -> str | None:
    """Why the test fails, if it does. With `update`, `golden` is written first."""
    try:
        options = _parse_options(tolerances)
        if isinstance(source, str | os.PathLike):
            opening = open_log(Path(source))
        else:
            opening = open_log(Path("the run"), _checked(source))
        with opening as run:
            run.require_rows()
            if golden.exists() and run.path.exists() and golden.samefile(run.path):
                raise InputError(f"{run.path} is the golden file itself. Give the run's log.")
            if update:
                find_differences(run, run, options)  # Bad options must not cost the old file.
                _write(run, compared_keys(run, run, options), golden)
            if not golden.exists():
                return f"There is no golden file {golden}. Write it with {_UPDATE}, and commit it."
            with open_log(golden) as trusted:
                trusted.require_rows()
                differences = find_differences(run, trusted, options)
    except (InputError, argparse.ArgumentError) as error:
        return f"stepwatch_golden: {error}"
    if not differences.found:
        return None
    hint = f"\nThe golden file is {golden}. If the change is intended, run {_UPDATE}."
    return "\n".join([*differences.describe(), hint])


def _parse_options(given: dict[str, Any]) -> argparse.Namespace:
    """Go through the command's own parser, so that defaults and refusals are the same."""
    words = []
    for name, value in given.items():
        if name not in _OPTIONS:
            raise InputError(f"there is no argument {name!r}. It takes {', '.join(_OPTIONS)}.")
        if name == "tolerance" and isinstance(value, Mapping):
            value = [f"{glob}={_joined(bounds)}" for glob, bounds in value.items()]
        elif name in ("rtol", "atol", "steps"):
            value = _joined(value)
        words += [f"--{name}={each}" for each in _as_list(value)]
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_options(parser)
    return parser.parse_args(words)


def _joined(value: object) -> str:
    return ":".join("" if each is None else str(each) for each in _as_list(value))


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _checked(rows: Iterable[Mapping[str, Any]]) -> Iterator[Row]:
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping):
        raise InputError(f"got a {type(rows).__name__}. Give a path, or rows such as `sink.rows`.")
    for number, row in enumerate(rows, 1):
        try:
            if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
                raise BadRow('it is not a dict such as {"step": 7, "train/loss": 1.5}.')
            # `tolist` gives the number in a scalar of torch or NumPy.
            yield parse_row({k: v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()})
        except BadRow as error:
            raise InputError(f"row {number}: {error}") from None


def _write(run: Log, keys: set[str], golden: Path) -> None:
    """Only `keys` go in, so that timings don't change the file at each update."""
    with golden.open("w", encoding="utf-8", newline="\n") as file:
        for step, values in run:
            row = {k: v if math.isfinite(v) else str(v) for k, v in values.items() if k in keys}
            if row:
                print(json.dumps({"step": step} | row), file=file)
