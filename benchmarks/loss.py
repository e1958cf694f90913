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
        alone = partial(_microbatch, bench, microbatches, gradients_ready=_idle, advance=_idle)
        in_run = partial(_in_run, bench, microbatches)
        floors = {}
        if microbatches == 4:
            floors["Bare sums, with no stepwatch"] = partial(alone, _BareLoss.apply)
            floors["Bare sums, in a run with no callback"] = partial(in_run, [], _BareLoss.apply)
        ours, *bare, plain, theirs = bench.race(
            partial(in_run, [sw.MicrobatchLoss()], sw.weighted_loss),
            *floors.values(),
            partial(alone, torch.div),
            self_log,
            rounds=15,
        )
        work = f"`weighted_loss` and its logging, a microbatch, {microbatches} a step"
        yield cost(work, ours - plain, "`self.log`", theirs, at_most=0.25)
        for name, time in zip(floors, bare, strict=True):
            yield cost(name, time - plain, "`self.log`", theirs)


def _idle() -> None:
    pass


class _BareLoss(torch.autograd.Function):
    """The sums that an exact loss needs at each microbatch, with no check, correction or row."""

    sums = torch.zeros(2, dtype=torch.float64).unbind()
    reference = torch.ones(())

    @staticmethod
    def forward(ctx: Any, total: Tensor, weight: Tensor) -> Tensor:
        ctx.empty = weight.logical_not()
        ctx.wide = total.double().masked_fill_(ctx.empty, 0), weight.double()
        return (total / weight).masked_fill_(ctx.empty, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        torch._foreach_add_(_BareLoss.sums, ctx.wide)
        return (gradient / _BareLoss.reference).masked_fill_(ctx.empty, 0), None


def _in_run(bench: Bench, microbatches: int, callbacks: list[sw.Callback], divide: Divide) -> float:
    model = nn.ParameterList([torch.ones(1)])
    optimizer = IdleOptimizer(model.parameters())
    with running(callbacks, model, optimizer) as advance:
        return _microbatch(bench, microbatches, divide, sw.gradients_ready, advance, optimizer)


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
