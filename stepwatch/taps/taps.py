"""Shows the tensors of a forward or backward pass to whoever watches them."""

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepwatch.compat.ops import accept_dtensors, ordered_op, rebuilt
from stepwatch.core.errors import listed
from stepwatch.distributed.names import NamedModule
from stepwatch.graphs.hazards import CaptureError
from stepwatch.loss.scaler import in_backward
from stepwatch.run import active
from stepwatch.taps.gradient_hooks import unseen_by_training
from stepwatch.taps.module_hooks import (
    AfterForward,
    BeforeForward,
    inside_transform,
    prepare_compiler,
)
from stepwatch.taps.site import Listener, Site
from stepwatch.taps.skips import Skips, compiler_minding_hooks

if TYPE_CHECKING:
    from stepwatch.run.run import Run

# Compiled code guards on whether a name is in here, so an unwatched `observe` compiles to nothing.
_observed: dict[str, bool] = {}
_watchers_of: Counter[str] = Counter()


def observe(name: str, tensor: Tensor, mask: Tensor | None = None) -> None:
    """Offer a tensor from inside a forward pass to a `TensorStats` whose source is `name`.

    It does next to nothing when nobody watches, and never keeps the tensor.

    Args:
        name: The source's name, which the logged keys begin with.
        tensor: Any tensor.
        mask: False for padding. It has the tensor's leading dimensions, or all of them.

    Example:
        >>> scores = torch.zeros(2, 5, 5)
        >>> observe("attention_scores", scores, mask=torch.ones(2, 5, dtype=torch.bool))
    """
    if name not in _observed:
        return
    if not isinstance(tensor, Tensor) or not (mask is None or isinstance(mask, Tensor)):
        raise TypeError(f"sw.observe({name!r}) takes a tensor, and a tensor or None as its mask.")
    if inside_transform():
        return
    if torch.compiler.is_compiling():
        _observe_op(tensor.detach(), "", [0], name, mask, torch.is_grad_enabled())
    else:
        _observe(name, tensor, mask)


def _observe(name: str, tensor: Tensor, mask: Tensor | None) -> None:
    if run := active.current():
        run.taps.observe(name, tensor, mask)


@ordered_op("observe")
def _observe_op(
    tensor: Tensor,
    layout: str,
    shape: list[int],
    name: str,
    mask: Tensor | None,
    grad_enabled: bool,
) -> None:
    with torch.set_grad_enabled(grad_enabled):
        _observe(name, rebuilt(tensor, layout, shape), mask)


class Taps:
    """All of a run's hooks on modules, at most one pair for each."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.sites: dict[str, Site] = {}
        self._entered: dict[int, list[str]] = defaultdict(list)  # By thread.
        self._training_thread = threading.get_ident()
        # Under nn.DataParallel, and in a backward pass over several devices, threads come at once.
        self._delivering = threading.RLock()
        self._offered: set[str] = set()
        self._grouped: set[str] = set()
        self._listeners: dict[str, list[Listener]] = defaultdict(list)
        self._trains_in_eval_mode = False
        # For each step with a call outside its microbatches, the backward pass before that call.
        self._early: dict[int, int] = {}
        self.skips = Skips(run, self.sites)
        run.cleanup.enter_context(compiler_minding_hooks())
        prepare_compiler()
        for operator in ("tap", "observe", "record"):
            accept_dtensors(operator)

    @property
    def measuring(self) -> bool:
        """Whether a forward or backward pass at this moment is part of a training step."""
        microbatch = self._run.microbatch
        return microbatch is not None and not microbatch.ended and self._run.phase == "train"

    @property
    def entered(self) -> list[str]:
        """The tracked modules that this thread is inside, outermost first."""
        return self._entered[threading.get_ident()]

    def evaluates_inline(self) -> bool:
        """Whether a forward pass at this moment is an evaluation inside a training microbatch.

        Where the training itself is in eval mode, a call without gradients is taken for a frozen
        part, or for the first pass of reentrant checkpointing.
        """
        training = self._run.model.training
        if training or torch.is_grad_enabled():
            self._trains_in_eval_mode = not training
            return False
        return self.measuring and not self._trains_in_eval_mode

    def note_call(self) -> None:
        """Hear of a watched call. If it is not measured, it may yet turn out to be training.

        A further microbatch of one item is known only when its backward pass begins.
        """
        run = self._run
        if self.measuring or run.phase != "train" or run.microbatch is None:
            return
        if not run.ready or run.gradients.all_stepped:
            self._early.setdefault(run.step + run.ready, run.gradients.last_backward)

    def missed_calls(self) -> bool:
        """Whether a forward pass of this step went unmeasured, which it warns of."""
        run, latest = self._run, self._run.gradients.last_backward
        if missed := self._early.get(run.step, latest) != latest:
            run.warn_once(
                f"In step {run.step + 1}, a forward pass of the training followed an optimizer "
                "step, an evaluation or a checkpoint within one item of the loader, where it "
                "cannot be watched. The keys of activations and routers are left out of such "
                "steps. Make each microbatch an item of its own.",
                topic="missed",
            )
        return missed

    def warn_of_aliases(self, groups: Mapping[str, str | None]) -> None:
        """Warn if a module has names that `groups` tells apart, since its hooks cannot."""
        names = defaultdict(list)
        for entry in self._run.inventory.modules:
            names[id(entry.module)].append(entry.name)
        for aliases in names.values():
            if len({(name in groups, groups.get(name)) for name in aliases}) > 1:
                self._run.warn_once(
                    f"{listed(aliases)} are one module, whose calls cannot be told apart: all of "
                    f"them count under {next(name for name in aliases if name in groups)}. Give "
                    "each place a module of its own, or put all these names in one group.",
                    topic="aliases",
                )

    def host_may_capture(self, module: str | None) -> bool:
        """Whether the plan puts this module, or with `None` any, in a graph of its own."""
        plan = self._run.settings.graphs
        if plan is None or not plan.enabled or plan.full_iteration:
            return False
        return module is None or plan.covers(module)

    def admit_capture(self, what: str, *, graphed: bool) -> bool:
        """Say whether the graph being captured will measure `what`. Raise if it would have to."""
        if graphed or self._run.capture.in_region:
            return True
        if self.measuring or (torch.is_grad_enabled() and self._run.phase == "train"):
            raise CaptureError(
                f"{what or 'The model'} is watched, and is being captured in a CUDA graph whose "
                "replays stepwatch would not hear of. For a whole step, use loop.graphed() or "
                "loop.graph_region(). For single modules, give the adapter "
                "graphs=sw.GraphPlan(modules=[...])."
            )
        return False

    def watch_module(self, entry: NamedModule, source: str, listener: Listener) -> None:
        site = self._site(entry)
        site.listeners[source].append(listener)
        if site.graphed:
            self._run.capture.add_gate(listener.schedule)

    def watch_observed(self, name: str, listener: Listener, within: Sequence[NamedModule]) -> None:
        """Listen to `observe(name)`, and be told the innermost tracked module that called it."""
        self._listeners[name].append(listener)
        if self.host_may_capture(None):
            self._run.capture.add_gate(listener.schedule)
        _watchers_of[name] += 1
        _observed[name] = True
        self._run.cleanup.callback(_unwatch, name)
        for entry in within:
            self._site(entry).tracked = True
            self._grouped.add(name)

    def observe(self, name: str, tensor: Tensor, mask: Tensor | None) -> None:
        if in_backward():
            return
        self._offered.add(name)
        self.note_call()
        if self.evaluates_inline():
            return
        graphed = self.host_may_capture(None)
        # A thread that has entered no module works for the one that the training is in.
        entered = self.entered or self._entered[self._training_thread]
        if self._run.capture.unannounced and self._listeners[name]:
            self.admit_capture(f"sw.observe({name!r})", graphed=graphed)
            if graphed and name in self._grouped and not entered:
                raise CaptureError(
                    f"sw.observe({name!r}) is being captured in a graph that begins inside the "
                    "module by which match= or by= tells its calls apart. Capture a function that "
                    "calls that module, or leave out match= and by=."
                )
        module = entered[-1] if entered else ""
        self.deliver(self._listeners[name], tensor, mask, module, graphed=graphed)

    def observers_never_called(self) -> list[str]:
        """Return the watched names, leaving out those whose watcher has heard another name."""
        heard = {id(each.schedule) for name in self._offered for each in self._listeners[name]}
        listeners = self._listeners.items()
        return [name for name, own in listeners if any(id(e.schedule) not in heard for e in own)]

    def set_gates(self) -> None:
        if not self._run.capture.in_region:
            self._run.capture.set_gates(measuring=self.measuring)

    def begin_microbatch(self) -> None:
        self.set_gates()
        self._entered.clear()
        self._training_thread = threading.get_ident()
        self._trains_in_eval_mode = not self._run.model.training
        if self._early:
            step, latest = self._run.step, self._run.gradients.last_backward
            self._early = {s: at for s, at in self._early.items() if s >= step and at != latest}
        for site in self.sites.values():
            site.forget_pass()

    def wanted(self, listeners: Sequence[Listener], *, graphed: bool) -> list[Listener]:
        """Return those that measure this step, or that a host's graph has to hold."""
        run = self._run
        if graphed and (run.phase == "train" or run.capture.active):
            return [listener for listener in listeners if not listener.schedule.never]
        if not self.measuring:
            return []
        return [listener for listener in listeners if run.capture.wants(listener.schedule)]

    def deliver(
        self,
        listeners: Sequence[Listener],
        tensor: Tensor,
        mask: Tensor | None,
        module: str,
        *,
        graphed: bool,
    ) -> None:
        capture = self._run.capture
        gated = graphed and not capture.in_region
        for listener in self.wanted(listeners, graphed=graphed):
            with (
                self._delivering,
                unseen_by_training(),
                capture.gated() if gated else nullcontext(),
            ):
                listener.receive(tensor.detach(), mask, module)

    def _site(self, entry: NamedModule) -> "Site":
        if entry.name not in self.sites:
            site = self.sites[entry.name] = Site(self._run, entry.name)
            self.skips.add(site)
            # Outside its wrappers a module is neither recomputed nor compiled. The root is the
            # exception: we cannot know through which wrappers it is called.
            module = entry.wrappers[0] if entry.wrappers and entry.name else entry.module
            cleanup = self._run.cleanup
            cleanup.callback(site.forget_pass)
            cleanup.enter_context(
                module.register_forward_pre_hook(
                    BeforeForward(site, entry.module), with_kwargs=True
                )
            )
            cleanup.enter_context(module.register_forward_hook(AfterForward(site)))
        return self.sites[entry.name]


def _unwatch(name: str) -> None:
    _watchers_of[name] -= 1
    if not _watchers_of[name]:
        del _watchers_of[name], _observed[name]
