"""What `GradientNoise` adds to a step of GPT-2 small.

A real step's time varies by more than that. So the timed steps have the model's work left out:
their backward passes only hand each parameter a real step's gradient.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import stepwatch as sw
from benchmarks.table import Figure, share
from benchmarks.timing import Bench
from benchmarks.workloads import GPT2, IdleOptimizer, running, seconds_of_a_step

_STEPS = 10  # With one report.


def noise(bench: Bench) -> Iterator[Figure]:
    model = GPT2(bench)
    whole = seconds_of_a_step(bench, model)
    steps = partial(_steps, bench, model, [parameter.grad for parameter in model.parameters()])
    contenders = partial(steps, [sw.GradientNoise()]), partial(steps, [sw.Callback()])
    ours, idle = bench.race(*contenders, rounds=3)
    work = "`GradientNoise`, GPT-2 small, 1,024 tokens"
    yield share(work, ours - idle, "the step", whole, at_most=2)


class _Given(torch.autograd.Function):
    """A loss whose gradients are at hand."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(each.detach() for each in ctx.gradients)  # Taken over with no copy.


def _steps(bench: Bench, model: GPT2, gradients: list[Any], callbacks: list[sw.Callback]) -> float:
    optimizer = IdleOptimizer(model.parameters())
    with running(callbacks, model, optimizer) as advance:

        def step() -> None:
            optimizer.zero_grad()
            _Given.apply(gradients, *model.parameters()).backward()
            advance()
            _Given.apply([torch.zeros_like(model.norm.bias)], model.norm.bias).backward()
            optimizer.step()
            advance()

        return bench.seconds(step, _STEPS)
