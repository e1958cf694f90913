"""Every source and statistic, and the weighted loss, in two real steps under each scheme."""

from contextlib import nullcontext
from functools import cache, partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleavedZeroBubble,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torchtnt.framework import AutoUnit, train as tnt_train

import stepwatch as sw
from stepwatch.integrations.lightning import LightningAdapter
from stepwatch.integrations.tnt import TNTAdapter
from tests.distributed.network import (
    Block,
    Network,
    batches,
    everything,
    expected_rows,
    join,
    total_and_weight,
    weighted,
)
from tests.support.hosts import QUIET_TRAINER, Batches
from tests.support.loops import train
from tests.support.ranks import on_ranks, outcomes
from tests.support.statistics import assert_row

CPU = torch.device("cpu")


@cache
def reference():
    return expected_rows([batches()[:4], batches()[4:]])


def check(rows):
    """The second step's parameters show that the first one's gradient was applied."""
    for row, expected in zip(rows, reference(), strict=True):
        assert_row({k: v for k, v in row.items() if k != "train/epoch_loss"}, expected)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def fsdp2(model, mesh):
    for layer in model.layers.values():
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    """Return the declarations for the plain tensors that the styles leave."""
    for layer in model.layers.values():
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return {"output*:*.up": sw.Sharded(-1, mesh.get_group()), "*:*": sw.Replicated()}


def train_on_share(model, index, shares, before=lambda last: nullcontext(), **options):
    own, window = batches()[index::shares], 4 // shares

    def backward(numbered):
        count, (x, target) = numbered
        with before(count % window == 0):
            weighted(model(x), target).backward()

    return train(model, everything(), backward, list(enumerate(own, 1)), window=window, **options)


def ddp(rank):
    model = DistributedDataParallel(Network())
    return train_on_share(model, rank, 2, lambda last: nullcontext() if last else model.no_sync())


def fully_sharded(rank):
    return train_on_share(fsdp2(Network(), mesh_of(dp=2)), rank, 2)


def fully_sharded_with_sync_off(rank):
    model = fsdp2(Network(), mesh_of(dp=2))
    return train_on_share(
        model, rank, 2, lambda on: nullcontext(model.set_requires_gradient_sync(on))
    )


def hsdp(rank):
    return train_on_share(fsdp2(Network(), mesh_of(replicate=2, shard=2)), rank, 4)


def tp(rank):
    model = Network()
    return train_on_share(model, 0, 1, layouts=tensor_parallel(model, mesh_of(tp=2)))


def fsdp2_with_tp(rank):
    model, mesh = Network(), mesh_of(dp=2, tp=2)
    layouts = tensor_parallel(model, mesh["tp"])
    return train_on_share(fsdp2(model, mesh["dp"]), rank // 2, 2, layouts=layouts)


def tp_with_gradients_averaged_by_hand(rank):
    model, mesh = Network(), mesh_of(tp=2, dp=2)
    layouts, group = tensor_parallel(model, mesh["tp"]), mesh["dp"].get_group()

    def averaged(gradient):
        gradient = gradient / 2
        part = gradient.to_local() if hasattr(gradient, "to_local") else gradient
        dist.all_reduce(part, group=group)
        return gradient

    for parameter in model.parameters():
        parameter.register_hook(averaged)
    return train_on_share(model, rank % 2, 2, layouts=layouts, data_parallel_group=group)


def fsdp1(rank, shares=2, **options):
    policy = ModuleWrapPolicy([Block])
    model = FullyShardedDataParallel(Network(), auto_wrap_policy=policy, device_id=CPU, **options)
    return train_on_share(model, rank, shares)


def hybrid_fsdp1(rank):
    mesh = mesh_of(replicate=2, shard=2)
    groups = mesh["shard"].get_group(), mesh["replicate"].get_group()
    return fsdp1(rank, 4, sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=groups)


def stage_of(index):
    model = Network()
    del model.layers[str(1 - index)]
    setattr(model, "first" if index else "head", None)
    return model


def pipeline(rank, kind=Schedule1F1B, shares=1, callbacks=None, loss=weighted, scale_grads=False):
    mesh = mesh_of(pp=2, dp=shares)
    index, share = mesh.get_coordinate()
    model = stage_of(index) if shares == 1 else fsdp2(stage_of(index), mesh["dp"])
    stage = PipelineStage(model, index, 2, CPU, group=mesh["pp"].get_group())
    stages = [stage] if kind is ScheduleInterleavedZeroBubble else stage
    schedule = kind(stages, 4 // shares, loss_fn=loss, scale_grads=scale_grads)

    def backward(batch):
        schedule.step(target=batch[1]) if index else schedule.step(batch[0])

    steps = [join(batches()[start + share : start + 4 : shares]) for start in (0, 4)]
    return train(model, callbacks or everything(), backward, steps)


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Network()

    def configure_model(self):
        fsdp2(self.net, self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, _):
        return weighted(self.net(batch[0]), batch[1])


def fsdp2_under_lightning(rank):
    sink = sw.MemorySink()
    pl.Trainer(
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        devices=2,
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=[LightningAdapter(everything("net."), sinks=[sink])],
        **QUIET_TRAINER,
    ).fit(Lit(), Batches(batches()[rank::2]))
    return sink.rows[:2]


class Unit(AutoUnit):
    def compute_loss(self, state, data):
        return weighted(self.module(data[0]), data[1]), None

    def configure_optimizers_and_lr_scheduler(self, module):
        return torch.optim.SGD(module.parameters(), lr=0.1, foreach=False), None


def fsdp2_with_tp_under_tnt(rank):
    model, mesh, sink = Network(), mesh_of(dp=2, tp=2), sw.MemorySink()
    adapter = TNTAdapter(everything(), sinks=[sink], layouts=tensor_parallel(model, mesh["tp"]))
    unit = Unit(module=fsdp2(model, mesh["dp"]), device=CPU, gradient_accumulation_steps=2)
    tnt_train(unit, batches()[rank // 2 :: 2], max_epochs=1, callbacks=[adapter])
    return sink.rows[:2]


SCHEMES = {
    "DDP": (2, ddp),
    "FSDP2": (2, fully_sharded),
    "FSDP2, sync off": (2, fully_sharded_with_sync_off),
    "HSDP": (4, hsdp),
    "TP": (2, tp),
    "FSDP2 and TP": (4, fsdp2_with_tp),
    "TP, averaged by hand": (4, tp_with_gradients_averaged_by_hand),
    "FSDP1": (2, fsdp1),
    "FSDP1, original parameters": (2, partial(fsdp1, use_orig_params=True)),
    "FSDP1, hybrid": (4, hybrid_fsdp1),
    "1F1B": (2, pipeline),
    "GPipe and FSDP2": (4, partial(pipeline, kind=ScheduleGPipe, shares=2)),
    "Lightning": (2, fsdp2_under_lightning),
    "TNT": (4, fsdp2_with_tp_under_tnt),
}


def _all_of_size(rank, size):
    return {name: scheme(rank) for name, (ranks, scheme) in SCHEMES.items() if ranks == size}


@cache
def rows_on(size):
    """Starting the ranks takes longer than the training, so the schemes share them."""
    return on_ranks(size, _all_of_size, size)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_sharded_run_logs_what_one_big_batch_gives(scheme):
    first, *others = (rows[scheme] for rows in rows_on(SCHEMES[scheme][0]))
    check(first)
    assert all(rows == first for rows in others)


def test_so_does_one_process():
    check(train_on_share(Network(), 0, 1))


def _plain_loss(output, target):
    return 4 * total_and_weight(output, target)[0] / 16  # The first step has 16 rows that count.


def test_output_grad_follows_a_schedule_that_averages_a_plain_loss():
    callbacks = [sw.GradientStats(), sw.TensorStats("output_grad", "l2", match="*")]
    work = partial(pipeline, callbacks=callbacks, loss=_plain_loss, scale_grads=True)
    row = on_ranks(2, work)[0][0]
    for key in ("grad/l2", "output_grad/l2"):
        assert row[key] == pytest.approx(reference()[0][key], rel=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_grads": True}, "Give the schedule scale_grads=False"),
        ({"kind": ScheduleInterleavedZeroBubble}, "splits the backward pass"),
    ],
)
def test_a_schedule_that_would_spoil_the_weighted_loss_is_refused(options, message):
    first, last = outcomes(2, partial(pipeline, callbacks=[sw.MicrobatchLoss()], **options))
    assert isinstance(first, Exception) and message in str(last)
