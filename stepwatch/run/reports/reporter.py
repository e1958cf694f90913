"""Makes rows of the states that wait for a report, and hands them to the sinks."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter, or_
from typing import NamedTuple, Protocol, runtime_checkable

from stepwatch.core.errors import RankMismatchError, headline, name_ranks, warn
from stepwatch.core.state import Row
from stepwatch.distributed.ranks import Ranks, digest
from stepwatch.metrics.accumulator import Partials, SparsePartial
from stepwatch.run.reports import exchange
from stepwatch.run.reports.exchange import Lacking, Part, RowId, Tally
from stepwatch.run.reports.pending_row import Logged

Place = tuple[RowId, exchange.Name]


class Label(NamedTuple):
    """Tells a row that only some ranks may have from the others of its step.

    Attributes:
        whole: Whether its metrics are left out unless all ranks have them.
    """

    name: str
    whole: bool


class Waiting(NamedTuple):
    """The rows that some ranks have all finished, and their states."""

    rows: list[RowId]
    tally: Tally

    @classmethod
    def nothing(cls) -> "Waiting":
        return cls([], Tally.of([]))

    def joined(self, other: "Waiting") -> "Waiting":
        return Waiting(sorted({*self.rows} & {*other.rows}), self.tally.joined(other.tally))


@runtime_checkable
class Sink(Protocol):
    """Where rows go. It runs on rank 0, unless it has a true attribute `every_rank`."""

    def write(self, rows: list[Row]) -> None: ...

    def close(self) -> None: ...


class Reporter:
    """Keeps this rank's finished rows until a report.

    Attributes:
        recent: The last rows that were reported.
        uneven: Whether rows may have a `Label`.
    """

    def __init__(self, ranks: Ranks, sinks: Sequence[Sink], *, training: bool) -> None:
        self.recent: deque[Row] = deque(maxlen=20)
        self._ranks = ranks
        self._sinks = [s for s in sinks if ranks.rank == 0 or getattr(s, "every_rank", False)]
        self._rows: dict[RowId, list[Logged]] = {}
        self._count, self.uneven = 0, False
        self._labelled: dict[RowId, tuple[Label, list[Logged]]] = {}
        self._repeats: Counter[tuple[int, Label]] = Counter()
        self._complaints: deque[str] = deque(maxlen=100)
        for sink in self._sinks:
            if on_start := getattr(sink, "_on_run_start", None):
                self._shielded(sink, on_start, training)

    def queue(self, step: int, logged: list[Logged], label: Label | None = None) -> None:
        """Queue a row's metric states for the next report."""
        if label is not None:
            self._repeats[step, label] += 1
            number = digest(f"{label.name} {self._repeats[step, label]}".encode())
            self._labelled[RowId(-1 - number, step)] = label, logged
            return
        self._rows[RowId(self._count, step)] = logged
        self._count += 1

    def collect(self, purpose: str) -> tuple[list[Row], Exception | None]:
        """Return the waiting rows, up to the first whose values show an error, and that error."""
        if not (self._rows or self.uneven):
            return [], None
        parts, lacking = exchange.exchange(self._parts(), self._ranks, purpose)
        rows, error = self._finish(list(self._rows), parts, lacking)
        labelled = self._finish_labelled(parts, lacking)
        if any(part.row.number < 0 for part in parts):  # Only a rank that has a row can finish it.
            labelled = self._ranks.reduce(labelled, or_)
        return _in_order(rows, labelled), error

    def waiting(self) -> Waiting:
        """Return this rank's rows in a form that needs no collective to share."""
        return Waiting(list(self._rows), Tally.of(self._parts()))

    def salvage(self, waiting: Waiting) -> list[Row]:
        """Return the rows that every rank has finished, without what only some have logged."""
        uneven = waiting.tally.uneven(self._ranks.size)
        every = waiting.tally.parts()
        parts = [part for part in every if part[:2] not in uneven]
        rows = self._finish([row for row in waiting.rows if row in self._rows], parts, {})[0]
        return _in_order(rows, self._finish_labelled(every, uneven))

    def write(self, rows: list[Row]) -> None:
        self.recent.extend(rows)
        for sink in self._sinks:
            self._shielded(sink, sink.write, [dict(row) for row in rows])

    def close(self) -> None:
        sinks, self._sinks = self._sinks, []
        for sink in sinks:
            self._shielded(sink, sink.close)

    def _parts(self) -> list[Part]:
        rows = self._rows | {row: own for row, (_, own) in list(self._labelled.items())}
        parts = exchange.to_host(
            [
                Part(row, name, key, state)
                for row, logged in rows.items()
                for name, states, _, _ in logged
                for key, state in states.items()
            ]
        )
        return [p for p in parts if type(p.state) is not SparsePartial or p.state.values.any()]

    def _finish(
        self, wanted: list[RowId], parts: list[Part], lacking: Lacking
    ) -> tuple[list[Row], Exception | None]:
        queued, self._rows = self._rows, {}
        merged = _by_name(parts)
        rows: list[Row] = []
        for at in wanted:
            row: Row = {"step": at.step}
            try:
                if lacking and (names := [name for where, name in lacking if where == at]):
                    raise _not_on_all_ranks(min(names), lacking[at, min(names)], at.step)
                for each in queued[at]:
                    if (at, each.name) in merged:
                        _extend(row, each.finish(merged[at, each.name], at.step))
            except Exception as error:
                return rows, error
            if len(row) > 1:
                rows.append(row)
        return rows, None

    def _finish_labelled(self, parts: list[Part], partial: Collection[Place]) -> dict[RowId, Row]:
        queued, self._labelled = self._labelled, {}
        self._repeats.clear()
        merged, rows = _by_name(parts) if queued else {}, {}
        for at, (label, logged) in queued.items():
            row: Row = {"step": at.step}
            for each in logged:
                if (place := (at, each.name)) in merged and not (label.whole and place in partial):
                    _extend(row, each.finish(merged[place], at.step))
            if len(row) > 1:
                rows[at] = row
        return rows

    def _shielded(self, sink: Sink, method: Callable[..., None], *args: object) -> None:
        try:
            method(*args)
        except Exception as error:
            complaint = f"{type(sink).__name__} failed, and the training goes on: {headline(error)}"
            if complaint not in self._complaints:
                self._complaints.append(complaint)
                warn(complaint)


def _by_name(parts: list[Part]) -> dict[Place, Partials]:
    merged: dict[Place, Partials] = {}
    for at, name, key, state in parts:
        merged.setdefault((at, name), {})[key] = state
    return merged


def _in_order(rows: list[Row], labelled: dict[RowId, Row]) -> list[Row]:
    return sorted([*rows, *labelled.values()], key=itemgetter("step")) if labelled else rows


def _not_on_all_ranks(name: exchange.Name, ranks: list[int], step: int) -> RankMismatchError:
    return RankMismatchError(
        f"The ranks are out of step: {name[0]} called state.log({name[1]!r}) of a Metric in step "
        f"{step}, and {name_ranks(ranks)} did not, or not as often. Log it on all ranks together.",
        step=step,
    )


def _extend(row: Row, values: Row) -> None:
    if clash := row.keys() & values.keys():
        raise ValueError(
            f"Two callbacks log the key {min(clash)!r}, or one and sw.log do. Rename it in one of "
            "them; TensorStats takes name= for that."
        )
    row.update(values)
