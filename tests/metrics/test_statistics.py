"""Statistics as metrics: the built-in ones against their definitions, and users' own."""

import math
import pickle

import pytest
import torch
from hypothesis import given, strategies as st

import stepwatch as sw
from stepwatch.metrics import TensorStatistics, UnderflowFraction
from tests.support.ranks import on_ranks
from tests.support.statistics import STATISTICS, statistics_of


def computed(metric):
    return {name: value.item() for name, value in metric.compute().items() if not value.isnan()}


def close_to(tensor, names=STATISTICS, rel=1e-9):
    return pytest.approx(statistics_of([tensor], names), rel=rel, abs=1e-14)


@given(
    shape=st.lists(st.integers(1, 6), min_size=2, max_size=4),
    cuts=st.lists(st.integers(0, 6), max_size=3).map(sorted),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int64]),
    masked=st.booleans(),
)
def test_no_split_into_updates_changes_a_value(shape, cuts, dtype, masked):
    torch.manual_seed(sum(shape))
    x, mask = (torch.randn(shape) * 3).to(dtype), torch.rand(shape[:-1]) < (0.7 if masked else 1)
    metric = TensorStatistics(STATISTICS)
    for part, keep in zip(x.tensor_split(cuts), mask.tensor_split(cuts), strict=True):
        metric.update(part, keep if masked else None)
    assert computed(metric) == close_to(x[mask])


@pytest.mark.parametrize("shape", [(700, 300), (2, 140_000)])
def test_a_tensor_of_several_blocks(shape):
    x, metric = torch.rand(shape), TensorStatistics(STATISTICS)
    metric.update(x)
    values = computed(metric)
    assert values.pop("median") == pytest.approx(0.5, abs=0.03)
    assert values == close_to(x, [name for name in STATISTICS if name != "median"], rel=1e-6)


def test_the_spread_survives_a_mean_that_dwarfs_it():
    noise, metric = torch.randint(-8, 9, (90, 3)).double(), TensorStatistics(["std", "kurtosis"])
    for part in noise.split(7):
        metric.update(part + 1e9)
    assert computed(metric) == close_to(noise, ["std", "kurtosis"], rel=1e-6)


def test_entropy_of_huge_and_of_masked_logits():
    metric = TensorStatistics("entropy")
    metric.update(torch.tensor([[1e4, 1e4, -math.inf, -math.inf]]))
    assert computed(metric) == {"entropy": pytest.approx(0.5)}


def test_a_nan_is_counted_and_hidden_by_nothing():
    metric = TensorStatistics(STATISTICS)
    metric.update(torch.tensor([[0.0, math.nan], [1.0, 2.0]]))
    assert computed(metric) == {"zero_fraction": 0.25, "nonfinite": 1, "underflow_fraction": 0}


def test_the_state_travels_by_forward_merge_pickle_and_checkpoint():
    x, first, merged, loaded = torch.randn(6, 3), *(TensorStatistics(STATISTICS) for _ in range(3))
    for part in x.split(4):
        assert {name: value.item() for name, value in first(part).items()} == close_to(part)
    merged.merge_state(first)
    merged.merge_state(TensorStatistics(STATISTICS))
    loaded.load_state_dict(first.state_dict())
    for metric in (first, merged, loaded, pickle.loads(pickle.dumps(first))):
        assert computed(metric) == close_to(x)


def _synced(rank):
    x, metric = torch.randn(6, 3), TensorStatistics(STATISTICS)
    if rank:  # Rank 0 does not even know the number of columns.
        metric.update(x.split(4)[rank - 1])
    for _ in range(2):
        assert computed(metric) == close_to(x)


def test_synced_with_a_rank_that_has_no_data():
    on_ranks(3, _synced)


class WidestRow(sw.Statistic):
    def slices(self, x):
        return sw.Max(x, dim=-1), sw.Min(x, dim=-1)

    def reduce(self, highest, lowest):
        return sw.Max(highest - lowest)


def test_a_statistic_of_ones_own():
    metric = WidestRow().as_metric()
    assert metric(torch.tensor([[1.0, 4.0], [10.0, 12.0]])) == 3
    assert WidestRow.name == "widest_row"


def statistic(**methods):
    return type("Faulty", (sw.Statistic,), {k: staticmethod(v) for k, v in methods.items()})()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, r"Faulty must define reduce\(\)"),
        ({"reduce": lambda x: x.sum()}, r"Faulty.reduce\(\) must return Sum, Count"),
        ({"reduce": lambda x: sw.Sum(x.norm(dim=-1))}, "its own work must be elementwise"),
        ({"reduce": lambda x: sw.Sum(x, dim=0)}, r"Only slices\(\) takes a dim"),
        ({"slices": sw.Sum}, r"must return, say, Sum\(x, dim=-1\)"),
        ({"slices": lambda x: sw.Sum(x, dim=1)}, r"dim must be -1 \(each row\)"),
        ({"reduce": lambda x: (sw.Sum(x), sw.Count(x))}, r"Faulty must define finish\(\)"),
        ({"reduce": sw.Sample}, r"finish\(\) must return one number"),
    ],
)
def test_a_faulty_statistic_is_refused_when_the_callback_is_made(methods, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        sw.TensorStats("grad", statistic(**methods))


def test_bad_arguments():
    with pytest.raises(ValueError, match="threshold must be above 0"):
        UnderflowFraction(0)
    with pytest.raises(ValueError, match="update_ratio compares tensors of a run"):
        TensorStatistics("update_ratio")
