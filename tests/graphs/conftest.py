import pytest
import torch

from stepwatch.graphs.recorded import RecordedGraph


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test on a real CUDA graph, and on the recorded one that stands in for it."""
    if request.param == "cpu":
        monkeypatch.setattr("stepwatch.integrations.loop.graph_for", lambda _: RecordedGraph())
    return torch.empty(0, device=request.param).device


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
