"""A CSV file with a `step` column, as Lightning writes it or a spreadsheet saves it."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepwatch.cli.errors import InputError
from stepwatch.cli.lines import UNDECODABLE, BadRow, Lines, Row, excerpt, parse_step
from stepwatch.cli.progress import warn

DELIMITERS = ",;\t|"
_NUMBER = re.compile(
    r"[+-]?(?:(?=[.,]?\d)\d*(?P<mark>[.,])?(?(mark)\d*)(?:e[+-]?\d+)?|nan|inf|infinity)",
    re.ASCII | re.IGNORECASE,
)
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{,2}[.,]\d{3}")
_PLAIN_NUMBERS = "Save the numbers with no thousands separator, unit or other format."


def read_table(path: Path, lines: Lines) -> Iterator[Row]:
    """Yield each line's step and values. An empty cell is a key that the row lacks."""
    table = None
    for number, line in lines:
        if not line.strip(f'{DELIMITERS}" \n'):  # a spreadsheet's empty row
            continue
        try:
            if table is None:
                table = _Table(line)
            elif not line.endswith("\n") and table.is_cut_short(line):
                warn(f"{path}:{number}: left out the torn last line.")
            else:
                yield table.parse(number, line)
                if not line.endswith("\n"):  # Unlike an object, a number does not show its end.
                    warn(f"{path}:{number}: the last line has no line end, and is taken as whole.")
        except BadRow as error:
            raise InputError(f"{path}:{number}: {error}") from None
    if table and table.doubt:
        raise InputError(f"{path}:{table.doubt}")


class _Table:
    """The header, and the one decimal mark that all numbers must have.

    Attributes:
        doubt: A line's number and a message, while each number with the mark could be thousands.
    """

    def __init__(self, header: str) -> None:
        self._delimiter, self._names = _parse_header(header)
        self._mark = self._first_marked = self.doubt = ""

    def is_cut_short(self, line: str) -> bool:
        if line.endswith("\0") or line.count('"') % 2:
            return True
        return len(_split(line, self._delimiter)) < len(self._names)

    def parse(self, number: int, line: str) -> Row:
        cells = _split(line, self._delimiter)
        if len(cells) > len(self._names):  # Even empty ones: a decimal comma may have moved them.
            raise BadRow(
                f"the row has {len(cells)} cells, and the header {len(self._names)}. "
                "Name each column, and quote a number that has a comma."
            )
        values = {}
        for column, (name, cell) in enumerate(zip(self._names, cells, strict=False), 1):
            if cell and name:
                values[name] = self._parse_number(number, name, cell)
            elif cell and column > 1:  # pandas writes its index first, with no name.
                raise BadRow(f"column {column} holds {excerpt(cell)}, but has no name.")
        if "step" not in values:
            raise BadRow('the row has no "step".')
        return parse_step(values.pop("step")), values

    def _parse_number(self, number: int, name: str, cell: str) -> float:
        if not (match := _NUMBER.fullmatch(cell)):
            raise BadRow(
                f"{_quote(name, cell)}, which is not a plain number. {_PLAIN_NUMBERS} "
                "Leave a cell empty if it has none, and remove columns of text."
            )
        if (mark := match["mark"]) and (mark != self._mark or self.doubt):
            self._note_mark(number, name, cell, mark)
        return float(cell.replace(",", "."))

    def _note_mark(self, number: int, name: str, cell: str, mark: str) -> None:
        if not self._mark:
            self._mark, self._first_marked = mark, f"line {number} has {excerpt(cell)}"
            self.doubt = (
                f"{number}: {_quote(name, cell)}, and no number shows whether {excerpt(mark)} "
                "marks decimals or thousands. Save the file with commas between the cells, "
                "decimal points and no thousands separator."
            )
        if mark != self._mark:
            raise BadRow(
                f"{_quote(name, cell)}, but {self._first_marked}, so the decimal mark is unclear. "
                f"{_PLAIN_NUMBERS}"
            )
        if (self._delimiter, mark) == (",", ".") or not _MAY_BE_THOUSANDS.fullmatch(cell):
            self.doubt = ""


def _parse_header(line: str) -> tuple[str, list[str]]:
    if UNDECODABLE in line or "\0" in line:
        raise BadRow("this is not UTF-8 text. Save a table as CSV UTF-8, and pack only with gzip.")
    for delimiter in DELIMITERS:
        names = []
        with suppress(BadRow):  # The quotes fit only the true delimiter.
            names = ["step" if each.lower() == "step" else each for each in _split(line, delimiter)]
        if "step" in names:
            if twice := [name for name, count in Counter(names).items() if name and count > 1]:
                raise BadRow(f"two columns are named {excerpt(twice[0])}. Rename one.")
            return delimiter, names
    raise BadRow(
        f'found {excerpt(line.strip())}, which is not JSON, nor a CSV header with a "step" '
        "column. A table must begin with its header, on one line."
    )


def _split(line: str, delimiter: str) -> list[str]:
    try:
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
    except csv.Error as error:
        raise BadRow(f"not a row of CSV ({error}). Check its quotes.") from None
    return [cell.strip() for cell in cells]


def _quote(name: str, cell: str) -> str:
    return f"{excerpt(name)} is {excerpt(cell)}"
