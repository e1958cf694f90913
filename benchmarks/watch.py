"""What `sw.watch` adds to a step, beside what `LoopAdapter` adds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import stepwatch as sw
from benchmarks.table import Figure, cost
from benchmarks.timing import Bench
from benchmarks.workloads import IdleOptimizer, LastRow, default_callbacks
from stepwatch.integrations.loop import LoopAdapter

Start = Callable[[nn.Module, Optimizer], AbstractContextManager[Any]]


def watch(bench: Bench) -> Iterator[Figure]:
    contenders = (partial(_step, bench, start) for start in (watched, _adapted, _bare))
    ours, adapter, bare = bench.race(*contenders, rounds=25)
    work = "`sw.watch`, default callbacks, a step"
    yield cost(work, ours - bare, "`LoopAdapter`", adapter - bare, at_most=1.2)


def watched(model: nn.Module, optimizer: Optimizer, **options: Any) -> AbstractContextManager[Any]:
    return sw.watch(model, optimizer, default_callbacks(), sinks=[LastRow()], **options)


def _adapted(model: nn.Module, optimizer: Optimizer) -> LoopAdapter:
    return LoopAdapter(model=model, optimizer=optimizer, sinks=[LastRow()])


def _bare(*_: object) -> AbstractContextManager[None]:
    return nullcontext()


def _step(bench: Bench, start: Start) -> float:
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    optimizer = IdleOptimizer(model.parameters())
    loader: Iterable[Any] = DataLoader([torch.ones(2, 8)] * 100, batch_size=None)  # type: ignore[arg-type]
    with start(model, optimizer) as loop:
        is_adapted = isinstance(loop, LoopAdapter)
        batches = iter(loop.epoch(loader) if is_adapted else loader)

        def step() -> None:
            loss = model(next(batches)).mean()
            if is_adapted:
                sw.record(loss=loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        bench.seconds(step, 11)
        return bench.seconds(step, bench.size(40, 10))
