"""Starts a watcher for each training that a script writes out itself.

Backward passes tell the trainings apart. A pass that reaches an optimizer for the first time begins
a new one, unless it also reaches the training in progress, or the optimizer is as old as that.
"""

import gc
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwatch.cli.run.loop import Loop
from stepwatch.cli.run.models import in_parallel
from stepwatch.cli.run.session import Session, current
from stepwatch.cli.run.training import Training
from stepwatch.compat.autograd import BACKWARD_ENTRY, begins_accumulation, nodes_behind
from stepwatch.compat.classes import listen_to_class
from stepwatch.compat.ops import never_a_frame, not_compiled
from stepwatch.core.errors import GuardError
from stepwatch.distributed.holdings import held_by
from stepwatch.integrations.deepspeed_engine import optimizer_of
from stepwatch.integrations.watching.loaders import Loaders
from stepwatch.integrations.watching.passes import READ_AHEAD


class _Loops:
    """What a process knows of its optimizers. It listens for as long as the process lives."""

    def __init__(self) -> None:
        # In the order of their making, each with the last training that has used it.
        self.optimizers: WeakKeyDictionary[Optimizer, Training | None] = WeakKeyDictionary()
        self.copies: WeakSet[Optimizer] = WeakSet()  # Such as one of the best epoch.
        self._unwatched: WeakSet[Optimizer] = WeakSet()  # Other ranks may not be training them.
        self._session: Session | None = None
        self._loop: Loop | None = None
        self._scaler: GradScaler | None = None  # Of the loss that is about to be differentiated.
        self._loaders: Loaders | None = None

    def listen(self) -> None:
        if self._loaders is not None:
            return
        self._loaders, original = Loaders(ExitStack()), getattr(torch.autograd, BACKWARD_ENTRY)
        kinds: list[type] = [GradScaler, *GradScaler.__subclasses__()]
        for kind in kinds:
            if "scale" in vars(kind):
                listen_to_class(ExitStack(), kind, "scale", self._see_scaler, lambda *_: None)

        @never_a_frame
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if begins_accumulation(kwargs) and self._look(args[0]):
                return getattr(torch.autograd, BACKWARD_ENTRY)(*args, **kwargs)  # The watcher's.
            return original(*args, **kwargs)

        setattr(torch.autograd, BACKWARD_ENTRY, run_backward)

    def _see_scaler(self, scaler: GradScaler, *_: Any) -> None:
        self._scaler = scaler

    @not_compiled
    def _look(self, roots: Sequence[Any]) -> bool:
        """Return whether this backward pass has started a watcher."""
        scaler, self._scaler, session = self._scaler, None, current()
        if session is None or not session.is_free:
            return False
        if session is not self._session:
            self._take_over(session)
        if self._search.shield.fault is not None:
            return False
        used = self._loop.used if self._loop else ()
        others = [each for each in self.optimizers if each not in used]
        before = self._loop
        if others := [each for each in others if each not in session.under_trainers]:
            self._search.shield.contain(self._place)(session, others, roots)
            if self._search.shield.fault is not None:
                self._search.save()
        if (loop := self._loop) is None or loop is before:
            return False
        if scaler is not None:  # Again, where the new run can see it.
            loop.training.shield.contain(scaler.scale)([r for r in roots if isinstance(r, Tensor)])
        return True

    def _place(self, session: Session, others: list[Optimizer], roots: Sequence[Any]) -> None:
        """Find the training of a pass that may have reached optimizers outside the one in use."""
        loop, leaves = self._loop, _leaves_of(roots)
        reached = [each for each in others if _holds(each, leaves)]
        goes_on = loop is not None and any(_holds(each, leaves) for each in loop.used)
        if not (reached or goes_on):  # FSDP and reentrant checkpointing hide the parameters.
            reached = [o for o in others if not (self.optimizers[o] or (loop and o in self.copies))]
            reached = [each for each in reached if each not in self._unwatched]
            if reached and _has_ranks():
                reached = in_parallel(reached) or reached
            leaves = {id(p) for each in reached for p in held_by(each)}
            goes_on = loop is not None and any(_holds(each, leaves) for each in loop.used)
        if not reached or (not goes_on and all(each in self._unwatched for each in reached)):
            return
        earlier = next(filter(None, (self.optimizers[each] for each in reached)), None)
        if loop and not earlier and (goes_on or self._take_turns(loop, reached)):
            loop.training.shield.contain(loop.welcome)(reached)
        elif loop and loop.spans_ranks and not in_parallel(reached):
            self._unwatched.update(reached)
            with session.editing() as record:
                record["unwatched"] = True
            return
        else:
            others.clear()  # So that those that the script has dropped can go.
            del loop
            loop = self._begin(session, reached, earlier)
        self._use(loop, reached)

    def _take_turns(self, loop: Loop, reached: list[Optimizer]) -> bool:
        """Models that are made together may also train one after the other, each on its epochs."""
        source = self._loaders.latest if self._loaders else None  # Until a backward pass.
        begins_epoch = source is not None and source.items <= READ_AHEAD
        return set(reached) <= set(loop.optimizers) and (loop.is_early() or not begins_epoch)

    def _begin(self, session: Session, reached: list[Optimizer], earlier: Training | None) -> Loop:
        """With `earlier`, that one goes on, and may take turns with the one that it interrupts."""
        interrupted = self._loop and self._loop.training
        self._end(None, at_exit=False)
        gc.collect()
        wanted = (None, earlier, interrupted) if earlier else (None,)
        optimizers = [
            each
            for each, last in self.optimizers.items()
            if last in wanted and each not in session.under_trainers
        ]
        if _has_ranks() and in_parallel(reached):
            optimizers = in_parallel(optimizers)  # One rank may step the others alone.
        training = Training(session, "a plain loop", earlier)
        self._loop = loop = Loop(training, list(dict.fromkeys([*optimizers, *reached])))
        self._use(loop, [each for each in optimizers if self.optimizers[each]])
        training.shield.contain(loop.start)(self._loaders, earlier.last_step if earlier else 0)
        if training.shield.fault is not None:
            training.save()
        return loop

    def _use(self, loop: Loop, optimizers: Iterable[Optimizer]) -> None:
        for each in optimizers:
            self.optimizers[each] = loop.training
            loop.used += [each] * (each not in loop.used)

    def _end(self, error: BaseException | None, *, at_exit: bool = True) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            try:
                with suppress(*[GuardError] * at_exit):  # It is among the findings.
                    loop.end(error or loop.training.shield.raised)
            finally:
                loop.training.save()

    def _take_over(self, session: Session) -> None:
        """A forked process has a copy of its parent's run, which must keep still."""
        if self._loop is not None:
            self._loop.training.shield.fault = "It belongs to the parent process."
        parents = Training(session, "nothing")  # It has no file for this process to go on with.
        self.optimizers.update({each: last and parents for each, last in self.optimizers.items()})
        self._session, self._loop, session.end_loop = session, None, self._end
        self._search = Training(session, "nothing")  # Its shield takes the faults of the search.


def _leaves_of(roots: Sequence[Any]) -> set[int]:
    starts = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    return {id(node.variable) for node in nodes_behind(*starts) if hasattr(node, "variable")}


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _holds(optimizer: Optimizer, tensors: set[int]) -> bool:
    return not tensors.isdisjoint(map(id, held_by(optimizer)))


_loops = _Loops()


def follow(optimizer: Optimizer, *, is_new: bool) -> None:
    """Hear of an optimizer that has been made, unpickled or loaded."""
    if isinstance(optimizer, Hashable):
        if not is_new and optimizer not in _loops.optimizers:
            _loops.copies.add(optimizer)
        _loops.optimizers.setdefault(optimizer)
        _loops.listen()


def follow_engine(session: Session, engine: Any) -> None:
    """Hear of a DeepSpeed engine, whose optimizer may no longer hold the model's parameters."""
    if (taken := engine.basic_optimizer) is not None:
        _loops.optimizers.pop(taken, None)
        search = Training(session, "a DeepSpeed engine")
        search.shield.contain(optimizer_of)(engine)  # As any new optimizer, it is followed.
        if search.shield.fault is not None:
            search.save()
