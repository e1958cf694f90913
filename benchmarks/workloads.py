"""The models and gradients that are measured, and a run that can be taken a step at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepwatch as sw
from benchmarks.timing import Bench
from stepwatch.integrations.loop import LoopAdapter


class GPT2(nn.Module):
    """GPT-2 small, with no dropout: 124,439,808 parameters in 148 tensors."""

    def __init__(self, bench: Bench, words: int = 50_257) -> None:
        super().__init__()
        words, context, width, layers = bench.size((words, 1024, 768, 12), (100, 16, 64, 1))
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def batch(self, rows: int = 1, length: int | None = None) -> Tensor:
        """Return sequences that by default fill the context, each with the word after it."""
        shape = rows, (length or self.positions.num_embeddings) + 1
        return torch.randint(self.words.num_embeddings, shape, device=self.words.weight.device)

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the number of tokens."""
        inputs, targets = batch[:, :-1], batch[:, 1:].flatten()
        positions = self.positions.weight[: inputs.shape[1]]
        hidden = self.norm(self.blocks(self.words(inputs) + positions))
        logits = F.linear(hidden, self.words.weight).flatten(0, 1)
        return F.cross_entropy(logits, targets, reduction="sum"), (targets != -100).sum()


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def seconds_of_a_step(bench: Bench, model: GPT2) -> float:
    """Time a bare step with fused AdamW, after one to warm up. Its gradients stay."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        total, tokens = model(model.batch())
        (total / tokens).backward()
        optimizer.step()

    step()
    return bench.seconds(step)


def small_tensors(count: int) -> nn.Module:
    """Return parameters whose sizes are spread evenly from 64 to 4,096 elements."""
    return nn.ParameterList(map(torch.zeros, torch.linspace(64, 4096, count).long().tolist()))


def fill_gradients(model: nn.Module) -> list[Tensor]:
    gradients = [torch.randn_like(parameter) for parameter in model.parameters()]
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    return gradients


def default_callbacks() -> list[sw.Callback]:
    return [sw.MicrobatchLoss(), sw.GradientStats(), sw.EmptyDataloaderGuard()]


class IdleOptimizer(torch.optim.Optimizer):
    """Takes steps that change nothing, so that only the watching is timed."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {})

    def step(self, closure: Any = None) -> Any:
        return None


class LastRow:
    """A sink whose memory does not grow."""

    def __init__(self) -> None:
        self.row: dict[str, float] = {}

    def write(self, rows: list[dict[str, float]]) -> None:
        self.row = rows[-1]

    def close(self) -> None:
        pass


@contextmanager
def running(
    callbacks: Sequence[sw.Callback] | None,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    **options: Any,
) -> Iterator[Callable[[], object]]:
    """Begin an endless epoch, and give the function that goes on to its next microbatch."""
    options.setdefault("sinks", [LastRow()])
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, **options) as loop:
        batches = loop.epoch(itertools.count())
        next(batches)
        yield batches.__next__


@contextmanager
def measuring_gradients(model: nn.Module) -> Iterator[Callable[[], LastRow]]:
    """Give a function that takes `GradientStats` through a step, on the gradients as they are."""
    optimizer, sink = IdleOptimizer(model.parameters()), LastRow()
    with running([sw.GradientStats()], model, optimizer, report_every=1, sinks=[sink]) as advance:

        def step() -> LastRow:
            sw.gradients_ready()
            optimizer.step()
            advance()
            return sink

        yield step
