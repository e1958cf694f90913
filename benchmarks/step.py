"""The share of a real training step that `sw.recommended()` takes.

Two steps of seconds differ by more than the share itself, so it is timed inside them, wherever
stepwatch's code runs. The guards work most in a run's first hundred steps, which would take many
minutes. So those have short sequences: the gradients, which are the cost, are as large as ever.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import stepwatch as sw
from benchmarks.table import Figure, share
from benchmarks.timing import Bench
from benchmarks.workloads import GPT2, LastRow
from stepwatch.compat.autograd import BACKWARD_ENTRY
from stepwatch.integrations.loop import LoopAdapter


def step(bench: Bench) -> Iterator[Figure]:
    model = GPT2(bench)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def train(batch: Tensor, divide: Callable[[Tensor, Tensor], Tensor]) -> None:
        divide(*model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def run(steps: int) -> float:
        # Seven tokens, since a power of two would need no correction.
        batches: Any = [model.batch(length=7)[0] for _ in range(steps)]
        loop = LoopAdapter(sw.recommended(), model=model, optimizer=optimizer, sinks=[LastRow()])
        with loop, TimeInside(sw.__path__[0], bench.now) as inside:
            for batch in loop.epoch(DataLoader(batches, shuffle=True)):
                train(batch, sw.weighted_loss)
        return inside.seconds / steps

    run(2)  # Loads the kernels.
    ours = run(bench.size(100, 10))
    (whole,) = bench.race(bench.timed(lambda: train(model.batch(), torch.div)), rounds=1)
    yield share("`sw.recommended()`, GPT-2 small, 1,024 tokens", ours, "the step", whole, at_most=1)


class TimeInside:
    """Adds up this thread's time in a folder's code and in all that it calls.

    A backward pass that it wraps is left out, but not its hooks in that pass. Python tells it of
    every call, which slows the code that is timed, so it errs on the high side.
    """

    def __init__(self, folder: str, now: Callable[[], float]) -> None:
        self.seconds, self._folder, self._now = 0.0, folder, now
        self._entered: float | None = None

    def __enter__(self) -> "TimeInside":
        self._tracer = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._tracer)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._entered is None:
            crosses = frame.f_code.co_filename.startswith(self._folder)
        else:
            crosses = frame.f_code.co_name == BACKWARD_ENTRY
        if not crosses:
            return None
        frame.f_trace_lines = False
        self._cross()
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if event != "return":
            return self._on_event
        self._cross()
        frame.f_trace = None  # A generator may resume where it crosses nothing.
        return None

    def _cross(self) -> None:
        if self._entered is None:
            self._entered = self._now()
        else:
            self.seconds, self._entered = self.seconds + self._now() - self._entered, None
