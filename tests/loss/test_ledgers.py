"""Every way of doing the loss's scalar arithmetic gives the bits of torch's own division."""

import itertools
import math
import os
import random
import warnings
from unittest.mock import patch

import pytest
import torch

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.loss import ledgers
from stepwatch.loss.float_ledger import FloatLedger
from stepwatch.loss.ledger import Ledger
from tests.support.launches import in_interpreter

ODD = [0.0, -3.0, 1e-60, 1e39, math.inf, math.nan]
TOTALS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
WEIGHTS = [torch.int64, torch.int32, torch.bool, torch.float32, torch.bfloat16, None]


def traces(ledger, count):
    """Return all that a ledger gives for seeded steps, a third of whose numbers are odd."""
    draw, found = random.Random(0), []

    def number():
        return draw.choice(ODD) if draw.random() < 1 / 3 else draw.lognormvariate(2, 3)

    def tensor(dtype):
        value = number() if dtype.is_floating_point else draw.choice([0, 1, 37, 2**24 + 1])
        return torch.tensor(value, dtype=torch.float64).to(ledger.device, dtype)

    for total, weight in itertools.islice(
        itertools.cycle(itertools.product(TOTALS, WEIGHTS)), count
    ):
        entry, mean = ledger.open(tensor(total), tensor(weight) if weight else number())
        gradient, divisor = tensor(mean.dtype), draw.choice([1, 3, 0.1])
        scale = draw.choice([None, tensor(torch.float32)])
        ledger.count(entry, draw.choice([gradient, gradient, None]), divisor, scale)
        ledger.compare(entry, gradient, draw.choice([mean, tensor(total)]), gradient, 1e-6)
        found += [entry, mean, ledger.window.clone()]
        for power, relative in ((-1, False), (-1, True), (0, True), (1, True)):
            found.append(ledger.pass_back(entry, gradient, divisor, power, relative=relative))
        if draw.random() < 0.6:
            ledger.settle(ledger.window[1], divisor, draw.choice([1, 6]))
            found += [ledger.factor.clone(), ledger.reference.clone()]
            found += [ledger.take(draw.choice([0, 0, 4])), ledger.buffer.clone()]
            ledger.reference.clamp_(2.0**-8, 2.0**24)
    return [each.cpu() for each in found]


def assert_like_torch(ledger, count):
    expected = traces(Ledger(torch.device("cpu")), count)
    torch.testing.assert_close(traces(ledger, count), expected, rtol=0, atol=0, equal_nan=True)


def test_floats_give_the_bits_of_torch():
    assert_like_torch(FloatLedger(torch.device("cpu")), 600)


def _triton(device, count):
    ledger = ledgers.ledger_for(torch.device(device))
    with warnings.catch_warnings(action="ignore"):  # The interpreter's, of NaNs.
        assert_like_torch(ledger, count)
    return type(ledger).__name__


def test_triton_gives_the_bits_of_torch():
    assert in_interpreter(_triton, "cpu", 120) == "TritonLedger"


@pytest.mark.gpu
def test_triton_gives_the_bits_of_torch_on_a_gpu():
    assert _triton("cuda", 240) == "TritonLedger"


def test_a_ledger_that_fails_its_check_is_not_used():
    ledgers._triton_works.cache_clear()
    broken = type("Broken", (Ledger,), {"settle": lambda *_: None})
    with (
        patch.object(ledgers, "fused_kernel_name", lambda device: "triton"),
        patch.object(ledgers, "_triton_ledger", broken),
        pytest.warns(RuntimeWarning, match="self-check"),
    ):
        assert type(ledgers.ledger_for(torch.device("cpu"))) is Ledger
    ledgers._triton_works.cache_clear()


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs the compiler")
def test_programs_compile_for_sm_90():
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from stepwatch.loss import triton_ledger

    narrow = dict.fromkeys(["mean", "gradient", "passed", "scale", "loss", "seed"], "*fp32")
    for name in ("open_call", "pass_back", "count", "compare", "settle", "take"):
        program = getattr(triton_ledger, name)
        types = narrow | ({"total": "*bf16", "weight": "*i64"} if name == "open_call" else {})
        signature = {p.name: p.annotation or types.get(p.name, "*fp64") for p in program.params}
        target = GPUTarget("cuda", 90, 32)
        source = ASTSource(program, signature)
        ptx = triton.compile(source, target, triton_ledger.OPTIONS).asm["ptx"]
        assert "div.full" not in ptx and "div.approx" not in ptx


@pytest.mark.parametrize("kernel", ["numba", "portable"])
@pytest.mark.parametrize("dtype", TOTALS)
def test_with_the_hosts_scaling_the_gradient_is_that_of_a_division(kernel, dtype, monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", kernel)
    model = torch.nn.ParameterList([torch.tensor([0.3, 1.7], dtype=dtype)])
    (parameter,), optimizer = model, torch.optim.SGD(model.parameters(), lr=0)
    wide = torch.promote_types(dtype, torch.float32)
    callbacks = [sw.MicrobatchLoss(scaling="host")]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[]) as loop:
        for weight in loop.epoch([3, 7, 0.1, 1234567]):
            divided = parameter.square().sum().to(wide) / torch.tensor(weight, dtype=wide)
            (expected,) = torch.autograd.grad(divided, parameter)
            sw.weighted_loss(parameter.square().sum(), weight).backward()
            assert torch.equal(parameter.grad, expected)
            optimizer.step()
            optimizer.zero_grad()
