"""A classifier in the precisions that people train in, and its float64 reference. No host."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCES = {None: 1e-4, torch.bfloat16: 3e-2, torch.float16: 1e-2}
WINDOW, RATE, CLIP = 3, 0.1, 0.3


def classifier():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 10))


def sgd(model):
    return torch.optim.SGD(model.parameters(), RATE)


def microbatches(device="cpu", steps=6, seed=0):
    """They have one shape and unequal weights, and the last of some windows has no target."""
    generator, made = torch.Generator().manual_seed(seed), []
    for index in range(steps * WINDOW):
        x = torch.randn(48, 16, generator=generator)
        y = torch.randint(10, (48,), generator=generator)
        y[(40, 9, 0, 21, 48, 3)[(index + 3 * seed) % 6] :] = -100
        made.append((x.to(device), y.to(device)))
    return made


def joined_windows(*ranks):
    """Return each step's whole batch."""
    starts = range(0, len(ranks[0]), WINDOW)
    windows = ([each for rank in ranks for each in rank[at : at + WINDOW]] for at in starts)
    return [tuple(map(torch.cat, zip(*window, strict=True))) for window in windows]


def weighted(model, batch):
    x, y = batch
    total = F.cross_entropy(model(x).float(), y, reduction="sum")
    return sw.weighted_loss(total, (y != -100).sum())


def callbacks():
    return [
        *sw.recommended(),
        sw.TensorStats("output", ["rms", "kurtosis"], match=nn.GELU, every=2),
        sw.TensorStats("update", "update_ratio"),
    ]


def reference(*ranks, clip=CLIP):
    model, rows = classifier().double(), []
    optimizer = sgd(model)
    for step, (x, y) in enumerate(joined_windows(*ranks), 1):
        hidden = model[:2](x.double())
        row = take_step(model, optimizer, F.cross_entropy(model[2:](hidden), y), clip)
        if step % 2 == 0:
            row["output/rms"] = hidden.square().mean().sqrt().item()
            row["output/kurtosis"] = (
                (hidden - hidden.mean()).pow(4).mean() / hidden.var(correction=0) ** 2
            ).item()
        rows.append(row)
    return rows


def take_step(model, optimizer, loss, clip=CLIP):
    """Return what the step's row must hold."""
    flat = nn.utils.parameters_to_vector
    loss.backward()
    before, norm = flat(model.parameters()), flat(p.grad for p in model.parameters()).norm()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
    ratio = (flat(model.parameters()) - before).norm() / before.norm()
    return {"train/loss": loss.item(), "grad/l2": norm.item(), "update/update_ratio": ratio.item()}


def assert_rows(rows, expected, dtype=None):
    steps = {}
    for row in rows:
        steps.setdefault(row["step"], {}).update(row)
    assert list(steps) == list(range(1, len(expected) + 1))
    for step, values in enumerate(expected, 1):
        found = {key: steps[step].get(key) for key in values}
        assert found == pytest.approx(values, rel=TOLERANCES[dtype]), f"step {step}"


class Loop:
    """A hand-written loop, with autocast to `dtype`."""

    def __init__(self, model, device, dtype=None, *, clip=CLIP, loss=weighted, **options):
        self.model, self.device, self.dtype, self.clip, self.loss = model, device, dtype, clip, loss
        self.optimizer, sink = sgd(model), sw.MemorySink()
        self.scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
        self.adapter = LoopAdapter(
            callbacks(), model=model, optimizer=self.optimizer, sinks=[sink], **options
        )
        self.rows, self.calls, self.set_to_none = sink.rows, [], True

    def backward(self, batch):
        self.calls.append(None)
        with torch.autocast(self.device, self.dtype, self.dtype is not None, cache_enabled=False):
            loss = self.loss(self.model, batch)
        self.scaler.scale(loss).backward()

    def update(self):
        self.scaler.unscale_(self.optimizer)
        sw.gradients_ready()
        if self.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(self.set_to_none)

    def step(self, batch):
        self.backward(batch)
        self.update()

    def run(self, batches):
        with self.adapter as loop:
            for count, batch in enumerate(loop.epoch(batches), 1):
                (self.backward if count % WINDOW else self.step)(batch)
        return self.rows

    def run_graphed(self, batches, warmup):
        with self.adapter as loop:
            step = loop.graphed(self.step, warmup)
            for batch in loop.epoch(joined_windows(batches)):
                step(batch)
        assert len(self.calls) == warmup + 1  # The capture, and then only replays.
        return self.rows
