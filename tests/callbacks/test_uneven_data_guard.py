import itertools
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from stepwatch.integrations.lightning import LightningAdapter
from stepwatch.integrations.loop import LoopAdapter
from tests.support import hosts
from tests.support.jobs import Job, make_batches, make_model, sgd, weighted
from tests.support.ranks import on_ranks, outcomes


class Stream:
    """A loader with no length."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def batches(count):
    return make_batches([3] * count)


def sharded_model():
    model, mesh = make_model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def train(rank, host, counts, kind=list, eval_counts=None, guards=(sw.UnevenDataGuard,), **job):
    callbacks = [sw.MicrobatchLoss(), *(guard() for guard in guards)]
    if eval_counts:
        job["eval_loader"] = kind(batches(eval_counts[rank]))
    job = Job(kind(batches(counts[rank])), callbacks, **job)
    try:
        return hosts.run(host, job).rows
    except sw.GuardError as error:
        error.rows = job.rows
        raise


def in_turn(rank, cases):
    results = []
    for case in cases:
        try:
            results.append(case(rank))
        except sw.GuardError as error:
            results.append(error)
    return results


def on_two_ranks(*cases):
    """Return both ranks' outcomes for each case. The cases share one pair of processes."""
    return list(zip(*on_ranks(2, in_turn, cases), strict=True))


def assert_empty(errors, phase="train", step=0):
    for error in errors:
        assert isinstance(error, sw.EmptyDataloaderError), repr(errors)
        assert (error.rank, error.ranks, error.phase, error.step) == (1, [1], phase, step)
        assert "rank 1, while other ranks have data" in str(error)
    assert len({str(error) for error in errors}) == 1


def assert_names(errors, rank, count, phase="train"):
    for error in errors:
        assert isinstance(error, sw.UnevenDataError), repr(errors)
        assert (error.rank, error.ranks, error.batches, error.phase) == (rank, [rank], count, phase)
        assert f"rank {rank} ran out of data" in str(error)
    assert len({(str(error), error.step) for error in errors}) == 1


def test_every_rank_names_the_one_that_ran_out(host):
    case = partial(train, host=host, counts=[3, 2], eval_counts=[1, 1])
    *uneven, no_batch = on_two_ranks(
        *(partial(case, kind=kind, window=window) for window in (1, 4) for kind in (list, Stream)),
        partial(train, host=host, counts=[3, 0], kind=Stream),
    )
    for errors in uneven:
        assert_names(errors, 1, 2)
    assert [errors[0].rows[0]["step"] for errors in uneven[:2]] == [1, 1]
    assert_names(no_batch, 1, 0)


def test_rank_0_may_be_the_short_one_of_three():
    assert_names(outcomes(3, train, "loop", [2, 3, 4]), 0, 2)


def test_beside_the_empty_dataloader_guard():
    guards = [sw.UnevenDataGuard, sw.EmptyDataloaderGuard]
    results = on_two_ranks(
        *(
            partial(train, host=host, counts=counts, kind=Stream, guards=guards[::order])
            for counts in ([3, 0], [3, 2])
            for host in ("loop", "lightning")
            for order in (1, -1)
        )
    )
    for errors in results[:4]:
        assert_empty(errors)
    for errors in results[4:]:
        assert_names(errors, 1, 2)


def test_uneven_evaluation_and_a_run_that_stops_at_the_shortest_loader_pass(host):
    case = partial(train, host=host, window=2)
    evaluated, stopped = on_two_ranks(
        partial(case, counts=[3, 3], epochs=2, eval_counts=[4, 1]),
        partial(case, counts=[5, 4], max_steps=2),
    )
    for rows in (*evaluated, *stopped):
        assert isinstance(rows, list), repr(rows)
    assert [row["step"] for row in evaluated[0] if "eval/loss" in row] == [2, 4]
    assert [row["step"] for row in stopped[0] if "train/loss" in row] == [1, 2]


class SyncsItsLog(hosts.Automatic):
    def validation_step(self, batch, _, dataloader_idx=0):
        loss = weighted(self.net, batch)
        self.log("v", loss, sync_dist=True, on_step=True, on_epoch=True, batch_size=3)
        return loss


def fit(rank, counts, eval_counts=(), module=hosts.Automatic, **options):
    job = Job(None, [sw.MicrobatchLoss(), sw.UnevenDataGuard()])
    adapter = LightningAdapter(job.callbacks, **hosts.adapter_options(job))
    defaults = {"strategy": "ddp", "devices": 2, "max_epochs": 2, "num_sanity_val_steps": 0}
    defaults["limit_val_batches"] = None if eval_counts else 0
    trainer = pl.Trainer(callbacks=[adapter], **hosts.QUIET_TRAINER | defaults | options)
    loader, *held_out = (hosts.Batches(batches(each[rank])) for each in (counts, *eval_counts))
    trainer.fit(module(job), loader, held_out or None)
    return job.column("train/weight")


def fit_on(counts, *eval_counts, **options):
    return partial(fit, counts=counts, eval_counts=eval_counts, **options)


def test_the_advised_limit_mends_it():
    options = {"limit_train_batches": 3, "accumulate_grad_batches": 2}
    assert on_ranks(2, fit, [5, 3], **options) == [[12, 6, 12, 6]] * 2


def test_lightnings_own_collectives_around_validation():
    last, first_of_two, by_fraction, stops_first = on_two_ranks(
        fit_on([2, 2], [4, 3], module=SyncsItsLog),
        fit_on([2, 2], [4, 3], [2, 2], module=SyncsItsLog),
        fit_on([8, 6], [2, 2], val_check_interval=0.5),
        fit_on([9, 8], [2, 2], val_check_interval=0.5, max_steps=5),
    )
    assert_names(last, 1, 3, "eval")
    assert_names(first_of_two, 1, 3, "eval")
    assert_names(by_fraction, 1, 6)
    assert "begin validation at different batches" in str(by_fraction[0])
    assert stops_first == ([6] * 5, [6] * 5)


def test_a_loader_of_length_0_on_one_lightning_rank():
    training, sanity_check, validation = on_two_ranks(
        fit_on([4, 0]),
        fit_on([2, 2], [2, 0], num_sanity_val_steps=2),
        fit_on([2, 2], [2, 0], check_val_every_n_epoch=2),
    )
    assert_empty(training)
    assert_empty(sanity_check, "eval")
    assert_empty(validation, "eval", step=4)


def evaluate_on_rank_0(rank):
    model = DistributedDataParallel(make_model())
    optimizer = sgd(model)
    with LoopAdapter([sw.UnevenDataGuard()], model=model, optimizer=optimizer, sinks=[]) as loop:
        for step, batch in enumerate(loop.epoch(batches(5)), 1):
            weighted(model, batch).backward()
            optimizer.step()
            if (rank, step) == (0, 3):
                list(loop.epoch(batches(1), phase="eval"))


def test_ranks_that_are_out_of_step_raise_equal_errors():
    first, second = outcomes(2, evaluate_on_rank_0)
    assert isinstance(first, sw.RankMismatchError)
    assert (first.step, first.places, str(first)) == (second.step, second.places, str(second))
    assert first.step == 3


def train_sharded(rank, host, *args, **kwargs):
    """The hosts would put DDP around the model."""
    hosts._wrapped = lambda model: model
    auto_init = hosts.AutoUnit.__init__
    hosts.AutoUnit.__init__ = lambda self, **kw: auto_init(self, **kw | {"strategy": None})
    pl.strategies.DDPStrategy.configure_ddp = lambda self: None
    return train(rank, host, *args, model=sharded_model(), **kwargs)


@pytest.mark.parametrize("host", ["loop", "lightning", "tnt"])
def test_fsdp2_needs_even_training_and_even_evaluation(host):
    training, evaluation = on_two_ranks(
        partial(train_sharded, host=host, counts=[3, 2], kind=Stream, window=4),
        partial(train_sharded, host=host, counts=[2, 2], eval_counts=[4, 3]),
    )
    assert_names(training, 1, 2)
    assert_names(evaluation, 1, 3, "eval")


def evaluate(rank, counts, *, reduces):
    model = make_model()
    model.register_buffer("offset", torch.zeros(1))
    model = DistributedDataParallel(model)
    with LoopAdapter([sw.UnevenDataGuard()], model=model) as loop, torch.no_grad():
        for batch in loop.epoch(batches(counts[rank]), phase="eval"):
            total = model(batch["x"]).sum()
            if reduces:
                dist.all_reduce(total)
    return "done"


def test_evaluation_must_be_even_only_if_each_batch_takes_a_collective():
    *free, bound = on_two_ranks(
        partial(evaluate, counts=[3, 1], reduces=False),
        partial(evaluate, counts=[3, 5], reduces=False),
        partial(evaluate, counts=[3, 5], reduces=True),
    )
    assert free == [("done", "done")] * 2
    assert_names(bound, 0, 3, "eval")


def break_early(rank):
    model = DistributedDataParallel(make_model())
    optimizer = sgd(model)
    callbacks = [sw.MicrobatchLoss(), sw.UnevenDataGuard()]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[]) as loop:
        for count, batch in enumerate(loop.epoch(itertools.cycle(batches(1))), 1):
            weighted(model, batch).backward()
            optimizer.step()
            if rank == 1 and count == 2:
                break


def test_a_break_on_one_rank():
    assert_names(outcomes(2, break_early), 1, 2)


def test_one_process_is_left_alone():
    assert len(train(0, "loop", [3], window=2)) == 3
