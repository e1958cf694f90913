"""Natural mistakes and odd models that would otherwise give a plausible, wrong number."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import stepwatch as sw
from stepwatch.metrics import TensorStatistics
from tests.support.loops import train
from tests.support.ranks import outcomes


class Outliers(sw.Statistic):
    def reduce(self, x):
        return sw.Sum(x.abs() > 3 * x.std())


class CentredRows(sw.Statistic):
    def slices(self, x):
        return sw.Max(x - x.mean(-1, keepdim=True), dim=-1)

    def reduce(self, peaks):
        return sw.Max(peaks)


class RowsAboveAverage(sw.Statistic):
    def slices(self, x):
        return sw.Sum(x, dim=-1)

    def reduce(self, sums):
        return sw.Sum(sums > sums.mean())


@pytest.mark.parametrize("kind", [Outliers, CentredRows, RowsAboveAverage])
@pytest.mark.parametrize("use", [lambda s: sw.TensorStats("grad", s), sw.Statistic.as_metric])
def test_a_statistic_that_depends_on_the_split_is_refused(kind, use):
    with pytest.raises(TypeError, match=rf"{kind.__name__}\.\w+\(\) is not elementwise"):
        use(kind())


def test_a_wrong_degree_is_refused():
    class Squares(sw.Statistic):
        degree = 1

        def reduce(self, x):
            return sw.Sum(x * x)

    with pytest.raises(ValueError, match="degree=1, but doubling a tensor multiplies it by 4"):
        sw.TensorStats("output_grad", Squares())


def test_a_float_mask_works_unless_it_is_additive():
    metric, values = TensorStatistics("mean"), torch.tensor([1.0, 2.0, 100.0])
    assert metric(values, torch.tensor([1.0, 1.0, 0.0]))["mean"] == 1.5
    with pytest.raises(RuntimeError, match="pass mask == 0"):
        metric.update(values, torch.tensor([0.0, 0.0, -torch.inf]))


def test_a_parametrized_module_is_one_module():
    model, x = nn.Sequential(), torch.randn(5, 4, dtype=torch.float64) * 100
    model.add_module("head", weight_norm(nn.Linear(4, 3).double()))
    output = model(x)
    gradients = torch.autograd.grad(output.sum(), list(model.parameters()))
    callbacks = [sw.TensorStats(source, "l2", by="layer") for source in ("output", "grad")]
    (row,) = train(model, callbacks, lambda _: model(x).sum().backward())
    expected = {"output/l2": output.norm(), "grad/l2": nn.utils.get_total_norm(gradients)}
    assert row == pytest.approx(
        {k + g: v.item() for k, v in expected.items() for g in ("", "/head")}
    )


def test_a_layer_inside_a_layer_warns_with_a_function_that_works():
    block = nn.ModuleDict({"norm": nn.LayerNorm(4), "mlp": nn.Sequential(nn.Linear(4, 4))})
    model = nn.ModuleDict({"layers": nn.ModuleList([block])})

    def backward(_):
        block.mlp(block.norm(torch.randn(3, 4))).sum().backward()

    with pytest.warns(UserWarning, match=r"layers.0.mlp.0 is a layer of its own") as caught:
        train(model, [sw.GradientStats("layer")], backward)
    by = eval(str(caught[0].message).partition("such as by=")[2].rstrip("."))
    (row,) = train(model, [sw.GradientStats(by)], backward)
    assert row["grad/l2/layers.0"] == row["grad/l2"]


def _group_by_rank(rank):
    train(nn.Linear(2, 1, bias=False), [sw.GradientStats(lambda name: f"g{rank}")], print)


def test_ranks_whose_groups_differ_get_an_error():
    for error in outcomes(2, _group_by_rank):
        assert "only on rank 1: grad: by('weight') = 'g1'" in str(error)
