"""What `state.log` makes of the metrics of 0.1.0, and of users' subclasses of them."""

import math

import pytest
import torch
from torchmetrics import MetricCollection

import stepwatch as sw
from stepwatch.metrics import GradientStatistics, RatioOfSums, TensorStatistics, UnderflowFraction
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches
from tests.support.ranks import on_ranks
from tests.support.released import Perplexity


class Logs(sw.Callback):
    """Updates its metric with each tuple of arguments in turn, and logs it after each."""

    def __init__(self, key, metric, *updates, weight=1):
        super().__init__()
        self.key, self.metric, self.updates, self.weight = key, metric, updates, weight

    def on_gradients_ready(self, state):
        for arguments in self.updates:
            if arguments:
                self.metric.update(*arguments)
            state.log(self.key, self.metric, self.weight)


def logged(*callbacks):
    """Return a step's values. The next step has the same, because logging resets a metric."""
    first, second = run("loop", Job(make_batches([2, 2]), callbacks)).rows
    assert (first.pop("step"), second.pop("step")) == (1, 2)
    assert second == pytest.approx(first, nan_ok=True)
    return first


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_each_metric_gives_its_keys():
    row = logged(
        Logs("ratio", RatioOfSums(), (6.0, 4)),
        Logs("t", TensorStatistics(["l2", "mean_column_l2"]), (tensor([3, 0], [4, 0]),)),
        Logs("g", GradientStatistics(), ([tensor(3, 0), None, tensor(-4, 0)],)),
        Logs("small", UnderflowFraction(0.5).as_metric(), (tensor(0.1, 1, 2, 3),)),
        Logs("both", MetricCollection({"a": RatioOfSums(), "b": Perplexity()}), (2.0, 2)),
    )
    expected = {"ratio": 1.5, "t/l2": 5, "t/mean_column_l2": 2.5, "small": 0.25}
    expected |= {"g/l2": 5, "g/mean": -0.25, "g/absmax": 4, "g/zero_fraction": 0.5}
    assert row == pytest.approx(expected | {"g/nonfinite": 0, "both/a": 1, "both/b": math.e})


def test_no_data_gives_no_key_and_a_nan_result_stays():
    row = logged(
        Logs("never", RatioOfSums(), ()),
        Logs("weightless", Perplexity(), (1.0, 0)),
        Logs("masked", TensorStatistics("mean"), (tensor(1), torch.tensor([False]))),
        Logs("unused", GradientStatistics(), ([None],)),
        Logs("nan", RatioOfSums(), (math.nan, 1)),
        Logs("one", TensorStatistics(["mean", "kurtosis"]), (tensor(2),)),
    )
    expected = {"nan": math.nan, "one/mean": 2, "one/kurtosis": math.nan}
    assert row == pytest.approx(expected, nan_ok=True)


def test_two_calls_for_one_row_are_computed_apart_and_averaged():
    row = logged(
        Logs("ratio", RatioOfSums(), (1.0, 1), (), (9.0, 3)),
        Logs("t", TensorStatistics("l2"), (tensor(3),), (tensor(4),)),
        Logs("own", Perplexity(), (0.0, 1), (3.0, 3)),
        Logs("weight_is_ignored", RatioOfSums(), (1.0, 1), weight=0),
    )
    expected = {"ratio": 2, "t/l2": 3.5, "own": (1 + math.e) / 2, "weight_is_ignored": 1}
    assert row == pytest.approx(expected)


def test_a_subclass_computes_when_it_is_logged():
    class Scaled(TensorStatistics):
        factor = 0

        def update(self, values):
            self.factor += 1
            super().update(values)

        def compute(self):
            return {"scaled": super().compute()["l2"] * self.factor}

    job = Job(make_batches([2] * 3), [Logs("t", Scaled("l2"), (tensor(3, 4),))])
    assert run("loop", job).column("t/scaled") == [5, 10, 15]


def test_a_subclass_may_add_a_state():
    class WithPeak(RatioOfSums):
        def __init__(self):
            super().__init__()
            self.add_state("peak", torch.zeros((), dtype=torch.float64), "max")

        def update(self, total, weight):
            super().update(total, weight)
            self.peak = self.peak.clamp(min=total)

        def compute(self):
            return super().compute(), self.peak

    assert logged(Logs("r", WithPeak(), (6.0, 4))) == {"r/0": 1.5, "r/1": 6}


def _log_on_a_rank(rank):
    ratio, values = ((1.0, 1), (9.0, 3))[rank], (tensor(3 + rank),)
    alone = [torch.distributed.new_group([each]) for each in range(2)][rank]
    return logged(
        Logs("ratio", RatioOfSums(), ratio),
        Logs("own", Perplexity(), ratio),
        Logs("t", TensorStatistics("l2"), values),
        Logs("twice", RatioOfSums(), ratio, (1.0, 2)),
        Logs("one_rank", RatioOfSums(), ratio if rank else ()),
        Logs("no_rank", RatioOfSums(), ()),
        Logs("columns", TensorStatistics("mean_column_l2"), (tensor([3, 1]),) if rank else ()),
        Logs("unsynced", RatioOfSums(sync_on_compute=False), ratio),
        Logs("copies", GradientStatistics(sync_on_compute=False), (tensor(3, 4),)),
        Logs("group", RatioOfSums(process_group=alone), ratio),
        Logs("function", RatioOfSums(dist_sync_fn=lambda state, group: [state]), ratio),
        Logs("unavailable", RatioOfSums(distributed_available_fn=lambda: False), ratio),
    )


def test_on_two_ranks_states_merge_unless_the_metrics_options_say_otherwise():
    merged = {"ratio": 2.5, "own": math.exp(2.5), "t/l2": 5, "twice": 1.5, "one_rank": 3}
    merged["columns/mean_column_l2"] = 2
    averaged = dict.fromkeys(["unsynced", "group", "function", "unavailable"], 2)
    copies = {"l2": 5, "mean": 3.5, "absmax": 4, "zero_fraction": 0, "nonfinite": 0}
    expected = merged | averaged | {f"copies/{name}": value for name, value in copies.items()}
    assert on_ranks(2, _log_on_a_rank) == [pytest.approx(expected)] * 2
