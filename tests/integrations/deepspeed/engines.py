"""Real DeepSpeed engines on a CPU, a small task for them, and its reference in plain torch."""

import gc
import logging
import os
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stepwatch as sw
from stepwatch.integrations.deepspeed import DeepSpeedAdapter
from tests.support.ranks import on_ranks

INSTALL = Path(sys.prefix, "deepspeed", "0.20.3")
RATES = 0.3, 0.1


def in_engines(size, *checks):
    """Run the checks in one set of processes, since importing DeepSpeed takes seconds."""
    require_install()
    on_ranks(size, run_checks, checks)


def require_install():
    if not (INSTALL / "deepspeed").is_dir():
        pytest.fail(f"DeepSpeed is not in {INSTALL}. Run `make test` to install it.")


def run_checks(rank, checks):
    os.environ["DS_ACCELERATOR"] = "cpu"
    sys.path.append(str(INSTALL))
    sys.modules["mlflow"] = None  # DeepSpeed's autotuner would spend a second importing it.
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    get_accelerator().is_fp16_supported = lambda: True
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("error", module=r"stepwatch\.|tests\.")
    gc.freeze()  # Each engine collects garbage as it starts.
    for check in checks:
        check()


class Net(nn.Module):
    """No size divides by 2 or 3, the output layer is tied, and some ranks get none of `gain`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(11, 5)
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
        self.head = nn.Linear(5, 11)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.ones(1))
        self.layers[0].bias.requires_grad_(False)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden * self.gain)


def optimizer_for(model):
    groups = [[p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (1, 0)]
    pairs = zip(groups, RATES, strict=True)
    return torch.optim.SGD([{"params": p, "lr": rate} for p, rate in pairs], momentum=0.5)


def total_and_weight(model, batch):
    tokens, labels = batch
    return F.cross_entropy(model(tokens).float(), labels, reduction="sum"), (labels >= 0).sum()


def microbatch(number, rank):
    """The ranks' weights are uneven, and the last rank's second microbatch has none."""
    generator = torch.Generator().manual_seed(100 * number + rank)
    tokens = torch.randint(11, (12,), generator=generator)
    labels = (3 * tokens + 1) % 11
    is_empty = (number, rank) == (1, dist.get_world_size() - 1)
    labels[0 if is_empty else 1 + (5 * number + 7 * rank) % 12 :] = -100
    return tokens, labels


def loader(count, first=0):
    return [microbatch(number, dist.get_rank()) for number in range(first, count)]


@dataclass
class Mode:
    stage: int
    dtype: str = "fp32"
    window: int = 2
    clip: float = 0.5
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)

    @property
    def tolerance(self):
        return {"fp32": 2e-5, "fp16": 5e-3, "bf16": 4e-2, "autocast": 4e-2}[self.dtype]

    def settings(self):
        halves = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "initial_scale_power": 7}}
        buckets = {"reduce_bucket_size": 40, "allgather_bucket_size": 40}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.window,
            "gradient_clipping": self.clip,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": self.stage, "stage3_param_persistence_threshold": 5}
            | buckets
            | self.zero,
            **{name: options for name, options in halves.items() if name == self.dtype},
            **self.config,
        }

    def engine(self, model=None, optimizer=optimizer_for, **options):
        import deepspeed

        model = Net() if model is None else model
        return deepspeed.initialize(
            model=model, optimizer=optimizer(model), config=self.settings(), **options
        )[0]


FLOAT32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


@dataclass
class Step:
    loss: float
    weight: int
    weights: dict
    gradients: dict
    updates: dict
    applied: float
    momenta: dict


def reference(mode, steps, *, skipped=()):
    """Return the steps that one process takes on the joined batches, and its last weights."""
    model, taken = Net(), []
    optimizer, ranks = optimizer_for(model), range(dist.get_world_size())
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for step in range(steps):
        numbers = range(step * mode.window, (step + 1) * mode.window)
        parts = [microbatch(number, rank) for number in numbers for rank in ranks]
        total, weight = total_and_weight(model, map(torch.cat, zip(*parts, strict=True)))
        optimizer.zero_grad()
        (total / weight).backward()
        before = {name: p.detach().clone() for name, p in model.named_parameters()}
        gradients = {name: p.grad.clone() for name, p in trained.items()}
        nn.utils.clip_grad_norm_(model.parameters(), mode.clip or torch.inf)
        applied = nn.utils.get_total_norm([p.grad for p in trained.values()]).item()
        if step + 1 not in skipped:
            optimizer.step()
        updates = {name: p.detach() - before[name] for name, p in trained.items()}
        state = {name: optimizer.state[p].get("momentum_buffer") for name, p in trained.items()}
        momenta = {name: each.clone() for name, each in state.items() if each is not None}
        loss = (total / weight).item()
        taken.append(Step(loss, int(weight), before, gradients, updates, applied, momenta))
    return taken, dict(model.named_parameters())


def weights_of(engine):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return {n: p.detach().float().clone() for n, p in engine.module.named_parameters()}


def assert_weights(engine, expected, mode):
    found = {name.removeprefix("net."): p for name, p in weights_of(engine).items()}
    tolerance = mode.tolerance
    torch.testing.assert_close(found, expected, atol=tolerance / 2, rtol=tolerance / 2)


def assert_close(row, expected, mode):
    for key, value in expected.items():
        close = pytest.approx(value, rel=mode.tolerance, abs=mode.tolerance / 8)
        assert row[key] == close, (mode, row["step"], key, row[key], value)


class Rows(sw.MemorySink):
    every_rank = True

    def steps(self):
        return [row for row in self.rows if "train/loss" in row]

    def assert_steps(self, steps, mode):
        assert len(self.steps()) == len(steps)
        for row, step in zip(self.steps(), steps, strict=True):
            norm = nn.utils.get_total_norm(step.gradients.values()).item()
            assert_close(row, {"train/loss": step.loss, "grad/l2": norm}, mode)


def train(engine, batches, callbacks=None, *, loss=sw.weighted_loss, **options):
    with DeepSpeedAdapter(callbacks, engine=engine, sinks=[rows := Rows()], **options) as loop:
        for batch in loop.epoch(batches):
            engine.backward(loss(*total_and_weight(engine, batch)))
            engine.step()
    return rows
