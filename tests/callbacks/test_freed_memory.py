"""A tensor whose storage was freed is an error that names it, where a read would crash."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepwatch as sw
from stepwatch.metrics import GradientStatistics, TensorStatistics
from tests.support.loops import train
from tests.support.ranks import on_ranks

STATISTICS = pytest.mark.parametrize("statistic", ["l2", "kurtosis"])  # By a kernel, and by blocks.


def free(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def freed(*shape):
    """A view with an offset, whose address is not even null."""
    return free(torch.ones(2, *shape)[1])


def run(*callbacks, after=lambda model: None, model=None):
    model = model or nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def backward(x):
        sw.weighted_loss(model(x).sum(), len(x)).backward()
        after(model)

    return train(model, list(callbacks), backward, [torch.ones(2, 4)])


@STATISTICS
@pytest.mark.parametrize("source", ["param", "update"])
def test_a_parameter(source, statistic):
    with pytest.raises(RuntimeError, match=r"The parameter 1\.bias .* freed"):
        run(sw.TensorStats(source, statistic), after=lambda model: free(model[1].bias))


class ReadsGradients(sw.Callback):
    def on_gradients_ready(self, state):
        GradientStatistics().update(state.gradients.values())


@pytest.mark.parametrize(
    "callback",
    [
        sw.MicrobatchLoss(),
        sw.GradientStats(),
        sw.TensorStats("grad", "kurtosis"),
        sw.NonFiniteGuard(),
        ReadsGradients(),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_a_gradient(callback):
    with pytest.raises(RuntimeError, match=r"The gradient of 1\.weight .* freed"):
        run(callback, after=lambda model: free(model[1].weight.grad))


class Leaky(nn.Module):
    """Gives its parts tensors with no memory, which the training itself never reads."""

    def __init__(self):
        super().__init__()
        self.linear, self.takes, self.gives = nn.Linear(4, 4), nn.Identity(), nn.Identity()
        self.gives.forward = lambda x: freed(*x.shape)

    def forward(self, x):
        sw.observe("hidden", freed(2, 4))
        sw.observe("masked", x, free(torch.ones(2, dtype=torch.bool)))
        self.takes(freed(2, 4))
        self.gives(x)
        return self.linear(x)


@STATISTICS
@pytest.mark.parametrize(
    ("source", "match", "named"),
    [
        ("input", "takes", "'input' of takes"),
        ("output", "gives", "'output' of gives"),
        ("residual", "takes", "'input' of takes"),
        ("residual", "gives", "'output' of gives"),
        ("hidden", None, "'hidden' of the model"),
        ("masked", None, "'masked' of the model"),
    ],
)
def test_an_activation(source, match, named, statistic):
    with pytest.raises(RuntimeError, match=f"The {named} .* freed"):
        run(sw.TensorStats(source, statistic, match=match), model=Leaky())


def test_the_search_for_a_nan_passes_over_it():
    (row,) = run(sw.MicrobatchLoss(), sw.NonFiniteGuard(locate=True), model=Leaky())
    assert row["train/weight"] == 2


@STATISTICS
@pytest.mark.parametrize("mask", [None, torch.tensor([True, False])])
def test_a_metric(statistic, mask):
    with pytest.raises(RuntimeError, match=r"shape \(2, 4\).* freed"):
        TensorStatistics([statistic]).update(freed(2, 4), mask)


def _train_gathered_copies(rank):
    model, mesh = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), init_device_mesh("cpu", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    with torch.no_grad():
        model(torch.ones(1, 4))  # The root now shows its gathered copies to the optimizer.
    with pytest.raises(sw.ExpectationError, match=r"no optimizer holds 1\.weight and 1\.bias"):
        run(sw.NonFiniteGuard(), sw.ExpectationGuard(gradients=True), model=model)


def test_an_optimizer_that_holds_fsdps_gathered_copies():
    on_ranks(2, _train_gathered_copies)
