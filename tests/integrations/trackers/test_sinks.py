"""Each sink against its real tracker."""

import copy
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from stepwatch.integrations.mlflow import MLflowSink
from stepwatch.integrations.tensorboard import TensorBoardSink
from stepwatch.integrations.wandb import WandbSink
from tests.integrations.trackers.stores import MLflowStore, read_scalars


def only(*stores):
    return pytest.mark.parametrize("store", stores, indirect=True)


def run(sink, *writes):
    for rows in writes:
        sink.write(rows)
    sink.close()


def python(code, stdin=b""):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, input=stdin, env=environment, capture_output=True)


def test_steps_repeat_and_go_back_and_the_run_stays_open(store):
    sink = store.sink()
    run(
        sink,
        [{"step": 0, "eval/loss": 9.0}, {"step": 1, "train/loss": 3.0}, {"step": 1}],
        [],
        [{"step": 2, "train/loss": 2.0}, {"step": 2, "eval/loss": 2.5}],
        [{"step": 2, "train/epoch_loss": 2.25}, {"step": 1, "train/loss": 3.5}],
    )
    sink.close()
    store.log_as_user("mine", 7.0, step=5)
    run(sink, [{"step": 0, "test/loss": 1.0}])
    assert store.series() == {
        "train/loss": [(1, 3.0), (2, 2.0), (1, 3.5)],
        "train/epoch_loss": [(2, 2.25)],
        "eval/loss": [(0, 9.0), (2, 2.5)],
        "mine": [(5, 7.0)],
        "test/loss": [(0, 1.0)],
    }


def test_non_finite_values(store):
    run(store.sink(), [{"step": 1, "nan": math.nan, "up": math.inf, "down": -math.inf}])
    values = {key: value for key, [(_, value)] in store.series().items()}
    in_sql = isinstance(store, MLflowStore) and store.client.tracking_uri.startswith("sqlite")
    largest = sys.float_info.max if in_sql else math.inf
    assert math.isnan(values.pop("nan"))
    assert values == {"up": largest, "down": -largest}


def test_every_key_keeps_a_series_of_its_own(store):
    modules = ["a[0]", "a(0)", "a_0_", "a*", "a*b", "a:b", "a b", "a\nb", "a\\b", "слой", "🙂"]
    modules += ["", ".", "..", "a/b", "a--b", "a.b", "a//b", "x" * 300, "x" * 301, "я" * 200]
    keys = ["grad/l2", "_step", "/a", "..a", *(f"grad/l2/{module}" for module in modules)]
    values = {key: float(i) for i, key in enumerate(keys)}
    run(store.sink(), [{"step": 1, **values}])
    run(store.sink(), [{"step": 2, **values}])
    series = store.series()
    assert sorted(series.values()) == [[(1, value), (2, value)] for value in values.values()]
    assert series["grad/l2"] == [(1, 0.0), (2, 0.0)]


def test_more_values_than_one_request_holds(store):
    keys = [f"grad/{i}" for i in range(11)]
    run(store.sink(), [{"step": step, **dict.fromkeys(keys, step / 2)} for step in range(100)])
    assert store.series() == {key: [(step, step / 2) for step in range(100)] for key in keys}


def test_a_copy_writes_to_the_same_run(store):
    sink = store.sink()
    run(sink, [{"step": 1, "loss": 1.0}])
    run(copy.deepcopy(sink), [{"step": 2, "loss": 2.0}])
    assert store.series() == {"loss": [(1, 1.0), (2, 2.0)]}


@only("wandb", "mlflow-files")
def test_another_process_writes_to_the_run_of_its_parent_even_without_closing(store):
    code = "import pickle, sys; pickle.load(sys.stdin.buffer).write([{'step': 3, 'loss': 0.5}])"
    result = python(code, pickle.dumps(store.sink()))
    assert result.returncode == 0, result.stderr.decode()
    assert store.series() == {"loss": [(3, 0.5)]}


STALLS_IN_STEP_2 = """
import time, mlflow, torch, stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.integrations.mlflow import MLflowSink

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
callbacks = [sw.MicrobatchLoss(), sw.StallGuard(1, first_step_timeout=120)]
loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[MLflowSink()])
mlflow.set_tracking_uri({uri!r})
with mlflow.start_run({run_id!r}), loop:
    for seconds in loop.epoch([0, 200]):
        time.sleep(seconds)
        sw.weighted_loss(model(torch.ones(1)), 7).backward()
        optimizer.step()
"""


@only("mlflow-files")
def test_a_stall_before_the_first_report_loses_no_rows(store):
    result = python(STALLS_IN_STEP_2.format(uri=store.client.tracking_uri, run_id=store.run_id))
    assert b"StallError" in result.stderr
    assert store.series()["train/weight"] == [(1, 7.0)]


@only("wandb", "mlflow-files")
def test_rows_without_an_open_run_are_an_error(store):
    sink = store.sink()
    store.finish()
    with pytest.raises(RuntimeError, match=r"1 row of step 4 may be missing: no .* run is"):
        sink.write([{"step": 4, "loss": 1.0}])
    sink.close()


def test_tensorboard_opens_its_directory_at_the_first_write(tmp_path):
    sink = pickle.loads(pickle.dumps(TensorBoardSink(tmp_path / "run")))
    run(sink, [])
    assert not (tmp_path / "run").exists()
    run(sink, [{"step": 1, "x": 0.1}])
    run(sink, [{"step": 2, "x": 1e39}])
    assert read_scalars(tmp_path / "run") == {"x": [(1, 0.10000000149011612), (2, math.inf)]}


def test_tensorboard_reports_a_directory_that_it_cannot_make(tmp_path):
    (tmp_path / "file").touch()
    sink = TensorBoardSink(tmp_path / "file" / "run")
    with pytest.raises(RuntimeError, match=r"1 row of step 1 .*NotADirectoryError"):
        try:
            sink.write([{"step": 1, "x": 1.0}])
        finally:
            sink.close()


@only("wandb")
def test_wandb_plots_our_keys_alone_against_the_step(store):
    run(WandbSink(store.run), [{"step": 7, "train/loss": 1.0, "grad/l2/layers.0": 2.0}])
    axes = {m.name or m.glob_name: m.step_metric for m in store.records("metric") if m.step_metric}
    assert axes == {"train/loss": "step", "grad/l2/layers.0": "step"}


@only("mlflow-sql", "mlflow-files")
def test_mlflow_shows_the_later_value_of_a_step(store):
    store.finish()
    sink = MLflowSink(store.run_id, tracking_uri=store.client.tracking_uri)
    run(sink, [{"step": 1, "loss": 2.0}, {"step": 1, "loss": 1.0}])
    assert store.latest() == {"loss": 1.0}


@pytest.mark.parametrize(
    ("store", "name"),
    [("mlflow-sql", "grad/l2/layers.0"), ("mlflow-files", "grad/l2--layers.0")],
    indirect=["store"],
)
def test_mlflow_holds_a_total_beside_its_layers(store, name):
    run(store.sink(), [{"step": 1, "grad/l2": 2.0, "grad/l2/layers.0": 1.0}])
    assert store.latest() == {"grad/l2": 2.0, name: 1.0}


@only("mlflow-sql")
def test_a_renamed_key_has_the_same_name_in_every_run(store):
    run(store.sink(), [{"step": 1, "grad/l2/a[0]": 1.0}])
    assert store.latest() == {"grad/l2/a_0_-54c86f7b": 1.0}


@pytest.mark.parametrize("sink", [TensorBoardSink, WandbSink, MLflowSink])
def test_refuses_what_is_no_run(sink):
    with pytest.raises(TypeError, match=f"{sink.__name__} takes"):
        sink(object())


@pytest.mark.parametrize("extra", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_library_names_its_extra(extra, monkeypatch):
    for name in list(sys.modules):
        if name.partition(".")[0] == extra:
            monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"stepwatch.integrations.{extra}")
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'stepwatch\[{extra}\]'"):
        __import__(f"stepwatch.integrations.{extra}")
