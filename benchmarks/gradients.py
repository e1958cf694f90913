"""Five statistics of a model's gradients, from the step's end to floats in a sink."""

import os
import tracemalloc
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import stepwatch as sw
from benchmarks.table import Figure, amount, cost, speedup
from benchmarks.timing import Bench
from benchmarks.workloads import (
    GPT2,
    IdleOptimizer,
    fill_gradients,
    measuring_gradients,
    running,
    small_tensors,
)

_LARGE, _SMALL = "GPT-2 small", "2,000 small tensors"


def large(bench: Bench) -> Iterator[Figure]:
    return _fused(bench, _LARGE, GPT2(bench), of_lightning=1, of_read=1.8)


def small(bench: Bench) -> Iterator[Figure]:
    return _fused(bench, _SMALL, small_tensors(bench.size(2000, 20)), of_lightning=0.33)


def portable(bench: Bench) -> Iterator[Figure]:
    yield from _portable(bench, _LARGE, GPT2(bench), rounds=4)
    yield from _portable(bench, _SMALL, small_tensors(bench.size(2000, 20)), rounds=20)
    # Here the peer's temporaries stay in the cache, and it does best.
    middling = nn.ParameterList(torch.zeros(257, 256) for _ in range(bench.size(300, 2)))
    faster, _ = _portable(bench, "300 tensors of 257 x 256", middling, rounds=10)
    yield faster


def scratch(bench: Bench) -> Iterator[Figure]:
    """Add the peaks of torch's allocations and of Python's, which has NumPy's and numba's."""
    model = GPT2(bench)
    fill_gradients(model)
    optimizer = IdleOptimizer(model.parameters())

    def first_step() -> None:
        callback = sw.TensorStats("grad", ["rms", "absmax", "std", "kurtosis"])
        with running([callback], model, optimizer, report_every=1) as advance:
            optimizer.step()
            advance()

    with _kernel("numba"):
        first_step()  # Loads the kernel.
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
            tracemalloc.start()
            first_step()
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    work = f"`std` and `kurtosis`, {_LARGE}, fused: scratch"
    yield amount(work, (peak + _peak_bytes(profiled)) / 1e6, "MB", at_most=8)


def call_by_call(gradients: list[Tensor]) -> dict[str, float]:
    """The five statistics as one would write them, in float32 and with one read at the end."""
    each = [
        (g.norm(), g.sum(), g.abs().max(), (g == 0).sum(), (~g.isfinite()).sum()) for g in gradients
    ]
    norms, sums, peaks, zeros, nonfinite = map(torch.stack, zip(*each, strict=True))
    count = sum(map(Tensor.numel, gradients))
    values = {
        "grad/l2": norms.norm(),
        "grad/mean": sums.sum() / count,
        "grad/absmax": peaks.max(),
        "grad/zero_fraction": zeros.sum() / count,
        "grad/nonfinite": nonfinite.sum(),
    }
    return dict(zip(values, torch.stack(list(values.values())).tolist(), strict=True))


def _fused(
    bench: Bench, name: str, model: nn.Module, of_lightning: float, of_read: float | None = None
) -> Iterator[Figure]:
    from lightning.pytorch.utilities import grad_norm

    gradients = fill_gradients(model)
    joined = torch.cat([gradient.flatten() for gradient in gradients])
    with _kernel("numba"), measuring_gradients(model) as step:
        ours, lightning, total_norm, read = bench.race(
            bench.timed(step),
            bench.timed(lambda: {key: float(norm) for key, norm in grad_norm(model, 2).items()}),
            bench.timed(lambda: torch.nn.utils.get_total_norm(gradients).item()),
            bench.timed(joined.sum),
            rounds=40,
        )
    work = f"Five statistics, {name}, fused"
    yield cost(work, ours, "Lightning's `grad_norm`", lightning, of_lightning)
    yield cost(work, ours, "`get_total_norm`", total_norm)
    yield cost(work, ours, "one read", read, of_read)


def _portable(bench: Bench, name: str, model: nn.Module, rounds: int) -> Iterator[Figure]:
    gradients = fill_gradients(model)
    with _kernel("portable"), measuring_gradients(model) as step:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as first_step:
            step()
        ours, theirs = bench.race(
            bench.timed(step), bench.timed(lambda: call_by_call(gradients)), rounds=rounds
        )
    work = f"Five statistics, {name}, portable"
    yield speedup(work, ours, "call by call", theirs, at_least=8)
    yield amount(f"{work}: scratch", _peak_bytes(first_step) / 1e6, "MB", at_most=8)


def _kernel(name: str) -> AbstractContextManager[Any]:
    return patch.dict(os.environ, STEPWATCH_KERNEL=name)


def _peak_bytes(profiled: Any) -> int:
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
