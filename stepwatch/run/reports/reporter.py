"""Makes rows of the waiting pages, and hands them to the sinks."""

import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol, runtime_checkable

from stepwatch.core.builtin import Cells
from stepwatch.core.callback import Row
from stepwatch.distributed.ranks import Ranks
from stepwatch.metrics.grouped import Cell
from stepwatch.run.reports import ledger
from stepwatch.run.reports.ledger import Page, Part

Waiting = tuple[list[Page], bytes]


@runtime_checkable
class Sink(Protocol):
    """Where rows go. It runs on rank 0, unless it has a true attribute `every_rank`."""

    def write(self, rows: list[Row]) -> None: ...

    def close(self) -> None: ...


class Reporter:
    """Keeps this rank's pages until a report.

    Attributes:
        finishers: By owner, what turns its merged cells into values.
        recent: The last rows that were reported.
    """

    def __init__(self, ranks: Ranks, sinks: Sequence[Sink]) -> None:
        self.finishers: dict[str, Callable[[Cells, int], Row]] = {}
        self.recent: deque[Row] = deque(maxlen=20)
        self._ranks = ranks
        self._sinks = [s for s in sinks if ranks.rank == 0 or getattr(s, "every_rank", False)]
        self._pages: list[Page] = []
        self._parts: list[Part] = []
        self._count = 0
        self._complaints: deque[str] = deque(maxlen=100)
        for sink in self._sinks:
            if on_start := getattr(sink, "_on_run_start", None):
                self._shielded(sink, on_start)

    def post(self, step: int, cells: Iterable[tuple[str, Hashable, Cell]]) -> None:
        """Close a page with these owners' cells."""
        page = Page(self._count, step)
        self._parts += [Part(page, *cell) for cell in cells]
        self._pages.append(page)
        self._count += 1

    def collect(self, purpose: str) -> tuple[list[Row], Exception | None]:
        """Return the waiting rows, up to the first whose values show an error, and that error."""
        if not self._pages:
            return [], None
        parts = ledger.exchange(ledger.to_host(self._parts), self._ranks, purpose)
        return self._finish(self._pages, parts)

    def waiting(self) -> Waiting:
        """Return this rank's pages in a form that needs no collective to share."""
        return self._pages, ledger.pack(ledger.to_host(self._parts))

    def salvage(self, waiting: Sequence[Waiting]) -> list[Row]:
        """Return the rows for which every rank has a page."""
        pages = sorted(set(self._pages).intersection(*(theirs for theirs, _ in waiting)))
        return self._finish(pages, [part for _, data in waiting for part in ledger.unpack(data)])[0]

    def write(self, rows: list[Row]) -> None:
        self.recent.extend(rows)
        for sink in self._sinks:
            self._shielded(sink, sink.write, [dict(row) for row in rows])

    def close(self) -> None:
        sinks, self._sinks = self._sinks, []
        for sink in sinks:
            self._shielded(sink, sink.close)

    def _finish(self, pages: list[Page], parts: list[Part]) -> tuple[list[Row], Exception | None]:
        self._pages, self._parts = [], []
        merged = ledger.merge(parts)
        rows: list[Row] = []
        for page in pages:
            row: Row = {"step": page.step}
            try:
                for owner, finish in self.finishers.items():
                    if owner in merged[page]:
                        _extend(row, finish(merged[page][owner], page.step))
            except Exception as error:
                return rows, error
            if len(row) > 1:
                rows.append(row)
        return rows, None

    def _shielded(self, sink: Sink, method: Callable[..., None], *args: object) -> None:
        try:
            method(*args)
        except Exception as error:
            complaint = f"{type(sink).__name__} failed, and the training goes on: {headline(error)}"
            if complaint not in self._complaints:
                self._complaints.append(complaint)
                warnings.warn(complaint, stacklevel=2)


def _extend(row: Row, values: Row) -> None:
    if clash := row.keys() & values.keys():
        raise ValueError(
            f"Two callbacks log the key {min(clash)!r}. Rename it in one of them; TensorStats "
            "takes name= for that."
        )
    row.update(values)


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
