"""The engine behind every tensor statistic: it reduces pieces of tensors into groups."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from stepwatch.compat.metrics import defaults_of, remove_state, unsynced_copy
from stepwatch.compat.tensors import widen
from stepwatch.metrics.accumulator import Accumulator, Partial, Partials
from stepwatch.metrics.kernels import MOMENTS, PEAKS, SUMS, Summarizer
from stepwatch.metrics.kernels.freed import require_memory
from stepwatch.metrics.pieces import Piece, as_rows, blocks
from stepwatch.metrics.plan import StatisticPlan
from stepwatch.metrics.reductions import Bundle, Count, Max, Min, Moments, Sum
from stepwatch.metrics.statistic import Request, Statistic
from stepwatch.metrics.summaries import FUSED, Summary

Label = str | None  # A group's name. `None` is for what belongs to no group.

_SUMMARY = "summary"
_REQUESTS: dict[str, Callable[[Tensor], Any]] = {
    "sum": Sum,
    "abs_sum": lambda x: Sum(x.abs()),
    "square_sum": lambda x: Sum(x * x),
    "zeros": lambda x: Sum(x == 0),
    "nonfinite": lambda x: Sum(~x.isfinite()),
    "max": Max,
    "negated_min": Min,
}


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

    def __init__(self, columns: Collection[str]) -> None:
        self._columns = columns

    def reduce(self, x: Tensor) -> Request:
        # A count is the cheapest thing to put in a column that nobody reads.
        asked = [_REQUESTS.get(c, Count) if c in self._columns else Count for c in SUMS + PEAKS]
        return tuple(ask(x) for ask in [*asked, *[Moments] * (MOMENTS in self._columns)])


class GroupedStatistics(Accumulator):
    """Several statistics for each of several groups of tensors, and for all groups together.

    Args:
        labels: The groups. The first is `None`.
    """

    def __init__(
        self, statistics: Sequence[Statistic], labels: Sequence[Label] = (None,), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if labels[0] is not None:
            raise ValueError(f"The first label must be None, not {labels[0]!r}.")
        self.statistics = list(statistics)
        self.labels = tuple(labels)
        self._names: dict[Hashable, tuple[str, Bundle]] = {}
        self._arrange()

    def update(self, pieces: Sequence[Piece], due: Tensor | None = None) -> None:
        """Add pieces of tensors. If `due` is a false tensor, the state stays as it is."""
        # The kernels check the others.
        require_memory([p.values for p in pieces if self._plans or p.mask is not None])
        if self._summary.columns:
            self._summarize_pieces(pieces, due)
        for piece in pieces if self._plans else ():
            for plan in self._plans:
                self._add_piece(plan, piece, due)

    @property
    def needs_no_places(self) -> bool:
        """Whether `add_whole` can stand in for `update`."""
        return not self._plans

    @property
    def needs_only_summaries(self) -> bool:
        """Whether `add_summaries` can stand in for `update`."""
        return not self._plans and MOMENTS not in self._summary.columns

    @property
    def summary_columns(self) -> list[str]:
        """The columns of the kernels' rows that it reads."""
        return self._summary.columns

    def add_whole(
        self,
        tensors: Sequence[Tensor],
        groups: tuple[int, ...],
        due: Tensor | None = None,
        *,
        since: Sequence[Tensor] | None = None,
    ) -> None:
        """Add real tensors with no mask, or their change `since` others, to the summary."""
        if tensors and self._summary.columns:
            self._summarize.add_to(
                vars(self)[self._summary.name], tensors, groups, due, since=since
            )

    def slot(self, group: int) -> Callable[[Tensor, Tensor | None], None]:
        """Return `add(tensor, due)`: a quicker `add_whole`, until anything moves the state."""
        return self._summarize.slot(vars(self)[self._summary.name], group)

    def add_summaries(
        self, rows: Tensor, groups: tuple[int, ...], due: Tensor | None = None
    ) -> None:
        """Add the kernels' rows, which have `summary_columns`. A group of -1 leaves its row out."""
        if groups and self._summary.columns:
            self._summarize.merge_into(vars(self)[self._summary.name], rows, groups, due)

    def take(self) -> Partials:
        summary, taken = self._summary, {}
        if len(defaults_of(self)) > bool(summary.columns):
            taken = self._partials(self._take_states(but=summary.name))
        if summary.columns:
            rows = self._summarize.take(vars(self)[summary.name])
            taken[_SUMMARY] = Partial(summary.bundle, rows)
        return taken

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        copy = unsynced_copy(self, {})
        # Other ranks may have rows and columns that this one lacks.
        own, names = vars(copy), {}
        for number, (key, (merge, values, _)) in enumerate(merged.items()):
            name = f"merged_{number}"
            names[key], own[name] = (name, merge), values
        own["_names"] = names
        return copy

    def reset_if(self, condition: Tensor) -> None:
        for merge, values, _ in self._partials(vars(self)).values():
            values.copy_(torch.where(condition, merge.identity(1, values.device), values))

    def drop_slices(self) -> None:
        """Free the states of rows and columns, which would pile up as shapes vary."""
        for key in [key for key in self._names if isinstance(key, OpenSlices)]:
            remove_state(self, self._names.pop(key)[0])

    def has_data(self) -> Tensor:
        counts = [self._state(key)[:, 0 if key == _SUMMARY else -1].sum() for key in self._names]
        return torch.stack(counts).sum() > 0

    def compute(self) -> Any:
        """Return each statistic's values by group, with the overall one under `None`."""
        values: dict[str, dict[Label, float]] = {}
        if self._summary.columns:
            values = self._summary.finish(self._state(_SUMMARY), self.labels)
        if not self._plans:
            return values
        states = self._partials(vars(self))
        for plan in self._plans:
            values[plan.statistic.name] = _finish_plan(plan, states, self.labels)
        return {statistic.name: values[statistic.name] for statistic in self.statistics}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_cells" in state:  # Pickled by 0.1.0, whose states were the summary's stored parts.
            self._names = state["_cells"]
            for name in ("_cells", "_recipes", "_fused", "_group_indices"):
                del vars(self)[name]
            held = {name: self._state(key) for key, (name, _) in self._names.items()}
            for name, values in held.items():
                self._device = values.device  # It may have been mapped to another.
                if not name.startswith("open_"):
                    remove_state(self, name)
            self._names = {k: v for k, v in self._names.items() if isinstance(k, OpenSlices)}
            self._arrange()
            for name, values in self._from_stored(held).items():
                setattr(self, name, values)

    def _from_stored(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """Put the summary together, if these states have stored parts of it."""
        states = dict(states)
        if parts := {n: places for n, places in self._stored_parts.items() if n in states}:
            summary = self._summary.bundle.identity(len(self.labels), self.device)
            for name, places in parts.items():
                summary[:, places] = states.pop(name).to(summary)
            states[self._summary.name] = summary
        return states

    def _arrange(self) -> None:
        self._summary = Summary([each for each in self.statistics if type(each) in FUSED])
        self._plans = [StatisticPlan(each) for each in self.statistics if type(each) not in FUSED]
        self._stored_parts = self._summary.stored_parts()
        self._masked_summary = StatisticPlan(_Summary(self._summary.columns))
        self._summarize = Summarizer(self._summary.columns)
        # torch.distributed.checkpoint wants an attribute for each key of a state_dict.
        vars(self).update(dict.fromkeys(self._stored_parts))
        if self._summary.columns:
            self._make_state(_SUMMARY, self._summary.bundle, len(self.labels), self._summary.name)
        for plan in self._plans:
            self._make_state(f"state_{plan.key}", plan.reduced, len(self.labels))

    def _partials(self, states: Mapping[str, Tensor]) -> Partials:
        names = self._names.items()
        return {key: Partial(merge, states[name]) for key, (name, merge) in names if name in states}

    def _make_state(self, key: Hashable, bundle: Bundle, rows: int, name: str = "") -> Tensor:
        if key not in self._names:
            name = name or str(key)
            self._add_wide_state(name, bundle.identity(rows, self.device), bundle.fold)
            self._names[key] = name, bundle
        return self._state(key)

    def _state(self, key: Hashable) -> Tensor:
        return vars(self)[self._names[key][0]]

    def _summarize_pieces(self, pieces: Sequence[Piece], due: Tensor | None) -> None:
        whole = [piece for piece in pieces if piece.mask is None]
        self.add_whole([p.values for p in whole], tuple([p.group for p in whole]), due)
        for piece in pieces if len(whole) < len(pieces) else ():
            if piece.mask is not None:
                row = self._reduce_elements(self._masked_summary, piece, 0)[:-1]
                self.add_summaries(row[None], (piece.group,), due)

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
