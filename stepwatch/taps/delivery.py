"""Decides which calls of a model count for a step, and hands their tensors to the listeners."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stepwatch.compat.autograd import in_backward
from stepwatch.compat.tensors import count_dispatch_modes, widen
from stepwatch.core.capture import Capture
from stepwatch.core.errors import CaptureError, WarnOnce
from stepwatch.core.progress import Progress
from stepwatch.core.schedule import Schedule
from stepwatch.core.state import RunScoped
from stepwatch.distributed.names import OPTIMIZER_STATE
from stepwatch.metrics.kernels.freed import require_memory
from stepwatch.taps.gradient_hooks import unseen_by_training
from stepwatch.taps.graph_plan import GraphPlan

deliveries: list["Delivery"] = []  # That of each run in progress.


def require_activation(source: str, module: str, *tensors: Tensor | None) -> None:
    source = "output" if source == "residual" else source  # Its input has been copied by now.
    present = [tensor for tensor in tensors if tensor is not None]
    require_memory(present, lambda _: f"The {source!r} of {module or 'the model'}")


@dataclass(eq=False)
class Watch(RunScoped):
    """What `state.watch` returns.

    Attributes:
        strict: Whether a residual between unequal shapes is an error, or left out.
        mask: During a call of the function: the mask that came with the tensor, if any. For an
            `output_grad` from compiled code, where zeros may stand for no gradient, it is whether
            the tensor has any other value.
        raw: Whether the function takes tensors as they come, with autograd on. It hands them to
            the kernels, or calls `readable` first.
        since: During a call of such a function for a residual: the input, to take off the output.
        on_lost: Is called if some of the step's `output_grad` cannot be had, which is warned of.
        source: What it watches, such as `"output"`.
    """

    _delivery: "Delivery"
    function: Callable[[str, Tensor], None]
    schedule: Schedule
    strict: bool
    mask: Tensor | None = None
    raw: bool = False
    since: Tensor | None = None
    on_lost: Callable[[], object] = tuple
    source: str = ""

    @property
    def missed(self) -> bool:
        """Whether a forward pass of this step went unwatched, which is warned of."""
        return self._delivery.missed_calls()

    @property
    def offered(self) -> bool:
        """Whether the model has given `observe` this source yet, in any step or phase."""
        return self.source in self._delivery.offered

    def readable(self, module: str, tensor: Tensor) -> Tensor:
        """Return what a raw tensor stands for, detached. Raise if its memory has been freed."""
        require_activation(self.source, module, tensor, self.mask)
        if self.since is None:
            return tensor.detach()
        return widen(tensor) - widen(self.since.to(tensor.device))

    def calls(self, module: str) -> int:
        """Count the forward passes that enter a watched module, at least in measured steps."""
        return self._delivery.entries[module]


@dataclass(eq=False)
class Delivery:
    """What all of a run's hooks on modules share.

    Attributes:
        schedules: Those of all listeners.
        offered: The watched names that `observe` has been called with.
    """

    progress: Progress
    capture: Capture
    _model: nn.Module
    plan: GraphPlan | None
    warn: WarnOnce

    def __post_init__(self) -> None:
        self.entries: dict[str, int] = defaultdict(int)  # Of forward passes, by module.
        self.schedules: set[Schedule] = set()
        # While a training microbatch that nobody measures is open: how many steps are finished.
        self._idle_after: int | None = None
        self._all_due = False  # Whether all listeners measure every step.
        self._entered: dict[int, list[str]] = defaultdict(list)  # By thread.
        self._training_thread = threading.get_ident()
        # Under nn.DataParallel, and in a backward pass over several devices, threads come at once.
        self._delivering = threading.RLock()
        self.offered: set[str] = set()
        self._grouped: set[str] = set()
        self._listeners: dict[str, list[Watch]] = defaultdict(list)
        self._trains_in_eval_mode = False
        # For each step with a call outside its microbatches, the backward pass before that call.
        self._early: dict[int, int] = {}

    @property
    def entered(self) -> list[str]:
        """The tracked modules that this thread is inside, outermost first."""
        return self._entered[threading.get_ident()]

    def may_pass_over(self) -> bool:
        """Hear of a watched call, and say if neither this step nor a graph has a use for it."""
        progress, capture = self.progress, self.capture
        progress.tell("activation")
        return self._idle_after == progress.steps and not (capture.armed or capture.active)

    def evaluates_inline(self) -> bool:
        """Whether a forward pass at this moment is an evaluation inside a training microbatch.

        Where the training itself is in eval mode, a call without gradients is taken for a frozen
        part, or for the first pass of reentrant checkpointing.
        """
        training = self._model.training
        if training or torch.is_grad_enabled():
            self._trains_in_eval_mode = not training
            return False
        return self.progress.measuring and not self._trains_in_eval_mode

    def note_call(self) -> None:
        """Hear of a watched call. If it is not measured, it may yet turn out to be training.

        A further microbatch of one item is known only when its backward pass begins.
        """
        progress = self.progress
        if self.progress.measuring or progress.phase != "train" or progress.microbatch is None:
            return
        if not progress.ready or progress.all_stepped:
            self._early.setdefault(progress.steps + progress.ready, progress.last_backward)

    def missed_calls(self) -> bool:
        """Whether a forward pass of this step went unmeasured, which it warns of."""
        steps, latest = self.progress.steps, self.progress.last_backward
        if missed := self._early.get(steps, latest) != latest:
            self.warn(
                f"In step {steps + 1}, a forward pass of the training followed an optimizer "
                "step, an evaluation or a checkpoint within one item of the loader, where it "
                "cannot be watched. The keys of activations and routers are left out of such "
                "steps. Make each microbatch an item of its own.",
                topic="missed",
            )
        return missed

    def host_may_capture(self, module: str | None) -> bool:
        """Whether the plan puts this module, or with `None` any, in a graph of its own."""
        plan = self.plan
        if plan is None or not plan.enabled or plan.full_iteration:
            return False
        return module is None or plan.covers(module)

    def admit_capture(self, what: str, *, graphed: bool) -> bool:
        """Say whether the graph being captured will measure `what`. Raise if it would have to."""
        if graphed or self.capture.in_region:
            return True
        if self.progress.measuring or (torch.is_grad_enabled() and self.progress.phase == "train"):
            raise CaptureError(
                f"{what or 'The model'} is watched, and is being captured in a CUDA graph whose "
                "replays stepwatch would not hear of. For a whole step, use loop.graphed() or "
                "loop.graph_region(). For single modules, give the adapter "
                "graphs=sw.GraphPlan(modules=[...])."
            )
        return False

    def listen(self, name: str, listener: Watch, *, grouped: bool) -> None:
        """Listen to `observe(name)`. If `grouped`, it matters which module calls it."""
        self._listeners[name].append(listener)
        if self.host_may_capture(None):
            self.capture.add_gate(listener.schedule)
        if grouped:
            self._grouped.add(name)

    def observe(self, name: str, tensor: Tensor, mask: Tensor | None) -> None:
        if in_backward():
            return
        self.offered.add(name)
        if self.may_pass_over():
            return
        self.note_call()
        if self.evaluates_inline():
            return
        graphed = self.host_may_capture(None)
        # A thread that has entered no module works for the one that the training is in.
        entered = self.entered or self._entered[self._training_thread]
        if self.capture.unannounced and self._listeners[name]:
            self.admit_capture(f"sw.observe({name!r})", graphed=graphed)
            if graphed and name in self._grouped and not entered:
                raise CaptureError(
                    f"sw.observe({name!r}) is being captured in a graph that begins inside the "
                    "module by which match= or by= tells its calls apart. Capture a function that "
                    "calls that module, or leave out match= and by=."
                )
        module = entered[-1] if entered else ""
        if listeners := self.wanted(self._listeners[name], graphed):
            self.deliver(listeners, module, graphed, tensor, mask)

    def observers_never_called(self) -> list[str]:
        """Return the watched names, leaving out those whose watcher has heard another name."""
        heard = {id(each.schedule) for name in self.offered for each in self._listeners[name]}
        listeners = [e for e in self._listeners.items() if not e[0].startswith(OPTIMIZER_STATE)]
        return [name for name, own in listeners if any(id(e.schedule) not in heard for e in own)]

    def set_gates(self) -> None:
        """Hear that a microbatch or a pass has begun or ended."""
        if not self.schedules:
            return
        progress, capture = self.progress, self.capture
        if not capture.in_region:
            capture.set_gates(measuring=progress.measuring)
        self._all_due = all(schedule.every == 1 for schedule in self.schedules)
        due = self._all_due or any(map(capture.wants, self.schedules))
        busy = due or progress.ready or not progress.measuring or self.host_may_capture(None)
        self._idle_after = None if busy else progress.steps

    def begin_microbatch(self) -> None:
        self.set_gates()
        self._entered.clear()
        self._training_thread = threading.get_ident()
        self._trains_in_eval_mode = not self._model.training
        if self._early:
            step, latest = self.progress.steps, self.progress.last_backward
            self._early = {s: at for s, at in self._early.items() if s >= step and at != latest}

    def wanted(self, listeners: list[Watch], graphed: bool) -> list[Watch]:
        """Return those that measure this step, or that a host's graph has to hold."""
        capture = self.capture
        if graphed and (self.progress.phase == "train" or capture.active):
            return [listener for listener in listeners if not listener.schedule.never]
        if not self.progress.measuring:
            return []
        return listeners if self._all_due else [e for e in listeners if capture.wants(e.schedule)]

    def deliver(
        self,
        listeners: list[Watch],
        module: str,
        graphed: bool,
        tensor: Tensor,
        mask: Tensor | None = None,
        since: Tensor | None = None,
    ) -> None:
        """Call listeners that are `wanted`."""
        capture = self.capture
        with self._delivering:
            for listener in listeners:
                capture.gated = graphed and not capture.in_region
                listener.mask, listener.since = mask, since
                try:
                    if listener.raw and not count_dispatch_modes():
                        listener.function(module, tensor)
                    else:
                        with unseen_by_training():
                            given = tensor if listener.raw else listener.readable(module, tensor)
                            listener.function(module, given)
                finally:
                    capture.gated, listener.mask, listener.since = False, None, None
