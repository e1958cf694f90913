"""Trains on a CPU, eagerly and in a recorded graph, and expects the same of both."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from stepwatch.callbacks.microbatch_loss import MicrobatchLoss
from stepwatch.core.callback import Callback
from stepwatch.core.errors import CaptureError
from stepwatch.core.hooks import Hook
from stepwatch.core.schedule import at_least_one
from stepwatch.core.state import State
from stepwatch.graphs import attributes
from stepwatch.graphs.hazards import Line, refusal
from stepwatch.graphs.inputs import Inputs
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.graphs.step import GraphedStep
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.metrics import StepAccumulator
from stepwatch.run.active import gradients_ready
from stepwatch.run.binding import Callbacks
from stepwatch.sinks.memory import MemorySink
from stepwatch.testing import sample
from stepwatch.testing.isolation import copied, same_start

_WARMUP = 3
_MEASURED_ON_THE_HOST = ("memory/", "throughput/")  # No two runs agree on these.

Loss = Callable[[nn.Module, Any], Tensor]
Outcome = dict[str, Any]


def assert_capture_safe(
    callback_or_metric: Callback | Metric | MetricCollection,
    *,
    model: nn.Module | None = None,
    batches: Iterable[Any] | None = None,
    loss: Loss | None = None,
    steps: int = 12,
) -> None:
    """Check, with no GPU, that a callback or metric gives the same results inside a CUDA graph.

    It works on copies of the callback and the model, which share only what cannot be copied, such
    as a lock or an open file. The built-in model is a classifier of 4 features into 3 classes:
    `state.batch` is `(x, labels)`, with 8 rows, and `state.outputs` is `{"logits": ...}`.

    Args:
        callback_or_metric: What to check.
        model: Your own model, on the CPU. It needs `batches` and `loss`.
        batches: Batches of one shape, which are repeated as needed. For a metric with no `model`,
            tuples of arguments for its `update`; by default, common kinds are tried.
        loss: Takes the model and a batch, and returns the loss. It may call `sw.record`.
        steps: How many steps to compare. The first three are the warm-up.

    Raises:
        AssertionError: With the cause, and the line of your code.

    Examples:
        >>> class Confidence(Callback):
        ...     def on_microbatch_end(self, state):
        ...         state.log("confidence", state.outputs["logits"].softmax(-1).amax(-1))
        >>> assert_capture_safe(Confidence())
    """
    __tracebackhide__ = True
    subject = callback_or_metric
    if not isinstance(subject, Callback | Metric | MetricCollection):
        raise TypeError(f"Pass an instance of a stepwatch Callback or a Metric, not {subject!r}.")
    if at_least_one("steps", steps) < _WARMUP + 2:
        raise ValueError(f"steps must be {_WARMUP + 2} or more, so that there are replays to see.")
    if (model is None) != (loss is None) or (model is not None and batches is None):
        raise ValueError("To use a model of your own, pass all of model=, batches= and loss=.")
    if model is not None and not isinstance(subject, Callback):
        raise ValueError("A metric takes no model=. Pass the arguments of its update as batches=.")
    if model is not None and not all(parameter.is_cpu for parameter in model.parameters()):
        raise ValueError("assert_capture_safe runs on the CPU. Pass model.cpu().")

    name = type(subject).__name__
    if isinstance(subject, Callback):
        callback, loss = subject, loss or sample.loss
        batches = sample.batches(steps) if batches is None else batches
    else:
        callback, loss = _Updater(subject), sample.loss_of_no_batch
        batches = sample.arguments_for(subject, steps) if batches is None else batches
    job = sample.model() if model is None else model, _one_shape(batches, steps), loss

    try:  # First, so that it is the run that finds global counters at their start.
        replayed = _train(callback, *job, graphed=True)
    except CaptureError as error:
        raise AssertionError(str(error).replace("_Updater.on_microbatch_end", name)) from None
    eager = _train(callback, *job, graphed=False)
    differing = [key for key in eager | replayed if not _agree(eager.get(key), replayed.get(key))]
    # What two eager runs disagree on, such as the time, is not the graph's doing.
    again = _train(callback, *job, graphed=False) if differing else eager
    for what in differing:
        if _agree(eager.get(what), again.get(what), rtol=0):
            cause = (
                f"gives {what} as {replayed.get(what)} under replays, and as {eager.get(what)} "
                "without. It relies on Python that a replay skips: look for counters, globals and "
                "branches"
            )
            raise AssertionError(str(refusal(name, cause, _definitions(subject))))


class _Updater(Callback):
    def __init__(self, metric: Metric | MetricCollection) -> None:
        super().__init__()
        self.metric = metric

    def on_microbatch_end(self, state: State) -> None:
        batch = state.batch
        self.metric.update(*(batch if isinstance(batch, tuple | list) else [batch]))


def _one_shape(batches: Iterable[Any], steps: int) -> list[Any]:
    chosen = list(islice(cycle(batches), steps))
    signatures = [Inputs(batch).signature for batch in chosen]
    if not chosen or any(signature != signatures[0] for signature in signatures):
        raise ValueError(
            "batches must hold one batch or more, which differ only in their tensors' values. "
            "A graph serves one shape."
        )
    return chosen


def _train(
    callback: Callback, model: nn.Module, batches: Sequence[Any], loss: Loss, *, graphed: bool
) -> Outcome:
    callback, model = copied((callback, model))
    callbacks = [callback, *[MicrobatchLoss()] * (not isinstance(callback, MicrobatchLoss))]
    # Only a fused optimizer can skip inside a graph, but it takes no sparse gradients.
    skips = Callbacks([callback]).declaring(lambda declared: declared.skips_steps)
    optimizer, sink = torch.optim.SGD(model.parameters(), 1e-2, fused=bool(skips)), MemorySink()

    def step(batch: Any) -> None:
        loss(model, batch).backward()
        gradients_ready()
        optimizer.step()
        optimizer.zero_grad()

    adapter = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink])
    with same_start(), adapter as loop:
        run = loop._host._running()
        replayed = GraphedStep(run, step, _WARMUP, RecordedGraph(), regardless=True)
        for batch in loop.epoch(batches):
            (replayed if graphed else step)(batch)
    outcome: Outcome = {
        f"{key!r} in step {row['step']}": value
        for row in sink.rows
        for key, value in row.items()
        if not key.startswith(_MEASURED_ON_THE_HOST)
    }
    # A step's accumulator shows in the rows. What is left in it belongs to no step.
    state = attributes.snapshot(callback, lambda owner, _: not isinstance(owner, StepAccumulator))
    outcome |= {path: e.value for path, e in state.items() if isinstance(e.value, Tensor)}
    return outcome | {f"the weight {name}": p.detach() for name, p in model.named_parameters()}


def _agree(eager: Any, replayed: Any, rtol: float = 1e-6) -> bool:
    try:
        torch.testing.assert_close(replayed, eager, rtol=rtol, atol=1e-12, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def _definitions(subject: object) -> list[Line]:
    methods = ("on_microbatch_end", "on_gradients_ready", "update")
    found = [getattr(type(subject), name, None) for name in methods]
    own = [f for name, f in zip(methods, found, strict=True) if f is not vars(Callback).get(name)]
    own = [f.function if isinstance(f, Hook) else f for f in own]
    codes = [inspect.unwrap(method).__code__ for method in own if method is not None]
    return [Line(code.co_filename, code.co_firstlineno) for code in codes]
