import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.callbacks.test_non_finite_guard import (
    ALL_PARAMETERS,
    failure,
    guarded,
    root_at_zero,
    spoiled,
)
from tests.support import hosts
from tests.support.jobs import make_model
from tests.support.ranks import on_ranks


def loss_of(model, batch):
    """A batch with a true "root" has a finite loss, and a NaN gradient."""
    output = model(batch["x"]).squeeze(-1)
    output = root_at_zero(output) if batch.get("root") else output
    return sw.weighted_loss((output - batch["y"]).square().sum(), len(output))


def batches_of(rank, fault, count=4):
    """Rank 1's second batch is bad."""
    batches = spoiled(count)
    if rank == 1 and fault == "backward":
        batches[1]["root"] = True
    elif rank == 1:
        batches[1]["y"][0] = fault
    return batches


def summary(error):
    return error.step, error.rank, error.ranks, str(error)


def _faults_under_ddp(rank, host):
    return [
        summary(failure(host, guarded(batches_of(rank, fault), guard, loss=loss_of)))
        for fault in (math.nan, math.inf, "backward")
        for guard in (sw.NonFiniteGuard(), sw.NonFiniteGuard(check="report"))
    ]


def test_all_ranks_name_the_rank_where_it_began(host):
    first, second = on_ranks(2, _faults_under_ddp, host)
    assert first == second
    assert [found[:3] for found in first] == [(2, 1, [1])] * 6


def _skip_under_ddp(rank, host, folder):
    warnings.simplefilter("ignore")
    guard = sw.NonFiniteGuard(action="skip", save_batch=folder)
    job = hosts.run(host, guarded(batches_of(rank, math.nan), guard))
    batches = spoiled(4)
    clean = hosts.run(host, guarded([batches[0], *batches[2:]]))
    torch.testing.assert_close(job.model.state_dict(), clean.model.state_dict())
    return job.column("nonfinite/skipped_steps")


def test_all_ranks_skip_one_ranks_bad_step(host, tmp_path):
    assert on_ranks(2, _skip_under_ddp, host, tmp_path) == [[0, 1, 1, 1]] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["step2-rank1.pt"]


def sharded(kind):
    model, mesh = make_model(), init_device_mesh("cpu", (2,))
    if kind == "fsdp2":
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if kind == "tensor-parallel":
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    original = kind == "fsdp1-original"
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=original)


def train(model, guard, batches, after_backward=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    callbacks = [sw.MicrobatchLoss(), guard]
    try:
        with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[]) as loop:
            for batch in loop.epoch(batches):
                loss_of(model, batch).backward()
                after_backward()
                sw.gradients_ready()
                optimizer.step()
                optimizer.zero_grad()
    except sw.NonFiniteError as error:
        return error
    return [getattr(p, "_local_tensor", p).detach() for p in model.parameters()]


def _faults_when_sharded(rank, kind):
    warnings.simplefilter("ignore")
    errors = [
        train(sharded(kind), guard, batches_of(rank, fault))
        for fault in (math.nan, "backward")
        for guard in (sw.NonFiniteGuard(locate=True), sw.NonFiniteGuard(check="report"))
    ]
    batches = spoiled(4)
    torch.testing.assert_close(
        train(sharded(kind), sw.NonFiniteGuard(action="skip"), batches_of(rank, math.nan)),
        train(sharded(kind), sw.NonFiniteGuard(), [batches[0], *batches[2:]]),
    )
    return [(*summary(error), error.parameters) for error in errors]


@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1", "fsdp1-original", "tensor-parallel"])
def test_sharded_gradients(kind):
    first, second = on_ranks(2, _faults_when_sharded, kind)
    assert first == second
    assert [(*found[:3], found[4]) for found in first] == [(2, 1, [1], ALL_PARAMETERS)] * 4


def _one_bad_element_in_a_shard(rank):
    model = sharded("fsdp2")

    def spoil():
        if dist.get_rank() == 1:
            model[0].bias.grad.to_local()[0] = math.inf

    error = train(model, sw.NonFiniteGuard(), spoiled(2), spoil)
    return error.step, error.rank, error.parameters, _one_bad_weight_in_a_shard(rank)


def _one_bad_weight_in_a_shard(rank):
    model = sharded("fsdp2")
    optimizer = torch.optim.SGD(model.parameters())
    loop = LoopAdapter([sw.NonFiniteGuard()], model=model, optimizer=optimizer, sinks=[])
    with pytest.raises(sw.NonFiniteError, match="checkpoint was not written") as caught, loop:
        if rank == 1:
            model[0].bias.detach().to_local()[0] = math.inf
        loop.state_dict()
    return caught.value.rank, caught.value.weights


def test_one_bad_element_in_one_ranks_shard_stops_all():
    assert on_ranks(2, _one_bad_element_in_a_shard) == [(1, 1, ["0.bias"], (1, ["0.bias"]))] * 2


def _only_rank_0_asks_for_the_state(rank):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    loop = LoopAdapter([sw.NonFiniteGuard()], model=model, optimizer=optimizer, sinks=[])
    impatient = mock.patch("stepwatch.distributed.mailbox._FAILURE_PATIENCE", 0.1)
    with impatient, pytest.raises((sw.RankMismatchError, KeyboardInterrupt)) as caught, loop:
        if rank == 0:
            loop.state_dict()
        raise KeyboardInterrupt
    return str(caught.value)


def test_the_check_of_the_weights_does_not_hang_a_rank_that_checkpoints_alone():
    assert "Call state_dict() on every rank" in on_ranks(2, _only_rank_0_asks_for_the_state)[0]
