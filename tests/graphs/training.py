"""A model and a loop to run with and without graphs. It imports no host, for the GPU's sake."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.graphs.graph import CudaGraph
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.integrations.loop import LoopAdapter
from tests.support.jobs import make_batches, total_and_weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.up(x).tanh()
        sw.observe("hidden", hidden)
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        torch.manual_seed(1)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(4, 1)
        self.double()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def watchers():
    return [
        sw.MicrobatchLoss(),
        sw.GradientStats(by="layer"),
        sw.TensorStats("output", ["rms", "absmax", "std"], by="layer", every=2),
        sw.TensorStats("input", "mean", match="*.down", by="tensor", at=[2, 7]),
        sw.TensorStats("residual", "l2", every=3),
        sw.TensorStats("output_grad", "l2", by="layer", every=3),
        sw.TensorStats("hidden", "absmean", by="layer", every=5),
        sw.TensorStats("param", "l2", every=4),
        sw.TensorStats("update", ["l2", "update_ratio"], every=3),
    ]


def masked_batches(count, device="cpu", seed=2):
    """Batches of one shape, with unequal weights."""
    batches = make_batches([6] * count, seed=seed)
    for index, batch in enumerate(batches):
        batch["mask"] = torch.arange(6) <= (index * 5 + 2) % 6
    return [{key: tensor.to(device) for key, tensor in batch.items()} for batch in batches]


class Training:
    def __init__(self, device, callbacks=None, optimizer=None, scaler=None, model=None, **options):
        self.device, self.scaler = device, scaler
        self.model = (Net() if model is None else model).to(device)
        self.optimizer = (optimizer or sgd)(self.model.parameters())
        self.callbacks = watchers() if callbacks is None else callbacks
        sink = sw.MemorySink()
        self.rows, self.calls = sink.rows, []
        options = {"report_every": 1000, "sinks": [sink], "scaler": scaler, **options}
        self.loop = LoopAdapter(
            self.callbacks, model=self.model, optimizer=self.optimizer, **options
        )

    @property
    def python_calls(self):
        return len(self.calls)

    def backward(self, batch):
        self.calls.append(None)
        loss = sw.weighted_loss(*total_and_weight(self.model, batch))
        sw.record(outputs={"double": 2 * loss})
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        return loss

    def update(self):
        sw.gradients_ready()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, batch):
        loss = self.backward(batch)
        self.update()
        return loss

    def column(self, key):
        return [row[key] for row in self.rows if key in row]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def adam(device, lr=0.01):
    return lambda p: torch.optim.Adam(p, lr, fused=True, capturable=device.type == "cuda")


def new_graph(device):
    return CudaGraph(device) if device.type == "cuda" else RecordedGraph()


def set_sync_debug_mode(mode):
    with warnings.catch_warnings():  # Tests count warnings, and torch gives one at the first call.
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def no_waiting(device, strict=True):
    """On a GPU, fail at any call that waits for it."""
    if device.type == "cuda" and strict:
        set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            set_sync_debug_mode("default")


def assert_same_rows(rows, expected, rel=1e-9):
    assert expected
    assert [sorted(row) for row in rows] == [sorted(row) for row in expected]
    for row, other in zip(rows, expected, strict=True):
        assert row == pytest.approx(other, rel=rel, abs=1e-14, nan_ok=True)


def assert_same(training, expected, rel=1e-9):
    assert_same_rows(training.rows, expected.rows, rel)
    torch.testing.assert_close(training.model.state_dict(), expected.model.state_dict())
