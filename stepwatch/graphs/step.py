"""A step function that warms itself up, captures itself, and is replayed from then on."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.autograd import version_of
from stepwatch.core.errors import CaptureError, WarnOnce
from stepwatch.graphs.constants import Constants
from stepwatch.graphs.graph import Graph
from stepwatch.graphs.inputs import Inputs, cloned
from stepwatch.graphs.memory import Memory
from stepwatch.graphs.region import Region
from stepwatch.run.run import Run

_MOST_CANDIDATES = 8

_NO_CUDA = "loop.graphed() needs a model on a CUDA device, so the step runs eagerly."
_NOT_TRAINING = "loop.graphed() captures training steps only, so other phases run eagerly."
_OTHER_INPUTS = (
    "A graphed step was called with other shapes, dtypes, Python values or modes than before. One "
    "kind of call is captured, and the others run eagerly. Pad or drop short batches, and pass "
    "values that change as tensors."
)
_CHANGED = (
    "A graphed step reads {}, which has changed since the capture. While it differs, calls run "
    "eagerly. Keep it in one tensor and change that in place, pass it as a tensor argument, or "
    "call loop.graphed() again after the change."
)
_REPLACED = (
    "A graphed step holds {}, which has been replaced, resized or given other memory since the "
    "capture. While it differs, calls run eagerly. Change it in place, with copy_ or "
    "load_state_dict(), or call loop.graphed() again after the change."
)
_CARRIED = (
    "A graphed step changes {} in Python, which its replays do not: they go on with the value "
    "that the capture read. If the training depends on it, keep it in one tensor and change that "
    "in place. Otherwise change it outside the step."
)
_NO_TENSORS = (
    "A graphed step was given no tensor, so every replay would train on the batch of the capture. "
    "Pass the batch as an argument. To fill static tensors yourself, use loop.graph_region()."
)


@dataclass
class _Candidate:
    """One kind of call. The first to finish its warm-up is captured."""

    signature: list[Any]
    region: Region
    warmups: int = 0
    captured_signature: list[Any] | None = None
    static: list[Tensor] = field(default_factory=list)
    written: list[int] = field(default_factory=list)  # The inputs that the step changes in place.
    result: Any = None


@dataclass(eq=False)
class GraphedStep:
    """One step function in one run. With no graph, it runs eagerly.

    With `regardless`, it replays even if Python values that the function reads have changed.
    """

    _run: Run
    _function: Callable[..., Any]
    _warmup: int
    _graph: Graph | None
    regardless: bool = False

    def __post_init__(self) -> None:
        self._constants: Constants | None = None
        self._memory = Memory()
        self._candidates: list[_Candidate] = []
        self._captured: _Candidate | None = None
        self._warn_once = partial(WarnOnce(), stacklevel=5)
        self._modules: list[torch.nn.Module] = []
        if self._graph is not None:  # The garbage collector might do it during another capture.
            self._run.cleanup.callback(self._graph.free)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run, graph = self._run, self._graph
        run.end_abandoned(training_too=False)
        if graph is None:
            return self._eagerly(_NO_CUDA, (args, kwargs))
        if run.progress.phase != "train":
            return self._eagerly(_NOT_TRAINING, (args, kwargs))
        if self._captured is None:  # The loop may still replace some.
            self._modules = list(run.model.modules())
        chosen = self._captured or self._candidate(Inputs((args, kwargs)).signature + self._modes())
        if chosen is None:
            return self._eagerly(_OTHER_INPUTS, (args, kwargs))
        if chosen.warmups < self._warmup:
            chosen.warmups += 1
            args, kwargs = self._on_device((args, kwargs))
            with chosen.region.warmup(), graph.warmup():
                result = self._function(*args, **kwargs)
            return cloned(result)

        batch = run.state.batch if chosen.region._hooks.read_batch else None
        inputs = Inputs((args, kwargs, batch))
        signature = inputs.signature + self._modes()
        if self._captured is None:
            if not Inputs((args, kwargs)).tensors:
                raise CaptureError(_NO_TENSORS)
            chosen.region._gradients.allocate()
            carried = None
            if self.regardless:
                self._capture(chosen, inputs, graph)
            else:
                carried = self._capture_and_note(chosen, inputs, graph, (args, kwargs))
            chosen.captured_signature = signature
            self._captured, self._candidates = chosen, []
            if carried:
                warnings.warn(_CARRIED.format(carried), stacklevel=3)
        elif signature != chosen.captured_signature:
            return self._eagerly(_OTHER_INPUTS, (args, kwargs))
        elif self._constants and (path := self._constants.changed()):
            return self._eagerly(_CHANGED.format(path), (args, kwargs))
        elif path := self._memory.changed():
            return self._eagerly(_REPLACED.format(path), (args, kwargs))
        elif chosen.region._gradients.would_overwrite():
            # The loop has begun to accumulate. The next warm-up sees that, so its graph will add.
            graph.free()
            self._captured, self._constants, self._memory = None, None, Memory()
            return self(*args, **kwargs)
        with chosen.region.replay():
            for static, tensor in zip(chosen.static, inputs.tensors, strict=True):
                static.copy_(tensor, non_blocking=True)
            graph.replay()
            for index in chosen.written:
                if (tensor := inputs.tensors[index]).device == chosen.static[index].device:
                    tensor.copy_(chosen.static[index])
        return cloned(chosen.result)

    def _candidate(self, signature: list[Any]) -> _Candidate | None:
        for candidate in self._candidates:
            if candidate.signature == signature:
                return candidate
        if self._candidates:
            self._warn_once(_OTHER_INPUTS)
        if len(self._candidates) == _MOST_CANDIDATES:
            return None
        self._candidates.append(_Candidate(signature, Region(self._run)))
        return self._candidates[-1]

    def _capture_and_note(
        self, chosen: _Candidate, inputs: Inputs, graph: Graph, arguments: tuple[Any, Any]
    ) -> str | None:
        """Note what the graph holds. Return a value that the step carries on in Python."""
        region, memory = chosen.region, Memory()
        memory.hold("model", self._run.setup.model)
        for optimizer in region._warm.stepped if region._warm else ():
            memory.hold(type(optimizer).__name__, optimizer)
        constants = Constants(self._function, *arguments, self._run.setup.model, memory)
        for path, gradient in region._gradients.held():
            memory.hold(path, gradient)
        aliases = memory.aliases()
        self._capture(chosen, inputs, graph)
        for path, value in (*region._gradients.held(), *region._hooks.held()):
            memory.hold(path, value)
        replaced = memory.settle(aliases)
        self._constants, self._memory = constants, memory
        return constants.settle() or replaced

    def _capture(self, chosen: _Candidate, inputs: Inputs, graph: Graph) -> None:
        if any(tensor.requires_grad for tensor in inputs.tensors):
            raise CaptureError(
                "An argument of a graphed step needs a gradient, which would stop at the graph's "
                "copy of it. Compute it inside the step, or detach it."
            )
        device = self._run.device
        chosen.static = [t.to(device, non_blocking=True, copy=True) for t in inputs.tensors]
        args, kwargs, batch = inputs.with_tensors(chosen.static)
        versions = [version_of(tensor) for tensor in chosen.static]
        with chosen.region.capture(batch), graph.capture():
            chosen.result = cloned(self._function(*args, **kwargs))
        chosen.written = [i for i, t in enumerate(chosen.static) if version_of(t) != versions[i]]

    def _eagerly(self, why: str, arguments: Any) -> Any:
        self._warn_once(why)
        args, kwargs = self._on_device(arguments)
        return cloned(self._function(*args, **kwargs))

    def _on_device(self, arguments: Any) -> Any:
        """Give the step and the hooks the batch where the graph's static inputs will be."""
        device, microbatch = self._run.main_device, self._run.progress.microbatch
        inputs = Inputs((arguments, microbatch and microbatch.batch))
        if all(tensor.device == device for tensor in inputs.tensors):
            return arguments
        moved = [tensor.to(device, non_blocking=device.type == "cuda") for tensor in inputs.tensors]
        arguments, batch = inputs.with_tensors(moved)
        if microbatch is not None:
            microbatch.batch = batch
        return arguments

    def _modes(self) -> list[Any]:
        kind = self._run.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        return [[module.training for module in self._modules], torch.is_grad_enabled(), autocast]
