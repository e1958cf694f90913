"""What `weighted_loss` and its logging add to a microbatch."""

import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

import stepwatch as sw
from benchmarks.table import Figure, cost
from benchmarks.timing import Bench
from benchmarks.workloads import IdleOptimizer, running

Divide = Callable[[Tensor, Tensor], Tensor]


def loss(bench: Bench) -> Iterator[Figure]:
    self_log = partial(_self_log, bench)
    for microbatches in (1, 4, 32):
        ours, plain, theirs = bench.race(
            partial(_in_run, bench, microbatches),
            partial(_microbatch, bench, microbatches, torch.div, _idle, _idle),
            self_log,
            rounds=15,
        )
        work = f"`weighted_loss` and its logging, a microbatch, {microbatches} a step"
        yield cost(work, ours - plain, "`self.log`", theirs, 0.45 if microbatches == 4 else None)


def _idle() -> None:
    pass


def _in_run(bench: Bench, microbatches: int) -> float:
    model = nn.ParameterList([torch.ones(1)])
    optimizer = IdleOptimizer(model.parameters())
    with running([sw.MicrobatchLoss()], model, optimizer) as advance:
        return _microbatch(
            bench, microbatches, sw.weighted_loss, sw.gradients_ready, advance, optimizer
        )


def _microbatch(
    bench: Bench,
    microbatches: int,
    divide: Divide,
    gradients_ready: Callable[[], None],
    advance: Callable[[], object],
    optimizer: torch.optim.Optimizer | None = None,
) -> float:
    """Time a microbatch of a model with one weight, with its share of steps and reports."""
    optimizer = optimizer or IdleOptimizer([nn.Parameter(torch.ones(1))])
    (parameter,), tokens = optimizer.param_groups[0]["params"], torch.tensor(1000)

    def step() -> None:
        for index in range(1, microbatches + 1):
            divide(parameter.sum(), tokens).backward()
            if index == microbatches:
                gradients_ready()
                optimizer.step()
                parameter.grad = None
            advance()

    bench.seconds(step, 10)
    return bench.seconds(step, 10 * bench.size(max(1, 16 // microbatches), 1)) / microbatches


def _self_log(bench: Bench) -> float:
    """Time the call alone, inside a real `Trainer`. What the Trainer does with it later is free."""

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def training_step(self, batch: Any) -> None:
            value = self.weight * batch
            log = partial(self.log, "loss", value, on_step=True, on_epoch=True, batch_size=1000)
            bench.seconds(log, 10)
            self.seconds = bench.seconds(log, bench.size(160, 1))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters())

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    module = Module()
    with warnings.catch_warnings(action="ignore"):
        L.Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, torch.ones(1))
    return module.seconds
