"""The five `grad/` keys, for every kind of gradient."""

import math

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.hosts import run
from tests.support.jobs import Job, gradient_statistics, make_batches


def one_step(model, backward, callback=None):
    sink, optimizer = sw.MemorySink(), torch.optim.SGD(model.parameters(), lr=0.0)
    callbacks = [callback or sw.GradientStats()]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for _ in loop.epoch([None]):
            backward()
            sw.gradients_ready()
            optimizer.step()
    return {key: value for row in sink.rows for key, value in row.items() if key != "step"}


def given(gradients):
    model = nn.ParameterList(torch.zeros(each.shape, dtype=each.dtype) for each in gradients)

    def backward():
        for parameter, gradient in zip(model, gradients, strict=True):
            parameter.grad = gradient

    return one_step(model, backward)


def expected(gradients, group=""):
    values = gradient_statistics(torch.cat([g.to_dense().double().flatten() for g in gradients]))
    return {key + (group and f"/{group}"): value for key, value in values.items()}


def close_to(values):
    return pytest.approx(values, rel=1e-6, abs=0, nan_ok=True)


GRADIENTS = {
    "scalar": lambda: [torch.tensor(-2.0), torch.zeros(())],
    "empty": lambda: [torch.empty(0, 3), torch.randn(4)],
    "transposed": lambda: [torch.randn(5, 7).T, torch.randn(400, 300).T],
    "strided": lambda: [torch.randn(6, 8)[::2, 1::3], torch.randn(1, 4).expand(3, 4)],
    "sparse": lambda: [torch.randn(9, 4).relu().to_sparse(), torch.randn(3)],
    "float16": lambda: [torch.full((70_000,), 6e4).half(), torch.randn(5).half()],
    "mixed": lambda: [torch.randn(300).bfloat16(), torch.randn(3), torch.randn(2).double()],
    "1e20": lambda: [torch.rand(300) * 1e20, torch.rand(300_000) * 1e20],
    "1e-25": lambda: [torch.rand(300) * 1e-25, torch.rand(300_000) * 1e-25],
    "infinite": lambda: [torch.tensor([1.0, math.inf]), torch.zeros(2)],
    "nan": lambda: [torch.ones(2), torch.tensor([math.nan, -math.inf, 0.0])],
    "many": lambda: [torch.rand(size % 300) for size in range(2000)],
}


@pytest.mark.parametrize("kind", GRADIENTS)
def test_every_kind_of_gradient(kind):
    gradients = GRADIENTS[kind]()
    assert given(gradients) == close_to(expected(gradients))


def test_with_no_gradient_nothing_is_logged():
    assert one_step(nn.Linear(2, 2), lambda: None) == {}


def test_a_sparse_embedding_with_repeated_rows():
    model = nn.Embedding(10, 3, sparse=True)
    row = one_step(model, lambda: model(torch.tensor([1, 1, 4])).square().sum().backward())
    assert row == close_to(expected([model.weight.grad]))


def test_a_lazy_module_and_a_complex_parameter():
    lazy, x = nn.LazyLinear(1, bias=False), torch.tensor([3.0, 4.0])
    assert one_step(lazy, lambda: lazy(x).sum().backward()) == close_to(expected([x]))
    assert given([torch.tensor([3 + 4j])]) == close_to(expected([x]))


class Tangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(6, 4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.norm = nn.LayerNorm(4)
        self.unused = nn.Linear(4, 4)
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embedding.weight
        self.layers[0].bias.requires_grad_(False)

    def backward(self):
        x = self.layers[1](self.layers[0](self.embedding(torch.tensor([0, 2, 2]))))
        self.head(self.norm(x)).square().sum().backward()

    def gradients(self, *prefixes):
        named = self.named_parameters()
        return [p.grad for name, p in named if name.startswith(prefixes) and p.grad is not None]


@pytest.mark.parametrize(
    ("by", "groups"),
    [
        ("all", {}),
        ("layer", {name: name for name in ("embedding", "layers.0", "layers.1", "norm")}),
        (
            "tensor",
            {f"{name}.weight": None for name in ("embedding", "layers.0", "layers.1", "norm")}
            | {"layers.1.bias": None, "norm.bias": None},
        ),
        (lambda name: "trunk" if name.startswith("layers") else None, {"trunk": "layers"}),
    ],
)
def test_tied_frozen_and_unused_parameters_in_groups(by, groups):
    model = Tangle()
    row = one_step(model, model.backward, sw.GradientStats(by=by))
    values = expected(model.gradients(""))
    for group, prefix in groups.items():
        values |= expected(model.gradients(prefix or group), group)
    assert row == close_to(values)


@pytest.mark.parametrize(
    ("match", "prefixes"),
    [
        ("layers.*.weight", ["layers.0.weight", "layers.1.weight"]),
        ("layers.1", ["layers.1"]),
        ("head.weight", ["embedding"]),
        (nn.LayerNorm, ["norm"]),
    ],
)
def test_match(match, prefixes):
    model = Tangle()
    row = one_step(model, model.backward, sw.GradientStats(match=match))
    assert row == close_to(expected(model.gradients(*prefixes)))


def test_a_match_for_nothing_fails_before_the_first_step():
    with pytest.raises(ValueError, match=r"match='layer\.\*' matches no parameter.*layers\.\d"):
        one_step(Tangle(), pytest.fail, sw.GradientStats(match="layer.*"))


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ({}, [1, 2, 3, 4, 5, 6]),
        ({"every": 3}, [3, 6]),
        ({"at": [1, 4]}, [1, 4]),
        ({"every": 3, "at": [1]}, [1, 3, 6]),
        ({"every": None, "at": None}, []),
    ],
)
def test_schedules(schedule, steps):
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(name="all"), sw.GradientStats(**schedule)]
    job = run("loop", Job(make_batches([3] * 12), callbacks, window=2))
    assert [row["step"] for row in job.rows if "grad/l2" in row] == steps
    assert job.column("grad/l2") == [job.column("all/l2")[step - 1] for step in steps]


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_unscaled_and_not_yet_clipped(host, fused):
    job = Job(
        [torch.tensor([3.0, 4.0])],
        [sw.GradientStats()],
        model=nn.Linear(2, 1, bias=False),
        loss=lambda model, x: model(x).float().sum(),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), fused=fused),
        scale=1024.0,
        clip=None if fused else 0.1,  # Lightning does not clip for a fused optimizer.
    )
    assert run(host, job).column("grad/l2") == [5.0]
