"""The accumulators as ordinary torchmetrics metrics, and what they promise beyond that."""

import copy
import math
import pickle
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import Metric, MetricCollection

from stepwatch.metrics import GradientStatistics, RatioOfSums, TensorStatistics
from tests.support.jobs import gradient_statistics
from tests.support.ranks import on_ranks

PARTS = [torch.tensor([3.0, 0.0, -7.5]), torch.tensor([[1.0, 2.0], [0.0, 9.0]]), torch.ones(1)]


class Kind(NamedTuple):
    make: type[Metric]
    arguments: Callable
    reference: Callable

    def fed(self, parts, **options):
        metric = self.make(**options)
        for part in parts:
            metric.update(*self.arguments(part))
        return metric

    def check(self, result, parts):
        expected = self.reference(torch.cat([part.flatten() for part in parts]).double())
        found = numbers(result)
        assert found == pytest.approx(expected, rel=1e-12)


def numbers(result):
    return {k: v.item() for k, v in result.items()} if isinstance(result, dict) else result.item()


KINDS = {
    "ratio": Kind(RatioOfSums, lambda x: (x.sum(), x.numel()), lambda x: x.mean().item()),
    "gradients": Kind(
        GradientStatistics,
        lambda x: ([x, None, x[:0]],),
        lambda x: {k.removeprefix("grad/"): v for k, v in gradient_statistics(x).items()},
    ),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def addresses(metric):
    return {name: state.data_ptr() for name, state in metric.metric_state.items()}


def test_updates_add_up_until_a_reset(kind):
    metric = kind.fed(PARTS)
    assert isinstance(metric, Metric)
    kind.check(metric.compute(), PARTS)
    metric.reset()
    metric.update(*kind.arguments(PARTS[1]))
    kind.check(metric.compute(), PARTS[1:2])


def test_a_result_does_not_change_with_later_updates(kind):
    metric = kind.fed(PARTS[:1])
    early = metric.compute()
    metric.update(*kind.arguments(PARTS[1]))
    kind.check(metric.compute(), PARTS[:2])
    kind.check(early, PARTS[:1])


def test_forward_gives_the_batch_value_and_accumulates(kind):
    metric = kind.make()
    before = addresses(metric)
    for part in PARTS:
        kind.check(metric(*kind.arguments(part)), [part])
    kind.check(metric.compute(), PARTS)
    assert addresses(metric) == before


@pytest.mark.parametrize("compute_groups", [True, False])
def test_in_a_collection(kind, compute_groups):
    collection = MetricCollection(
        {"a": kind.make(), "b": kind.make()}, compute_groups=compute_groups
    )
    for parts in (PARTS, PARTS[1:]):
        for part in parts:
            collection.update(*kind.arguments(part))
        flat = collection.compute()
        for name in "ab":
            own = {key[2:]: value for key, value in flat.items() if key.startswith(f"{name}_")}
            kind.check(own or flat[name], parts)
            kind.check(collection[name].compute(), parts)
        collection.reset()


def test_a_collection_routes_arguments_by_name():
    collection = MetricCollection([RatioOfSums(), GradientStatistics()])
    for _ in range(2):
        collection.update(total=6.0, weight=4, gradients=[torch.tensor([3.0, 4.0])])
    result = numbers(collection.compute())
    assert (result["RatioOfSums"], result["l2"]) == (1.5, pytest.approx(math.sqrt(50)))


def _synced(rank):
    for kind in KINDS.values():
        own = PARTS[rank::2]
        metric = kind.fed(own)
        before = addresses(metric)
        for _ in range(2):
            kind.check(metric.compute(), PARTS)
        metric.update(*kind.arguments(PARTS[0]))
        kind.check(metric.compute(), [*PARTS, PARTS[0], PARTS[0]])
        assert addresses(metric) == before
        kind.check(kind.fed(own, sync_on_compute=False).compute(), own)
        kind.check(kind.fed(PARTS if rank else []).compute(), PARTS)
        stepwise = kind.make(dist_sync_on_step=True)
        kind.check(stepwise(*kind.arguments(PARTS[rank])), PARTS[:2])
        kind.check(stepwise.compute(), PARTS[:2])

    metric = GradientStatistics()
    metric.update(torch.tensor([math.nan if rank else 1.0]))
    result = numbers(metric.compute())
    assert math.isnan(result["absmax"]) and result["nonfinite"] == 1


def test_synced_over_two_ranks():
    on_ranks(2, _synced)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_goes_its_own_way(kind, duplicate):
    metric = kind.fed(PARTS[:2])
    other = duplicate(metric)
    other.update(*kind.arguments(PARTS[2]))
    kind.check(other.compute(), PARTS)
    kind.check(metric.compute(), PARTS[:2])


def test_storage_outlasts_reset_and_load(kind):
    saved = kind.fed(PARTS[:2]).state_dict()
    metric = kind.fed(PARTS)
    before = addresses(metric)
    metric.reset()
    metric.load_state_dict(saved)
    metric.update(*kind.arguments(PARTS[2]))
    kind.check(metric.compute(), PARTS)
    assert addresses(metric) == before


def test_merge_state(kind):
    metric = kind.fed(PARTS[:1])
    metric.merge_state(kind.fed(PARTS[1:]))
    kind.check(metric.compute(), PARTS)


class NoHostMethods(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("item", "tolist", "numpy", "cpu", "__bool__")
        return function(*args, **(kwargs or {}))


class NoDataDependence(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        return op(*args, **(kwargs or {}))


def test_update_and_reset_never_read_the_device(kind):
    metric = kind.fed(PARTS)
    with NoHostMethods(), NoDataDependence():
        metric.reset()
        for part in PARTS:
            metric.update(*kind.arguments(part))
    kind.check(metric.compute(), PARTS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_weight_is_lost_past_2_to_the_24(dtype):
    metric, one = RatioOfSums(), torch.ones((), dtype=dtype)
    metric.update(one * 0, one * 2**24)
    for _ in range(3):
        metric.update(one, one)
    assert metric.compute().item() == 3 / (2**24 + 3)


def test_no_element_is_lost_past_2_to_the_24():
    metric = GradientStatistics()
    metric.update(torch.full((2**24 + 3,), math.inf, dtype=torch.bfloat16))
    metric.update(torch.zeros(1))
    result = numbers(metric.compute())
    assert (result["nonfinite"], result["zero_fraction"]) == (2**24 + 3, 1 / (2**24 + 4))


def test_a_parent_in_bfloat16_leaves_the_state_alone(kind):
    parts = [torch.tensor([1.001]), torch.tensor([257.0])]
    parent = nn.ModuleDict({"metric": kind.fed(parts[:1])})
    before = addresses(parent["metric"])
    parent.to(torch.bfloat16).half()
    parent["metric"].update(*kind.arguments(parts[1]))
    kind.check(parent["metric"].compute(), parts)
    assert addresses(parent["metric"]) == before


def test_update_compiles_once(kind):
    metric, graphs = kind.make(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    step = torch.compile(
        lambda x: metric.update(*kind.arguments(x)), backend=backend, fullgraph=True
    )
    parts = [torch.full((3,), float(value)) for value in range(5)]
    step(parts[-1])
    metric.reset()
    for part in parts:
        step(part)
    kind.check(metric.compute(), parts)
    assert len(graphs) == 1


def test_no_autograd_graph_is_kept(kind):
    metric = kind.fed([torch.ones(2, requires_grad=True) * 2])
    assert not any(state.requires_grad for state in metric.metric_state.values())


def test_made_and_used_in_inference_mode_it_works_outside(kind):
    with torch.inference_mode():
        metric = kind.fed(PARTS[:1])
    metric.update(*kind.arguments(PARTS[1]))
    kind.check(metric.compute(), PARTS[:2])


def test_a_ratio_keeps_nan_and_is_nan_without_weight():
    metric = RatioOfSums()
    assert metric.compute().isnan()
    metric.update(1.0)
    metric.update(torch.tensor(math.nan), 2)
    assert metric.compute().isnan()


def test_a_negative_weight_is_refused():
    with pytest.raises(ValueError, match="weight must not be negative"):
        RatioOfSums().update(1.0, -1)


def test_a_collection_shares_no_state_that_lacks_a_statistic(monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", "portable")  # which skips what is not needed
    collection = MetricCollection({name: TensorStatistics([name]) for name in ("l2", "mean")})
    collection.update(torch.zeros(2))  # Equal states would now make a compute group.
    collection.update(torch.tensor([3.0, 4.0]))
    assert numbers(collection.compute()) == {"l2": 5, "mean": 1.75}


@pytest.mark.parametrize(("own", "other"), [(["l2"], ["l2", "mean"]), (["l2", "std"], ["l2"])])
def test_a_state_of_other_statistics_is_not_merged(own, other):
    with pytest.raises(ValueError, match="other statistics"):
        TensorStatistics(own).merge_state(TensorStatistics(other))


def test_a_stored_state_of_format_1_loads():
    columns = "count_sum_square_sum_zeros_nonfinite_max_negated_min"
    metric = GradientStatistics()
    metric.load_state_dict(
        {
            f"summary_sums_{columns}": torch.tensor([[4.0, -1, 0, 25, 2, 0]]),
            f"summary_peaks_{columns}": torch.tensor([[3.0, 4]]),
        }
    )
    expected = {"l2": 5, "mean": -0.25, "absmax": 4, "zero_fraction": 0.5, "nonfinite": 0}
    assert numbers(metric.compute()) == expected
