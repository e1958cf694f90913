"""A plain loop logs the reference's numbers: eager, graphed and compiled."""

import pytest
import torch

from stepwatch.graphs.recorded import RecordedGraph
from tests.gpu.training import (
    DEVICES,
    TOLERANCES,
    Loop,
    assert_rows,
    classifier,
    joined_windows,
    microbatches,
    reference,
    weighted,
)
from tests.graphs.training import no_waiting


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_each_precision(device, dtype):
    rows = Loop(classifier().to(device), device, dtype).run(microbatches(device))
    assert_rows(rows, reference(microbatches()), dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_no_wait_between_reports(device):
    """The steps include `HealthGuard`'s probes, and the epoch's end makes the only report."""
    training = Loop(classifier().to(device), device, report_every=100)
    with training.adapter as loop:
        batches = loop.epoch(joined_windows(microbatches(device, steps=18)))
        for _ in range(2):  # The kernels check themselves at their first use.
            training.step(next(batches))
        with no_waiting(torch.device(device)):
            for _ in range(16):
                training.step(next(batches))
        assert not training.rows
        assert next(batches, None) is None
    assert_rows(training.rows, reference(microbatches(steps=18)))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_a_graphed_step(device, dtype, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("stepwatch.integrations.loop.graph_for", lambda _: RecordedGraph())
    rows = Loop(classifier().to(device), device, dtype).run_graphed(microbatches(device), warmup=2)
    assert_rows(rows, reference(microbatches()), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "part"), [(None, "loss"), ("reduce-overhead", "loss"), ("reduce-overhead", "model")]
)
def test_compiled_code_with_accumulation(mode, part, device="cuda"):
    torch.compiler.reset()
    model = classifier().to(device)
    model = torch.compile(model, mode=mode) if part == "model" else model
    compiled = torch.compile(weighted, mode=mode) if part == "loss" else weighted

    def loss(model, batch):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(model, batch)

    training = Loop(model, device, loss=loss)
    training.set_to_none = False
    for parameter in model.parameters():  # A replay would overwrite gradients in its own memory.
        parameter.grad = torch.zeros_like(parameter)
    assert_rows(training.run(microbatches(device)), reference(microbatches()))
