"""Steps that are skipped on the device, inside a graph."""

import pytest
import torch
from torch import nn

import stepwatch as sw
from tests.graphs.training import Net, Training, adam, assert_same, masked_batches
from tests.support.spikes import assert_identical, dropped


def train(device, batches, callback, *, graph=None, scaled=False, optimizer=None):
    model = nn.Sequential(nn.BatchNorm1d(4).double(), Net())
    scaler = torch.amp.GradScaler(device.type, init_scale=4) if scaled else None
    callbacks = [sw.MicrobatchLoss(), sw.OptimizerStats(), callback]
    training = Training(device, callbacks, optimizer or adam(device), scaler, model)
    with training.loop as loop:
        whole = loop.graphed(training.step) if graph == "step" else training.step
        part = loop.graphed(lambda batch: (training.backward(batch), sw.gradients_ready()))
        for batch in loop.epoch(batches):
            if graph == "gradients":
                part(batch)
                training.update()
            else:
                whole(batch)
    return training


@pytest.mark.parametrize(("graph", "scaled"), [("step", 0), ("step", 1), ("gradients", 0)])
def test_replays_drop_the_spikes(device, graph, scaled):
    batches = masked_batches(14, device)
    batches[9]["y"] += 100
    batches[11]["y"] += 100
    replayed, eager, clean = (
        train(device, given, sw.SkipSpikes(window=8), graph=how, scaled=scaled)
        for given, how in [
            (batches, graph),
            (batches, None),
            ([*batches[:9], batches[10], *batches[12:]], None),
        ]
    )
    assert (dropped(replayed.rows), replayed.python_calls) == ([10, 12], 4)
    assert_same(replayed, eager)
    assert_identical(eager.model.state_dict(), clean.model.state_dict())


def test_an_optimizer_that_is_not_fused_is_refused(device):
    with pytest.raises(RuntimeError, match=r"SkipSpikes calls .* fused=True"):
        batches = masked_batches(5, device)
        train(device, batches, sw.SkipSpikes(), graph="step", optimizer=torch.optim.SGD)


class SkipsAll(sw.Callback):
    def on_gradients_ready(self, state):
        state.skip_step(state.weight > 0, on_device=True)


def test_a_managed_hook_skips_only_at_its_steps(device):
    batches = masked_batches(9, device)
    replayed = train(device, batches, SkipsAll(every=3), graph="step")
    applied = [row["step"] for row in replayed.rows if "optimizer/lr" in row]
    assert (applied, replayed.python_calls) == ([1, 2, 4, 5, 7, 8], 4)
    assert_same(replayed, train(device, batches, SkipsAll(every=3)))
