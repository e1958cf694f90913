"""What the built-in callbacks use, in a user's callback, under every host."""

import copy

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.metrics import GradientStatistics
from tests.support.hosts import run
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    joined,
    make_batches,
    plain_mean,
)
from tests.support.own_callbacks import Mine, Skips
from tests.support.ranks import on_ranks

SIZES = [2, 7, 3, 0, 5, 1]


def assert_mine_matches(job, reference):
    for name in GradientStatistics().compute():
        expected = [row[f"grad/{name}"] for row in reference]
        assert job.column(f"mine/{name}") == pytest.approx(expected, rel=1e-9, abs=1e-15)


def test_an_accumulator_of_state_gradients_gives_the_joined_batchs_statistics(host):
    job = Job(make_batches(SIZES), [sw.MicrobatchLoss(), Mine()], window=2, clip=0.1)
    reference, _ = big_batch_run(job)
    assert_mine_matches(run(host, job), reference)


def _mine_on_a_rank(rank, host):
    return run(host, Job(make_batches(SIZES)[rank::2], [sw.MicrobatchLoss(), Mine()]))


def test_it_counts_replicas_once(host):
    reference, _ = big_batch_run(Job(make_batches(SIZES), window=2))
    assert_mine_matches(on_ranks(2, _mine_on_a_rank, host)[0], reference)


def test_the_default_callbacks_give_the_joined_batchs_rows_and_weights(host):
    job = Job(make_batches([*SIZES, 4]), window=3, epochs=2, clip=0.5)
    reference = big_batch_run(job)
    assert_matches(run(host, job), reference)


class Watches(sw.Callback):
    def __init__(self, source, **schedule):
        super().__init__(**schedule)
        self.source, self.seen = source, []

    def on_run_start(self, state):
        def keep(name, tensor):
            self.seen.append((state.step, tensor.clone()))
            state.log("negative", tensor < 0)

        state.watch(self.source, keep, match=nn.Tanh)


@pytest.mark.parametrize("source", ["output", "output_grad"])
def test_a_watcher_gets_the_joined_batchs_tensors_in_the_steps_that_are_due(host, source):
    batches, watcher = make_batches([2, 7, 3, 5]), Watches(source, at=1)
    job = Job(batches, [sw.MicrobatchLoss(), watcher], window=2, eval_loader=make_batches([4]))
    model, batch = copy.deepcopy(job.model), joined(batches[:2])
    hidden = model[:2](batch["x"])
    loss = (model[2](hidden).squeeze(-1) - batch["y"]).square().mean()
    expected = hidden.detach() if source == "output" else torch.autograd.grad(loss, hidden)[0]

    run(host, job)
    assert [step for step, _ in watcher.seen] == [1, 1]
    torch.testing.assert_close(torch.cat([tensor for _, tensor in watcher.seen]), expected)
    assert job.column("negative") == pytest.approx([(expected < 0).double().mean().item()])


def _skipping_on_a_rank(rank, host):
    callbacks = [sw.MicrobatchLoss(), Skips(step=2, rank=1)]
    return run(host, Job(make_batches([2, 7, 3, 4, 5, 1])[rank::2], callbacks))


def test_a_step_that_one_rank_skips_is_dropped_on_all(host):
    batches = make_batches([2, 7, 3, 4, 5, 1])
    _, expected = big_batch_run(Job(batches[:2] + batches[4:], window=2))
    for job in on_ranks(2, _skipping_on_a_rank, host):
        torch.testing.assert_close(job.model.state_dict(), expected.state_dict())


class Notes(sw.Callback):
    def __init__(self):
        super().__init__()
        self.calls = []

    def on_run_start(self, state):
        self.calls.append("run_start")

    def on_train_start(self, state):
        self.calls.append("train_start")

    def on_microbatch_start(self, state):
        self.calls.append((state.phase, len(state.batch["x"])))
        state.log("rows", len(state.batch["x"]))

    def on_checkpoint(self, state):
        self.calls.append(("checkpoint", state.step))

    def on_train_end(self, state):
        self.calls.append("train_end")

    def on_run_end(self, state):
        self.calls.append("run_end")
        state.log("ended", 1)

    def on_before_report(self, state, rows):
        for row in rows:
            if "rows" in row:
                row["twice"] = 2 * row["rows"]


def test_the_hooks_around_a_run_a_microbatch_a_checkpoint_and_a_report(host, tmp_path):
    notes = Notes()
    job = Job(make_batches([2, 4, 3]), [notes], loss=plain_mean, save=(tmp_path, 2))
    run(host, job)
    assert notes.calls[:6] == [
        "run_start",
        "train_start",
        ("train", 2),
        ("train", 4),
        ("checkpoint", 2),
        ("train", 3),
    ]
    assert notes.calls[-2:] == ["train_end", "run_end"]
    assert job.column("twice") == [4, 8, 6]
    assert job.rows[-1] == {"step": 3, "ended": 1}
