"""Lightning's requeue on SLURM saves one step for all ranks, wherever the signal falls."""

import os
import signal
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector

from stepwatch.integrations import lightning
from stepwatch.run import lifecycle
from tests.support.hosts import QUIET_TRAINER, Automatic, Batches
from tests.support.jobs import Job, make_batches
from tests.support.ranks import on_ranks


class Preempted(Automatic):
    """Gets the signal at a place, which is a hook and a batch's index."""

    place = None

    def reach(self, hook):
        if (hook, self.trainer.fit_loop.epoch_loop.batch_idx) == self.place:
            signal.raise_signal(signal.SIGUSR1)

    def on_before_backward(self, _):
        self.reach("forward")

    def on_after_backward(self):
        self.reach("backward")

    def on_before_optimizer_step(self, _):
        self.reach("optimizer")

    def on_train_batch_end(self, *_):
        self.reach("end")


def _requeue(rank, places, patience):
    lifecycle.PATIENCE, size = patience, dist.get_world_size()
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_NODEID="0")
    os.environ.update(SLURM_NTASKS=str(size), SLURM_NTASKS_PER_NODE=str(size), SLURM_JOB_ID="1")
    module = Preempted(Job([]))
    module.place = places[rank]
    options = {"strategy": "ddp", "devices": size, "plugins": [SLURMEnvironment()], "max_epochs": 1}
    callbacks = [lightning.LightningAdapter(sinks=[])]
    trainer = pl.Trainer(callbacks=callbacks, limit_val_batches=0, **QUIET_TRAINER | options)
    with mock.patch.object(signal_connector, "call", return_value=0) as scontrol:
        trainer.fit(module, Batches(make_batches([2, 3, 4, 5], seed=rank)))
    (saved,) = (torch.load(path, weights_only=True) for path in Path().glob("hpc_ckpt*"))
    state = saved["callbacks"]["stepwatch"]
    return saved["global_step"], state["step"], len(state["ranks"]), scontrol.call_count


@pytest.mark.parametrize(
    ("places", "patience", "step"),
    [
        ([("optimizer", 1)], 60, 1),
        ([("backward", 1), ("optimizer", 1)], 60, 2),
        ([("end", 0), ("forward", 1)], 3, 2),
        ([("forward", 3), ("end", 3)], 60, 4),
    ],
    ids=["alone", "around-our-collective", "a-step-apart", "last-step"],
)
def test_one_checkpoint_and_one_requeue(places, patience, step):
    found = on_ranks(len(places), _requeue, places, patience)
    assert found[0] == (step, step, len(places), 1)
