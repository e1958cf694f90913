"""The engine behind every tensor statistic: it reduces pieces of tensors into groups."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwatch.metrics.accumulator import Accumulator, widen
from stepwatch.metrics.catalogue import FUSED, summary_columns, summary_fields
from stepwatch.metrics.kernels import PEAKS, SUMS, Summarizer
from stepwatch.metrics.pieces import Piece, as_rows, blocks
from stepwatch.metrics.plan import Recipe
from stepwatch.metrics.reductions import Bundle, Count, Max, Min, Sum, maxima, sums
from stepwatch.metrics.statistic import Request, Statistic

Label = str | None  # A group's name. `None` is for what belongs to no group.

_SUMS, _PEAKS = sums(len(SUMS)), maxima(len(PEAKS))


class Cell(NamedTuple):
    """A state, how it merges, and which group each of its rows is, if they are groups."""

    bundle: Bundle
    values: Tensor
    labels: tuple[Any, ...] | None = None


class OpenSlices(NamedTuple):
    """Names rows or columns that are complete only when all microbatches and ranks are merged."""

    recipe: str
    label: Label
    slices: Hashable
    size: int

    def __str__(self) -> str:
        return "_".join(map(str, ("open", *self)))


class _Summary(Statistic):
    """What the kernels compute, for the masked tensors that they do not take."""

    def reduce(self, x: Tensor) -> Request:
        totals = (Sum(values) for values in (x, x.abs(), x * x, x == 0, ~x.isfinite()))
        return Count(x), *totals, Max(x), Min(x)


class GroupedStatistics(Accumulator):
    """Several statistics for each of several groups of tensors, and for all groups together."""

    def __init__(
        self, statistics: Sequence[Statistic], labels: Sequence[Label] = (None,), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.statistics = list(statistics)
        self.labels = tuple(labels)
        self._fused = [statistic for statistic in statistics if type(statistic) in FUSED]
        self._recipes = [Recipe(one) for one in statistics if type(one) not in FUSED]
        self._masked_summary = Recipe(_Summary())
        columns = summary_columns(self._fused)
        self._summarize = Summarizer(columns)
        self._group_indices: dict[tuple[int, ...], Tensor] = {}
        self._cells: dict[Hashable, tuple[str, Bundle]] = {}
        if self._fused:
            # Named by what they hold, so that neither a checkpoint nor a MetricCollection gives
            # them to a metric that needs other columns.
            for key, bundle in (("summary_sums", _SUMS), ("summary_peaks", _PEAKS)):
                self._cell(key, bundle, len(labels), name="_".join([key, *columns]))
        for recipe in self._recipes:
            self._cell(f"state_{recipe.key}", recipe.reduced, len(labels))

    def update(self, pieces: Sequence[Piece], due: Tensor | None = None) -> None:
        """Add pieces of tensors. If `due` is a false tensor, the state stays as it is."""
        if self._fused:
            self._add_summaries(pieces, due)
        for piece in pieces if self._recipes else ():
            for recipe in self._recipes:
                self._add_piece(recipe, piece, due)

    @property
    def needs_no_places(self) -> bool:
        """Whether `add_whole` can stand in for `update`."""
        return not self._recipes

    def add_whole(
        self, tensors: Sequence[Tensor], groups: tuple[int, ...], due: Tensor | None = None
    ) -> None:
        """Add real tensors with no mask to the statistics that the kernels compute."""
        if tensors:
            joined = groups.count(groups[0]) == len(groups)
            self._merge_summaries(self._summarize(tensors, due, joined=joined), groups, due)

    def take(self) -> list[tuple[Hashable, Cell]]:
        """Return copies of the cells, and start again in the same storage."""
        cells = [(key, cell._replace(values=cell.values.clone())) for key, cell in self.cells()]
        identities: Any = [self._defaults[name] for name, _ in self._cells.values()]
        torch._foreach_copy_(list(map(self._state, self._cells)), identities)
        return cells

    def drop_slices(self) -> None:
        """Free the states of rows and columns, which would pile up as shapes vary."""
        for key in [key for key in self._cells if isinstance(key, OpenSlices)]:
            name, _ = self._cells.pop(key)
            for registry in (vars(self), self._defaults, self._persistent, self._reductions):
                del registry[name]

    def compute(self) -> Any:
        return self.finish(dict(self.cells()))

    def has_data(self) -> Tensor:
        counts = [
            cell.values[:, 0 if key == "summary_sums" else -1].sum()
            for key, cell in self.cells()
            if key != "summary_peaks"
        ]
        return torch.stack(counts).sum() > 0

    def cells(self) -> Iterator[tuple[Hashable, Cell]]:
        for key, (name, bundle) in self._cells.items():
            labels = None if isinstance(key, OpenSlices) else self.labels
            yield key, Cell(bundle, vars(self)[name], labels)

    def finish(self, cells: Mapping[Hashable, Cell]) -> dict[str, dict[Label, float]]:
        """Turn merged cells into each statistic's values, with the overall one under `None`."""
        values: dict[str, dict[Label, float]] = {}
        if self._fused:
            totals, peaks = cells["summary_sums"], cells["summary_peaks"]
            fields = summary_fields(_with_overall(totals), _with_overall(peaks))
            labels = (None, *(totals.labels or ()))
            seen = [
                index
                for index, count in enumerate(fields["count"].tolist())
                if count and (index == 0 or labels[index] is not None)
            ]
            for statistic in self._fused:
                results: Any = statistic.finish(*(fields[name] for name in FUSED[type(statistic)]))
                results = results.tolist()
                values[statistic.name] = {labels[index]: results[index] for index in seen}
        for recipe in self._recipes:
            values[recipe.statistic.name] = _finish_recipe(recipe, cells)
        return {statistic.name: values[statistic.name] for statistic in self.statistics}

    def _cell(self, key: Hashable, bundle: Bundle, rows: int, name: str = "") -> Tensor:
        if key not in self._cells:
            name = name or str(key)
            self._add_cell(name, bundle.identity(rows, self.device), bundle.fold)
            self._cells[key] = name, bundle
        return self._state(key)

    def _state(self, key: Hashable) -> Tensor:
        return vars(self)[self._cells[key][0]]

    def _add_summaries(self, pieces: Sequence[Piece], due: Tensor | None) -> None:
        whole = [piece for piece in pieces if piece.mask is None]
        self.add_whole([p.values for p in whole], tuple([p.group for p in whole]), due)
        for piece in pieces if len(whole) < len(pieces) else ():
            if piece.mask is not None:
                summary = self._reduce_elements(self._masked_summary, piece, 0)[:-1]
                self._merge_summaries(summary[None], (piece.group,), due)

    def _merge_summaries(self, rows: Tensor, groups: tuple[int, ...], due: Tensor | None) -> None:
        totals, peaks = rows.to(self.device).tensor_split([len(SUMS)], -1)
        if due is not None:
            totals, peaks = torch.where(due, totals, 0.0), torch.where(due, peaks, -torch.inf)
        all_totals, all_peaks = self._state("summary_sums"), self._state("summary_peaks")
        if len(rows) == 1:
            all_totals.narrow(0, groups[0], 1).add_(totals)
            highest = all_peaks.narrow(0, groups[0], 1)
            torch.maximum(highest, peaks, out=highest)
        else:
            index = self._index_of(groups)
            all_totals.index_add_(0, index, totals)
            all_peaks.scatter_reduce_(0, index[:, None].expand_as(peaks), peaks, "amax")

    def _index_of(self, groups: tuple[int, ...]) -> Tensor:
        index = self._group_indices.get(groups)
        if index is None or index.device != self.device:
            if len(self._group_indices) >= 64:
                self._group_indices.popitem()  # The oldest stay: a graph may have captured them.
            index = self._group_indices[groups] = torch.tensor(groups).to(
                self.device, non_blocking=True
            )
        return index

    def _add_piece(self, recipe: Recipe, piece: Piece, due: Tensor | None) -> None:
        state = vars(self)[f"state_{recipe.key}"][piece.group]
        if piece.values.layout is not torch.strided:
            piece = piece._replace(values=piece.values.to_dense())
        # Tensors with no fixed positions carry on from those seen so far.
        first_position = state[-1].long() + piece.place.salt
        if recipe.dim is None:
            _merge(recipe.reduced, state, self._reduce_elements(recipe, piece, first_position), due)
            return

        slices = self._reduce_slices(recipe, piece)
        name = piece.place.rows if recipe.dim == -1 else piece.place.columns
        if name is not None and len(slices):
            key = OpenSlices(recipe.key, self.labels[piece.group], name, len(slices))
            _merge(recipe.sliced, self._cell(key, recipe.sliced, len(slices)), slices, due)
            return
        if recipe.dim == -1 and piece.place.share_rows is not None:
            shares = piece.place.share_rows(slices)
            slices = slices[:0] if shares is None else recipe.sliced.fold(shares)
        if len(slices):
            _merge(recipe.reduced, state, recipe.reduce_slices(slices, first_position), due)

    def _reduce_elements(self, recipe: Recipe, piece: Piece, first: Tensor | int) -> Tensor:
        states = [recipe.reduced.identity(1, self.device)[0]]
        for span, block, mask in self._blocks(piece):
            positions = partial(self._positions, piece, span, first)
            states.append(recipe.reduce_block(block, mask, positions))
        return recipe.reduced.fold(torch.stack(states))

    def _reduce_slices(self, recipe: Recipe, piece: Piece) -> Tensor:
        height, width = as_rows(piece.values).shape
        if recipe.dim == -1:
            states = own = recipe.sliced.identity(height, self.device)
        else:
            states = recipe.sliced.identity(piece.place.width or width, self.device)
            own = states[piece.place.first_column :]
        for (rows, columns), block, mask in self._blocks(piece):
            target = own[rows if recipe.dim == -1 else columns]
            _merge(recipe.sliced, target, recipe.slice_block(block, mask), None)
        return states

    def _blocks(self, piece: Piece) -> Iterator[tuple[tuple[slice, slice], Tensor, Tensor | None]]:
        matrix = as_rows(piece.values)
        mask = None if piece.mask is None else as_rows(piece.mask).to(self.device)
        for span in blocks(matrix):
            yield span, widen(matrix[span]).to(self.device), None if mask is None else mask[span]

    def _positions(self, piece: Piece, span: tuple[slice, slice], first: Tensor | int) -> Tensor:
        rows, columns = span
        if piece.place.positions is not None:
            starts, offsets = piece.place.positions(piece.values)
            return (starts[rows, None] + offsets[columns]).to(self.device) + piece.place.salt
        width = piece.values.shape[-1] if piece.values.ndim else 1
        starts = torch.arange(rows.start, rows.stop, device=self.device) * width + first
        return starts[:, None] + torch.arange(columns.start, columns.stop, device=self.device)


def _merge(bundle: Bundle, state: Tensor, addition: Tensor, due: Tensor | None) -> None:
    merged = bundle.fold(torch.stack([state, addition]))
    state.copy_(merged if due is None else torch.where(due, merged, state))


def _with_overall(cell: Cell) -> Tensor:
    return torch.cat([cell.bundle.fold(cell.values)[None], cell.values])


def _finish_recipe(recipe: Recipe, cells: Mapping[Hashable, Cell]) -> dict[Label, float]:
    closed = cells[f"state_{recipe.key}"]
    states = dict(zip(closed.labels or (), closed.values, strict=True))
    for key, cell in cells.items():
        if isinstance(key, OpenSlices) and key.recipe == recipe.key:
            state = states[key.label]
            late = recipe.reduce_slices(cell.values, state[-1].long())
            states[key.label] = recipe.reduced.fold(torch.stack([state, late]))
    overall = recipe.reduced.fold(torch.stack(list(states.values())))
    values = {label: recipe.finish(state) for label, state in {**states, None: overall}.items()}
    return {label: value for label, value in values.items() if value is not None}
