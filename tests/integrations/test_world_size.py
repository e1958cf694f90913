"""Ranks that average their gradients outside torch.distributed, as under XLA, are refused."""

import sys
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import transformers as tf
from torchtnt.framework import train

from stepwatch.integrations.host import Host
from stepwatch.integrations.lightning import LightningAdapter
from stepwatch.integrations.tnt import TNTAdapter
from tests.support.hosts import QUIET_TRAINER, Automatic, Batches, HandWritten, run
from tests.support.jobs import Job, make_batches, make_model
from tests.support.ranks import outcomes
from tests.support.stock_models import build, make_trainer, token_rows, watch


def under_lightning(job, patch, folder):
    strategy = pl.strategies.SingleDeviceStrategy("cpu")
    strategy.world_size = 2
    options = QUIET_TRAINER | {"strategy": strategy, "accelerator": "auto", "max_epochs": 1}
    pl.Trainer(callbacks=[LightningAdapter()], **options).fit(Automatic(job), Batches(job.loader))


def under_tnt(job, patch, folder):
    patch.setenv("WORLD_SIZE", "2")
    train(HandWritten(job), job.loader, max_epochs=1, callbacks=[TNTAdapter()])


def under_transformers(job, patch, folder):
    watch(trainer := make_trainer(folder, build("GPT2LMHeadModel"), token_rows()))
    patch.setattr(tf.TrainingArguments, "world_size", 2)
    trainer.train()


def in_a_loop(job, patch, folder):
    patch.setitem(sys.modules, "torch_xla.runtime", SimpleNamespace(world_size=lambda: 2))
    run("loop", job)


@pytest.mark.parametrize("start", [under_lightning, under_tnt, under_transformers, in_a_loop])
def test_ranks_with_no_process_group_are_refused(start, monkeypatch, tmp_path):
    with pytest.raises(RuntimeError, match=r"on 2 ranks, but torch\.distributed has no process"):
        start(Job(make_batches([2])), monkeypatch, tmp_path)


def _start_with_four(rank):
    Host().start(make_model(), world_size=4)


def test_a_process_group_of_only_some_ranks_is_refused():
    for error in outcomes(2, _start_with_four):
        assert "on 4 ranks, but torch.distributed has a process group of 2" in str(error)
