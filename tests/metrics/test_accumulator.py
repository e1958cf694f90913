"""Users' own accumulators, logged in a run."""

import copy

import pytest
import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

import stepwatch as sw
from stepwatch.metrics import Accumulator, NamedSums, RatioOfSums
from stepwatch.testing import assert_capture_safe
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches
from tests.support.ranks import on_ranks, outcomes


class Spread(Accumulator):
    def __init__(self):
        super().__init__()
        self.add_state("low", torch.tensor(torch.inf, dtype=torch.float64), "min")
        self.add_state("high", torch.tensor(-torch.inf, dtype=torch.float64), "max")
        self.add_state("count", torch.tensor(0), "sum")
        self.mean = RatioOfSums()

    def update(self, values):
        self.low, self.high = self.low.minimum(values.min()), self.high.maximum(values.max())
        self.count += values.numel()
        self.mean.update(values.sum(), values.numel())

    def compute(self):
        return {"range": self.high - self.low, "count": self.count, "mean": self.mean.compute()}


class Logs(sw.Callback):
    def __init__(self, metric, updates=True, logs=True):
        super().__init__()
        self.metric, self.updates, self.logs = metric, updates, logs

    def on_microbatch_end(self, state):
        if self.updates:
            self.metric.update(
                state.batch["y"] if isinstance(state.batch, dict) else state.batch[0]
            )

    def on_gradients_ready(self, state):
        if self.logs:
            state.log("y", self.metric)


def spread_of(batches):
    y = torch.cat([batch["y"] for batch in batches])
    return {"y/range": (y.max() - y.min()).item(), "y/count": len(y), "y/mean": y.mean().item()}


def _on_a_rank(rank, updating=(0, 1), logging=(0, 1)):
    callback = Logs(Spread(), rank in updating, rank in logging)
    return run("loop", Job(make_batches(range(1, 9))[rank::2], [callback], window=2)).rows


@pytest.mark.parametrize("updating", [(0, 1), (1,)])
def test_states_are_merged_over_microbatches_and_ranks_and_reset_at_each_log(updating):
    batches = make_batches(range(1, 9))
    for step, row in enumerate(on_ranks(2, _on_a_rank, updating)[0], 1):
        own = [b for n, b in enumerate(batches) if n // 4 + 1 == step and n % 2 in updating]
        assert row == pytest.approx({"step": step, **spread_of(own)})
    assert step == 2


def test_one_that_no_rank_has_updated_logs_nothing():
    assert run("loop", Job(make_batches([2]), [Logs(Spread(), updates=False)])).rows == []


def test_one_that_a_rank_does_not_log_is_an_error_on_all():
    for error in outcomes(2, _on_a_rank, logging=(0,)):
        assert isinstance(error, sw.RankMismatchError)
        assert "rank 1 did not" in str(error)


def test_compute_waits_for_the_report():
    order = []

    class Late(Spread):
        def update(self, values):
            order.append("update")
            super().update(values)

        def compute(self):
            order.append("compute")
            return super().compute()

    run("loop", Job(make_batches([2] * 3), [Logs(Late())], options={"report_every": 2}))
    assert order == ["update", "update", "compute", "compute", "update", "compute"]


def test_it_can_be_captured():
    assert_capture_safe(Logs(Spread()))


def test_it_is_an_ordinary_metric_outside_a_run():
    batches, metric = make_batches([3, 5]), Spread()
    for batch in batches:
        metric.update(batch["y"].requires_grad_())
    assert {f"y/{k}": v.item() for k, v in metric.compute().items()} == pytest.approx(
        spread_of(batches)
    )
    assert not metric.high.requires_grad


class LargestMean(RatioOfSums):
    def __init__(self):
        super().__init__()
        self.add_state("means", [], "cat")

    def update(self, total, weight):
        super().update(total, weight)
        self.means.append(torch.tensor([total / weight]))

    def compute(self):
        return dim_zero_cat(self.means).max()


class Listed(Accumulator):
    def __init__(self):
        super().__init__()
        self.add_state("means", [], "cat")

    def update(self, total, weight):
        self.means.append(torch.tensor([total / weight]))

    compute = LargestMean.compute


class LogsLargestMean(sw.Callback):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric

    def on_train_step_end(self, state):
        for total in (12 + 12 * state.ranks.rank, 6):
            self.metric.update(total, 2 * state.step)
        state.log("largest", self.metric)


def _largest_on_a_rank(rank, kind):
    metric = copy.deepcopy(kind()).to("cpu")
    return run("loop", Job(make_batches([2, 2]), [LogsLargestMean(metric)])).rows


@pytest.mark.parametrize("kind", [LargestMean, Listed])
def test_a_list_state_is_gathered_from_all_ranks_and_emptied(kind):
    expected = [{"step": 1, "largest": 12}, {"step": 2, "largest": 6}]
    assert on_ranks(2, _largest_on_a_rank, kind)[0] == expected


def test_a_tensor_state_that_grows_is_refused():
    metric = Spread()
    with pytest.raises(ValueError, match=r"has shape \(\)"):
        metric.high = torch.zeros(2)


def test_an_integer_state_refuses_a_float():
    metric = Spread()
    with pytest.raises(ValueError, match=r"count .* torch.int64. It cannot take .* torch.float32"):
        metric.count = metric.count + 1.75


class Counts(sw.Callback):
    def __init__(self):
        super().__init__()
        self.sums = NamedSums()

    def on_train_step_end(self, state):
        self.sums.update({"all": 1, f"rank{state.ranks.rank}": state.step})
        state.log("n", self.sums)


def _counts_on_a_rank(rank):
    return run("loop", Job(make_batches([2, 2]), [Counts()])).rows


def test_named_sums_take_each_ranks_own_names():
    expected = [{"step": n, "n/all": 2, "n/rank0": n, "n/rank1": n} for n in (1, 2)]
    assert on_ranks(2, _counts_on_a_rank)[0] == expected


@pytest.mark.parametrize("kind", [sw.MicrobatchLoss, sw.GradientStats])
def test_a_built_in_logs_what_its_metric_computes(kind, monkeypatch):
    callback, results = kind(), []
    run("loop", Job(make_batches([2]), [callback]))
    for metric in {type(each) for each in vars(callback).values() if isinstance(each, Metric)}:

        def compute(self, original=metric.compute):
            results.append(original(self))
            return results[-1]

        monkeypatch.setattr(metric, "compute", compute)
    job = run("loop", Job(make_batches([2]), [kind()]))
    logged = [value for row in job.rows for key, value in row.items() if key != "step"]
    assert logged
    assert sorted(logged) == sorted(map(float, torch.utils._pytree.tree_leaves(results)))


class TwoNames(Accumulator):
    def __init__(self):
        super().__init__()
        self.mean = self.alias = RatioOfSums()

    def update(self, value):
        self.mean.update(value)

    def compute(self):
        return {"mean": self.mean.compute(), "alias": self.alias.compute()}


def test_an_inner_accumulator_may_go_by_two_names():
    class Steps(sw.Callback):
        def __init__(self):
            super().__init__()
            self.steps = TwoNames()

        def on_train_step_end(self, state):
            self.steps.update(state.step)
            state.log("n", self.steps)

    rows = run("loop", Job(make_batches([2, 2]), [Steps()])).rows
    assert rows == [{"step": n, "n/mean": n, "n/alias": n} for n in (1, 2)]
