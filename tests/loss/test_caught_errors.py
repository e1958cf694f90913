"""After an error that the training catches, the step is that of the microbatches that follow."""

import itertools
from contextlib import nullcontext, suppress

import pytest
import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from stepwatch.integrations.lightning import LightningAdapter
from stepwatch.integrations.loop import LoopAdapter
from tests.support.hosts import QUIET_TRAINER, Automatic, Batches, adapter_options, run
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    joined,
    make_batches,
    make_model,
    plain_mean,
    sgd,
    weighted,
)
from tests.support.loops import watch
from tests.support.ranks import on_ranks

BATCHES = make_batches([4, 9, 2, 30, 5, 11])
UNUSABLE = "step {} raised OutOfMemoryError.*gradients are unusable. Call zero_grad"


def out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


def fail(model, batch, where, loss_of=weighted):
    """Run a microbatch that raises in the "forward" pass, or "early" or "late" in the backward."""

    def sabotage(module, inputs, output):
        if where == "forward":
            out_of_memory()
        output.register_hook(out_of_memory)

    layer = getattr(model, "module", model)[1 if where != "early" else 2]
    with layer.register_forward_hook(sabotage):
        loss_of(model, batch).backward()


def recorded_mean(model, batch):
    loss = plain_mean(model, batch)
    sw.record(loss=loss)
    return loss


class Rows(sw.Callback):
    def on_microbatch_end(self, state):
        state.log("rows", len(state.batch["x"]))
        state.log("loss", state.loss)


def everything():
    watched = [watch(source) for source in ("output", "output_grad", "grad")]
    return [sw.MicrobatchLoss(), sw.NonFiniteGuard(), Rows(), *watched]


def train(batches, callbacks, attempt):
    """The steps end with batches 1, 4 and 5. Return the rows and the weights."""
    model, sink = make_model(), sw.MemorySink()
    optimizer = sgd(model)
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for batch in loop.epoch(batches):
            attempt(model, batch)
            if batch is BATCHES[1] or batch is BATCHES[4] or batch is BATCHES[5]:
                sw.gradients_ready()
                optimizer.step()
                optimizer.zero_grad()
    return sink.rows, [parameter.tolist() for parameter in model.parameters()]


def unbroken(numbers, callbacks, loss_of=weighted):
    return train([BATCHES[n] for n in numbers], callbacks, lambda m, b: loss_of(m, b).backward())


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("loss_of", [weighted, recorded_mean])
@pytest.mark.parametrize(
    ("where", "retry"), [*itertools.product(["early", "late"], [False, True]), ("forward", False)]
)
def test_a_failure_in_the_second_microbatch_of_three(where, retry, loss_of, set_to_none):
    def attempt(model, batch):
        if batch is BATCHES[3]:
            with pytest.raises(torch.OutOfMemoryError):
                fail(model, batch, where, loss_of)
            model.zero_grad(set_to_none)
        if batch is not BATCHES[3] or retry:
            loss_of(model, batch).backward()

    expected = unbroken([0, 1, *[3] * retry, 4, 5], everything(), loss_of)
    assert train(BATCHES, everything(), attempt) == expected


def test_a_router_forgets_the_tokens_of_a_failed_pass():
    def routed(model, batch):
        sw.observe("router/scores", batch["x"][None].softmax(-1))
        return weighted(model, batch)

    def attempt(model, batch):
        if batch is not BATCHES[3]:
            return routed(model, batch).backward()
        with pytest.raises(torch.OutOfMemoryError):
            fail(model, batch, "late", routed)
        return model.zero_grad()

    rows, _ = train(BATCHES, [sw.MicrobatchLoss(), sw.RouterStats(2)], attempt)
    assert "router/balance_loss" in rows[1]
    assert rows == unbroken([0, 1, 4, 5], [sw.MicrobatchLoss(), sw.RouterStats(2)], routed)[0]


@pytest.mark.parametrize("set_to_none", [True, False, None], ids=["none", "zeros", "kept"])
def test_a_forward_pass_that_is_tried_again(set_to_none):
    def attempt(model, batch):
        if batch is BATCHES[3]:
            with pytest.raises(torch.OutOfMemoryError):
                fail(model, batch, "forward")
            if set_to_none is not None:
                model.zero_grad(set_to_none)
        weighted(model, batch).backward()

    expected = unbroken([0, 1, *[2] * (set_to_none is None), 3, 4, 5], None)
    assert train(BATCHES, None, attempt) == expected


@pytest.mark.parametrize("scaling", ["weight", "microbatch"])
def test_a_backward_pass_that_is_tried_again_on_the_same_graph(scaling):
    def attempt(model, batch):
        loss = weighted(model, batch)
        if batch is BATCHES[3]:
            with model[0].bias.register_hook(out_of_memory), pytest.raises(torch.OutOfMemoryError):
                loss.backward(retain_graph=True)
            model.zero_grad()
        loss.backward()

    expected = unbroken([0, 1, 3, 4, 5], [sw.MicrobatchLoss(scaling)])
    assert train(BATCHES, [sw.MicrobatchLoss(scaling)], attempt) == expected


def _recomputed(model, batch):
    def forward(x):
        return checkpoint(model[1:], model[0](x), use_reentrant=True)

    return recorded_mean(forward, batch)


@pytest.mark.parametrize("loss_of", [weighted, recorded_mean, _recomputed])
@pytest.mark.parametrize("failing", [2, 3, 4], ids=["first", "second", "last"])
def test_without_zero_grad_the_gradients_are_unusable(failing, loss_of):
    def attempt(model, batch):
        fails = batch is BATCHES[failing]
        hook = model[0].bias.register_hook(out_of_memory) if fails else nullcontext()
        with hook, suppress(torch.OutOfMemoryError):
            loss_of(model, batch).backward()

    with pytest.raises(RuntimeError, match=UNUSABLE.format(2)):
        train(BATCHES, None, attempt)


@pytest.mark.parametrize("where", ["forward", "late"])
def test_a_step_with_nothing_left_has_no_loss(where):
    def attempt(model, batch):
        if batch is not BATCHES[4]:
            return weighted(model, batch).backward()
        with pytest.raises(torch.OutOfMemoryError):
            fail(model, batch, where)
        return model.zero_grad(set_to_none=False)

    rows, weights = train(BATCHES, [sw.MicrobatchLoss()], attempt)
    expected_rows, expected_weights = unbroken([0, 1, 5], [sw.MicrobatchLoss()])
    assert [row.pop("step") for row in rows if "train/loss" in row] == [1, 3]
    assert rows[-1]["train/epoch_loss"] == expected_rows[-1]["train/epoch_loss"]
    assert weights == expected_weights


@pytest.mark.parametrize("zeroes", [True, False])
def test_a_step_function_that_catches_the_error(host, zeroes):
    def loss(model, batch):
        if len(batch["x"]) == 9:
            with pytest.raises(torch.OutOfMemoryError):
                fail(job.model, batch, "late")
            if zeroes:
                model.zero_grad()
        return weighted(model, batch)

    job = Job(BATCHES[:3], loss=loss, window=3)
    reference = big_batch_run(job, BATCHES[1:3])
    if zeroes:
        assert_matches(run(host, job), reference)
    else:
        with pytest.raises(RuntimeError, match=UNUSABLE.format(1)):
            run(host, job)


@pytest.mark.parametrize("loss_of", [weighted, plain_mean])
def test_the_hosts_own_backward_pass_fails(loss_of):
    class Catching(Automatic):
        def backward(self, loss):
            fails = self.trainer.fit_loop.epoch_loop.batch_idx == 1
            with self.net[0].bias.register_hook(out_of_memory if fails else torch.clone):
                try:
                    loss.backward()
                except torch.OutOfMemoryError:
                    self.zero_grad()

    job = Job(BATCHES[:3], loss=loss_of)
    expected = plain_mean(job.model, BATCHES[2]).item()
    adapter = LightningAdapter(**adapter_options(job))
    trainer = Trainer(callbacks=[adapter], max_epochs=1, accumulate_grad_batches=3, **QUIET_TRAINER)
    trainer.fit(Catching(job), Batches(job.loader))
    assert job.column("train/weight") == [2 if loss_of is weighted else 1]
    assert job.column("train/loss") == job.column("train/epoch_loss") == [pytest.approx(expected)]


def _one_rank_fails(rank):
    for where, set_to_none in itertools.product(["forward", "late"], [True, False]):
        job = Job([joined([*BATCHES[:3], BATCHES[5]])])
        reference, model, sink = big_batch_run(job), job.model, sw.MemorySink()
        model, optimizer, job.rows = DistributedDataParallel(model), sgd(model), sink.rows
        with LoopAdapter(model=model, optimizer=optimizer, sinks=[sink]) as loop:
            for i, batch in enumerate(loop.epoch(BATCHES[3 * rank :][:3])):
                with model.no_sync() if i < 2 else nullcontext():
                    if (rank, i) == (1, 1):
                        with pytest.raises(torch.OutOfMemoryError):
                            fail(model, batch, where)
                        optimizer.zero_grad(set_to_none)
                        continue
                    weighted(model, batch).backward()
                if i == 2:
                    optimizer.step()
        assert_matches(job, reference)
        assert job.column("train/epoch_loss") == pytest.approx(job.column("train/loss"))


def test_one_rank_of_two_loses_its_microbatches():
    on_ranks(2, _one_rank_fails)


def test_a_backward_pass_from_a_constant_never_began():
    def attempt(model, batch):
        weighted(model, batch).backward()
        with pytest.raises(RuntimeError, match="does not require grad"):
            torch.zeros(()).backward()

    assert train(BATCHES, everything(), attempt) == unbroken(range(6), everything())
