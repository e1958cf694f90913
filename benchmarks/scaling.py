"""How the default callbacks' time and memory grow with the tensors, and with the steps."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import psutil
import torch

import stepwatch as sw
from benchmarks.table import Figure, amount, cost
from benchmarks.timing import Bench
from benchmarks.workloads import IdleOptimizer, fill_gradients, running, small_tensors

_LAP = 10  # steps, from one report to the next
_LINEAR = 13  # Ten times the work takes ten times as long, give or take noise and the caches.


def tensors(bench: Bench) -> Iterator[Figure]:
    counts = [bench.size(100, 1) * times for times in (1, 10, 100)]
    ours = bench.race(*(partial(_step, bench, count) for count in counts), rounds=6)
    for (few, base), (many, time) in pairwise(zip(counts, ours, strict=True)):
        work = f"Default callbacks, {many:,} tensors"
        yield cost(work, time, f"{few:,} tensors", base, _LINEAR)
    base, time = bench.race(*(partial(_clip, bench, count) for count in counts[1:]), rounds=6)
    yield cost(f"Beside it, `clip_grad_norm_`, {many:,} tensors", time, f"{few:,} tensors", base)


def steps(bench: Bench) -> Iterator[Figure]:
    few = bench.size(10_000, 10)
    # In a new process, where a leak cannot hide in memory that other rows have freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context(bench.start_method())) as process:
        first, whole, growth = process.submit(long_run, bench, few).result()
    work = f"Default callbacks, {10 * few:,} steps"
    yield cost(work, whole, f"the first {few:,}", first, at_most=_LINEAR)
    yield amount(f"{work}: memory gained after the first {few:,}", growth / 1e6, "MB", at_most=1)


def long_run(bench: Bench, few: int) -> tuple[float, float, int]:
    """Return the time of a run's first tenth and of all of it, and the bytes gained in between."""
    torch.set_num_threads(1)
    process = psutil.Process()
    with _training(4) as step:

        def tenth() -> float:
            """Go by its best lap, so that a slow spell of the machine does not pass for growth."""
            return few * min(bench.seconds(step, _LAP) for _ in range(few // _LAP))

        step()  # Loads the kernel, which would flatter the later steps.
        first = tenth()
        memory = process.memory_info().rss
        rest = sum(tenth() for _ in range(9))
        return first, first + rest, process.memory_info().rss - memory


def _step(bench: Bench, count: int) -> float:
    with _training(count) as step:
        bench.seconds(step, 2)
        return bench.seconds(step, 10)


def _clip(bench: Bench, count: int) -> float:
    """Like the default callbacks, it reads the gradients once and multiplies them once."""
    model = small_tensors(count)
    fill_gradients(model)
    clip = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 1e9)
    bench.seconds(clip, 2)
    return bench.seconds(clip, 10)


@contextmanager
def _training(count: int) -> Iterator[Callable[[], None]]:
    """Give a step whose backward pass reaches one tensor. The others keep their gradients."""
    model = small_tensors(count)
    gradients = fill_gradients(model)
    optimizer, first = IdleOptimizer(model.parameters()), next(model.parameters())
    tokens = torch.tensor(1024)
    with running(None, model, optimizer) as advance:

        def step() -> None:
            gradients[0].zero_()
            sw.weighted_loss(first.sum(), tokens).backward()
            sw.gradients_ready()
            optimizer.step()
            advance()

        yield step
