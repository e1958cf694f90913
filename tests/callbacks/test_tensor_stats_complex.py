"""The two parts of a complex number count as two values, whatever the source."""

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.metrics import GradientStatistics
from tests.support.loops import train


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3, dtype=torch.complex128))

    def forward(self, x):
        return (x @ self.weight.mH).conj()  # Both the gradient and the output are lazy conjugates.


def statistics(tensor):
    parts = torch.cat([tensor.real, tensor.imag])
    return {"l2": parts.norm().item(), "mean": parts.mean().item(), "std": parts.std(False).item()}


@pytest.mark.parametrize("source", ["param", "grad", "update", "output", "residual", "output_grad"])
def test_sources(source):
    model, x = nn.Sequential(Rotation()), torch.randn(4, 3, dtype=torch.complex128)
    weight, output = model[0].weight, model(x)
    gradient, output_gradient = torch.autograd.grad(output.abs().sum(), [weight, output])
    tensors = {"param": weight, "grad": gradient, "update": -0.1 * gradient, "output": output}
    tensors |= {"residual": output - x, "output_grad": output_gradient}
    expected = {f"{source}/{name}": v for name, v in statistics(tensors[source]).items()}
    callback = sw.TensorStats(source, ["l2", "mean", "std"])
    (row,) = train(model, [callback], lambda _: model(x).abs().sum().backward())
    assert row == pytest.approx(expected, rel=1e-9)


def test_the_metric_takes_a_lazy_conjugate():
    values = GradientStatistics()(torch.tensor([3 + 4j]).conj())
    assert (values["l2"], values["mean"]) == (5, -0.5)


def test_a_logged_value_is_refused():
    class Logs(sw.Callback):
        def on_microbatch_end(self, state):
            state.log("phase", torch.tensor(1j))

    with pytest.raises(TypeError, match=r"'phase'.* is complex"):
        train(Rotation(), [Logs()], lambda _: None)
