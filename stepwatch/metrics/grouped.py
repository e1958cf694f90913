"""The engine behind every tensor statistic: it reduces pieces of tensors into groups."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from stepwatch.compat.metrics import remove_state, unsynced_copy
from stepwatch.compat.tensors import widen
from stepwatch.metrics.accumulator import Accumulator, Partial, Partials
from stepwatch.metrics.catalogue import FUSED, summary_columns, summary_fields
from stepwatch.metrics.kernels import PEAKS, SUMS, Summarizer
from stepwatch.metrics.kernels.freed import require_memory
from stepwatch.metrics.pieces import Piece, as_rows, blocks
from stepwatch.metrics.plan import StatisticPlan
from stepwatch.metrics.reductions import Bundle, Count, Max, Min, Sum, maxima, sums
from stepwatch.metrics.statistic import Request, Statistic

Label = str | None  # A group's name. `None` is for what belongs to no group.

_SUMS, _PEAKS = sums(len(SUMS)), maxima(len(PEAKS))


class OpenSlices(NamedTuple):
    """Names rows or columns that are complete only when all microbatches and ranks are merged."""

    plan: str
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
        self._plans = [StatisticPlan(one) for one in statistics if type(one) not in FUSED]
        self._masked_summary = StatisticPlan(_Summary())
        columns = summary_columns(self._fused)
        self._summarize = Summarizer(columns)
        self._group_indices: dict[tuple[int, ...], Tensor] = {}
        self._names: dict[Hashable, tuple[str, Bundle]] = {}
        if self._fused:
            # Named by what they hold, so that neither a checkpoint nor a MetricCollection gives
            # them to a metric that needs other columns.
            for key, bundle in (("summary_sums", _SUMS), ("summary_peaks", _PEAKS)):
                self._make_state(key, bundle, len(labels), name="_".join([key, *columns]))
        for plan in self._plans:
            self._make_state(f"state_{plan.key}", plan.reduced, len(labels))

    def update(self, pieces: Sequence[Piece], due: Tensor | None = None) -> None:
        """Add pieces of tensors. If `due` is a false tensor, the state stays as it is."""
        # The kernels check the others.
        require_memory([p.values for p in pieces if self._plans or p.mask is not None])
        if self._fused:
            self._add_summaries(pieces, due)
        for piece in pieces if self._plans else ():
            for plan in self._plans:
                self._add_piece(plan, piece, due)

    @property
    def needs_no_places(self) -> bool:
        """Whether `add_whole` can stand in for `update`."""
        return not self._plans

    def add_whole(
        self, tensors: Sequence[Tensor], groups: tuple[int, ...], due: Tensor | None = None
    ) -> None:
        """Add real tensors with no mask to the statistics that the kernels compute."""
        if tensors and self._fused:
            joined = groups.count(groups[0]) == len(groups)
            self._merge_summaries(self._summarize(tensors, due, joined=joined), groups, due)

    def take(self) -> Partials:
        return self._partials(self._take_states())

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        copy = unsynced_copy(self, {})
        # Other ranks may have rows and columns that this one lacks.
        copy._names = {key: (f"merged_{n}", merged[key].merge) for n, key in enumerate(merged)}
        vars(copy).update({name: merged[key].values for key, (name, _) in copy._names.items()})
        return copy

    def reset_if(self, condition: Tensor) -> None:
        for merge, values, _ in self._partials(vars(self)).values():
            values.copy_(torch.where(condition, merge.identity(1, values.device), values))

    def drop_slices(self) -> None:
        """Free the states of rows and columns, which would pile up as shapes vary."""
        for key in [key for key in self._names if isinstance(key, OpenSlices)]:
            remove_state(self, self._names.pop(key)[0])

    def has_data(self) -> Tensor:
        counts = [
            state.values[:, 0 if key == "summary_sums" else -1].sum()
            for key, state in self._partials(vars(self)).items()
            if key != "summary_peaks"
        ]
        return torch.stack(counts).sum() > 0

    def compute(self) -> Any:
        """Return each statistic's values by group, with the overall one under `None`."""
        states = self._partials(vars(self))
        values: dict[str, dict[Label, float]] = {}
        if self._fused:
            totals, peaks = states["summary_sums"].values, states["summary_peaks"].values
            if self.labels != (None,):  # The overall row comes first.
                totals = torch.cat([_SUMS.fold(totals)[None], totals])
                peaks = torch.cat([_PEAKS.fold(peaks)[None], peaks])
            fields = summary_fields(totals, peaks)
            labels = (None, *self.labels)
            seen = [
                index
                for index, count in enumerate(fields["count"].tolist())
                if count and (index == 0 or labels[index] is not None)
            ]
            for statistic in self._fused:
                results: Any = statistic.finish(*(fields[name] for name in FUSED[type(statistic)]))
                results = results.tolist()
                values[statistic.name] = {labels[index]: results[index] for index in seen}
        for plan in self._plans:
            values[plan.statistic.name] = _finish_plan(plan, states, self.labels)
        return {statistic.name: values[statistic.name] for statistic in self.statistics}

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"_cells": "_names", "_recipes": "_plans"}  # As 0.1.0 pickled them.
        super().__setstate__({renamed.get(name, name): value for name, value in state.items()})

    def _partials(self, states: Mapping[str, Tensor]) -> Partials:
        return {key: Partial(merge, states[name]) for key, (name, merge) in self._names.items()}

    def _make_state(self, key: Hashable, bundle: Bundle, rows: int, name: str = "") -> Tensor:
        if key not in self._names:
            name = name or str(key)
            self._add_wide_state(name, bundle.identity(rows, self.device), bundle.fold)
            self._names[key] = name, bundle
        return self._state(key)

    def _state(self, key: Hashable) -> Tensor:
        return vars(self)[self._names[key][0]]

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
        if rows.shape[0] == 1:
            if all_totals.shape[0] > 1:
                all_totals, all_peaks = (s.narrow(0, groups[0], 1) for s in (all_totals, all_peaks))
            all_totals.add_(totals)
            torch.maximum(all_peaks, peaks, out=all_peaks)
        else:
            index = self._index_of(groups)
            all_totals.index_add_(0, index, totals)
            all_peaks.scatter_reduce_(0, index[:, None].expand_as(peaks), peaks, "amax")

    def _index_of(self, groups: tuple[int, ...]) -> Tensor:
        index = self._group_indices.get(groups)
        if index is None or index.device != self.device:
            if len(self._group_indices) >= 64:
                self._group_indices.popitem()  # The oldest stay: a graph may have captured them.
            index = torch.tensor(groups).to(self.device, non_blocking=True)
            self._group_indices[groups] = index
        return index

    def _add_piece(self, plan: StatisticPlan, piece: Piece, due: Tensor | None) -> None:
        state = vars(self)[f"state_{plan.key}"][piece.group]
        if piece.values.layout is not torch.strided:
            piece = piece._replace(values=piece.values.to_dense())
        # Tensors with no fixed positions carry on from those seen so far.
        first_position = state[-1].long() + piece.place.salt
        if plan.dim is None:
            _merge(plan.reduced, state, self._reduce_elements(plan, piece, first_position), due)
            return

        slices = self._reduce_slices(plan, piece)
        name = piece.place.rows if plan.dim == -1 else piece.place.columns
        if name is not None and len(slices):
            key = OpenSlices(plan.key, self.labels[piece.group], name, len(slices))
            _merge(plan.sliced, self._make_state(key, plan.sliced, len(slices)), slices, due)
            return
        if plan.dim == -1 and piece.place.share_rows is not None:
            shares = piece.place.share_rows(slices)
            slices = slices[:0] if shares is None else plan.sliced.fold(shares)
        if len(slices):
            _merge(plan.reduced, state, plan.reduce_slices(slices, first_position), due)

    def _reduce_elements(self, plan: StatisticPlan, piece: Piece, first: Tensor | int) -> Tensor:
        states = [plan.reduced.identity(1, self.device)[0]]
        for span, block, mask in self._blocks(piece):
            positions = partial(self._positions, piece, span, first)
            states.append(plan.reduce_block(block, mask, positions))
        return plan.reduced.fold(torch.stack(states))

    def _reduce_slices(self, plan: StatisticPlan, piece: Piece) -> Tensor:
        height, width = as_rows(piece.values).shape
        if plan.dim == -1:
            states = own = plan.sliced.identity(height, self.device)
        else:
            states = plan.sliced.identity(piece.place.width or width, self.device)
            own = states[piece.place.first_column :]
        for (rows, columns), block, mask in self._blocks(piece):
            target = own[rows if plan.dim == -1 else columns]
            _merge(plan.sliced, target, plan.slice_block(block, mask), None)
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


def _finish_plan(
    plan: StatisticPlan, partials: Partials, labels: Sequence[Label]
) -> dict[Label, float]:
    states = dict(zip(labels, partials[f"state_{plan.key}"].values, strict=True))
    for key, slices in partials.items():
        if isinstance(key, OpenSlices) and key.plan == plan.key:
            state = states[key.label]
            late = plan.reduce_slices(slices.values, state[-1].long())
            states[key.label] = plan.reduced.fold(torch.stack([state, late]))
    overall = plan.reduced.fold(torch.stack(list(states.values())))
    values = {label: plan.finish(state) for label, state in {**states, None: overall}.items()}
    return {label: value for label, value in values.items() if value is not None}
