"""An evaluation that counts a sampler's repeated rows says so once, and no other does."""

import warnings
from contextlib import contextmanager

import lightning.pytorch as pl
import pytest
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, default_collate

import stepwatch as sw
from stepwatch.integrations.lightning import LightningAdapter
from tests.support.hosts import QUIET_TRAINER, Automatic, run
from tests.support.jobs import Job, make_batches, make_rows, plain_mean
from tests.support.ranks import on_ranks


@contextmanager
def warned(times):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum("count the repeats" in str(each.message) for each in caught) == times


def share(rows, kind=DistributedSampler, **options):
    """Return the first of two ranks' loaders."""
    dataset = make_rows(rows)
    return DataLoader(dataset, sampler=kind(dataset, 2, 0), **{"batch_size": 2} | options)


def test_one_warning_for_evaluation_and_none_for_training(host):
    with warned(1):
        run(host, Job(share(3), eval_loader=share(5), epochs=2))


class Unpadded(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


class OwnLength(Unpadded):
    def __len__(self):
        return len(list(iter(self)))


@pytest.mark.parametrize(
    ("loader", "times"),
    [
        (DataLoader(make_rows(5), batch_sampler=BatchSampler(share(5).sampler, 2, False)), 1),
        (share(7, drop_last=True), 1),
        (share(5, drop_last=True), 0),
        (share(6), 0),
        (share(5, lambda *given: DistributedSampler(*given, drop_last=True)), 0),
        (share(5, UnrepeatedDistributedSampler), 0),
        (share(5, Unpadded), 0),
        (share(5, OwnLength), 0),
    ],
)
def test_only_repeats_that_are_evaluated_get_the_warning(loader, times):
    with warned(times):
        run("loop", Job(make_batches([2]), eval_loader=loader))


def _under_lightnings_own_sampler(rank):
    rows = make_rows(5)

    def evaluation_loss(loader, **options):
        job, sink = Job(DataLoader(make_rows(4))), sw.MemorySink()
        options |= {"use_distributed_sampler": True, "strategy": "ddp", "devices": 2}
        callbacks = [LightningAdapter(sinks=[sink])]
        trainer = pl.Trainer(max_epochs=2, callbacks=callbacks, **QUIET_TRAINER | options)
        trainer.fit(Automatic(job), job.loader, loader)
        return trainer.callback_metrics["eval/loss"].item(), job.model

    with warned(1):
        loss, model = evaluation_loss(DataLoader(rows))
    assert loss == pytest.approx(plain_mean(model, default_collate([*rows, rows[0]])).item())
    with warned(0):
        evaluation_loss(DataLoader(rows), limit_val_batches=2)
        sampler = UnrepeatedDistributedSampler(rows, shuffle=False)
        loss, model = evaluation_loss(DataLoader(rows, sampler=sampler))
    assert loss == pytest.approx(plain_mean(model, default_collate(rows)).item())


def test_lightnings_own_sampler_gets_the_warning_and_its_advice_gives_the_exact_loss():
    on_ranks(2, _under_lightnings_own_sampler)
