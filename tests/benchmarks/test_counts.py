"""What the default callbacks cost, in things that can be counted."""

import gc
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import profile

import stepwatch as sw
from benchmarks.workloads import IdleOptimizer, running
from tests.support.ranks import on_ranks

REPORT_EVERY = 4


@pytest.fixture(params=["numba", "portable"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", request.param)
    return request.param


@contextmanager
def training(tensors, microbatches=1, *, watched=True):
    """Give a function that takes one step. The first report is over."""
    model = torch.nn.ParameterList(torch.ones(5) for _ in range(tensors))
    optimizer, tokens = IdleOptimizer(model.parameters()), torch.tensor(7)
    divide = sw.weighted_loss if watched else torch.div
    with running(None if watched else [], model, optimizer, report_every=REPORT_EVERY) as advance:

        def step():
            for left in reversed(range(microbatches)):
                divide(torch.cat(list(model)).square().sum(), tokens).backward()
                if not left:
                    sw.gradients_ready()
                    optimizer.step()
                    optimizer.zero_grad()
                advance()

        for _ in range(REPORT_EVERY):
            step()
        yield step


def events_by_step(*arguments, **options):
    """Profile each step up to a report. A dispatch mode would turn the fused kernel off."""
    steps = []
    with training(*arguments, **options) as step:
        for _ in range(REPORT_EVERY):
            with profile() as profiled:
                step()
            steps.append(profiled.events())
    return steps


def is_operation(event):
    return event is not None and event.name.startswith("aten::")


def added_operations(tensors, microbatches=1):
    ours, plain = (
        [
            sum(is_operation(event) and not is_operation(event.cpu_parent) for event in events)
            for events in events_by_step(tensors, microbatches, watched=watched)
        ]
        for watched in (True, False)
    )
    return [with_us - without for with_us, without in zip(ours, plain, strict=True)]


def test_operations_do_not_grow_with_the_tensors(kernel):
    assert added_operations(100) == added_operations(10)


def test_operations_a_microbatch_a_step_and_a_report(monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", "numba")
    *steps, with_report = added_operations(10)
    microbatch = added_operations(10, microbatches=2)[0] - steps[0]
    assert len(set(steps)) == 1
    assert 0 < microbatch <= 14
    assert 0 < steps[0] - microbatch <= 6
    assert 0 < (with_report - steps[0]) / REPORT_EVERY <= 10


class HostReads(TorchFunctionMode):
    """Sees the reads that dispatch no operation on a CPU."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "numpy", "cpu", "__array__")
        return function(*args, **(kwargs or {}))


def host_reads(tensors):
    counts = []
    with training(tensors, microbatches=2) as step:
        for _ in range(REPORT_EVERY):
            with profile() as profiled, HostReads() as reads:
                step()
            names = [event.name for event in profiled.events()]
            counts.append(
                reads.count + sum(map(names.count, ("aten::_local_scalar_dense", "aten::nonzero")))
            )
    return counts


def test_only_a_report_reads_values_and_no_more_for_more_tensors(kernel):
    *between, at_report = host_reads(4)
    assert between == [0] * (REPORT_EVERY - 1)
    assert at_report > 0
    assert host_reads(40) == [*between, at_report]


def _collectives(rank):
    return [
        [sum(event.name.startswith("c10d::") for event in events) for events in steps]
        for steps in (events_by_step(4), events_by_step(40, microbatches=3))
    ]


def test_one_collective_a_step_and_three_a_report_whatever_the_tensors_and_microbatches():
    assert on_ranks(2, _collectives) == [[[1, 1, 1, 1 + 3]] * 2] * 2


def test_steps_leave_no_objects_behind(kernel):
    def blocks_after(steps):
        for _ in range(steps):
            step()
        gc.collect()
        sys._clear_type_cache()  # It is bounded, but takes thousands of steps to fill.
        return sys.getallocatedblocks()

    with training(4) as step:
        early, late = blocks_after(200), blocks_after(400)
    assert late - early < 100  # One object a report would be as many.
