"""The hosts' loggers for MLflow and W&B, against the real trackers."""

import json
import time

import lightning.pytorch as pl
import mlflow
import pytest
import wandb
from transformers import TrainerCallback

import stepwatch as sw
from stepwatch.integrations.transformers import TransformersAdapter
from tests.integrations.test_loggers import STEPS, Recorder, Rescue, one_warning, run_lightning
from tests.integrations.test_transformers import small
from tests.integrations.trackers.test_sinks import only, run
from tests.support.hosts import Batches
from tests.support.jobs import Job, make_batches


@pytest.fixture
def job():
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(by="tensor")]
    return Job(Batches(make_batches([2] * len(STEPS))), callbacks)


@pytest.fixture
def requests(monkeypatch):
    """The keys of each request that has metrics."""
    made, log_batch = [], mlflow.MlflowClient.log_batch

    def counted(client, run_id, metrics=(), *args, **kwargs):
        made.extend([{metric.key for metric in metrics}] if metrics else [])
        return log_batch(client, run_id, metrics, *args, **kwargs)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", counted)
    return made


def mlflow_logger(store, **options):
    uri = store.client.tracking_uri
    return pl.loggers.MLFlowLogger(tracking_uri=uri, run_id=store.run_id, **options)


def steps_in(series, key):
    return [step for step, _ in series[key]]


@pytest.mark.parametrize(
    ("store", "layer"),
    [("mlflow-sql", "a-grad/l2/net.0.bias"), ("mlflow-files", "a-grad/l2--net.0.bias")],
    indirect=["store"],
)
def test_lightnings_mlflow_logger_gets_a_report_in_one_request(store, job, requests, layer):
    run_lightning(job, mlflow_logger(store, prefix="a"))
    series = store.series()
    assert steps_in(series, "a-train/loss") == steps_in(series, layer) == STEPS
    assert len(requests) == 4  # Two reports, and alone each of the two rows that have new keys.


@only("mlflow-files")
def test_a_key_of_ours_never_takes_the_place_of_a_folder_that_the_user_needs(store, job):
    def own_step(log, index):
        log({"train/loss/ce": 1.0}, index + 1)

    with one_warning("'train/loss' clashes"):
        run_lightning(job, mlflow_logger(store), own_step)
    series = store.series()
    assert steps_in(series, "train/loss/ce") == steps_in(series, "train/weight") == STEPS


@only("mlflow-files")
def test_a_row_that_mlflow_refuses_costs_that_row_alone(store):
    rows = [{"step": step, "a/b" if step == 2 else "a": 1.0} for step in (1, 2, 3, 4)]
    with pytest.raises(RuntimeError, match="may be missing"):
        run(store.sink(), rows)
    assert steps_in(store.series(), "a") == [1, 3, 4]


@only("mlflow-files")
def test_the_trainers_mlflow_run_gets_its_rows_from_any_thread(store, tmp_path, requests):
    class Stalls(Rescue):
        def on_microbatch_start(self, state):
            self(None, state.progress.steps)

    trainer = small(tmp_path, report_to="mlflow", max_steps=9, gradient_accumulation_steps=1)
    rescue, statistics = Stalls(store.series), sw.GradientStats(by="tensor", match="lm_head*")
    TransformersAdapter([sw.MicrobatchLoss(), statistics, rescue]).attach(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert steps_in(rescue.seen, "grad/l2--lm_head.weight") == STEPS[:7]
    assert sum("train/loss" in keys for keys in requests) < 4


class LogsToMLflow(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        mlflow.log_metric("train/loss", -1.0, step=state.global_step)


@only("mlflow-files")
def test_a_key_that_goes_straight_to_mlflow_is_the_users(store, tmp_path):
    trainer = small(tmp_path, report_to="mlflow", max_steps=3, gradient_accumulation_steps=1)
    trainer.add_callback(LogsToMLflow())
    TransformersAdapter().attach(trainer)
    with pytest.warns(UserWarning, match="'train/loss' clashes"):
        trainer.train()
    assert (
        steps_in(store.series(), "train/loss") == steps_in(store.series(), "grad/l2") == [1, 2, 3]
    )


@only("mlflow-files")
def test_a_slow_logger_that_uses_the_active_run_stays_in_its_thread(store, job):
    def log(values, step):
        time.sleep(0.005)
        mlflow.log_metric("loss", values.get("train/loss", 0.0), step)

    run_lightning(job, Recorder(log))
    assert steps_in(store.series(), "loss") == [*STEPS, STEPS[-1]]


def history(store):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in each.item}
        for each in store.records("history")
    ]


@only("wandb")
@pytest.mark.parametrize("axis", ["step", "trainer/global_step", "global_step"])
def test_wandb_keeps_the_users_values_at_their_own_steps_and_ours(store, job, axis):
    def own_step(log, index):
        wandb.log({"mine": index}, step=index)

    logger = pl.loggers.WandbLogger(experiment=store.run, sync_tensorboard=axis == "global_step")
    sinks = [store.sink()] if axis == "step" else None
    with one_warning(f"as the value {axis!r}"):
        run_lightning(job, logger, own_step, report_every=4, sinks=sinks)
        own_step(None, len(STEPS))
    rows = history(store)
    assert [row["mine"] for row in rows if "mine" in row] == [0, *STEPS]
    assert all(row["mine"] in (row["_step"], row.get(axis)) for row in rows if "mine" in row)
    assert [row[axis] for row in rows if "train/loss" in row] == STEPS
