"""The arguments of `TensorStats`, its specs, and parameters that come and go."""

import pytest
import torch
from torch import nn

import stepwatch as sw
from tests.support.loops import train, watch
from tests.support.ranks import on_ranks
from tests.taps.test_activations import Block, Stack, one_step


@pytest.mark.parametrize(
    ("source", "stats", "options", "message"),
    [
        ("ouput", "l2", {}, "no source 'ouput'. Did you mean 'output'"),
        ("grads", "l2", {}, "Did you mean 'grad'"),
        ("Gradients", "l2", {}, "Did you mean 'grad'"),
        ("output-grad", "l2", {}, "Did you mean 'output_grad'"),
        ("", "l2", {}, "source must be some text"),
        ("grad", "l2", {"name": 3}, "name must be some text"),
        ("grad", "abs_max", {}, "no statistic 'abs_max'. Try: absmax"),
        ("grad", [], {}, "stats is empty"),
        ("grad", ["l2", "l2"], {}, "has 'l2' twice"),
        ("grad", [torch.mean], {}, "stats takes names and instances of Statistic"),
        ("grad", "update_ratio", {}, "needs the source 'update'"),
        ("output", "replica_drift", {}, "needs 'param', 'grad' or 'update'"),
        ("grad", "l2", {"by": "module"}, "by must be 'all', 'layer', 'tensor' or a function"),
        ("grad", "l2", {"match": nn.ReLU()}, "match must be a glob over names or a module class"),
        ("grad", "l2", {"every": 0}, "every must be a whole number of 1 or more"),
    ],
)
def test_bad_arguments(source, stats, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.TensorStats(source, stats, **options)


@pytest.mark.parametrize("name", ["output_gate", "input_ids", "gate", "q_input", "output2"])
def test_a_name_that_only_resembles_a_source_can_be_observed(name):
    rows = train(nn.Linear(1, 1), [watch(name, ["max"])], lambda _: sw.observe(name, torch.ones(1)))
    assert rows == [{f"{name}/max": 1}]


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([watch("output", match="layer.0")], "matches no module that is called.*layers.0"),
        ([watch("output", match="layers")], "matches no module that is called"),
        ([watch("hidden", match=nn.Conv1d)], "match='Conv1d' matches no module"),
        ([watch("residual", match="head")], r"head has no residual.*\(5, 1\).*\(5, 4\)"),
        ([watch("grad", ["l2"]), sw.GradientStats()], "grad/l2.*name="),
    ],
)
def test_choices_that_do_not_fit_the_run(callbacks, message):
    with pytest.raises(ValueError, match=message):
        one_step(Stack(), callbacks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0],), "takes a tensor"),
        ((torch.ones(2, 3), torch.ones(3)), r"mask has shape \(3,\), but must have the leading"),
    ],
)
def test_bad_observations(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(nn.Linear(1, 1), [watch("x")], lambda _: sw.observe("x", *arguments))


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"by": "layer"}, ["first", "layers.0", "layers.1", "head"]),
        ({"match": Block}, ["layers.0", "layers.1"]),
        ({"match": "*.linear"}, ["layers.0.linear", "layers.1.linear"]),
        ({"match": nn.Dropout, "by": "layer"}, ["layers.0", "layers.1"]),
    ],
)
def test_keys(options, groups):
    row = one_step(Stack(), [watch("output", ["rms"], name="out", **options)])
    assert set(row) == {"out/rms", *(f"out/rms/{group}" for group in groups)}


def test_specs_give_what_the_constructor_gives():
    def rows(callbacks):
        model, x = Stack(), torch.ones(2, 4).double()
        return train(model, callbacks, lambda _: model(x).sum().backward(), range(3))

    specs = ["layer-grad-l2:2, layer-grad-absmax:2", "output_grad-mean_row_l2 tensor-hidden-std:3"]
    by_hand = [
        sw.TensorStats("grad", ["l2", "absmax"], by="layer", every=2),
        sw.TensorStats("output_grad", "mean_row_l2"),
        sw.TensorStats("hidden", "std", by="tensor", every=3),
    ]
    found = rows(sw.TensorStats.from_specs(specs, observed=["hidden"]))
    assert found == rows(by_hand)
    assert [len(row) for row in found] == [1, 11, 4]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (
            "layer-wgrad-l2:50",
            "Bad spec 'layer-wgrad-l2:50'. There is no source 'wgrad'. Try: grad",
        ),
        ("layers-grad-l2", "Try: layer-grad"),
        ("grad-l3", "no statistic 'l3'. Try: l2"),
        ("l2", r"A spec is \[<by>-\]<source>-<statistic>\[:<every>\]"),
        ("grad-l2:0", "The interval must be a whole number of 1 or more"),
        ("grad-l2:often", "The interval must be a whole number of 1 or more"),
        ("grad-l2:5 layer-grad-l2", "both log grad/l2"),
    ],
)
def test_bad_specs(specs, message):
    with pytest.raises(ValueError, match=message):
        sw.TensorStats.from_specs(specs)


def with_a_late_parameter(in_model_from_start):
    model = nn.ParameterDict({"early": torch.tensor([6.0])})
    late, optimizer = nn.Parameter(torch.tensor([8.0])), torch.optim.SGD(model.parameters(), 0.0)
    if in_model_from_start:
        model["late"] = late

    def backward(step):
        if step == 2:
            optimizer.add_param_group({"params": [late]})
        (model["early"] * 3 + late * 4).sum().backward()
        if step == 1:
            late.grad = None

    callbacks = [sw.GradientStats(by="tensor")]
    return [
        row["grad/l2"] for row in train(model, callbacks, backward, [1, 2], optimizer=optimizer)
    ]


@pytest.mark.parametrize("in_model_from_start", [True, False])
def test_a_parameter_that_joins_the_optimizer_later_counts_from_then_on(in_model_from_start):
    assert with_a_late_parameter(in_model_from_start) == [3, 5]


def _late_parameters(rank):
    assert with_a_late_parameter(True) == [3, 5]
    with pytest.warns(UserWarning, match="By step 2 an optimizer has parameters that did not"):
        assert with_a_late_parameter(False) == [3, 3]


def test_several_ranks_warn_of_a_parameter_that_is_new():
    on_ranks(2, _late_parameters)


def test_an_update_and_its_ratio_are_of_the_parameters_that_train():
    model = nn.ParameterDict({"trained": torch.tensor([10.0]), "frozen": torch.tensor([99.0])})
    model["frozen"].requires_grad_(False)
    callback = sw.TensorStats("update", ["mean", "update_ratio"])
    (row,) = train(model, [callback], lambda _: (model["trained"] * 20).sum().backward())
    assert row == {"update/mean": -2, "update/update_ratio": 0.2}
