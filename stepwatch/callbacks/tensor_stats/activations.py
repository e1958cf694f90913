"""Statistics of the tensors that pass through a model."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepwatch.callbacks.tensor_stats.watcher import Values, Watcher
from stepwatch.core.builtin import Cells
from stepwatch.core.errors import listed
from stepwatch.core.schedule import Schedule
from stepwatch.distributed.activations import activation_piece
from stepwatch.distributed.holdings import is_dtensor
from stepwatch.distributed.names import SOURCES
from stepwatch.metrics.accumulator import widen
from stepwatch.metrics.catalogue import L2, Absmax, Nonfinite
from stepwatch.metrics.grouped import Cell
from stepwatch.metrics.pieces import Piece
from stepwatch.metrics.plan import Recipe
from stepwatch.metrics.reductions import maxima
from stepwatch.metrics.statistic import Statistic
from stepwatch.taps.selection import (
    Selection,
    callable_modules,
    group_borders,
    local_modules,
)
from stepwatch.taps.site import Listener

if TYPE_CHECKING:
    from stepwatch.run.run import Run


def flag_cell(value: bool) -> Cell:
    """Return a cell that is 1 if any rank's is."""
    return Cell(maxima(1), torch.full((1,), value, dtype=torch.float64, device="cpu"))


class ActivationWatcher(Watcher):
    """Watches a module's `input`, `output` or `residual`, or an observed name."""

    def __init__(
        self,
        run: "Run",
        source: str,
        statistics: Sequence[Statistic],
        selection: Selection,
        schedule: Schedule,
        *,
        observed: bool = False,
    ) -> None:
        inventory = run.inventory
        if observed:
            groups = selection.observers(inventory)
        else:
            groups = selection.modules(inventory, layers_only=source == "residual")
        super().__init__(run, source, schedule, groups)
        self._accumulate("values", statistics)
        self._received = self._settled = False
        listener = Listener(schedule, self._receive, selection.match is not None, self._give_up)
        if not observed:
            run.taps.warn_of_aliases(groups)
            for entry in local_modules(inventory, groups):
                run.taps.watch_module(entry, source, listener)
        elif any(Recipe(statistic).dim == 0 for statistic in statistics):
            # Each module that observes has columns of its own, however they are grouped.
            callers = local_modules(inventory, callable_modules(inventory))
            run.taps.watch_observed(source, listener, callers)
        else:
            run.taps.watch_observed(source, listener, group_borders(inventory, groups))

    def post(self) -> Cells:
        cells = super().post()
        if self._run.taps.missed_calls():
            cells["missed", None] = flag_cell(True)
        if not self._settled:
            cells["received", None] = flag_cell(self._received)
        return cells

    def finish(self, cells: Cells) -> Values:
        if ("missed", None) in cells:
            return {}
        if not self._settled:
            self._settled = True
            if not cells["received", None].values.item():
                self._warn_of_silence()
        return super().finish(cells)

    def _warn_of_silence(self) -> None:
        if self._source in SOURCES:
            check = "the modules that it matches are called, and have such a float tensor"
        else:
            check = (
                f"the model calls sw.observe({self._source!r}, ...) inside a module that it "
                f"matches. The built-in sources are {', '.join(SOURCES)}"
            )
        warnings.warn(
            f"TensorStats({self._source!r}) saw no tensor on any rank in the first step that it "
            f"measured. Check that {check}.",
            stacklevel=2,
        )

    def _receive(self, tensor: Tensor, mask: Tensor | None, module: str) -> None:
        if module in self._groups:
            group, self._received = self._groups[module], True
            if piece := activation_piece(self._run, tensor, mask, self._source, module, group):
                self._take(piece)

    def _take(self, piece: Piece) -> None:
        self._add("values", [piece])

    def _give_up(self) -> None:
        """Leave the step's keys out, on all ranks. Only gradients can call for that."""


class OutputGradientWatcher(ActivationWatcher):
    """Watches the gradient of the step's loss with respect to a module's output.

    A backward pass computes a multiple of it, which is known only when the step's weight is. A
    statistic with a `degree` is rescaled afterwards. For any other, the gradients have to wait.
    """

    def __init__(
        self,
        run: "Run",
        source: str,
        statistics: Sequence[Statistic],
        selection: Selection,
        schedule: Schedule,
    ) -> None:
        super().__init__(run, source, statistics, selection, schedule)
        run.inventory.pipelining.follows_backward = True
        self._degrees = {statistic.name: statistic.degree for statistic in statistics}
        self._waits = None in self._degrees.values()
        self._waiting: list[Piece] = []
        run.capture.queues.append(self._waiting)
        self._factor = torch.ones(1, dtype=torch.float64, device=run.device)
        self._given_up = torch.zeros_like(self._factor)
        self._minds_zeros = any(type(each) not in (L2, Absmax, Nonfinite) for each in statistics)
        # For each module: whether a gradient in doubt was zero, and whether a shard disproved it.
        self._doubts = self._factor.new_zeros(len(self.groups), 2)
        self._doubts_of = dict(zip(self.groups, self._doubts, strict=True))
        self._doubted = False

    def on_gradients(self) -> None:
        run = self._run
        self._factor.fill_(1 / (run.topology.gradient_divisor * run.inventory.pipelining.divisor))
        if run.loss.correction is not None:
            self._factor.mul_(run.loss.correction)
        if (scale := run.gradients.scaler.scale) is not None:
            self._factor.div_(scale.to(run.device))
        while self._waiting:
            piece = self._waiting.pop(0)
            values = widen(piece.values).to(run.device).mul_(self._factor[0])
            self._add("values", [piece._replace(values=values)])

    def discard(self, discarded: Tensor) -> None:
        """If that is true, the backward passes so far are no part of the step's loss."""
        for _, (bundle, values, _) in self._accumulators["values"].cells():
            values.copy_(torch.where(discarded, bundle.identity(1, values.device), values))
        for index, piece in enumerate(self._waiting):
            kept = ~discarded.to(piece.values.device).expand(piece.values.shape)
            mask = kept if piece.mask is None else kept & piece.mask
            self._waiting[index] = piece._replace(mask=mask)

    def post(self) -> Cells:
        cells = super().post()
        cells["factor", None] = Cell(maxima(1), self._factor.clone())
        cells["given_up", None] = Cell(maxima(1), self._given_up.clone())
        self._given_up.zero_()
        if self._doubted and self._minds_zeros:
            cells["doubts", None] = Cell(maxima(2), self._doubts.clone())
            self._doubts.zero_()
        return cells

    def finish(self, cells: Cells) -> Values:
        values, factor = super().finish(cells), cells["factor", None].values.item()
        if cells["given_up", None].values.item():
            return {}
        if ("doubts", None) in cells:
            self._warn_of_zeros(cells["doubts", None].values.tolist())
        if self._waits:
            return values
        return {
            name: {
                label: value * factor ** (self._degrees[name] or 0) for label, value in by.items()
            }
            for name, by in values.items()
        }

    def _warn_of_zeros(self, doubts: list[list[float]]) -> None:
        found = zip(self.groups, doubts, strict=True)
        names = [name or "the model" for name, (zero, disproved) in found if zero > disproved]
        if names and self._minds_zeros:
            self._minds_zeros = False
            warnings.warn(
                f"The output_grad of {listed(names, 4)} was all zeros in compiled code, which "
                "cannot tell that from an output that the loss does not use. Such a gradient "
                "counts only if it is a DTensor, so means and fractions may differ from an eager "
                "run's. Compile the model and its loss as one function with one result, or leave "
                "unused modules out with match=.",
                stacklevel=2,
            )

    def _receive(self, tensor: Tensor, mask: Tensor | None, module: str) -> None:
        """In place of a mask, compiled code says whether a gradient that is in doubt is nonzero."""
        sharded = is_dtensor(tensor)
        if mask is not None and self._minds_zeros:
            self._doubted, due = True, self._run.capture.flag(self._schedule)
            found = torch.stack([~mask, mask & sharded]).to(self._run.device)
            doubts = self._doubts_of[module]
            torch.maximum(doubts, found if due is None else found & due, out=doubts)
        # One shard's zeros say nothing.
        super()._receive(tensor, None if sharded else mask, module)

    def _give_up(self) -> None:
        self._received = True
        self._given_up.fill_(1)

    def _take(self, piece: Piece) -> None:
        if not self._waits:
            super()._take(piece)
        elif self._run.capture.unannounced:
            raise RuntimeError(
                "A module's graph cannot hold a statistic of output_grad that has no degree, such "
                "as entropy. Use others, watch the graphed module itself, or use loop.graphed()."
            )
        elif self._run.taps.measuring:
            self._waiting.append(piece._replace(values=piece.values.clone()))
