"""What the readers of gradients and weights would launch on a GPU."""

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.launches import counting_launches, in_interpreter

CALLBACKS = {
    "correction": list,
    "statistics": lambda: [sw.GradientStats(), sw.GradientStats("tensor", name="each")],
    "not due": lambda: [sw.GradientStats(every=100)],
    "guard": lambda: [sw.NonFiniteGuard(check="report")],
    "optimizer": lambda: [sw.OptimizerStats()],
    "weights": lambda: [sw.TensorStats("param", ["l2", "std"], by="tensor")],
    "updates": lambda: [sw.TensorStats("update", ["update_ratio", "absmax"], by="tensor")],
}


def _launches_of_a_step(callbacks, tensors):
    model = nn.ParameterList(torch.ones(3, dtype=torch.bfloat16) for _ in range(tensors))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
    with LoopAdapter(
        [sw.MicrobatchLoss(), *callbacks], model=model, optimizer=optimizer, sinks=[]
    ) as loop:
        batches = loop.epoch([3, 4, 5])
        weight = next(batches)
        for _ in range(2):
            optimizer.zero_grad()
            sw.weighted_loss(torch.cat(list(model)).sum(), weight).backward()
            with counting_launches() as launches:
                optimizer.step()
                weight = next(batches)
    return launches


def _all_launches():
    return {
        name: [_launches_of_a_step(make(), n) for n in (2, 5)] for name, make in CALLBACKS.items()
    }


@pytest.fixture(scope="module")
def launches():
    pytest.importorskip("triton")
    return in_interpreter(_all_launches)


@pytest.mark.parametrize("name", CALLBACKS)
def test_launches_do_not_grow_with_the_tensors(launches, name):
    few, more = launches[name]
    assert few == more


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("statistics", 4),
        ("not due", 0),
        ("guard", 7),
        ("optimizer", 10),
        ("weights", 4),
        ("updates", 9),
    ],
)
def test_what_a_callback_adds_to_the_correction(launches, name, most):
    added = len(launches[name][0]) - len(launches["correction"][0])
    assert added <= most, launches[name][0]
