"""Statistics of the tensors that pass through a model."""

from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.distributed import is_dtensor
from stepwatch.compat.tensors import widen
from stepwatch.core.errors import listed, warn
from stepwatch.core.state import Row, RunScoped, State
from stepwatch.distributed.activations import ActivationLayout
from stepwatch.distributed.names import SOURCES
from stepwatch.loss.misuse import NO_ONE_FACTOR
from stepwatch.metrics.catalogue import L2, Absmax, Nonfinite
from stepwatch.metrics.kernels.freed import FreedMemoryError
from stepwatch.metrics.pieces import Piece
from stepwatch.metrics.plan import StatisticPlan
from stepwatch.taps.delivery import require_activation
from stepwatch.taps.selection import Match, callable_modules, modules_to_hook


class ActivationWatcher(RunScoped):
    """Feeds a module's `input`, `output` or `residual`, or an observed name, to an accumulator."""

    def __init__(
        self, state: State, source: str, match: Match, statistics: Any, *, hooks: bool = True
    ) -> None:
        self._state, self._source, self._schedule = state, source, state.schedule
        self._statistics, self._graph = statistics, state.graph
        self._values, self._needs_pieces = statistics.values, not statistics.values.needs_no_places
        self._received = self._settled = False
        inventory, groups = state.inventory, statistics.groups
        modules = modules_to_hook(inventory, source, groups, state.warn_once)
        by_column = (StatisticPlan(each).dim == 0 for each in statistics.values.statistics)
        if source not in SOURCES and any(by_column):
            # Each module that observes has columns of its own, however they are grouped.
            modules = callable_modules(inventory)
        slot_of: Any = (lambda _: None) if self._needs_pieces else self._values.slot
        self._slots = {
            module: (ActivationLayout(inventory, source, module), group, slot_of(group))
            for module, group in statistics.indices.items()
        }
        self.needs_hooks = bool(modules)
        self._watch = state.watch(source, self._receive, match, modules=modules if hooks else ())
        self._watch.raw = True

    @property
    def offered(self) -> bool:
        return self._watch.offered

    def on_gradients(self) -> None:
        """Called when the gradients are ready in a step that may be due."""

    def on_step_end(self) -> None:
        if self._watch.missed:
            self._statistics.notes.update({"missed": 1})
        if not self._settled:
            self._statistics.notes.update({"received": self._received})

    def finish(self, merged: Any, step: int) -> Row:
        notes = merged.notes.compute()
        if not (self._settled or notes.get("missed")):
            self._settled = True
            if not notes["received"]:
                self._warn_of_silence()
        return merged.compute()

    def _warn_of_silence(self) -> None:
        if self._source in SOURCES:
            check = "the modules that it matches are called, and have such a float tensor"
        else:
            check = (
                f"the model calls sw.observe({self._source!r}, ...) inside a module that it "
                f"matches. The built-in sources are {', '.join(SOURCES)}"
            )
        warn(
            f"TensorStats({self._source!r}) saw no tensor on any rank in the first step that it "
            f"measured. Check that {check}."
        )

    def _receive(self, module: str, tensor: Tensor) -> None:
        if (slot := self._slots.get(module)) is None:
            return
        self._received = True
        (layout, group, add), mask, since = slot, self._watch.mask, self._watch.since
        as_is = layout.counts_as_is(tensor)
        if since is not None:
            as_is = as_is and layout.counts_as_is(since) and since.device == tensor.device
        if as_is and mask is None and not self._needs_pieces:
            due = self._graph.flag(self._schedule)
            try:
                if since is None:
                    add(tensor, due)
                else:
                    self._values.add_whole([tensor], (group,), due, since=[since])
            except FreedMemoryError:
                require_activation(self._source, module, tensor)  # The kernels know no name.
                raise
        else:
            tensor = self._watch.readable(module, tensor)
            if piece := layout.piece(tensor, self._mask(module, tensor, mask), group):
                self._take(piece)

    def _mask(self, module: str, tensor: Tensor, mask: Tensor | None) -> Tensor | None:
        return mask

    def _take(self, piece: Piece) -> None:
        self._statistics.update([piece], self._graph.flag(self._schedule))


class OutputGradientWatcher(ActivationWatcher):
    """Watches the gradient of the step's loss with respect to a module's output.

    A backward pass computes a multiple of it, which is known only when the step's weight is. A
    statistic with a `degree` is rescaled afterwards. For any other, the gradients have to wait.
    """

    def __init__(self, state: State, source: str, match: Match, statistics: Any) -> None:
        super().__init__(state, source, match, statistics)
        self._watch.on_lost = self._give_up
        self._needs_pieces |= statistics.needs_final_values
        self._waiting: list[Piece] = []
        state.graph.queues.append(self._waiting)
        kinds = set(map(type, statistics.values.statistics))
        self._minds_zeros = not kinds <= {L2, Absmax, Nonfinite}
        self._doubts_of = dict(zip(statistics.groups, statistics.doubts, strict=True))

    def on_gradients(self) -> None:
        if not self._state.losses.has_one_factor:
            self._state.warn_once(NO_ONE_FACTOR)
            self._give_up()
        factor = self._state.losses.backward_factor(self._statistics.factor)
        while self._waiting:
            piece = self._waiting.pop(0)
            super()._take(piece._replace(values=widen(piece.values).to(factor.device).mul_(factor)))

    def discard(self, discarded: Tensor) -> None:
        """If that is true, the backward passes so far are no part of the step's loss."""
        if self._state.graph.wants(self._schedule):
            self._statistics.values.reset_if(discarded)
        for index, piece in enumerate(self._waiting):
            kept = ~discarded.to(piece.values.device).expand(piece.values.shape)
            mask = kept if piece.mask is None else kept & piece.mask
            self._waiting[index] = piece._replace(mask=mask)

    def finish(self, merged: Any, step: int) -> Row:
        if self._minds_zeros and not merged.lost:
            self._warn_of_zeros(merged.doubts.tolist())
        return super().finish(merged, step)

    def _warn_of_zeros(self, doubts: list[list[float]]) -> None:
        found = zip(self._statistics.groups, doubts, strict=True)
        names = [name or "the model" for name, (zero, disproved) in found if zero > disproved]
        if names:
            self._minds_zeros = False
            warn(
                f"The output_grad of {listed(names, 4)} was all zeros in compiled code, which "
                "cannot tell that from an output that the loss does not use. Such a gradient "
                "counts only if it is a DTensor, so means and fractions may differ from an eager "
                "run's. Compile the model and its loss as one function with one result, or leave "
                "unused modules out with match=."
            )

    def _mask(self, module: str, tensor: Tensor, mask: Tensor | None) -> Tensor | None:
        """In place of a mask, compiled code says whether a gradient that is in doubt is nonzero."""
        sharded = is_dtensor(tensor)
        if mask is not None and self._minds_zeros:
            due = self._state.graph.flag(self._schedule)
            found = torch.stack([~mask, mask & sharded]).to(self._state.device)
            doubts = self._doubts_of[module]
            torch.maximum(doubts, found if due is None else found & due, out=doubts)
        return None if sharded else mask  # One shard's zeros say nothing.

    def _give_up(self) -> None:
        self._received = True
        self._statistics.lost.fill_(1)

    def _take(self, piece: Piece) -> None:
        if not self._statistics.needs_final_values:
            super()._take(piece)
        elif self._state.graph.unannounced:
            raise RuntimeError(
                "A module's graph cannot hold a statistic of output_grad that has no degree, such "
                "as entropy. Use others, watch the graphed module itself, or use loop.graphed()."
            )
        elif self._state.progress.measuring:
            self._waiting.append(piece._replace(values=piece.values.clone()))
