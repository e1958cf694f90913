"""The CPU kernel among threads, processes and caches."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from stepwatch.metrics.kernels import MOMENTS, PEAKS, SUMS, Summarizer
from tests.metrics.kernels.support import assert_summarizes, run_python

pytest.importorskip("numba")


@pytest.fixture
def automatic(monkeypatch):
    monkeypatch.delenv("STEPWATCH_KERNEL", raising=False)
    threads = torch.get_num_threads()
    yield Summarizer()
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("due", "fused"), [(None, True), (torch.tensor(True), False)])
def test_is_the_default_outside_captured_regions(automatic, due, fused):
    tensors = [torch.randn(9, 9).t(), torch.randn(5).bfloat16()]
    automatic(tensors)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        automatic(tensors, due)
    assert any(event.name == "aten::sum" for event in profiler.events()) != fused


def test_threads_change_no_bit(automatic):
    tensors = [torch.randn(3_500_000), *(torch.randn(size) for size in range(600))]
    summaries = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        summaries.append(automatic(tensors).clone())
        assert torch.get_num_threads() == threads
    assert_summarizes(summaries[0], tensors)
    assert all(torch.equal(summary, summaries[0]) for summary in summaries)


def test_nor_with_a_scale_moments_and_changes(automatic):
    summarize, states = Summarizer([*SUMS, *PEAKS, MOMENTS]), []
    since = [torch.randn(2_200_000) + 5, torch.randn(300_000).bfloat16()]
    for threads in (1, 2):
        torch.set_num_threads(threads)
        tensors, state = [old.clone() for old in since], summarize.new_state(4, "cpu")
        rows = summarize(tensors, scale=torch.tensor(-1.0, dtype=torch.float64))
        summarize.merge_into(state, rows, (0, 1))
        summarize.add_to(state, tensors, (2, 3), since=since)
        states.append(state)
    assert torch.equal(*states)
    assert_summarizes(states[0], [factor * old for factor in (-1, -2) for old in since])


def test_fork_and_exit_with_an_unwritable_cache(tmp_path):
    script = """
import atexit, os, random, signal, threading, torch
from torch.utils.data import DataLoader
from stepwatch.metrics.kernels import Summarizer

summarize, x = Summarizer(), torch.ones(3_000_000)
total = lambda *_: summarize([x])[0, 1].item()
state = random.getstate()
torch.set_num_threads(1)
print(total(), threading.active_count(), random.getstate() == state)
torch.set_num_threads(2)
print(total(), threading.active_count(), flush=True)
if not (child := os.fork()):
    signal.alarm(60)
    print(total(), threading.active_count(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(*DataLoader([0], collate_fn=total, num_workers=1, multiprocessing_context="fork"))
atexit.register(lambda: print(total()))
"""
    (tmp_path / "file").touch()
    output = run_python(
        *("-W", "error:stepwatch", "-c", script),
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
    )
    total = "3000000.0"
    assert output.splitlines() == [f"{total} 1 True", f"{total} 2", f"{total} 2", total, total]
