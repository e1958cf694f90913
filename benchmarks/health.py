"""What `HealthGuard` adds to a step of GPT-2 small.

A cycle of `every` real steps would take many minutes, and hide the guard in its noise. So the cycle
has the model's work left out, and uses one real step's gradients again and again. It is the run's
first, which has the most probes.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor
from torch.utils.data import DataLoader

import stepwatch as sw
from benchmarks.table import Figure, share
from benchmarks.timing import Bench
from benchmarks.workloads import GPT2, IdleOptimizer, LastRow, seconds_of_a_step
from stepwatch.integrations.loop import LoopAdapter

_EVERY = 100


def health(bench: Bench) -> Iterator[Figure]:
    model = GPT2(bench)
    whole = seconds_of_a_step(bench, model)
    gradients = [parameter.grad for parameter in model.parameters()]
    cycle = partial(_cycle, bench, model, gradients)
    contenders = partial(cycle, [sw.HealthGuard(every=_EVERY)]), partial(cycle, [sw.Callback()])
    ours, idle = bench.race(*contenders, rounds=3)
    work = "`HealthGuard`, GPT-2 small, 1,024 tokens"
    yield share(work, ours - idle, "the step", whole, at_most=1)


def _cycle(
    bench: Bench, model: GPT2, gradients: Sequence[Tensor | None], callbacks: list[sw.Callback]
) -> float:
    optimizer = IdleOptimizer(model.parameters())
    loader: DataLoader[Tensor] = DataLoader([model.batch()[0] for _ in range(_EVERY)], shuffle=True)  # type: ignore[arg-type]
    with (
        warnings.catch_warnings(action="ignore"),  # It finds that nothing moves.
        LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[LastRow()]) as loop,
    ):
        start = bench.now()
        for _ in loop.epoch(loader):
            optimizer.zero_grad()
            sw.record(loss=(loss := model.norm.bias.sum()))
            loss.backward()
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            sw.gradients_ready()
            optimizer.step()
        return (bench.now() - start) / _EVERY
