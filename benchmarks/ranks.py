"""One rank's start and report in a large job, whose other ranks are simulated.

torch's fake process group returns each all-reduce as it came: as if the peers had this rank's
maxima, and nothing to add. So this shows a rank's own work and memory, and nothing of a network.
"""

import multiprocessing
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import stepwatch as sw
from benchmarks.table import Figure, amount
from benchmarks.timing import Bench
from benchmarks.workloads import IdleOptimizer, LastRow, running, small_tensors

_STEPS = 10


def ranks(bench: Bench) -> Iterator[Figure]:
    size, tensors = bench.size(16_384, 4), bench.size(300, 3)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])

    def in_new_process(size: int, *, sharded: bool) -> tuple[float, float]:
        with ProcessPoolExecutor(1, context) as process:
            return process.submit(first_rank, bench, size, tensors, sharded=sharded).result()

    _, alone = in_new_process(1, sharded=False)
    for scheme, sharded in ("DDP", False), ("sharded", True):
        seconds, peak = in_new_process(size, sharded=sharded)
        work = f"Start and report, {tensors} tensors, {scheme}, {size - 1:,} simulated peers"
        yield amount(work, seconds, "s", at_most=10)
        yield amount(f"{work}: memory more than alone", peak - alone, "MiB", at_most=200)


def first_rank(bench: Bench, size: int, tensors: int, *, sharded: bool) -> tuple[float, float]:
    """Return the seconds of a run with one report, and the process's peak memory in MiB."""
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    model = small_tensors(tensors)
    if sharded:
        mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("dp",))
        parts = (DTensor.from_local(part.data, mesh, [Shard(0)]) for part in model.parameters())
        model = nn.ParameterList(parts)
    else:
        model = nn.parallel.DistributedDataParallel(model, init_sync=False)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer, sink = IdleOptimizer(model.parameters()), LastRow()
    callbacks = [sw.GradientStats(by="tensor", every=1), sw.NonFiniteGuard(check="report")]

    def run() -> None:
        with running(callbacks, model, optimizer, sinks=[sink], report_every=_STEPS) as advance:
            for _ in range(_STEPS):
                sw.gradients_ready()
                optimizer.step()
                advance()

    side_group = dist.new_group(), dist.HashStore()
    with mock.patch("stepwatch.distributed.ranks.open_side_group", return_value=side_group):
        seconds = bench.seconds(run)
    assert sink.row["step"] == _STEPS and len(sink.row) > tensors
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)
