"""The part of a training step that one graph holds."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from stepwatch.core.errors import CaptureError
from stepwatch.graphs import optimizers
from stepwatch.graphs.hooks import CapturedHooks
from stepwatch.graphs.step_state import StepState
from stepwatch.run.run import Run

_STEPS_SOMETIMES = (
    "The optimizer steps, or the gradients are ready, in some calls of the graphed code and not in "
    "others, and a replay would always repeat one. To accumulate, graph the forward and backward "
    "pass alone, and step outside."
)


class Region:
    """Tells the run when a graph is warmed up, captured and replayed.

    The region holds a microbatch's forward and backward pass, and may go on through
    `gradients_ready` and the optimizer's step. Enter each block inside a training `loop.epoch()`.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._hooks = CapturedHooks(run)
        self._gradients = optimizers.StaticGradients(run.inventory.parameters)
        self._warm: StepState | None = None
        self._endings: set[tuple[object, ...]] = set()
        self._captured: StepState | None = None
        self._settings: list[optimizers.FrozenSettings] = []

    @contextmanager
    def warmup(self) -> Iterator[None]:
        """Run the region for real, with everything that its capture will need."""
        run = self._run
        self._begin()
        run.arm()
        self._hooks.begin_round(capturing=False)
        with self._gradients.warmup(), self._inside():
            yield
        self._warm = StepState(run)
        self._endings.add(self._warm.ending)

    @contextmanager
    def capture(self, batch: Any = None) -> Iterator[None]:
        """Capture the region, which counts for nothing until it is replayed.

        Args:
            batch: The graph's static inputs, which hooks inside it get as `state.batch`.
        """
        run = self._run
        self._begin()
        self._refuse_uncapturable(batch)
        self._hooks.begin_round(capturing=True)
        torch.clear_autocast_cache()  # A cast weight from outside would never be cast again.
        collecting = gc.isenabled()
        gc.disable()  # To destroy any graph, which garbage may hold, breaks a capture.
        try:
            with StepState(run).set_aside(batch), self._gradients.capture(), self._inside():
                yield
                captured = StepState(run)
        finally:
            if collecting:
                gc.enable()
            torch.clear_autocast_cache()
        if captured.ending not in self._endings:
            raise CaptureError(_STEPS_SOMETIMES)
        self._captured = captured
        self._hooks.after_capture()
        self._settings = list(map(optimizers.FrozenSettings, captured.stepped))

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Replay the graph in this block."""
        run, captured = self._run, self._captured
        if captured is None:
            raise CaptureError("region.replay() came before region.capture().")
        self._begin()
        if captured.ready and not StepState(run).is_blank:
            raise CaptureError(
                "The graph ends the step, and cannot take in the losses, records or output "
                "gradients that came before it. Move those into it, or keep sw.gradients_ready() "
                "and the optimizer's step outside."
            )
        for settings in self._settings:
            settings.check()
        self._hooks.before_replay()
        self._gradients.before_replay(accumulated=run.tracker.accumulated, steps=captured.ready)
        yield
        self._gradients.after_replay()
        self._hooks.after_replay()
        captured.repeat()

    def _begin(self) -> None:
        """Do now what the start of a backward pass would, so that no graph holds it."""
        run = self._run
        run.end_abandoned(training_too=False)
        if run.progress.closed or run.progress.phase != "train" or run.progress.microbatch is None:
            raise CaptureError(
                "A graph of a training step needs a microbatch to count for. Warm it up, capture "
                "it and replay it inside `for batch in loop.epoch(loader)`."
            )
        run.on_backward()
        run.tracker.before_backward()

    @contextmanager
    def _inside(self) -> Iterator[None]:
        run = self._run
        position = run.progress.steps, run.progress.microbatch, run.progress.last_backward
        run.tracker.resume(run.progress.stepped, after_backward=False)
        schedulers = optimizers.refusing_scheduler_steps(run.setup.optimizers)
        run.capture.in_region, run.capture.call_hook = True, self._hooks.call
        try:
            with schedulers if self._warm is None else nullcontext():
                yield
        finally:
            run.capture.in_region, run.capture.call_hook = False, None
        if run.progress.steps != position[0] or run.progress.microbatch is not position[1]:
            raise CaptureError(
                "A graph can hold one item of loop.epoch() and one optimizer step at most. To "
                "accumulate inside it, make the item a list of microbatches."
            )
        if run.progress.last_backward == position[2]:
            raise CaptureError("The graph of a training step must hold a backward pass.")

    def _refuse_uncapturable(self, batch: Any) -> None:
        run = self._run
        if self._warm is None:
            raise CaptureError("Run a step under region.warmup() before region.capture().")
        for name, declared in run.callbacks.declared.items() if self._warm.ready else ():
            if reason := declared.not_capturable:
                raise CaptureError(f"{name} cannot be captured: {reason}")
        if self._hooks.found is not None:
            raise self._hooks.found
        for optimizer in self._warm.stepped:
            optimizers.refuse_uncapturable(optimizer, scaled=run.grad_scaler.enabled)
        if len(self._endings) > 1:
            raise CaptureError(_STEPS_SOMETIMES)
        if self._hooks.read_batch and batch is None:
            raise CaptureError(
                "A callback reads state.batch inside the graph. Pass the graph's static inputs, "
                "as in region.capture(static_batch)."
            )
