"""`SkipSpikes` under every host."""

import pytest
import torch

import stepwatch as sw
from tests.conformance.test_resume import Resumable
from tests.support.hosts import run
from tests.support.jobs import Job, joined
from tests.support.spikes import (
    OPTIMIZERS,
    assert_identical,
    batches_with,
    dropped,
    plain_training,
    trained,
    without,
)


def job_of(batches, optimizer, **options):
    made = []

    def make(model):
        made.append(OPTIMIZERS[optimizer](model))
        return made[-1]

    callbacks = [sw.MicrobatchLoss(), sw.SkipSpikes(window=8)]
    return Job(batches, callbacks, optimizer=make, window=2, **options), made


@pytest.mark.parametrize("optimizer", ["sgd", "fused-adamw"])
def test_the_training_is_that_without_the_corrupt_step(host, optimizer):
    batches = batches_with(24, {19: 100}, sizes=(20, 37, 31))
    job, made = job_of(batches, optimizer)
    run(host, job)

    steps = [joined(batches[start : start + 2]) for start in range(0, 24, 2)]
    expected = plain_training(without(steps, [10]), OPTIMIZERS[optimizer])
    torch.testing.assert_close(trained(job.model, made[-1]), expected, rtol=1e-10, atol=1e-13)
    assert dropped(job.rows) == [10]
    assert job.column("skip/count") == [0] * 9 + [1] * 3
    losses, weights = (without(job.column(key), [10]) for key in ("train/loss", "train/weight"))
    mean = sum(loss * weight for loss, weight in zip(losses, weights, strict=True)) / sum(weights)
    assert job.column("train/epoch_loss") == [pytest.approx(mean)]


def test_a_resumed_run_has_its_history_and_its_count(host, tmp_path):
    loader = Resumable(batches_with(24, {19: 100, 21: 100}), resume_at=20)
    unbroken = run(host, job_of(loader, "fused-sgd", save=(tmp_path, 10))[0])
    resumed = run(host, job_of(loader, "fused-sgd", resume=tmp_path)[0])
    assert dropped(resumed.rows) == [11]
    assert resumed.column("skip/count") == [2, 2]
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
