"""What only a real GPU can show."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from stepwatch.metrics.kernels import Summarizer
from tests.graphs.training import no_waiting
from tests.metrics.kernels.support import GPU, assert_summarizes

pytestmark = [*GPU, pytest.mark.filterwarnings("error:.*failed its self-check")]


@pytest.fixture(params=["portable", "triton"])
def on_gpu(request, monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", request.param)
    return Summarizer()


def gradients():
    tensors = [torch.randn(size, device="cuda") for size in (5_000_000, 300, 0, 9000)]
    return [*tensors, tensors[1].bfloat16(), tensors[3][::2]]


def test_replays_at_new_addresses_between_eager_calls(on_gpu):
    warm_up, first, second = gradients(), gradients(), gradients()
    lists = [first, second, first[:1]]
    on_gpu(warm_up)
    on_gpu(warm_up[:1])
    due = torch.ones((), dtype=torch.bool, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        summaries = [on_gpu(tensors, due).clone() for tensors in lists]
    for measured in (True, False, True):
        eager = gradients()[::-1]
        assert_summarizes(on_gpu(eager), eager)
        for tensor in first + second:
            tensor.normal_()
        due.fill_(measured)
        graph.replay()
        if measured:
            for summary, tensors in zip(summaries, lists, strict=True):
                assert_summarizes(summary, tensors)


def test_never_waits_for_the_device(on_gpu):
    on_gpu(gradients())
    tensors = gradients()
    with no_waiting(tensors[0].device):
        summary = on_gpu(tensors)
    assert_summarizes(summary, tensors)


def test_takes_three_launches(monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", "triton")
    summarize, tensors = Summarizer(), gradients()[:-1] * 50
    summarize(tensors)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        summarize(tensors)
        torch.cuda.synchronize()
    assert 0 < sum(event.device_type.name == "CUDA" for event in profiler.events()) <= 3
