"""Rows in a list."""

from stepwatch.core.state import Row


class MemorySink:
    """Keeps every row in `rows`, on every rank.

    Examples:
        >>> sink = MemorySink()
        >>> sink.write([{"step": 1, "train/loss": 2.5}])
        >>> sink.rows
        [{'step': 1, 'train/loss': 2.5}]
    """

    every_rank = True

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def write(self, rows: list[Row]) -> None:
        self.rows += rows

    def close(self) -> None:
        """The rows stay."""
