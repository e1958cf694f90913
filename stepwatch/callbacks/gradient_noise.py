"""The gradient noise scale, from the gradients that a step computes anyway."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.hooks import early, late, told_of
from stepwatch.core.progress import Event
from stepwatch.core.schedule import At, Every, at_least_one
from stepwatch.core.state import Row, State
from stepwatch.metrics import StepAccumulator

_SQUARES = "square_sum"
_ROUNDING = 1e-9
_PATIENCE = 100
_NEEDS_TWO = (
    "GradientNoise logs nothing, because it compares a part of a step's batch with the whole, and "
    "step {step} had only one microbatch on one rank. Accumulate two or more microbatches, each an "
    "item of the loader, or train on two or more data-parallel ranks."
)
_EDITED = (
    "GradientNoise leaves out the steps whose gradients are zeroed, clipped or otherwise changed "
    "by hand, and those with two backward passes for one batch that count as two microbatches. "
    "Their gradient is not the sum of independent microbatches'."
)
_NEGATIVE = (
    "GradientNoise has logged nothing by step {step}, since its estimates are still negative. The "
    "batch may be far from the noise scale, the gradients may be changed through .data, or "
    "the microbatches may not be drawn alike."
)
_TURNS = (
    "GradientNoise does not support optimizers that take turns, as they did in step {step}, "
    "because their losses have no one gradient. It logs nothing from that step on."
)


class NoiseSums(StepAccumulator):
    """A step's sums, from which `compute` estimates the noise and the signal.

    A mean gradient over a weight w has the expected square `signal + noise / w`. Each rank's first
    microbatch gives one such square, and the whole step gives another.
    """

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(7, dtype=torch.float64), "sum")

    def update(self, *sums: Tensor) -> None:
        self.sums += torch.cat([each.reshape(-1) for each in sums])

    def compute(self) -> Row:
        """Both estimates come times one weight: how much the parts differ from the whole."""
        shares, spread, microbatches, parts, part_weight, part_squares, square = self.sums.tolist()
        if not (parts and spread):
            return {"microbatches": microbatches}
        whole = shares**2 / spread  # The step's weight, or less if its mean is one of means.
        own, joint = part_squares * shares**2, square * whole
        gap = parts * whole - part_weight
        if abs(gap) <= _ROUNDING * part_weight:
            return {"microbatches": microbatches}
        divisor = math.copysign(parts * whole, gap)
        return {
            "noise": (whole * own - part_weight * joint) / divisor,
            "signal": (parts * joint - own) / divisor,
        }


class GradientNoise(Callback):
    """Logs the gradient noise scale: the batch size at which a gradient is as much noise as signal.

    It compares the gradient of each rank's first microbatch with that of the whole step, so a step
    needs two microbatches or two data-parallel ranks. It runs on one process, DDP, FSDP2 and ZeRO
    up to stage 2. A step that is skipped or not finite does not count, and has no key.

    The weight of a plain mean loss is 1.

    | Key | Value |
    |---|---|
    | `noise/scale` | The gradient noise scale, in units of the loss's weight, such as tokens. |

    Args:
        window: About how many measured steps the moving averages of noise and signal span.
        every: Measure at steps that this divides. By default at every step.
        at: Measure at these steps.

    Examples:
        >>> callback = GradientNoise(window=500)
    """

    _due: bool
    _repeats: bool
    _passes: int  # Those of the step's backward passes that belong to microbatches that have ended.
    _all: Tensor  # The sums over this rank's microbatches, in the order of `NoiseSums`.
    _first: Tensor  # And those of its first.

    def __init__(self, *, window: int = 200, every: Every = "auto", at: At = None) -> None:
        super().__init__(every=every, at=at)
        self._window = at_least_one("window", window)
        self._averages: Row = {}

    def declare(self) -> Declaration:
        return Declaration(
            settings=f"window={self._window}, {self._schedule}",
            keys=["noise/scale"],
            reads=["gradients"],
            replicated=True,
            summarizes=[_SQUARES],
        )

    def state_dict(self) -> dict[str, Any]:
        return dict(self._averages)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._averages = dict(state_dict)

    @early
    def on_run_start(self, state: State) -> None:
        self._averages, self._in_turns, self._edits_in_a_row, self._silent = {}, False, 0, 0.0
        if state.progress.training:
            self._backward = state.summarize_backward(_SQUARES)
            drop_at_end(state, self, "_backward")
            self._sums = NoiseSums().to(state.device)
            self._begin(state, state.progress.steps + 1)

    @told_of("restart")
    def on_progress(self, state: State, event: Event) -> None:
        self._begin(state, state.progress.steps + 1)

    @early
    def on_microbatch_end(self, state: State) -> None:
        if state.phase != "train" or not self._due or self._passes == self._backward.passes:
            return
        self._passes = self._backward.passes
        self._repeats |= bool((microbatch := state.progress.microbatch) and microbatch.repeats)
        one = self._all.new_ones(())
        weight = one if (given := state.weight) is None else given
        counts = weight > 0
        # Its say in the step's gradient, but for a factor that all microbatches have.
        share = weight if state.losses.by_weight else counts * one
        ratio = torch.where(counts, share.square() / weight, 0.0)
        self._all += torch.stack([share, ratio, one])
        if self._backward.active:
            self._backward.active = False
            first = torch.stack([one, weight, self._backward.take() / ratio])
            self._first = torch.where(counts, first, 0.0)

    @early
    def on_gradients_ready(self, state: State) -> None:
        self._in_turns |= len(state.updating) < len(state.optimizers)
        if self._due:
            square = state.summarize_gradients(_SQUARES).total(_SQUARES)
            edited = self._backward.edited or state.progress.edited or self._repeats
            square = square * math.nan if edited else square
            self._edits_in_a_row = (self._edits_in_a_row + 1) * edited
            if self._edits_in_a_row == 2:  # One alone may be an evaluation's `zero_grad`.
                state.warn_once(_EDITED)
            self._first[2] *= state.losses.backward_factor(square.new_empty(())).square()
            self._sums.update(self._all, self._first, square)
        # Not at the step's end, which may be known only when the next backward pass has begun.
        self._begin(state, state.step + 1)

    @late
    def on_train_step_end(self, state: State) -> None:
        self._in_turns |= state.progress.take_turns
        if self._in_turns:
            state.warn_once(_TURNS.format(step=state.step), topic="noise in turns")
        elif state.schedule.due(state.step):
            state.log("noise", self._sums, exact=True, finish=partial(self._finish, state))

    def _begin(self, state: State, step: int) -> None:
        self._backward.reset()
        self._passes, self._repeats = 0, False
        self._due = self._backward.active = state.schedule.due(step) and not self._in_turns
        self._all, self._first = torch.zeros(2, 3, dtype=torch.float64, device=state.device)

    def _finish(self, state: State, merged: NoiseSums, step: int) -> Row:
        found, averages = merged.compute(), self._averages
        if "noise" not in found:
            if found["microbatches"] <= 1 and not averages:
                state.warn_once(_NEEDS_TWO.format(step=step), topic="noise needs two")
            return {}
        if step in state.progress.skipped or not all(map(math.isfinite, found.values())):
            return {}
        # A mean of each step's ratio would be too high. The averages' own scale cancels.
        for name, value in found.items():
            averages[name] = averages.get(name, 0.0) * (1 - 1 / self._window) + value
        noise, signal = averages["noise"], averages["signal"]
        if signal > 0 and noise >= 0:
            self._silent = -math.inf
            return {"scale": noise / signal}
        self._silent += 1
        if self._silent == _PATIENCE:
            state.warn_once(_NEGATIVE.format(step=step))
        return {}
