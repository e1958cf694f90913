"""What the portable kernel costs, in things that can be counted."""

import gc
import tracemalloc

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from stepwatch.metrics.kernels import MOMENTS, PEAKS, SUMS, Summarizer, plans
from tests.metrics.kernels.support import Recording, assert_summarizes


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", "portable")
    return Summarizer()


def test_operations_do_not_grow_with_small_tensors(portable):
    def operations(count):
        tensors = [torch.ones(8, 9) for _ in range(count)]
        portable(tensors)
        with Recording() as recording:
            portable(tensors)
        return len(recording.calls)

    assert operations(400) == operations(4) < 60


def test_nor_with_moments_changes_and_a_state(portable):
    def operations(count):
        tensors, groups = [torch.ones(8, 9) for _ in range(count)], tuple(range(count))
        state = torch.zeros(count, 13, dtype=torch.float64)
        portable.add_to(state, tensors, groups, since=tensors)
        with Recording() as recording:
            portable.add_to(state, tensors, groups, since=tensors)
        return len(recording.calls)

    assert operations(100) == operations(4)


def use_every_method(tensors):
    summarize, device = Summarizer([*SUMS, *PEAKS, MOMENTS]), tensors[0].device
    state, groups = summarize.new_state(3, device), tuple(i % 3 for i in range(len(tensors)))
    due = torch.ones((), dtype=torch.bool, device=device)
    summarize(tensors[:1], due, scale=torch.full((), 2, dtype=torch.float64, device=device))
    summarize.add_to(state, tensors, groups, due)
    summarize.add_to(state, tensors, groups, due, since=tensors)
    return summarize.take(state)


def test_reads_no_value(portable):
    # Meta tensors have none, so any read raises.
    sizes = (0, 5, 300, 2**23)
    tensors = [torch.empty(size, device="meta") for size in sizes]
    assert portable(tensors).shape == (4, 8)
    assert use_every_method(tensors).shape == (3, 13)


def test_scratch_is_under_8_mb(portable):
    large = torch.ones(1500, 1500)
    tensors = [large, large.half(), large[:, ::2], large.t(), large.long()]
    tensors += [torch.ones(size, dtype=torch.float64) for size in [1] * 2000 + [3000] * 200]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        use_every_method(tensors)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert 1e6 < torch.tensor(changes).cumsum(0).max() < 8e6


def test_plans_are_bounded(portable, monkeypatch):
    monkeypatch.setattr(plans, "_CAPACITY", 500)

    def memory_after(sizes):
        for size in sizes:
            portable([torch.ones(size), torch.ones(2)])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = memory_after(range(1, 50)), memory_after(range(50, 250))
    finally:
        tracemalloc.stop()
    assert late - early < 50_000


def test_a_captured_plan_outlives_the_bound(portable, monkeypatch):
    monkeypatch.setattr(plans, "_CAPACITY", 0)
    tensors = [torch.randn(3), torch.randn(4)]
    portable(tensors)
    for _ in range(2):
        with monkeypatch.context() as capture:
            capture.setattr(plans, "is_capturing", lambda device: True)
            assert_summarizes(portable(tensors), tensors)
            with pytest.raises(RuntimeError, match="warm-up"):
                portable(tensors * 2)
        for size in range(5, 9):
            portable([torch.ones(size), torch.ones(1)])
