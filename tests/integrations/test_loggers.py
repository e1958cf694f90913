"""Rows in the hosts' own loggers, beside the user's values."""

import csv
import json
import pickle
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import lightning.pytorch as pl
import pytest
import transformers as tf
from torchtnt.framework import evaluate, fit, train
from torchtnt.utils import loggers as tnt

import stepwatch as sw
from stepwatch.integrations.lightning import LightningAdapter
from stepwatch.integrations.tensorboard import TensorBoardSink
from stepwatch.integrations.tnt import TNTAdapter
from stepwatch.integrations.transformers import TransformersAdapter
from tests.integrations.test_transformers import EACH_STEP, small, steps_with
from tests.integrations.trackers.stores import read_scalars
from tests.support.hosts import QUIET_TRAINER, Auto, Automatic, Batches
from tests.support.jobs import Job, make_batches
from tests.support.stock_models import column

STEPS = list(range(1, 13))


@pytest.fixture
def job():
    return Job(Batches(make_batches([2] * len(STEPS))))


@contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    (message,) = [str(each.message) for each in seen if "stepwatch's" in str(each.message)]
    assert text in message


def lightning_trainer(logger, adapter=None, *others, **options):
    options = QUIET_TRAINER | {"logger": logger, "max_epochs": 1} | options
    return pl.Trainer(callbacks=[adapter or LightningAdapter(), *others], **options)


def read_csv(path):
    with Path(path).open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


class Recorder(pl.loggers.Logger):
    """A logger for Lightning and for TorchTNT."""

    name = version = "recorder"

    def __init__(self, before=lambda values, step: None):
        super().__init__()
        self.rows, self.before = [], before

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.before(metrics, step)
        self.rows.append({**metrics, "step": step})

    def log_dict(self, payload, step):
        Recorder.log_metrics(self, payload, step)


def run_lightning(job, logger, own_step=lambda log, index: None, **options):
    class Module(Automatic):
        def training_step(self, batch, index):
            own_step(logger.log_metrics, index)
            return super().training_step(batch, index)

    adapter = LightningAdapter(job.callbacks, **options)
    lightning_trainer(logger, adapter).fit(Module(job), job.loader)


def run_tnt(job, logger, own_step=lambda log, index: None, **options):
    class Unit(Auto):
        def compute_loss(self, state, data):
            own_step(logger.log_dict, self.train_progress.num_steps_completed)
            return super().compute_loss(state, data)

    unit = Unit(job)
    unit.logger = logger
    train(unit, job.loader, max_epochs=1, callbacks=[TNTAdapter(job.callbacks, **options)])


each_host = pytest.mark.parametrize("run", [run_lightning, run_tnt])


@each_host
def test_a_refused_row_costs_that_row_alone(job, run):
    def refuse(values, step):
        if step in (2, 5):
            raise ValueError("not now")

    with one_warning("Recorder refused stepwatch's row of step 2"):
        run(job, logger := Recorder(refuse))
    assert steps_with(logger.rows, "train/loss") == [s for s in STEPS if s not in (2, 5)]


@each_host
def test_a_key_of_the_users_stays_theirs(job, run):
    with one_warning("'train/loss' clashes"):
        run(job, logger := Recorder(), lambda log, index: log({"train/loss": -1.0}, index))
    assert column(logger.rows, "train/loss") == [-1.0] * len(STEPS)
    assert steps_with(logger.rows, "grad/l2") == STEPS
    assert not {"log_metrics", "log_dict", "save", "finalize"} & vars(logger).keys()


@each_host
def test_training_goes_on_while_a_slow_logger_answers(job, run):
    trained, answered = threading.Event(), []

    def answer(values, step):
        time.sleep(0.005)
        if step == 6:
            answered.append(trained.wait(60))

    def own_step(log, index):
        if index == len(STEPS) - 1:
            trained.set()

    run(job, logger := Recorder(answer), own_step, report_every=2)
    assert answered == [True]
    assert steps_with(logger.rows, "train/loss") == STEPS


@each_host
def test_a_slow_logger_is_never_in_two_calls_at_once(job, run):
    busy, overlaps = threading.Lock(), []

    def answer(values, step):
        overlaps.append(busy.locked())
        with busy:
            time.sleep(0.005)

    run(job, logger := Recorder(answer), lambda log, index: log({"mine": 1}, index), report_every=4)
    assert not any(overlaps)
    assert steps_with(logger.rows, "train/loss") == STEPS
    assert len(column(logger.rows, "mine")) == len(STEPS)


@pytest.mark.filterwarnings("error:.*stepwatch's")
def test_a_slow_logger_that_is_tied_to_its_thread_gets_every_row(job):
    def answer(values, step):
        assert threading.current_thread() is threading.main_thread()
        time.sleep(0.005)

    run_tnt(job, logger := Recorder(answer), report_every=2)
    assert steps_with(logger.rows, "train/loss") == STEPS


def test_a_logger_may_wait_for_a_thread_of_its_own_that_calls_it(job):
    class Delegates(Recorder):
        def log_dict(self, payload, step):
            worker = threading.Thread(target=self.log, args=(payload, step), daemon=True)
            worker.start()
            worker.join(10)
            assert not worker.is_alive()

        log = Recorder.log_dict

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stepwatch's")
        run_tnt(job, logger := Delegates())
    assert steps_with(logger.rows, "train/loss") == STEPS


class Rescue(sw.Callback):
    """Ends the run from a thread, as `StallGuard` does, and then calls `look`."""

    def __init__(self, look):
        super().__init__()
        self.look = look

    def on_run_start(self, state):
        self.state = state

    def __call__(self, log, index):
        if index == 7:
            self.state.wind_down(RuntimeError("stalled"), 60)
            self.seen = self.look()
            raise ZeroDivisionError


@pytest.mark.parametrize("kind", ["lightning csv", "lightning tensorboard", "tnt csv", "tnt json"])
def test_a_run_that_a_thread_ends_has_its_rows_on_disk(job, tmp_path, kind):
    def in_events():
        return [step for step, _ in read_scalars(logger.log_dir)["train/loss"]]

    def in_file():
        (path,) = [*tmp_path.rglob("*.csv"), *tmp_path.glob("*.json")]
        rows = read_csv(path) if path.suffix == ".csv" else json.loads(path.read_text())
        return steps_with(rows, "train/loss")

    logger = {
        "lightning csv": lambda: pl.loggers.CSVLogger(tmp_path),
        "lightning tensorboard": lambda: pl.loggers.TensorBoardLogger(tmp_path),
        "tnt csv": lambda: tnt.CSVLogger(str(tmp_path / "log.csv"), async_write=True),
        "tnt json": lambda: tnt.JSONLogger(str(tmp_path / "log.json")),
    }[kind]()
    rescue = Rescue(in_events if "tensorboard" in kind else in_file)
    job.callbacks = [sw.MicrobatchLoss(), rescue]
    with pytest.raises(ZeroDivisionError):
        (run_tnt if "tnt" in kind else run_lightning)(job, logger, rescue)
    assert rescue.seen == STEPS[:7]


def test_a_logger_that_hangs_holds_up_no_other_and_those_with_no_rows_are_flushed(job, tmp_path):
    def hang(values, step):
        if step == 7 and "mine" in values:
            rescue(None, step)

    class Unit(Auto):
        def compute_loss(self, state, data):
            for each in (self.own, stuck):
                each.log_dict({"mine": 1.0}, self.train_progress.num_steps_completed)
            return super().compute_loss(state, data)

    unit, stuck, sink = Unit(job), Recorder(hang), sw.MemorySink()
    unit.own = tnt.CSVLogger(str(tmp_path / "log.csv"))
    rescue = Rescue(lambda: read_csv(unit.own.path))
    adapter = TNTAdapter([sw.MicrobatchLoss(), rescue], sinks=[stuck, sink])
    with pytest.raises(ZeroDivisionError):
        train(unit, job.loader, max_epochs=1, callbacks=[adapter])
    assert [row.keys() for row in rescue.seen] == [{"mine", "step", "time"}] * 8
    assert steps_with(sink.rows, "train/loss") == STEPS[:7]


class LogsOurKeys(Automatic):
    def training_step(self, batch, index):
        self.log("train/loss", -1.0)
        return super().training_step(batch, index)

    def on_validation_epoch_end(self):
        self.log("eval/loss", -2.0)

    on_test_epoch_end = on_validation_epoch_end


@pytest.mark.parametrize("with_sinks", [False, True])
def test_what_lightning_will_log_later_is_the_users_already(job, with_sinks):
    logger, sink = Recorder(), sw.MemorySink()
    adapter = LightningAdapter(report_every=2, sinks=[sink] if with_sinks else None)
    trainer = lightning_trainer(logger, adapter, log_every_n_steps=6, num_sanity_val_steps=0)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        trainer.fit(LogsOurKeys(job), job.loader, job.loader)
        assert [trainer.callback_metrics[key] for key in ("train/loss", "eval/loss")] == [-1, -2]
        trainer.test(LogsOurKeys(job), job.loader, verbose=False)
    assert column(logger.rows, "train/loss") == [-1.0] * 2
    assert column(logger.rows, "eval/loss") == [-2.0] * 2
    assert sum("clashes" in str(each.message) for each in seen) == (0 if with_sinks else 2)
    assert steps_with(sink.rows if with_sinks else logger.rows, "train/weight") == STEPS
    assert steps_with(sink.rows, "train/loss") == STEPS * with_sinks
    assert pickle.loads(pickle.dumps(adapter)).state_dict()["step"] == len(STEPS)


def test_a_key_that_goes_straight_to_the_summary_writer_is_the_users(job, tmp_path):
    def own_step(log, index):
        logger.experiment.add_scalar("train/loss", -1.0, index)

    with one_warning("'train/loss' clashes"):
        run_lightning(job, logger := pl.loggers.TensorBoardLogger(tmp_path), own_step)
    assert read_scalars(logger.log_dir)["train/loss"] == [(step - 1, -1.0) for step in STEPS]


def test_testing_an_earlier_checkpoint_hides_nothing_and_resuming_it_goes_back(job, tmp_path):
    logger, adapter = pl.loggers.TensorBoardLogger(tmp_path), LightningAdapter()
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    options = {"max_epochs": 3, "limit_train_batches": 1, "limit_val_batches": 1}
    trainer = lightning_trainer(logger, adapter, saver, enable_checkpointing=True, **options)
    trainer.fit(Automatic(job), job.loader, job.loader)
    trainer.test(Automatic(job), job.loader, tmp_path / "step=1.ckpt", verbose=False)
    trainer.fit(Automatic(job), job.loader, job.loader, ckpt_path=tmp_path / "step=1.ckpt")
    series = read_scalars(logger.log_dir)
    assert [step for step, _ in series["eval/loss"]] == [1, 2, 3, 2, 3]
    assert [step for step, _ in series["eval/loss/revisited"]] == [1]


@pytest.mark.parametrize("async_write", [False, True])
def test_tnts_csv_logger_takes_everyones_columns(job, tmp_path, async_write):
    class Unit(Auto):
        def on_train_step_end(self, state, data, step, results):
            if step % 4 == 3:
                self.logger.log("mine", step, step + 1)

    unit = Unit(job)
    unit.logger = tnt.CSVLogger(str(tmp_path / "log.csv"), 2, async_write=async_write)
    fit(unit, job.loader, job.loader, max_epochs=2, callbacks=[TNTAdapter(report_every=1)])
    unit.logger.log("afterwards", 1.0, 99)
    unit.logger.close()
    rows = read_csv(unit.logger.path)
    assert column(rows, "mine") == list(range(3, 24, 4))
    assert steps_with(rows, "train/loss") == list(range(1, 25))
    assert (steps_with(rows, "eval/loss"), steps_with(rows, "afterwards")) == ([12, 24], [99])


def test_a_tnt_logger_that_keeps_its_values_gives_ours_back_to_a_late_user(job, capsys):
    def own_step(log, index):
        if index == 9:
            log({"train/loss": -1.0}, index)

    with one_warning("host's logger. To keep both"):
        run_tnt(job, logger := tnt.InMemoryLogger(), own_step, report_every=2)
    assert column(logger.log_buffer.values(), "train/loss") == [-1.0]
    assert capsys.readouterr().out == ""


def test_a_tnt_unit_may_log_our_key_and_close_its_logger_in_its_last_hook(job, tmp_path):
    class Unit(Auto):
        def on_eval_end(self, state):
            self.logger.log("eval/loss", -1.0, 0)
            self.logger.close()

    class Count(sw.Callback):
        def on_epoch_end(self, state):
            state.log("count", 1.0)

    unit = Unit(job)
    unit.logger = tnt.TensorBoardLogger(str(tmp_path))
    with one_warning("'eval/loss' clashes"):
        evaluate(unit, job.loader, callbacks=[TNTAdapter([sw.MicrobatchLoss(), Count()])])
    (events,) = tmp_path.glob("events.*")
    assert (events.read_bytes().count(b"eval/loss"), events.read_bytes().count(b"count")) == (1, 1)


def test_on_log_gets_each_steps_own_epoch_and_fails_alone(tmp_path):
    class Fails(tf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "train/weight" in logs:
                raise KeyError("loss")

    class Reads(tf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "train/weight" in logs:
                seen.append((state.global_step, state.epoch, logs["epoch"]))

    seen = []
    trainer = small(
        tmp_path, parts={"callbacks": [Fails(), Reads()]}, gradient_accumulation_steps=1
    )
    TransformersAdapter().attach(trainer)
    with one_warning("Fails refused stepwatch's row of step 1"):
        trainer.train()
    steps = trainer.state.global_step
    assert seen == [(step, step / steps, step / steps) for step in range(1, steps + 1)]
    ours = [row for row in trainer.state.log_history if "train/weight" in row]
    assert column(ours, "epoch") == [epoch for _, epoch, _ in seen]


def test_a_reporter_that_counts_its_own_steps_gets_only_the_trainers_values(tmp_path):
    class Live(tf.integrations.DVCLiveCallback):
        __init__ = on_train_begin = on_train_end = lambda *_, **__: None

        def on_log(self, args, state, control, logs, **_):
            seen.append(logs)

    seen = []
    TransformersAdapter().attach(trainer := small(tmp_path, parts={"callbacks": [Live()]}))
    with one_warning("Live counts its own steps"):
        trainer.train()
    assert ["train_runtime" in logs for logs in seen] == [True]
    assert steps_with(trainer.state.log_history, "train/loss") == [1, 2]


def test_a_key_that_a_trainer_logs_stays_its_own(tmp_path):
    class Logs(tf.Trainer):
        def log(self, logs, *args):
            super().log(logs | {"train/loss": -1.0} if "loss" in logs else logs, *args)

    options = {"logging_strategy": "steps", "logging_steps": 2, "num_train_epochs": 2}
    TransformersAdapter(report_every=1).attach(trainer := small(tmp_path, kind=Logs, **options))
    with one_warning("'train/loss' clashes"):
        trainer.train()
    assert column(trainer.state.log_history, "train/loss") == [-1.0, -1.0]


def test_keys_by_layer_stay_out_of_the_saved_state(tmp_path):
    parts = {"eval_dataset": {"wiki": small(tmp_path).eval_dataset[:2]}}
    trainer = small(tmp_path, parts=parts, report_to="tensorboard", **EACH_STEP)
    TransformersAdapter([sw.MicrobatchLoss(), sw.GradientStats(by="tensor")]).attach(trainer)
    trainer.train()
    trainer.save_state()
    key = "grad/l2/lm_head.weight"
    assert steps_with(trainer.state.log_history, key) == [1, 2]
    assert len(read_scalars(next(tmp_path.rglob("events.*")).parent)[f"train/{key}"]) == 2
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        saved = json.loads((folder / "trainer_state.json").read_text())["log_history"]
        assert {key for row in saved for key in row if key.count("/") > 1} == {"eval/loss/wiki"}
        assert steps_with(saved, "grad/l2") == [1, 2]


@pytest.mark.parametrize("key", ["eval/loss", "train/eval/loss"], ids=["sink", "reporter"])
def test_evaluating_the_best_model_hides_nothing_in_tensorboard(tmp_path, key):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "max_steps": 3}
    best |= {"greater_is_better": True, "logging_strategy": "steps", "logging_steps": 1}
    sinks = [TensorBoardSink(tmp_path)] if key == "eval/loss" else None
    trainer = small(tmp_path, report_to="none" if sinks else "tensorboard", **EACH_STEP, **best)
    TransformersAdapter(sinks=sinks).attach(trainer)
    trainer.train()
    trainer.evaluate()
    series = read_scalars(next(tmp_path.rglob("events.*")).parent)
    assert series.pop(f"{key}/revisited") == series[key][:1]
    assert [step for step, _ in series[key]] == [1, 2, 3]
    assert all(points == sorted(points, key=lambda point: point[0]) for points in series.values())
