"""What a rank exchanges does not grow with the ranks, and the merged values stay exact."""

import math
import os
import stat
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stepwatch as sw
from stepwatch.callbacks import device_memory
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.metrics import Accumulator
from tests.distributed.test_layouts import sharded, step
from tests.support.loops import train, watch
from tests.support.ranks import on_ranks
from tests.support.statistics import STATISTICS, assert_row, expected_row


class Elements(TorchDispatchMode):
    """Counts what is handed to collectives, sends and receives, as input or as output."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        if "c10d" in op.namespace:
            self.count += sum(t.numel() for t in tree_leaves(args) if isinstance(t, torch.Tensor))
        return op(*args, **(kwargs or {}))


def sockets():
    count = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            count += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    return count


def mesh_of(*names):
    shape = (dist.get_world_size() // 2, 2) if len(names) == 2 else (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def tensor_parallel(model):
    mesh = mesh_of("dp", "tp")
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def fsdp1(model):
    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    return FullyShardedDataParallel(model, sharding_strategy=ShardingStrategy.FULL_SHARD, **options)


SCHEMES = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp2": lambda model: fully_shard(model, mesh=mesh_of("dp")),
    "hsdp": lambda model: fully_shard(model, mesh=mesh_of("replicate", "shard")),
    "tp": tensor_parallel,
}


def cost_of(wrap):
    """Return the elements of the start, a report and the end, and the sockets that were opened."""
    model = wrap(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 3)))
    optimizer = torch.optim.SGD(model.parameters())
    callbacks = [
        sw.MicrobatchLoss(),
        sw.GradientStats(by="tensor", every=1),
        sw.TensorStats("param", ["max", "std", "kurtosis"], by="tensor", every=1),
        sw.TensorStats("update", "l2", by=str.upper, every=1),
        sw.NonFiniteGuard(),
        sw.ExpectationGuard(),
        sw.Throughput(),
        sw.DeviceMemory(),
    ]
    loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, report_every=1, sinks=[])
    before = sockets()
    with Elements() as start:
        loop.__enter__()
    steps = loop.epoch(range(1))
    next(steps)
    sw.weighted_loss(model(torch.randn(2, 16)).sum(), 2).backward()
    sw.gradients_ready()
    optimizer.step()
    with Elements() as report:
        list(steps)
    opened = sockets() - before
    with Elements() as end:
        loop.__exit__(None, None, None)
    return start.count, report.count, end.count, opened


class Extremes(Accumulator):
    def __init__(self):
        super().__init__()
        self.merges = {"min": "min", "max": "max", "mean": "mean", "third": lambda each: each[2]}
        for name, merge in self.merges.items():
            self.add_state(name, torch.zeros(2), merge)

    def update(self, values):
        for name in self.merges:
            setattr(self, name, values)

    def compute(self):
        return {name: getattr(self, name) for name in self.merges}


class LogsExtremes(sw.Callback):
    def __init__(self, uneven):
        super().__init__()
        self.extremes, self.uneven = Extremes(), uneven

    def on_train_step_end(self, state):
        rank = state.ranks.rank
        self.extremes.update(torch.tensor([rank - 1.0, math.nan if rank == 5 else 1.0]))
        state.log("own", self.extremes)
        if self.uneven and rank == 6:
            state.log("rare", 1.0)


def check_own_accumulators():
    for uneven in False, True:  # By all-reduces, and along the tree.
        row = step({"w": torch.ones(1)}, None, [LogsExtremes(uneven)])
        expected = {"min/0": -1, "max/0": 6, "mean/0": 2.5, "third/0": 1, "third/1": 1}
        expected |= {f"{name}/1": math.nan for name in ("min", "max", "mean")}
        assert row.pop("rare", None) == (1 if uneven else None)
        assert row == pytest.approx({f"own/{k}": v for k, v in expected.items()}, nan_ok=True)


def check_all_reduces():
    """Without the statistics that would send the whole report along the tree."""
    names = [name for name in STATISTICS if name not in ("median", "mean_column_l2")]
    mesh = mesh_of("dp")
    noise = torch.randn(57, dtype=torch.float64)
    outlier = torch.cat([noise[1:], torch.tensor([1e6])])  # The last rank holds it alone.
    tensors = {"offset": noise + 1e5, "outlier": outlier, "constant": noise * 0 + 3}
    parts = {name: sharded(tensor, mesh, Shard(0)) for name, tensor in tensors.items()}
    assert_row(step(parts, None, [watch("grad", names)]), expected_row("grad", tensors, names))

    for bad in math.nan, math.inf:
        parts = {"w": sharded(noise.index_fill(0, torch.tensor(20), bad), mesh, Shard(0))}
        row = step(parts, None, [watch("grad", ["max", "std", "kurtosis"], by="all")])
        expected = {"grad/max": bad, "grad/std": math.nan, "grad/kurtosis": math.nan}
        assert row == pytest.approx(expected, nan_ok=True)


def check_shuffled_mesh():
    mesh = DeviceMesh("cpu", [[0, 1, 3, 4], [2, 5, 6, 7]], mesh_dim_names=("a", "b"))["b"]
    a, b = torch.randn(2, 6, 3, dtype=torch.float64)
    own = a if dist.get_rank() in (0, 1, 3, 4) else b
    tensors = {"copied": sharded(a, mesh, Shard(0)), "owned": sharded(own, mesh, Shard(1))}
    row = step(tensors, {"owned": sw.Owned()})
    assert_row(row, expected_row("grad", {"copied": a, "owned": [a, b]}))


def check_blame():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    value = torch.tensor([math.inf if dist.get_rank() in (3, 6) else 1.0])
    for check in "step", "report":
        with pytest.raises(sw.NonFiniteError) as caught:
            guards = [sw.MicrobatchLoss(), sw.NonFiniteGuard(check=check)]
            train(model, guards, lambda _: sw.weighted_loss(model(value).sum()).backward())
        assert caught.value.ranks == [3, 6]


def check_fullest_rank():
    """Of equals, the lowest rank is named."""
    for sizes, fullest in ([7, 2**36, 9, 2**36 + 1, 0, 1, 2**36 + 1, 3], 3), ([0] * 8, 0):
        own = {"resident": sizes[dist.get_rank()]}
        with mock.patch.object(device_memory, "_process", return_value=own):
            row = step({"w": torch.ones(1)}, None, [sw.DeviceMemory()])
        assert row == {"memory/resident": max(sizes), "memory/fullest_rank": fullest}


def _measure(rank):
    costs = {name: cost_of(wrap) for name, wrap in SCHEMES.items()}
    if dist.get_world_size() == 8:
        check_own_accumulators()
        check_all_reduces()
        check_shuffled_mesh()
        check_blame()
        check_fullest_rank()
    return costs


def test_eight_ranks_exchange_no_more_than_two_and_get_the_right_values():
    two, eight = on_ranks(2, _measure), on_ranks(8, _measure)
    for scheme in SCHEMES:
        *few, _ = two[0][scheme]
        for costs in eight:
            *many, opened = costs[scheme]
            assert all(0 < m <= 1.2 * f for f, m in zip(few, many, strict=True)), scheme
            assert opened <= 5, scheme  # One listens, two are for the ring, and two for the tree.
