"""What only a device has: its memory, its streams, and room for a vast tensor."""

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.metrics import GradientStatistics
from tests.support.loops import train

pytestmark = pytest.mark.gpu


def test_vitals():
    model, batches = nn.Linear(64, 64).cuda(), torch.ones(3, 8, 64, device="cuda")
    callbacks = [sw.DeviceMemory(), sw.Throughput()]
    *_, row = train(model, callbacks, lambda batch: model(batch).sum().backward(), batches)
    assert row["memory/peak"] == torch.cuda.max_memory_allocated()
    assert row["memory/total"] == torch.cuda.mem_get_info()[1]
    assert row["throughput/steps_per_second"] > 0


def test_modules_that_run_on_streams_of_their_own(device="cuda"):
    cuda, model = torch.get_device_module(device), nn.ModuleList(nn.Linear(512, 512) for _ in "ab")
    model.to(device)
    streams, norms = [cuda.Stream() for _ in model], []

    def backward(batch):
        main, outputs = cuda.current_stream(), []
        for branch, stream in zip(model, streams, strict=True):
            stream.wait_stream(main)
            with cuda.stream(stream):
                outputs.append(branch(batch))
        for stream in streams:
            main.wait_stream(stream)
        both = torch.cat(outputs)
        norms.append(both.detach().double().norm())
        both.mean().backward()

    batches = torch.randn(20, 4096, 512, device=device)
    rows = train(model, [sw.TensorStats("output", "l2", match=nn.Linear)], backward, batches)
    assert [row["output/l2"] for row in rows] == pytest.approx(torch.stack(norms).tolist())


def test_more_elements_than_int32_counts():
    size = 2**31 + 1000
    if torch.cuda.mem_get_info()[0] < 3 * size:
        pytest.skip("needs 6 GiB of free memory")
    values = torch.zeros(size, dtype=torch.bfloat16, device="cuda")
    values[0], values[-1] = 3, -4
    metric = GradientStatistics().cuda()
    metric.update([values])
    found = {key: value.item() for key, value in metric.compute().items()}
    assert (found["l2"], found["absmax"]) == (5, 4)
    assert found["mean"] == pytest.approx(-1 / size, rel=1e-9, abs=0)
