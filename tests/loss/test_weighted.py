"""Each ordinary use of `weighted_loss` comes out right, or loud."""

from fractions import Fraction

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from tests.support.hosts import AUTOMATIC_HOSTS, HOSTS, run
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    make_batches,
    plain_mean,
    total_and_weight,
    weighted,
)

SIZES = [2, 30, 5, 11, 7]


def also_under_no_grad(model, batch):
    with torch.no_grad():
        sw.weighted_loss(total_and_weight(model, batch)[0], 1000)
    return weighted(model, batch)


def also_dropped(model, batch):
    sw.weighted_loss(total_and_weight(model, batch)[0], 1000)
    loss = weighted(model, batch)
    sw.weighted_loss(total_and_weight(model, batch)[0], 2000)
    return loss


def recomputed(model, batch, reentrant=False):
    inputs = batch["x"].clone().requires_grad_()
    return checkpoint(lambda x: weighted(model, batch | {"x": x}), inputs, use_reentrant=reentrant)


def recomputed_reentrant(model, batch):
    return recomputed(model, batch, reentrant=True)


def also_probed_by_autograd_grad(model, batch):
    inputs = batch["x"].clone().requires_grad_()
    torch.autograd.grad(weighted(model, batch | {"x": inputs}), inputs)
    loss = weighted(model, batch)
    torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    return loss


def in_two_halves(model, batch):
    weighted(model, {key: tensor[:1] for key, tensor in batch.items()}).backward()
    return weighted(model, {key: tensor[1:] for key, tensor in batch.items()})


def with_a_python_weight(model, batch):
    total, weight = total_and_weight(model, batch)
    return sw.weighted_loss(total, (int if weight % 2 else Fraction)(int(weight)))


@pytest.mark.parametrize(
    "loss",
    [
        also_under_no_grad,
        also_dropped,
        recomputed,
        recomputed_reentrant,
        also_probed_by_autograd_grad,
        in_two_halves,
        with_a_python_weight,
    ],
)
def test_a_call_counts_once_when_a_backward_pass_goes_through_it(host, loss):
    # Lightning zeroes gradients after a window's first training_step, and so drops half of it.
    window = 1 if (host, loss) == ("lightning", in_two_halves) else 2
    job = Job(make_batches(SIZES), loss=loss, window=window)
    kept = [{key: t[1:] for key, t in b.items()} for b in job.loader] if window == 1 else None
    reference = big_batch_run(job, kept)
    assert_matches(run(host, job), reference)


@pytest.mark.parametrize("host", [host for host in HOSTS if host not in AUTOMATIC_HOSTS])
def test_a_leftover_division_is_an_error_by_the_first_report(host):
    job = Job(make_batches([3] * 40), loss=lambda m, b: weighted(m, b) / 4, window=2)
    with pytest.raises(
        RuntimeError, match=r"multiplied by 0\.25 .* in step 1.*Remove any division"
    ):
        run(host, job)
    assert job.rows == []


def test_two_results_in_one_backward_pass_are_an_error(host):
    job = Job(make_batches(SIZES), loss=lambda m, b: weighted(m, b) + weighted(m, b))
    with pytest.raises(RuntimeError, match=r"Two results of weighted_loss.*Make it one call"):
        run(host, job)


def test_plain_and_weighted_losses_in_one_step_are_an_error(host):
    def loss(model, batch):
        return (weighted if len(batch["x"]) == 2 else plain_mean)(model, batch)

    with pytest.raises(RuntimeError, match="Step 1 mixes"):
        run(host, Job(make_batches(SIZES), loss=loss, window=2))


def test_accumulating_without_microbatch_loss_warns_once(host):
    with pytest.warns(UserWarning, match="no MicrobatchLoss") as caught:
        run(host, Job(make_batches(SIZES), [sw.GradientStats()], window=2))
    assert sum("MicrobatchLoss" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error:.*MicrobatchLoss")
def test_single_microbatch_steps_need_no_microbatch_loss(host):
    job = Job(make_batches(SIZES), [sw.GradientStats()])
    rows, _ = big_batch_run(job)
    assert run(host, job).column("grad/l2") == pytest.approx([row["grad/l2"] for row in rows])


def test_a_negative_weight_in_a_tensor_is_an_error_after_the_earlier_rows(host):
    def loss(model, batch):
        total, weight = total_and_weight(model, batch)
        return sw.weighted_loss(total, torch.where(weight == 5, -weight, weight))

    job = Job(make_batches(SIZES), loss=loss)
    with pytest.raises(
        ValueError, match="weight must be finite and 0 or more, but was -5 at step 3"
    ):
        run(host, job)
    assert job.column("step") == [1, 2]


def test_a_loss_that_is_no_scalar_is_an_error(host):
    job = Job(make_batches(SIZES), loss=lambda model, batch: model(batch["x"]))
    with pytest.raises((ValueError, RuntimeError), match="scalar"):
        run(host, job)


def test_lbfgs_is_refused_by_name_before_any_step(host):
    job = Job(make_batches(SIZES), optimizer=lambda model: torch.optim.LBFGS(model.parameters()))
    with pytest.raises(RuntimeError, match="does not support LBFGS"):
        run(host, job)
    assert all(parameter.grad is None for parameter in job.model.parameters())
