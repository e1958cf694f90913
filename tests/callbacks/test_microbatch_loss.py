"""The loss and the gradient are those of the joined batch, under every host."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.hosts import AUTOMATIC_HOSTS, run
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    joined,
    make_batches,
    make_model,
    plain_mean,
    total_and_weight,
    weighted,
)
from tests.support.loops import warned
from tests.support.ranks import on_ranks

UNEVEN = [2, 30, 5, 11, 7, 1, 19, 3, 4, 9]


def frozen(model):
    return torch.optim.SGD(model.parameters(), lr=0.0)


def with_losses(*microbatches):
    """Return a model that gives 0, and batches whose rows have these losses under it."""
    model = nn.Linear(4, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    batches = make_batches([len(losses) for losses in microbatches])
    for batch, losses in zip(batches, microbatches, strict=True):
        batch["y"] = torch.tensor(losses, dtype=torch.float64).sqrt()
    return model, batches


def split(batch, sizes):
    columns = {key: tensor.split(sizes) for key, tensor in batch.items()}
    return [{key: parts[i] for key, parts in columns.items()} for i in range(len(columns["x"]))]


@pytest.mark.parametrize("clip", [None, 0.05])
def test_uneven_microbatches_with_a_short_last_window(host, clip):
    job = Job(make_batches(UNEVEN), window=4, epochs=2, clip=clip)
    reference = big_batch_run(job)
    assert_matches(run(host, job), reference)


def test_one_token_at_loss_five_and_three_at_loss_one(host):
    model, batches = with_losses([5], [1, 1, 1])
    job = Job(batches, model=model, window=2)
    reference = big_batch_run(job)
    assert_matches(run(host, job), reference)
    assert job.column("train/loss") == [pytest.approx(2)]


@pytest.mark.parametrize("rows", [8, 4, 1])
def test_eight_rows_give_one_result_however_they_are_split(host, rows):
    (batch,) = make_batches([8])
    reference = big_batch_run(Job([batch]))
    assert_matches(run(host, Job(split(batch, rows), window=8 // rows)), reference)


def test_no_split_of_a_batch_changes_the_result(host):
    @settings(max_examples=8)
    @given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.randoms(use_true_random=False))
    def check(sizes, random):
        (batch,) = make_batches([sum(sizes)])
        batch["mask"] = torch.tensor([random.random() < 0.7 for _ in batch["y"]])
        reference = big_batch_run(Job([batch], epochs=2, clip=0.1))
        job = Job(split(batch, sizes), window=len(sizes), epochs=2, clip=0.1)
        assert_matches(run(host, job), reference)

    check()


def test_a_short_window_of_equal_batches_gives_equal_values(host):
    job = run(host, Job(make_batches([3]) * 5, window=2, optimizer=frozen))
    for key in ("train/loss", "grad/l2"):
        assert job.column(key) == pytest.approx(job.column(key)[:1] * 3, rel=1e-12)


def test_a_plain_mean_is_logged_undivided_and_keeps_the_hosts_gradient(host):
    model, batches = with_losses([6, 6], [6], [6, 6, 6])
    means = sum(plain_mean(model, batch) for batch in batches) / 3
    (gradient,) = torch.autograd.grad(means, model.weight)
    job = run(host, Job(batches, model=model, loss=plain_mean, window=3))
    assert job.column("train/loss") == [pytest.approx(6)]
    assert job.column("grad/l2") == [pytest.approx(gradient.norm().item())]


def test_masked_microbatches_and_an_empty_window(host):
    job = Job(make_batches([0, 5, 0, 0, 3, 0]), window=2)
    reference = big_batch_run(job)
    assert_matches(run(host, job), reference)
    assert job.column("train/weight") == [5, 0, 3]
    assert len(job.column("train/loss")) == 2


def test_the_epoch_loss_weighs_every_row_alike(host):
    job = run(host, Job(make_batches(UNEVEN), window=4, epochs=2, optimizer=frozen))
    expected = plain_mean(make_model(), joined(job.loader)).item()
    assert job.column("train/epoch_loss") == pytest.approx([expected] * 2, rel=1e-12)


@pytest.mark.parametrize("loss", [weighted, plain_mean])
@pytest.mark.parametrize("rows", [1, 4, 13])
def test_the_evaluation_loss_does_not_depend_on_the_batch_size(host, rows, loss):
    (held_out,) = make_batches([13], seed=5)
    job = run(host, Job(make_batches([3, 4]), loss=loss, eval_loader=split(held_out, rows)))
    assert job.column("eval/loss") == [pytest.approx(plain_mean(job.model, held_out).item())]


@pytest.mark.parametrize(
    ("wrap", "sizes", "expected", "warnings"),
    [
        (lambda x: x, [3, 1], 2, 0),
        (lambda x: ({"x": x, "epoch": torch.tensor(1)}, ["name"], x[:, 0]), [3, 1, 0], 2, 0),
        (lambda x: (x, torch.ones(7)), [3, 1], 3, 1),
        (lambda x: x.tolist(), [3, 1], 3, 1),
        (lambda x: x.tolist(), [3], 1, 0),
    ],
    ids=["tensor", "nested", "ambiguous", "no tensor", "one batch"],
)
def test_a_plain_mean_weighs_its_batchs_size_or_warns_once(wrap, sizes, expected, warnings):
    batches = [torch.full((size, 2), 5.0 if size == 1 else 1.0) for size in sizes]
    sink = sw.MemorySink()

    def evaluate():
        with LoopAdapter(model=make_model(), sinks=[sink]) as loop:
            for _ in range(2):
                for i, _ in enumerate(loop.epoch(list(map(wrap, batches)), "eval")):
                    sw.record(loss=batches[i].mean())

    _, said = warned(evaluate)
    assert [row["eval/loss"] for row in sink.rows] == [expected] * 2
    assert ["cannot tell a batch's size" in message for message in said] == [True] * warnings


def test_microbatch_scaling_averages_the_means_that_really_ran(host):
    callbacks = [sw.MicrobatchLoss(scaling="microbatch"), sw.GradientStats()]
    job = run(host, Job(make_batches([2, 9, 4, 7, 1]), callbacks, window=3, optimizer=frozen))
    model = make_model()
    for row, window in zip(job.rows, (job.loader[:3], job.loader[3:]), strict=False):
        loss = sum(plain_mean(model, batch) for batch in window) / len(window)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        assert row["train/loss"] == pytest.approx(loss.item(), rel=1e-12)
        assert row["grad/l2"] == pytest.approx(nn.utils.get_total_norm(gradients).item(), rel=1e-12)
    assert job.column("train/weight") == [15, 8]


def _auxiliary(model):
    return 0.01 * sum(parameter.square().sum() for parameter in model.parameters())


def _added_outside(model, batch):
    return sw.weighted_loss(*total_and_weight(model, batch)) + _auxiliary(model)


def _added_in_place(model, batch):
    loss = sw.weighted_loss(*total_and_weight(model, batch))
    loss += _auxiliary(model)
    return loss


def _added_inside(model, batch):
    total, weight = total_and_weight(model, batch)
    return sw.weighted_loss(total + _auxiliary(model) * weight, weight)


def _check_auxiliary_term(host, loss):
    job = Job(make_batches(UNEVEN), loss=loss, window=4)
    reference = big_batch_run(job, objective=lambda m, b: plain_mean(m, b) + _auxiliary(m))
    assert_matches(run(host, job), reference)


@pytest.mark.parametrize("host", AUTOMATIC_HOSTS)
@pytest.mark.parametrize("loss", [_added_outside, _added_in_place])
def test_a_host_weighs_a_term_that_is_added_to_the_result(host, loss):
    _check_auxiliary_term(host, loss)


@pytest.mark.parametrize("host", AUTOMATIC_HOSTS)
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_term_that_is_added_in_place_counts_in_evaluation(host, shape):
    def loss(model, batch):
        return _added_in_place(model, batch).view(shape)

    batches = make_batches(UNEVEN)
    job = run(host, Job(batches, loss=loss, eval_loader=batches))
    expected = plain_mean(job.model, joined(batches)) + _auxiliary(job.model)
    assert job.column("eval/loss") == pytest.approx([expected.item()], rel=1e-9)


def test_a_term_inside_the_total(host):
    _check_auxiliary_term(host, _added_inside)


def _in_float32(model, batch):
    errors = (model(batch["x"]).squeeze(-1).float() - batch["y"]).square()
    return sw.weighted_loss((errors * batch["mask"]).sum(), batch["mask"].sum())


def _half_precision_job(sizes, **options):
    batches = make_batches(sizes, torch.float32)
    return Job(batches, model=make_model().float(), loss=_in_float32, window=4, **options)


class ZeroFractions(sw.Callback):
    def on_train_start(self, state):
        self.seen = []

    def on_gradients_ready(self, state):
        flat = torch.cat([parameter.grad.flatten() for parameter in state.model.parameters()])
        self.seen.append((flat == 0).double().mean().item())


def test_bf16_autocast(host):
    job = _half_precision_job(UNEVEN, autocast=torch.bfloat16, clip=0.5)
    rows, model = big_batch_run(job)
    zeros = ZeroFractions()
    job.callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), zeros]
    run(host, job)
    # Rounding makes zeros that float64 lacks, so they are counted in the gradients themselves.
    rows = [row | {"grad/zero_fraction": z} for row, z in zip(rows, zeros.seen, strict=True)]
    assert_matches(job, (rows, model), rel=3e-2)  # bf16 has 8 bits.


def _adam(model, fused):
    return torch.optim.Adam(model.parameters(), lr=1e-3, fused=fused)


@pytest.mark.parametrize(("fused", "clip"), [(False, None), (False, 0.5), (True, None)])
@pytest.mark.parametrize("sizes", [UNEVEN, [0, 3000, 5000, 2000]], ids=["few", "thousands"])
def test_fp16_with_a_scaler(host, fused, clip, sizes):
    optimizer = partial(_adam, fused=fused)
    job = _half_precision_job(sizes, scale=256.0, clip=clip, optimizer=optimizer)
    reference = big_batch_run(job)
    assert_matches(run(host, job), reference, rel=5e-3)  # fp16 has 11 bits.


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_still_counts(host, fused):
    job = _half_precision_job([3] * 12, scale=2.0**40, optimizer=partial(_adam, fused=fused))
    run(host, job)
    assert [row["step"] for row in job.rows if row.get("grad/nonfinite")] == [1, 2, 3]
    torch.testing.assert_close(job.model.state_dict(), make_model().float().state_dict())


def _cases_on_two_ranks(rank, host):
    model, batches = with_losses([5], [1, 1, 1])
    reference = big_batch_run(Job(batches, model=model, window=2))
    assert_matches(run(host, Job([batches[rank]], model=model)), reference)

    # Uneven rows; then rank 1 all masked, and then both.
    for sizes in (UNEVEN, [4, 0, 6, 0, 0, 0, 0, 0, 2, 3]):
        batches, held_out = make_batches(sizes), make_batches([5, 2, 7, 1], seed=5)
        reference = big_batch_run(Job(batches, window=4, epochs=2, clip=0.05))
        job = Job(batches[rank::2], window=2, epochs=2, clip=0.05, eval_loader=held_out[rank::2])
        assert_matches(run(host, job), reference)
        expected = plain_mean(job.model, joined(held_out)).item()
        assert job.column("eval/loss")[-1] == pytest.approx(expected)

    plain = run(host, Job(batches[:1], loss=plain_mean, eval_loader=held_out[rank::2]))
    expected = plain_mean(plain.model, joined(held_out)).item()
    assert plain.column("eval/loss") == [pytest.approx(expected)]

    half = _half_precision_job([2, 3000, 40, 2000], scale=256.0)
    reference = big_batch_run(half)
    half.loader, half.window = half.loader[rank::2], 2
    assert_matches(run(host, half), reference, rel=5e-3)
    return job.rows


def test_two_ranks_give_the_joined_batchs_result(host):
    first, second = on_ranks(2, _cases_on_two_ranks, host)
    assert first == second


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("collate", [lambda rows: torch.stack(rows, 1), list], ids=["T,B", "list"])
def test_a_data_loader_tells_the_size_of_a_batch_in_any_layout(collate):
    rows, sink = list(torch.arange(30.0).view(10, 3)), sw.MemorySink()
    loader = torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=collate)
    with LoopAdapter(model=torch.nn.Linear(1, 1), sinks=[sink]) as loop:
        for batch in loop.epoch(loader, phase="eval"):
            sw.record(loss=torch.stack(list(batch)).mean())
    assert sink.rows == [{"step": 0, "eval/loss": 14.5}]
