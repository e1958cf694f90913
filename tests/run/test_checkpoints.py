"""Checkpoints: of earlier releases, on other numbers of ranks, and from awkward moments."""

import signal
import warnings
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torchtnt.framework import evaluate
from torchtnt.framework.callbacks import Lambda
from transformers import TrainerCallback

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.integrations.tnt import TNTAdapter
from stepwatch.integrations.transformers import TransformersAdapter
from stepwatch.run import lifecycle
from tests.conformance.test_hooks import RowCount
from tests.conformance.test_resume import StepCount
from tests.support import hosts
from tests.support.hugging_face import JobTrainer, quiet_arguments
from tests.support.jobs import Job, joined, make_batches, make_model, plain_mean, weighted
from tests.support.ranks import on_ranks

BATCHES = make_batches([2, 30, 5, 11])


def train(batches, state=None):
    """Return the rows, and the state after the last batch. The weights never change."""
    model, sink = make_model(), sw.MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    callbacks = [sw.MicrobatchLoss(), sw.EmptyDataloaderGuard(), RowCount(), StepCount()]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        if state is not None:
            loop.load_state_dict(state)
        for batch in loop.epoch(iter(batches)):
            weighted(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            state = loop.state_dict()
    return sink.rows, state


def assert_whole_epoch(row):
    assert row["train/rows"] == 48
    assert row["train/epoch_loss"] == pytest.approx(
        plain_mean(make_model(), joined(BATCHES)).item()
    )


def test_format_1():
    path = Path(__file__).parents[1] / "fixtures" / "state-format-1.pt"
    rows, _ = train(BATCHES[2:], torch.load(path, weights_only=True))
    assert [(row["step"], row["counted"]) for row in rows[:2]] == [(3, 3), (4, 4)]
    assert_whole_epoch(rows[-1])


def _train_share(rank, batches, state=None):
    return train(batches[rank::2], state)


def test_resuming_on_fewer_ranks_loses_nothing():
    (_, state), _ = on_ranks(2, _train_share, BATCHES[:2])
    assert_whole_epoch(train(BATCHES[2:], state)[0][-1])


def test_resuming_on_more_ranks_counts_nothing_twice():
    _, state = train(BATCHES[:2])
    for rows, _ in on_ranks(2, _train_share, BATCHES[2:], state):
        assert_whole_epoch(rows[-1])


class _SavesBeforeTheOptimizer(TrainerCallback):
    """As the Trainer's own checkpoint on SIGTERM may."""

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 1:
            self.trainer._save_checkpoint(self.trainer.model, None)


@pytest.mark.filterwarnings("error:This state was taken")
def test_hugging_face_repeats_the_step_that_its_checkpoint_was_taken_in(tmp_path):
    def rows(resume):
        job = Job(BATCHES * 2, [sw.MicrobatchLoss(), RowCount()], window=2)
        saver = _SavesBeforeTheOptimizer()
        arguments = quiet_arguments(tmp_path, gradient_accumulation_steps=2, num_train_epochs=1)
        saver.trainer = JobTrainer(
            job, hosts.loss_and_outputs, arguments, [] if resume else [saver]
        )
        TransformersAdapter(job.callbacks, **hosts.adapter_options(job)).attach(saver.trainer)
        saver.trainer.train(resume_from_checkpoint=resume)
        return job.rows

    unbroken = rows(resume=False)
    assert [row["step"] for row in unbroken] == [1, 2, 3, 4, 4]
    assert rows(resume=True) == unbroken[1:]


class _Restorable:
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        return iter(BATCHES[self.start :])

    def load_state_dict(self, state):
        self.start = state["start"]


def _evaluate_under_tnt(loader, state=None):
    """Return the row, and the state after the second batch."""
    job, states = Job([], [sw.MicrobatchLoss(), sw.EmptyDataloaderGuard(), RowCount()]), []
    adapter, unit = TNTAdapter(job.callbacks, **hosts.adapter_options(job)), hosts.HandWritten(job)
    if state is not None:
        adapter.load_state_dict(state)
        unit.eval_progress.increment_step()
    saver = Lambda(on_eval_step_end=lambda *_: states.append(adapter.state_dict()))
    evaluate(unit, loader, callbacks=[adapter, saver])
    return job.rows[-1], states[1]


@pytest.mark.parametrize("loader", [_Restorable(2), BATCHES], ids=["goes-on", "begins-anew"])
def test_an_evaluation_counts_each_batch_once_after_a_resume(loader):
    unbroken, state = _evaluate_under_tnt(BATCHES)
    assert unbroken["eval/loss"] == pytest.approx(plain_mean(make_model(), joined(BATCHES)).item())
    assert _evaluate_under_tnt(loader, state)[0] == pytest.approx(unbroken)


def test_an_evaluation_whose_loader_was_not_restored_warns():
    _, state = _evaluate_under_tnt(BATCHES)
    with pytest.warns(UserWarning, match="cover 6 batches where its loader has 4"):
        _evaluate_under_tnt(_Restorable(0), state)


def _save_on_a_signal(rank, places):
    """Rank 0 may get it while rank 1 waits for that rank's gradients."""
    lifecycle.PATIENCE = 60 if len(set(places)) == 1 else 0.05
    model, saved = DistributedDataParallel(make_model()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loop = LoopAdapter([sw.MicrobatchLoss()], model=model, optimizer=optimizer, sinks=[])
    signal.signal(signal.SIGUSR1, lambda *_: saved.append(loop.state_dict()))
    with loop, warnings.catch_warnings(record=True) as caught:
        for step, batch in enumerate(loop.epoch(BATCHES), 1):
            loss = weighted(model, batch)
            if step == places[rank]:
                signal.raise_signal(signal.SIGUSR1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    (state,) = saved
    return state["step"], len(state["ranks"]), any("The signal" in str(w.message) for w in caught)


def test_a_signal_handler_gets_all_ranks_state_or_a_warning_and_never_hangs():
    assert on_ranks(2, _save_on_a_signal, (2, 2)) == [(1, 2, False)] * 2
    assert on_ranks(2, _save_on_a_signal, (2, 3)) == [(1, 1, True), (2, 1, True)]


class _StopsAsAnEpochBegins(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2


def test_a_step_that_hugging_face_gives_up_leaves_the_last_epochs_values(tmp_path):
    job = Job(BATCHES, [sw.MicrobatchLoss(), RowCount()])
    arguments = quiet_arguments(tmp_path, gradient_accumulation_steps=2, num_train_epochs=2)
    trainer = JobTrainer(job, hosts.loss_and_outputs, arguments, [_StopsAsAnEpochBegins()])
    TransformersAdapter(job.callbacks, **hosts.adapter_options(job)).attach(trainer)
    trainer.train()
    assert (len(job.column("train/epoch_loss")), job.column("train/rows")) == (1, [48])
