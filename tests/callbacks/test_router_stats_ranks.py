import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.ranks import on_ranks, outcomes
from tests.support.router_reference import assert_close
from tests.support.routers import (
    TOP_K,
    Model,
    Router,
    expected_row,
    frozen,
    make_batch,
    split,
    train,
)


def data_parallel(rank, wrapper):
    model = Model()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model.layers.values(), model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    # In the second step, rank 0 has only padding.
    batches = make_batch(), make_batch((0, 0, 0, 2, 6, 0, 1, 4))
    steps = [split(batch, [1, 2, 3, 2])[2 * rank :][:2] for batch in batches]
    return train(model, steps, sw.RouterStats(TOP_K)), batches


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_data_parallel_ranks_give_the_joined_batch_values(wrapper):
    for rows, batches in on_ranks(2, data_parallel, wrapper):
        for row, batch in zip(rows, batches, strict=True):
            assert_close(row, expected_row(Model(), batch))


def pipeline(rank):
    model, sink = Model(), sw.MemorySink()
    for name in [["2"], ["0", "1"]][rank]:
        del model.layers[name]
    x, mask = make_batch()
    example = x[:4].clone().requires_grad_()
    shapes = {"input_args": x[:4] if rank == 0 else example, "output_args": example}
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), **shapes)
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = frozen(model)
    callbacks = [sw.RouterStats(TOP_K)]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for _ in loop.epoch(range(2)):
            if rank == 0:
                schedule.step(x, mask=mask)
            else:
                schedule.step(target=x, mask=mask)
            sw.gradients_ready()
            optimizer.step()
    return sink.rows


def test_pipeline_stages_each_bring_their_layers():
    for rows in on_ranks(2, pipeline):
        assert len(rows) == 2
        for row in rows:
            assert_close(row, expected_row(Model(), make_batch()))


class SharedBatch(Router):
    """Both ranks see one batch, and observe the part of it that `cut` gives them."""

    def forward(self, x, mask):
        scores, sent = self.route(x)
        sw.observe("router/scores", self.cut(scores.detach()), self.cut(mask[..., None]))
        sw.observe("router/dispatched", self.cut(sent))
        sw.observe("router/bias", self.bias)
        return scores


def shared_batch(rank, kind, dim):
    torch.manual_seed(0)
    model, mesh = SharedBatch().double(), init_device_mesh("cpu", (2,))
    layouts = {}
    if kind == "dtensor":
        placement = Replicate() if dim is None else Shard(dim)
        model.cut = lambda tensor: distribute_tensor(tensor, mesh, [placement], src_data_rank=None)
    else:
        model.cut = lambda tensor: tensor if dim is None else tensor.tensor_split(2, dim)[rank]
        if kind == "declared":
            layouts = {"router/scores:*": sw.Replicated() if dim is None else sw.Sharded(dim)}
    alone = [dist.new_group([each]) for each in range(2)][rank]
    options = {"layouts": layouts, "data_parallel_group": alone}
    return train(model, [[make_batch()]], sw.RouterStats(TOP_K), **options)


def copies_and_whole_sequences(rank):
    return [shared_batch(rank, kind, dim) for kind in ("dtensor", "declared") for dim in (None, 0)]


def test_ranks_that_share_a_batch_as_copies_or_whole_sequences():
    expected = expected_row(Router().double(), make_batch())
    for runs in on_ranks(2, copies_and_whole_sequences):
        for (row,) in runs:
            assert_close(row, expected)


def split_sequences(rank):
    for kind, dim, message in [
        ("dtensor", 1, "tokens are split over ranks"),
        ("declared", 1, "tokens are split over ranks"),
        ("declared", 2, "experts are split over ranks"),
        ("undeclared", 1, "may be a copy or a shard"),
    ]:
        with pytest.raises(ValueError, match=message):
            shared_batch(rank, kind, dim)


def test_split_sequences_are_an_error_on_every_rank():
    on_ranks(2, split_sequences)


def logits_on_rank_1(rank):
    model = Model()
    if rank == 1:
        router = model.layers["1"].router
        router.route = lambda x: (router.gate(x), router.gate(x))
    return train(model, [[make_batch()]], sw.RouterStats(TOP_K))


def test_logits_on_one_rank_stop_every_rank():
    for error in outcomes(2, logits_on_rank_1):
        assert "layers.1 at step 1: Some scores are negative" in str(error)
