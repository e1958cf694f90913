"""Each step's gradient noise scale is the formula's, under every host."""

import pytest
import torch

import stepwatch as sw
from tests.conformance.test_resume import Resumable
from tests.support.hosts import CONFORMING_HOSTS, run
from tests.support.jobs import Job, plain_mean, weighted
from tests.support.noise import make_model, noisy_batches, scale_of, standing
from tests.support.ranks import on_ranks

SIZES = [9, 30, 0, 11, 7, 12, 20, 14]  # In windows of 3, the last is short.


def job_of(batches, **options):
    callbacks = [sw.MicrobatchLoss(), sw.GradientNoise(window=1)]
    return Job(batches, callbacks, optimizer=standing, **{"model": make_model(), **options})


def windows(batches, size):
    return [batches[start : start + size] for start in range(0, len(batches), size)]


@pytest.mark.parametrize("loss", [weighted, plain_mean])
@pytest.mark.filterwarnings("ignore:MicrobatchLoss cannot tell")
def test_uneven_microbatches_with_clipping_and_an_evaluation(host, loss):
    plain = loss is plain_mean
    batches = noisy_batches([size or 5 * plain for size in SIZES])
    job = job_of(batches, loss=loss, window=3, clip=0.1, eval_loader=batches[:1], eval_every=3)
    expected = [scale_of(job.model, window, plain=plain) for window in windows(batches, 3)]
    assert run(host, job).column("noise/scale") == pytest.approx(expected, rel=1e-9)


def test_a_loss_scale_does_not_show(host):
    batches = noisy_batches(SIZES[:6], torch.float32)
    job = job_of(batches, model=make_model().float(), window=3, scale=64.0)
    expected = [scale_of(job.model, window) for window in windows(batches, 3)]
    assert run(host, job).column("noise/scale") == pytest.approx(expected, rel=0.02)


def _under_every_host(rank):
    jobs = {host: job_of(noisy_batches(SIZES)[rank::2], window=2) for host in CONFORMING_HOSTS}
    return {host: run(host, job).column("noise/scale") for host, job in jobs.items()}


def test_uneven_ranks():
    steps = windows(noisy_batches(SIZES), 4)
    expected = [scale_of(make_model(), step[::2], step[1::2]) for step in steps]
    found = on_ranks(2, _under_every_host)[0]
    assert found == dict.fromkeys(CONFORMING_HOSTS, pytest.approx(expected, rel=1e-9))


def test_the_averages_go_on_after_a_resume(host, tmp_path):
    def scales(**options):
        loader = Resumable(noisy_batches([9, 30, 11, 7, 12, 20]), resume_at=4)
        job = Job(
            loader, [sw.MicrobatchLoss(), sw.GradientNoise()], make_model(), window=2, **options
        )
        job.optimizer = standing
        return run(host, job).column("noise/scale")

    *_, last = scales(save=(tmp_path, 2))
    assert scales(resume=tmp_path) == [last]
