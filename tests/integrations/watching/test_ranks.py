"""`sw.watch` on two ranks."""

import itertools
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch.distributed import destroy_process_group
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import SumMetric

import stepwatch as sw
from tests.integrations.watching.support import Net, column, evaluate, loader_of, loss_of, step
from tests.support.ranks import on_ranks


def wrapped(wrap=DistributedDataParallel):
    torch.manual_seed(1)
    model = Net(dropout=0.2)
    model.register_buffer("shift", torch.zeros(1))  # DDP broadcasts it in a forward pass.
    model = wrap(model)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def fsdp2_without_sync(model):
    def sync_every_other(module, _):
        module.set_requires_gradient_sync(next(calls) % 2 == 1)

    calls = itertools.count()
    fully_shard(model).register_forward_pre_hook(sync_every_other)
    return model


def accumulating(rank, wrap, watched):
    (model, optimizer), sink, losses = wrapped(wrap), sw.MemorySink(), []
    before = dist.group.WORLD._get_sequence_number_for_group()
    with sw.watch(model, optimizer, sinks=[sink]) if watched else nullcontext():
        for index, batch in enumerate(loader_of(8 * (rank + 1), 2 * (rank + 1))):
            (loss := loss_of(model, batch) / 2).backward()
            losses.append(loss.item())
            if index % 2:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    collectives = dist.group.WORLD._get_sequence_number_for_group() - before
    weights = [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()]
    return {"same": (weights, collectives), "losses": losses, "rows": sink.rows}


def uneven(rank, ending):
    """The loaders end at different steps, and not every evaluation is on both ranks."""
    (model, optimizer), sink, loader = wrapped(), sw.MemorySink(), loader_of(4 + 2 * rank)
    watcher = sw.watch(model, optimizer, sinks=[sink], report_every=3)
    batches, losses, evaluated = (batch for _ in range(9) for batch in loader), [], {}
    for number in range(1, 8):
        losses.append(step(model, optimizer, next(batches)))
        if rank in {1: [0], 3: [0], 4: [1], 5: [0, 1], 7: [0]}.get(number, []):
            # Rank 1's next forward pass answers the broadcast of the first of these.
            evaluated[number] = evaluate(
                model if number == 3 else model.module, loader_of(5 + rank)
            )
        if number != 3:
            dist.barrier()
    ending(watcher)
    return {"losses": losses, "evaluated": evaluated, "rows": sink.rows, "found": watcher.findings}


class Rows(sw.Callback):
    """torchmetrics would reduce its state in the job's own group."""

    def __init__(self):
        super().__init__()
        self.rows = SumMetric()

    def on_microbatch_end(self, state):
        self.rows.update(len(state.batch))

    def on_epoch_end(self, state):
        if state.phase == "eval":
            state.log("rows", self.rows)


def with_a_metric(rank):
    (model, optimizer), sink = wrapped(), sw.MemorySink()
    with warnings.catch_warnings(record=True, action="always") as caught:
        watcher = sw.watch(model, optimizer, [Rows()], sinks=[sink])
        step(model, optimizer, next(iter(loader_of(2))))
        with torch.no_grad():
            for x, _ in loader_of(5) if rank == 0 else ():
                model.module(x)
        watcher.close()
    return column(sink.rows, "rows"), [str(each.message) for each in caught]


def _all_cases(rank):
    warnings.simplefilter("error", UserWarning)
    cases = {
        (wrap.__name__, watched): accumulating(rank, wrap, watched)
        for wrap in (DistributedDataParallel, fully_shard, fsdp2_without_sync, fsdp1)
        for watched in (False, True)
    }
    cases["metric"] = with_a_metric(rank)
    cases["close"] = uneven(rank, lambda watcher: watcher.close())
    cases["destroy"] = uneven(rank, lambda _: destroy_process_group())
    return cases


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, _all_cases)


@pytest.mark.parametrize(
    "wrapper", ["DistributedDataParallel", "fully_shard", "fsdp2_without_sync", "fsdp1"]
)
def test_the_weights_and_the_jobs_collectives_stay_and_the_loss_is_the_ranks_mean(ranks, wrapper):
    for own in ranks:
        assert own[wrapper, True]["same"] == own[wrapper, False]["same"]
    losses = torch.tensor([own[wrapper, True]["losses"] for own in ranks])
    expected, rows = losses.view(2, 2, 2).sum(2).mean(0), ranks[0][wrapper, True]["rows"]
    assert column(rows, "train/loss") == approx(expected.tolist())
    assert column(rows, "train/epoch_loss") == approx([float(expected.mean())])


def test_a_metric_of_one_ranks_evaluation_waits_for_no_other(ranks):
    values, (warning,) = ranks[0]["metric"]
    assert values == [5]
    assert "each rank computes from its own batches" in warning


@pytest.mark.parametrize("ending", ["close", "destroy"])
def test_ranks_need_not_share_their_passes(ranks, ending):
    first, second = (own[ending] for own in ranks)
    means = torch.tensor([first["losses"], second["losses"]]).mean(0)
    assert column(first["rows"], "train/loss") == approx(means.tolist())
    expected = first["evaluated"] | second["evaluated"]
    expected[5] = (5 * first["evaluated"][5] + 6 * second["evaluated"][5]) / 11
    found = {row["step"]: row["eval/loss"] for row in first["rows"] if "eval/loss" in row}
    assert found == approx(expected)
    assert [row["step"] for row in first["rows"] if "train/epoch_loss" in row] == [6, 7]
    assert first["found"] == second["found"] == []
