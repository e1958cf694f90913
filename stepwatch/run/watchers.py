"""`state.watch`: which modules it means, and what the run does for a managed function."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from stepwatch.compat.barrier import contained
from stepwatch.compat.distributed import in_dry_run
from stepwatch.compat.tensors import at_least_single
from stepwatch.core.errors import CaptureError
from stepwatch.distributed.names import PARAMETER_SOURCES, check_source
from stepwatch.loss import misuse
from stepwatch.loss.scaler import LossScaler
from stepwatch.metrics.pieces import Piece
from stepwatch.run.binding import Bound
from stepwatch.run.dispatch import Dispatcher
from stepwatch.run.reports.pending_row import PendingRow
from stepwatch.taps.delivery import Watch
from stepwatch.taps.selection import Match, Selection, modules_to_hook
from stepwatch.taps.taps import Taps

Function = Callable[[str, Tensor], None]
Names = Iterable[str]
Queue = list[Piece] | None


class Watchers:
    """A managed function is called like a hook, and gets `output_grad` with its final scale."""

    def __init__(
        self, taps: Taps, loss: LossScaler, dispatcher: Dispatcher, row: PendingRow
    ) -> None:
        self._taps, self._inventory, self._loss = taps, taps.inventory, loss
        self._dispatcher, self._row = dispatcher, row
        self._delivery, self._capture = taps.delivery, taps.delivery.capture
        # Gradients wait as pieces, whose group is the index of their module's name.
        self._waiting: list[tuple[Bound, list[str], list[Piece]]] = []
        self._lost: set[tuple[int, int]] = set()

    def add(
        self, hook: Bound, source: str, function: Function, match: Match, modules: Names | None
    ) -> Watch:
        _check(source, function)
        names = hooked = list(modules or ())
        if modules is None:
            groups = Selection(match, "tensor").groups(self._inventory, source)
            names = list(groups)
            hooked = modules_to_hook(self._inventory, source, groups, self._delivery.warn)
        if source == "output_grad":
            self._loss.follow_backward()
        queue: Queue = None
        if hook.managed:
            bound = hook._replace(hook="watch", function=function, read_only=False)
            if source == "output_grad":
                self._waiting.append((bound, names, queue := []))
                self._capture.queues.append(queue)
            function = partial(self._receive, bound, {n: i for i, n in enumerate(names)}, queue)
        schedule = hook.callback._schedule
        watch = Watch(self._delivery, contained(function), schedule, strict=match is not None)
        self._taps.add(watch, source, hooked)
        if queue is not None:
            watch.on_lost = lambda: self._lost.add((id(queue), self._delivery.progress.steps))
        return watch

    def discard(self, discarded: Tensor) -> None:
        if any(queue for _, _, queue in self._waiting) and discarded:
            for _, _, queue in self._waiting:
                queue.clear()

    def hand_over_gradients(self) -> None:
        steps = self._delivery.progress.steps
        for bound, names, queue in self._waiting:
            if queue and not self._loss.has_one_factor:
                self._delivery.warn(misuse.NO_ONE_FACTOR)
            elif queue and (id(queue), steps) not in self._lost:
                factor = self._loss.backward_factor(self._loss.window.new_empty(()))
                for values, index, *_ in queue:
                    wide = at_least_single(values)
                    self._call(bound, names[index], wide * factor.to(values.device))
            queue.clear()
        self._lost.clear()

    def _receive(
        self, bound: Bound, names: dict[str, int], queue: Queue, name: str, tensor: Tensor
    ) -> None:
        if self._capture.unannounced:
            raise CaptureError(
                f"{type(bound.callback).__name__} watches {name or 'the model'} inside a module's "
                "own graph, whose replays run no Python. Watch only what is outside it, or capture "
                "the step with loop.graphed()."
            )
        wanted = self._delivery.progress.measuring and self._capture.wants(bound.callback._schedule)
        if not wanted or name not in names or (self._inventory.ranks.size > 1 and in_dry_run()):
            return
        if queue is None:
            self._call(bound, name, tensor)
        else:
            queue.append(Piece(tensor.clone(), names[name]))

    def _call(self, bound: Bound, name: str, tensor: Tensor) -> None:
        self._dispatcher.call_managed([bound], self._row, (name, tensor))


def _check(source: str, function: Function) -> None:
    if not isinstance(source, str) or not callable(function):
        raise TypeError("state.watch() takes a source, such as 'output', and then a function.")
    if source in PARAMETER_SOURCES:
        raise ValueError(
            f"state.watch() is for the tensors of modules, and {source!r} is none. In "
            "on_gradients_ready, read state.gradients or state.model.parameters()."
        )
    check_source(source)
