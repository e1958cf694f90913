"""A training test: the guards fail a broken run, and a golden file fails a changed one.

Run `pytest examples/test_training.py`. After a change that you intend, add `--stepwatch-update`.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter

STEPS = 30


def train(optimizer_name, callbacks):
    torch.manual_seed(0)
    float64 = {"dtype": torch.float64}  # So that the golden files fit any CPU.
    model = nn.Sequential(nn.Linear(8, 16, **float64), nn.Tanh(), nn.Linear(16, 1, **float64))
    optimizer = {
        "sgd": torch.optim.SGD(model.parameters(), lr=0.05),
        "adamw": torch.optim.AdamW(model.parameters(), lr=0.03),
    }[optimizer_name]
    batches = [(x, x.sum(1, keepdim=True)) for x in torch.rand(STEPS, 32, 8, **float64) * 2 - 1]

    sink = sw.MemorySink()
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for inputs, targets in loop.epoch(batches):
            total = F.mse_loss(model(inputs), targets, reduction="sum")
            sw.weighted_loss(total, len(inputs)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return sink.rows


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
def test_training(optimizer_name, stepwatch_golden):
    callbacks = [
        sw.MicrobatchLoss(),
        sw.TensorStats("grad", "l2"),
        sw.EmptyDataloaderGuard(),
        sw.NonFiniteGuard(),
        sw.HealthGuard("raise"),
        sw.ExpectationGuard(min_steps=STEPS, ends={"train/loss": (None, 0.5)}, gradients=True),
    ]
    stepwatch_golden(train(optimizer_name, callbacks), rtol=1e-5, tolerance={"grad/*": 1e-4})
