"""Clipping that comes with no `gradients_ready` before it.

A call does not tell whether the step is about to be taken, nor whether other ranks make it too. So
with plain losses it only leaves what callbacks are shown at the step: the gradients' summary if
that is all they read, and otherwise copies. A `weighted_loss` needs its final scale first, and for
it a call that clips ends the step's passes.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepwatch.compat.autograd import in_backward, version_of
from stepwatch.compat.clipping import clipping_functions, wrap_clipping
from stepwatch.core.capture import Capture
from stepwatch.core.errors import WarnOnce
from stepwatch.core.progress import DIVISOR, Progress
from stepwatch.distributed.gradient_pass import GradientPass
from stepwatch.distributed.gradient_source import stored_values
from stepwatch.distributed.gradient_summary import GradientSummary
from stepwatch.distributed.inventory import Inventory
from stepwatch.loss import misuse
from stepwatch.loss.grad_scaler import Scaler
from stepwatch.loss.scaler import LossScaler
from stepwatch.run.binding import Callbacks
from stepwatch.run.dispatch import Dispatcher
from stepwatch.run.gradients import GradientTracker, StepEvents

_NO_LIMIT = 1e9  # From here on, a call is taken to be made only for the norm that it returns.


class _SetAside(NamedTuple):
    """A summary from before a clipping, and by parameter the gradients that were then clipped."""

    rows: GradientSummary
    clipped: dict[Tensor, Tensor]
    moment: tuple[object, ...]


@dataclass(eq=False)
class Clipping:
    """Hears of torch's clipping functions, which hosts and their helpers call too."""

    _events: StepEvents
    _progress: Progress
    _capture: Capture
    _inventory: Inventory
    _loss: LossScaler
    _scaler: Scaler
    _tracker: GradientTracker
    _pass: GradientPass
    _dispatcher: Dispatcher
    _callbacks: Callbacks
    _warn: WarnOnce
    _reads_gradients: bool

    def __post_init__(self) -> None:
        self._ranks, self._copies = self._inventory.ranks, self._scaler.unclipped
        self._shown: dict[Tensor, tuple[Tensor, int]] = {}
        # With a summary, each clipped gradient is its own entry among the copies.
        self._summary: _SetAside | None = None
        self._norms: list[Tensor] = []  # Those that were taken of a `weighted_loss`'s gradients.
        self._moment: tuple[int, ...] = ()  # That of the copies and the norms.
        self._inside = False  # Of one of the functions.
        self._clips = False  # Whether a call that clips is making the gradients ready.
        self._announces = False  # Whether the last update had a `gradients_ready()` of its own.

    def attach(self, cleanup: ExitStack) -> None:
        """Listen from now on, if the run needs to."""
        if not (self._reads_gradients or self._loss.scaling):
            return
        cleanup.callback(self._copies.clear)
        for name, function in clipping_functions().items():
            wrap_clipping(cleanup, function, partial(self._call, name), partial(self._trace, name))

    def show_unclipped(self, tell: Callable[[], None], *, announced: bool) -> None:
        """Have `tell` call the callbacks, with the unclipped gradients in place."""
        self._drop_outdated()
        self._announces, scaler = announced, self._scaler
        if scaled := scaler.enabled:
            scaler.see_correction(changed=self._weighs)
        if self._copies:
            with self._undone(announced=announced):
                tell()
        else:
            self._summary = None
            tell()
        self._progress.summarized &= not scaled
        if self._norms:
            self._correct_norms()
        if scaled and (self._clips or not scaler.given):
            scaler.rescale()

    @contextmanager
    def _undone(self, *, announced: bool) -> Iterator[None]:
        # Whoever calls outright vouches for the gradients as they are.
        own = {p: self._copies.pop(p) for p in [*self._copies] if not self._inventory.waits(p)}
        copies = {} if announced else {p: g for p, g in own.items() if p.grad is not None}
        clipped = {parameter: parameter.grad for parameter in copies}
        for parameter, copy in copies.items():
            parameter.grad, self._shown[parameter] = copy, (copy, version_of(copy))
        self._progress.summarized &= not copies
        summary, self._summary = self._summary, None
        if summary and copies:
            covered = {p for p, copy in copies.items() if copy is summary.clipped.get(p)}
            self._pass.show(summary.rows, covered)
        try:
            yield
        finally:
            shown, self._shown, self._pass.shown = self._shown, {}, None
            kept = [p for p in shown if p.grad is not None]  # A skip drops them.
            changed = any(
                p.grad is not shown[p][0] or version_of(p.grad) != shown[p][1] for p in kept
            )
            for parameter in kept:
                parameter.grad = clipped[parameter]
        self._progress.summarized &= not shown
        if changed:
            raise RuntimeError(misuse.CHANGED_AFTER_CLIPPING)

    @property
    def _is_ahead(self) -> bool:
        """Whether a step is under way whose gradients have not been ready."""
        progress = self._progress
        return not progress.ready and progress.microbatches > 0

    @property
    def _weighs(self) -> bool:
        """Whether the gradients await a correction. A pipeline's early stages can't rule it out."""
        inventory = self._inventory
        staged = inventory.topology.stage_size < inventory.ranks.size
        return self._loss.corrects or (staged and self._loss.scaling is not None)

    def _trace(self, name: str, given: Any, *args: Any, **kwargs: Any) -> bool:
        """In code that is being compiled: return whether `_call` has to run."""
        if name == "get_total_norm" or not self._is_ahead:
            return False
        if self._weighs or name == "fsdp":
            return True
        if self._reads_gradients and not self._announces:
            self._copy([given] if isinstance(given, Tensor) else given)
        return False

    def _call(
        self, name: str, original: Callable[..., Any], given: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = partial(self._alone, partial(original, given, *args, **kwargs))
        if self._inside:
            return original(given, *args, **kwargs)
        limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
        measures = name == "get_total_norm" or (
            isinstance(limit, int | float) and limit >= _NO_LIMIT
        )
        if self._shown and measures:  # A callback's call, which multiplies by 1.
            result = call()
            self._shown = {p: (copy, version_of(copy)) for p, (copy, _) in self._shown.items()}
            return result
        if in_backward():
            return call()
        if not (own := self._awaited(name, given)):
            if not measures:
                self._refuse_other_turns(name, given)
            return call()
        self._drop_outdated()
        # A tracker that hears of no backward pass would take the next one for a change.
        excuse = self._tracker.excuse if self._tracker.accumulated else operator.call
        if self._weighs and measures:
            norm = excuse(call)
            if isinstance(norm, Tensor):
                self._keep_norm(norm, own)
            return norm
        # A graph's replay would run no Python to show the copies.
        if self._weighs or (self._capture.armed and self._reads_gradients and not self._announces):
            if not measures and self._dispatcher.running is None:
                takes_norm = name == "clip_grads_with_norm_"
                norm = args[1] if len(args) > 1 else kwargs.get("total_norm")
                self._finish_gradients(norm if takes_norm else None, own)
                self._refuse_other_turns(name, given)
            return call()
        if name == "get_total_norm":
            return call()
        readers = self._callbacks.readers("gradients")
        if any(self._capture.wants(each._schedule) for each in readers):
            # With no copy, the clipping is a change like any other.
            if self._announces:
                return call()
            with suppress(torch.OutOfMemoryError):
                excuse(partial(self._set_aside, own))
            if not all(parameter in self._copies for parameter in own):
                return call()
        return excuse(call)

    def _refuse_other_turns(self, name: str, given: Any) -> None:
        """A norm mixes the gradients, which a limit on each value does not."""
        turns, weighs = self._tracker.turns, self._loss.by_share and self._loss.scaling is not None
        if weighs and self._progress.ready and name != "clip_grad_value_":
            waiting = filter(self._inventory.waits, self._own(name, given))
            if any(map(turns.is_provisional, turns.holders(waiting))):
                raise RuntimeError(misuse.CLIPS_ANOTHER_TURN.format(step=self._progress.steps + 1))

    def _alone(self, call: Callable[[], Any]) -> Any:
        """Make the call, and ignore those that torch's functions make of each other."""
        self._inside = True
        try:
            return call()
        finally:
            self._inside = False

    def _awaited(self, name: str, given: Any) -> list[Tensor]:
        """Return the parameters that the call is about, unless their gradients have been ready."""
        if self._is_ahead:
            return self._own(name, given)
        turns = self._tracker.turns
        if not (self._progress.ready and turns.active):
            return []
        # Another optimizer's update may have left them out.
        holders = turns.holders(own := self._own(name, given))
        return own if len(holders) == 1 and turns.is_left_out(holders[0]) else []

    def _own(self, name: str, given: Any) -> list[Tensor]:
        given = given.parameters() if isinstance(given, nn.Module) else given
        ids = {id(given)} if isinstance(given, Tensor) else set(map(id, given))
        trained = (p for p in self._inventory.parameters if p.grad is not None)
        return [p for p in trained if id(p.grad if name == "get_total_norm" else p) in ids]

    def _set_aside(self, parameters: list[Tensor]) -> None:
        optimizers = self._progress.optimizers
        # Otherwise the gradients are yet to be unscaled, or may be for several updates.
        final = len(optimizers) == 1 and not self._scaler.is_scaled(optimizers[0])
        if final and not (self._copies or self._inventory.flattened):
            due = map(self._capture.wants, self._callbacks.need_whole_gradients())
            if rows := None if any(due) else self._pass.set_aside():
                self._copies.update({p: p.grad for p in parameters if p.grad is not None})
                self._summary = _SetAside(rows, dict(self._copies), self._gradients_moment())
        self._copy(parameters)

    def _gradients_moment(self) -> tuple[object, ...]:
        return self._progress.steps, self._scaler.current

    def _copy(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            gradient = None if parameter in self._copies else parameter.grad
            # FSDP1 can keep gradients in a dtype that cannot be assigned to `.grad`.
            if gradient is not None and gradient.dtype == parameter.dtype:
                self._copies[parameter] = gradient.clone()

    def _drop_outdated(self) -> None:
        """The tracker drops the copy of each gradient that grows, but under FSDP1 it hears none."""
        progress = self._progress
        if (summary := self._summary) and summary.moment != self._gradients_moment():
            self._summary = None
            for parameter, gradient in summary.clipped.items():
                if self._copies.get(parameter) is gradient:
                    del self._copies[parameter]
        moment = progress.steps, progress.microbatches, progress.last_backward
        if moment != self._moment:
            self._moment = moment
            self._warn_of_norms()
            self._norms = []
            if self._inventory.flattened:
                self._copies.clear()

    def _finish_gradients(self, norm: Tensor | None, own: list[Tensor]) -> None:
        if not self._inventory.source.are_final():
            raise RuntimeError(misuse.CLIPS_TOO_EARLY.format(step=self._progress.steps + 1))
        alone = self._ranks.size == 1
        if isinstance(norm, Tensor) and not (alone and self._norms):
            self._norms.append(norm)  # It was taken of the gradients as they are now.
        elif alone:
            self._norms = []
        self._clips = True
        try:
            with torch.enable_grad():
                self._events.gradients_ready(announced=False, parameters=own)
        finally:
            self._clips = False

    def _keep_norm(self, norm: Tensor, own: list[Tensor]) -> None:
        """Only a lone rank knows the final scale without asking others, who may not be here."""
        if self._ranks.size == 1:
            factor = self._loss.reference.value / self._loss.entry_behind(own[0])[DIVISOR]
            _multiply(norm, torch.nan_to_num(factor, 1.0, 1.0))
        self._norms.append(norm)

    def _correct_norms(self) -> None:
        if not self._clips:
            self._warn_of_norms()
        norms, self._norms = self._norms, []
        if self._loss.correction is not None and (self._clips or self._ranks.size > 1):
            for norm in {stored_values(each).data_ptr(): each for each in norms}.values():
                _multiply(norm, self._loss.correction)

    def _warn_of_norms(self) -> None:
        if self._norms and self._loss.reference.seeded and self._ranks.size > 1:
            self._warn(misuse.PROVISIONAL_NORM)


def _multiply(norm: Tensor, factor: Tensor) -> None:
    values = stored_values(norm)
    values.mul_(factor.to(values.device, torch.promote_types(values.dtype, torch.float32)))
