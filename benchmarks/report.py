"""Bringing 20 values of 2 ranks together, over gloo on loopback."""

import os
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torchmetrics import MeanMetric

import stepwatch as sw
from benchmarks.table import Figure, speedup
from benchmarks.timing import Bench
from benchmarks.workloads import IdleOptimizer, running, small_tensors

_RANKS, _VALUES = 2, 20


def report(bench: Bench) -> Iterator[Figure]:
    method = bench.start_method()
    results = torch.multiprocessing.get_context(method).SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = bench, Path(folder, "store"), results
        torch.multiprocessing.start_processes(_rank, arguments, _RANKS, start_method=method)
    ours, theirs = results.get()
    work = f"A report of {_VALUES} values on {_RANKS} ranks"
    yield speedup(work, ours, f"{_VALUES} `MeanMetric.compute()`", theirs, at_least=10)


class _Values(sw.Callback):
    def on_microbatch_end(self, state: sw.State) -> None:
        for index in range(_VALUES):
            state.log(f"value{index}", torch.rand(()))


def _rank(rank: int, bench: Bench, store: Path, results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=120), _RANKS, rank)
    times = race_on_rank(bench)
    if rank == 0:
        results.put(times)
    dist.barrier()
    dist.destroy_process_group()


def race_on_rank(bench: Bench) -> list[float]:
    """Time our report and the metrics' `compute`. Logging and `update` come before the clock."""
    model, metrics = small_tensors(1), [MeanMetric() for _ in range(_VALUES)]
    optimizer = IdleOptimizer(model.parameters())
    with running([_Values()], model, optimizer, report_every=1) as advance:

        def ours() -> float:
            sw.gradients_ready()
            optimizer.step()
            dist.barrier()
            return bench.seconds(advance)

        def theirs() -> float:
            for metric in metrics:
                metric.update(torch.rand(()))
            dist.barrier()
            return bench.seconds(lambda: [metric.compute().item() for metric in metrics])

        return bench.race(ours, theirs, rounds=40)
