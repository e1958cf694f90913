import math

import numpy as np
import pytest
import torch
from torchmetrics import MaxMetric, Metric, MetricCollection
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy, MulticlassF1Score
from torchmetrics.wrappers import ClasswiseWrapper, MinMaxMetric, Running

import stepwatch as sw
from stepwatch.metrics import RatioOfSums
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches, plain_mean


def rows_of(log, sizes=(2, 6), **attributes):
    """Run one step, calling `log(callback, state)` after each microbatch."""
    callback = type("Logs", (sw.Callback,), {"on_microbatch_end": log})()
    vars(callback).update(attributes)
    return run(
        "loop", Job(make_batches(sizes), [callback], loss=plain_mean, window=len(sizes))
    ).rows


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_weighted_mean_over_the_step(kind):
    def log(self, state):
        rows = float(len(state.batch["x"]))
        state.log("mean", kind(rows), weight=kind(rows))
        state.log("masked", kind(math.nan), weight=kind(0.0))
        state.log("broken", kind(math.nan))

    (row,) = rows_of(log)
    assert math.isnan(row.pop("broken"))
    assert row == {"step": 1, "mean": 5.0}


def test_numpys_bool_is_a_number_like_pythons():
    def log(self, state):
        state.log("large", np.int64(len(state.batch["x"])) > 3, weight=np.True_)

    assert rows_of(log) == [{"step": 1, "large": 0.5}]
    assert sw.weighted_loss(torch.tensor(3.0), np.False_).item() == 0


def test_a_tensor_of_values_counts_each_of_them():
    def log(self, state):
        state.log("y", state.batch["y"])
        state.log("positive", state.batch["y"], weight=state.batch["y"] > 0)

    y = torch.cat([batch["y"] for batch in make_batches([2, 6])])
    expected = {"step": 1, "y": y.mean().item(), "positive": y[y > 0].mean().item()}
    assert rows_of(log) == [pytest.approx(expected)]


def test_a_logged_tensor_may_be_changed_afterwards():
    def log(self, state):
        state.log("value", self.buffer.add_(1))

    assert rows_of(log, buffer=torch.zeros((), dtype=torch.float64)) == [{"step": 1, "value": 1.5}]


def test_metrics_with_several_values_list_states_or_no_update():
    def log(self, state):
        self.each.update(torch.tensor([0, 1, 1]), torch.tensor([0, 0, 1]))
        self.curve.update(torch.tensor([0.1, 0.9]), torch.tensor([0, 1]))
        for name in ("each", "curve", "idle", "empty"):
            state.log(name, getattr(self, name))

    metrics = {"each": MulticlassAccuracy(2, average=None), "curve": BinaryAUROC()}
    rows = rows_of(log, **metrics, idle=MaxMetric(), empty=RatioOfSums())
    assert rows == [{"step": 1, "each/0": 0.5, "each/1": 1.0, "curve": 1.0}]


def test_logging_at_a_report_is_an_error():
    class Late(sw.Callback):
        def on_report(self, state, rows):
            state.log("late", 1)

    with pytest.raises(RuntimeError, match="no row to go to"):
        run("loop", Job(make_batches([2]), [sw.MicrobatchLoss(), Late()]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_outside_a_run_weighted_loss_only_divides(dtype):
    total = torch.tensor(6.0, dtype=dtype, requires_grad=True)
    assert sw.weighted_loss(total, torch.tensor(2**17)).item() == 6 / 2**17
    (empty := sw.weighted_loss(total, 0)).backward()
    assert (empty.item(), total.grad.item()) == (0, 0)


def _wrapped_metrics():
    each = ClasswiseWrapper(MulticlassAccuracy(2, average=None))
    return {
        "collection": MetricCollection({"each": each, "f1": MulticlassF1Score(2)}),
        "extremes": MinMaxMetric(MulticlassAccuracy(2)),
        "running": Running(MulticlassAccuracy(2), window=2),
    }


def _update(metrics, batch):
    for metric in metrics.values():
        metric.update((batch["x"][:, 0] > 0).long(), (batch["y"] > 0).long())


@pytest.mark.parametrize("name", ["collection", "extremes", "running", "error"])
def test_a_wrapper_with_no_update_logs_nothing(name):
    class Scores(sw.Callback):
        def __init__(self):
            self.metric = (_wrapped_metrics() | {"error": 1 - MulticlassAccuracy(2)})[name]

        def on_train_step_end(self, state):
            if state.step == 2:
                _update({name: self.metric}, state.batch)
            state.log(name, self.metric)

    job = run("loop", Job(make_batches([9] * 3), [Scores()], loss=plain_mean))
    assert job.column("step") == [2]


def test_a_metric_with_no_state_and_a_helper_that_it_never_updates():
    class Latest(Metric):
        def __init__(self):
            super().__init__()
            self.helper = MaxMetric()

        def update(self, value):
            self.value = value

        def compute(self):
            return torch.tensor(self.value)

    def log(self, state):
        self.latest.update(4.0)
        state.log("latest", self.latest)

    assert rows_of(log, latest=Latest()) == [{"step": 1, "latest": 4}]


def test_wrappers_inside_a_module_keep_training_and_evaluation_apart():
    class Scores(sw.Callback):
        def __init__(self):
            self.holder = torch.nn.Module()
            self.holder.metrics = torch.nn.ModuleDict(_wrapped_metrics())

        def on_microbatch_end(self, state):
            _update(self.holder.metrics, state.batch)

        def on_epoch_end(self, state):
            for name, metric in self.holder.metrics.items():
                state.log(f"{state.phase}/{name}", metric)

    job = Job(make_batches([9, 20, 7, 30]), [Scores()], loss=plain_mean, eval_every=3)
    job.eval_loader = make_batches([15, 8, 11], seed=7)
    expected = {}
    for phase, batches in (("train", job.loader), ("eval", job.eval_loader)):
        metrics = _wrapped_metrics()
        for batch in batches:
            _update(metrics, batch)
        expected[f"{phase}/running"] = metrics.pop("running").compute().item()
        for name, metric in metrics.items():
            expected |= {f"{phase}/{name}/{k}": v.item() for k, v in metric.compute().items()}
    logged = {key: v for row in run("loop", job).rows for key, v in row.items() if key != "step"}
    assert logged == pytest.approx(expected)
