"""Modules that are called from several threads at once."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest
import torch
from torch import nn

import stepwatch as sw
from tests.support.loops import train


class Tower(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = nn.Parameter(torch.tensor(shift))

    def forward(self, x, before=int, after=int):
        before()
        sw.observe("shift", self.shift.expand(4))
        after()
        return x + self.shift


def towers():
    return nn.ModuleDict({"a": Tower(1.0), "b": Tower(100.0)})


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def test_threads_do_not_share_scratch_or_lose_updates(pool, monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", "portable")
    model, both = towers(), Barrier(2, timeout=60)

    def backward(x):
        calls = [pool.submit(tower, x, after=both.wait) for tower in model.values()]
        sum(call.result().sum() for call in calls).backward()

    stats = sw.TensorStats("output", "mean", match=Tower, by="tensor")
    frozen = torch.optim.SGD(model.parameters(), lr=0)
    rows = train(model, [stats], backward, [torch.zeros(1024, 1024)] * 100, optimizer=frozen)
    assert rows == [{"output/mean": 50.5, "output/mean/a": 1, "output/mean/b": 100}] * 100


def overlap(pool, first, second):
    """The second call begins inside the first, and the first ends inside the second."""
    in_first, in_second, first_done = Event(), Event(), Event()
    one = pool.submit(*first, before=lambda: (in_first.set(), in_second.wait(60)))
    in_first.wait(60)
    other = pool.submit(*second, before=lambda: (in_second.set(), first_done.wait(60)))
    result = one.result()
    first_done.set()
    (result + other.result()).sum().backward()


def test_each_call_has_its_own_residual(pool):
    model, x = towers(), torch.zeros(4)
    stats = sw.TensorStats("residual", "absmax", match="a")
    rows = train(model, [stats], lambda _: overlap(pool, (model.a, x), (model.a, x + 50)))
    assert rows == [{"residual/absmax": 1}]


def test_an_observed_tensor_belongs_to_the_module_of_its_thread(pool):
    model, x = towers(), torch.zeros(4)
    stats = sw.TensorStats("shift", "mean", by="tensor")
    rows = train(model, [stats], lambda _: overlap(pool, (model.a, x), (model.b, x)))
    assert rows == [{"shift/mean": 50.5, "shift/mean/a": 1, "shift/mean/b": 100}]


def test_a_thread_observes_for_the_module_that_started_it(pool):
    def in_a_thread():
        pool.submit(sw.observe, "inner", torch.ones(2)).result()

    model, stats = towers(), sw.TensorStats("inner", "mean", by="tensor")
    rows = train(model, [stats], lambda _: model.b(torch.ones(()), in_a_thread).backward())
    assert rows == [{"inner/mean": 1, "inner/mean/b": 1}]
