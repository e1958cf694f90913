"""One training loop in three forms: bare, watched by hand, and watched by stepwatch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

import stepwatch as sw
from benchmarks.by_hand import ByHand
from benchmarks.workloads import LastRow, default_callbacks
from stepwatch.integrations.loop import LoopAdapter

STEPS = 10  # in a lap, which goes from one report to the next

Lap = Callable[[], Any]
# What is watched besides the loss and the gradients.
Extra = Literal[None, "outputs", "moments", "unscheduled", "updates"]


@dataclass
class Training:
    model: nn.Module
    layers: nn.Sequential
    optimizer: torch.optim.Optimizer
    forward: Callable[[], tuple[Tensor, Any]]  # Returns the summed loss, and its weight.

    def bare_step(self, hand: ByHand | None = None) -> None:
        total, weight = self.forward()
        loss = total / weight
        loss.backward()
        if hand:
            hand.after_backward(loss)
        self.update()

    def watched_step(self) -> None:
        sw.weighted_loss(*self.forward()).backward()
        self.update()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def adapter(self, extra: Extra = None, **options: Any) -> LoopAdapter:
        callbacks = [*default_callbacks(), *self._callbacks(extra)]
        options = {"report_every": STEPS, "sinks": [LastRow()], **options}
        return LoopAdapter(callbacks, model=self.model, optimizer=self.optimizer, **options)

    def _callbacks(self, extra: Extra) -> Sequence[sw.Callback]:
        if extra is None:
            return []
        if extra == "updates":
            return [sw.TensorStats("update", "update_ratio")]
        stats: Any = ["rms", "absmax", *(["std", "kurtosis"] if extra == "moments" else [])]
        every = 1000 if extra == "unscheduled" else 1
        return [
            sw.TensorStats("output", stats, match=type(self.layers[0]), by="layer", every=every)
        ]


def lap_of(step: Callable[[], object]) -> Lap:
    return lambda: [step() for _ in range(STEPS)]


@contextmanager
def bare(training: Training) -> Iterator[Lap]:
    yield lap_of(training.bare_step)


@contextmanager
def by_hand(training: Training, extra: Extra = None) -> Iterator[Lap]:
    """Give a lap that returns the values that it kept."""
    hand = ByHand(training.model)
    if extra == "updates":
        hand.watch_updates(training.optimizer)
    elif extra:
        hand.watch_outputs(training.layers, moments=extra == "moments")

    def lap() -> list[float]:
        for _ in range(STEPS):
            training.bare_step(hand)
        return hand.read()

    yield lap


@contextmanager
def watched(
    training: Training, extra: Extra = None, *, graphed: bool = False, **options: Any
) -> Iterator[Lap]:
    with training.adapter(extra, **options) as loop:
        step = loop.graphed(training.watched_step) if graphed else training.watched_step
        batches = loop.epoch(itertools.count())
        next(batches)
        yield lap_of(lambda: (step(), next(batches)))
