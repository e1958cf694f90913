"""JSON Lines, as `JsonlSink` writes them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepwatch.cli.errors import InputError
from stepwatch.cli.lines import UNDECODABLE, BadRow, Lines, Row, excerpt, parse_step
from stepwatch.cli.progress import warn

NONFINITE_SPELLINGS = ("nan", "inf", "-inf")
EXAMPLE = 'Each line must be one object, such as {"step": 7, "train/loss": 1.5}.'
NESTING_LIMIT = "A row is flat: the limit for nesting is one object, with no list or object inside."


class _Unfinished(BadRow):
    """A line may be the start of a row."""


def read_jsonl(path: Path, lines: Lines) -> Iterator[Row]:
    """Yield each line's step and values. A torn last line is left out, with a warning."""
    for number, line in lines:
        try:
            if text := line.strip():
                yield _parse_line(text)
        except BadRow as error:
            if line.endswith("\n") or not isinstance(error, _Unfinished):
                raise InputError(f"{path}:{number}: {error}") from None
            warn(f"{path}:{number}: left out the torn last line.")


def parse_row(row: object) -> Row:
    """Check one object, which is changed in place."""
    if not isinstance(row, dict):
        raise BadRow(f"found {excerpt(row)}, which is not an object. {EXAMPLE}")
    if "step" not in row:
        raise BadRow(f'the row has no "step". {EXAMPLE}')
    step = parse_step(row.pop("step"))
    for key, value in row.items():
        if type(value) is not float:
            row[key] = _parse_value(key, value)
    return step, row


def is_number(value: object) -> bool:
    if type(value) is int:
        return abs(value) <= sys.float_info.max
    return type(value) is float or (isinstance(value, str) and value in NONFINITE_SPELLINGS)


def _parse_line(line: str) -> Row:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        fault = _Unfinished if _is_cut_short(line, error) else BadRow
        reason = error.msg.removesuffix(" at")
        raise fault(f"not JSON ({reason} at column {error.colno}). {EXAMPLE}") from None
    except RecursionError:
        raise BadRow(f"the line is nested too deeply. {NESTING_LIMIT}") from None
    except ValueError:
        raise BadRow("a number has too many digits for a float.") from None
    if UNDECODABLE in line:
        raise BadRow("the line is not valid UTF-8. Save the file as UTF-8.")
    return parse_row(row)


def _is_cut_short(line: str, error: json.JSONDecodeError) -> bool:
    # Some file systems fill the end of a file with zeros after a crash.
    if line.removesuffix(UNDECODABLE).endswith("\0"):
        return line.startswith(("{", "\0"))
    if not line.startswith("{") or error.msg == "Extra data":
        return False
    return not line.endswith("}") or error.msg.startswith("Unterminated string")


def _parse_value(key: str, value: Any) -> float:
    if is_number(value):
        return float(value)
    rule = (
        NESTING_LIMIT
        if isinstance(value, list | dict)
        else 'A value must be a float, "nan", "inf" or "-inf". Leave out a key that has none.'
    )
    raise BadRow(f"{excerpt(key)} is {excerpt(value)}. {rule}")
