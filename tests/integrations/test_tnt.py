from collections.abc import Iterator

import pytest
import torch
from torchtnt.framework import PredictUnit, TrainUnit, evaluate, fit, predict, train
from torchtnt.framework.callback import Callback
from torchtnt.framework.callbacks import DistributedCheckpointSaver as Saver
from torchtnt.utils.loggers import InMemoryLogger

import stepwatch as sw
from stepwatch.integrations.tnt import TNTAdapter
from tests.conformance.test_hooks import RowCount
from tests.conformance.test_resume import StepCount
from tests.support.hosts import Auto
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    joined,
    make_batches,
    plain_mean,
    sgd,
    weighted,
)

SIZES = [2, 30, 5, 11, 7]


def adapter_for(job):
    sink = sw.MemorySink()
    job.rows = sink.rows
    return TNTAdapter(job.callbacks, sinks=[sink])


def steps_of(job):
    return [row["step"] for row in job.rows if "train/loss" in row]


@pytest.fixture
def job():
    return Job(make_batches(SIZES), window=2)


@pytest.mark.parametrize("on_unit", [True, False])
def test_rows_reach_tnts_loggers(job, on_unit):
    rows, _ = big_batch_run(job)
    unit, logger = Auto(job), InMemoryLogger()
    if on_unit:
        unit.logger = logger
    train(
        unit, job.loader, max_epochs=1, callbacks=[TNTAdapter(sinks=None if on_unit else [logger])]
    )
    logged = {step: values["grad/l2"] for step, values in logger.log_buffer.items()}
    assert logged == pytest.approx({step: row["grad/l2"] for step, row in enumerate(rows, 1)})


def test_evaluate_goes_on_from_the_training(job):
    unit, callbacks = Auto(job), [adapter_for(job)]
    train(unit, job.loader, max_epochs=1, callbacks=callbacks)
    evaluate(unit, job.loader, callbacks=callbacks)
    expected = plain_mean(job.model, joined(job.loader)).item()
    assert job.rows[-1] == {"step": 3, "eval/loss": pytest.approx(expected)}


class Predictor(PredictUnit):
    def predict_step(self, state, data):
        return data["x"]


def test_predict(job):
    job.callbacks = [RowCount(), sw.MicrobatchLoss(), sw.EmptyDataloaderGuard()]
    predict(Predictor(), job.loader, callbacks=[adapter_for(job)])
    assert job.rows == [{"step": 0, "predict/rows": 55, "predict/rows_per_batch": 11}]
    with pytest.raises(sw.EmptyDataloaderError, match="the predict loader"):
        predict(Predictor(), [], callbacks=[adapter_for(job)])


def test_a_window_that_stays_open_into_the_next_epoch(job):
    a, b, c, d, _ = job.loader  # The unit has prefetched d when the first epoch is cut short.
    reference = big_batch_run(Job([joined([a, b]), joined([c, d, a])]))
    train(Auto(job), job.loader, max_epochs=2, max_steps_per_epoch=3, callbacks=[adapter_for(job)])
    assert_matches(job, reference)


def test_stopping_before_an_evaluation_is_no_empty_loader(job):
    class Stop(Callback):
        def on_train_step_end(self, state, unit):
            if unit.train_progress.num_steps_completed == 2:
                state.stop()

    fit(Auto(job), job.loader, job.loader, max_epochs=3, callbacks=[adapter_for(job), Stop()])
    assert (steps_of(job), job.column("eval/loss")) == ([1], [])


class TakesTheIterator(TrainUnit):
    def __init__(self, job):
        super().__init__()
        self.module, self.optimizer = job.model, sgd(job.model)

    def train_step(self, state, data: Iterator[dict]):
        weighted(self.module, next(data)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:EmptyDataloaderGuard")
def test_a_step_that_takes_the_iterator(job):
    job.window, job.epochs = 1, 2
    reference = big_batch_run(job)
    train(TakesTheIterator(job), job.loader, max_epochs=2, callbacks=[adapter_for(job)])
    assert_matches(job, reference)
    with pytest.raises(sw.EmptyDataloaderError):
        train(TakesTheIterator(job), [], max_steps=2, callbacks=[adapter_for(job)])


def test_a_hand_written_steps_returned_loss_is_logged(job):
    class Returns(TakesTheIterator):
        def train_step(self, state, data):
            loss = plain_mean(self.module, data)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss

    job.window = 1
    rows, _ = big_batch_run(job)
    train(Returns(job), job.loader, max_epochs=1, callbacks=[adapter_for(job)])
    assert job.column("train/loss") == pytest.approx([row["train/loss"] for row in rows])


@pytest.mark.filterwarnings("error:The unit has trained")
@pytest.mark.parametrize("evaluates_first", [False, True])
def test_state_goes_through_the_saver(job, tmp_path, evaluates_first):
    job.callbacks = [sw.MicrobatchLoss(), StepCount()]
    callbacks = [adapter_for(job), Saver(str(tmp_path), save_every_n_epochs=1)]
    train(Auto(job), job.loader, max_epochs=1, callbacks=callbacks)
    job.callbacks = [sw.MicrobatchLoss(), StepCount()]
    unit, adapter = Auto(job), adapter_for(job)
    assert adapter.restore(Saver.restore_from_latest, str(tmp_path), unit)
    if evaluates_first:
        evaluate(unit, job.loader, callbacks=[adapter])
    train(unit, job.loader, max_epochs=2, callbacks=[adapter])
    assert steps_of(job) == job.column("counted") == [4, 5, 6]


@pytest.mark.parametrize("through_adapter", [True, False])
def test_a_checkpoint_from_before_the_adapter_loads(job, tmp_path, through_adapter):
    train(Auto(job), job.loader, max_epochs=1, callbacks=[Saver(str(tmp_path))])
    trained, job.model = job.model, Job([]).model
    unit, adapter = Auto(job), adapter_for(job)
    if through_adapter:
        adapter.restore(Saver.restore_from_latest, str(tmp_path), unit)
    else:
        Saver.restore_from_latest(str(tmp_path), unit)
    torch.testing.assert_close(job.model.state_dict(), trained.state_dict())
    with pytest.warns(UserWarning, match="goes on from about step 3"):
        train(unit, job.loader, max_epochs=2, callbacks=[adapter])
    assert steps_of(job) == [4, 5, 6]


def test_an_interrupt_ends_the_run_and_unwraps_the_unit(job):
    def loss(model, batch):
        if len(batch["x"]) == 7:
            raise KeyboardInterrupt
        return weighted(model, batch)

    job.loss = loss
    unit = Auto(job)
    with pytest.raises(KeyboardInterrupt):
        train(unit, job.loader, max_epochs=1, callbacks=[adapter_for(job)])
    assert steps_of(job) == [1, 2]
    assert not {"train_step", "compute_loss", "_update_weights"} & vars(unit).keys()


def test_callbacks_in_the_wrong_place(job):
    with pytest.raises(TypeError, match=r"TNTAdapter\(\[GradientStats\(\)\]\)"):
        train(Auto(job), job.loader, max_epochs=1, callbacks=[sw.GradientStats()])
    with pytest.raises(TypeError, match=r"which is no stepwatch\.Callback"):
        TNTAdapter([Callback()])
