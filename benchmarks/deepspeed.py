"""What the default callbacks add under DeepSpeed, and to the same model under DDP."""

import itertools
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import stepwatch as sw
from benchmarks.overhead import small_model, step_time
from benchmarks.table import Figure, cost
from benchmarks.timing import Bench
from benchmarks.training import STEPS, Lap, Training, bare, lap_of, watched
from benchmarks.workloads import LastRow
from stepwatch.integrations.deepspeed import DeepSpeedAdapter

_FOLDER = Path(sys.prefix, "deepspeed", "0.20.3")  # Where `make bench` installs it.
_STAGES = 0, 2, 3
_BATCH = torch.ones(4, 16)


def deepspeed(bench: Bench) -> Iterator[Figure]:
    # Hosts would find DeepSpeed, and it keeps its process group.
    with ProcessPoolExecutor(1, multiprocessing.get_context(bench.start_method())) as process:
        times = process.submit(_measure, bench, torch.get_num_threads()).result()
    ddp, *added = (ours - alone for alone, ours in zip(times[::2], times[1::2], strict=True))
    for stage, seconds in zip(_STAGES, added, strict=True):
        yield cost(f"Small model, default callbacks, ZeRO stage {stage}", seconds, "DDP", ddp, 1.5)


def _measure(bench: Bench, threads: int) -> list[float]:
    torch.set_num_threads(threads)
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")
    sys.path.append(str(_FOLDER))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    forms: list[Any] = [partial(form, _under_ddp()) for form in (bare, watched)]
    forms += [partial(form, e) for e in map(_engine, _STAGES) for form in (_alone, _watched)]
    return bench.race(*(partial(step_time, bench, form) for form in forms), rounds=16)


def _under_ddp() -> Training:
    small = small_model()
    model = nn.parallel.DistributedDataParallel(small.model)
    return Training(model, small.layers, small.optimizer, partial(_forward, model))


def _engine(stage: int) -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    small = small_model()
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
    }
    return deepspeed.initialize(model=small.model, optimizer=small.optimizer, config=config)[0]


def _forward(model: nn.Module) -> tuple[torch.Tensor, int]:
    return model(_BATCH).square().sum(), len(_BATCH)


@contextmanager
def _alone(engine: Any) -> Iterator[Lap]:
    yield lap_of(lambda: (engine.backward(torch.div(*_forward(engine))), engine.step()))


@contextmanager
def _watched(engine: Any) -> Iterator[Lap]:
    def step() -> None:
        engine.backward(sw.weighted_loss(*_forward(engine)))
        engine.step()
        next(batches)

    engine.global_steps = 0  # So that each lap ends with a report.
    with DeepSpeedAdapter(engine=engine, report_every=STEPS, sinks=[LastRow()]) as loop:
        batches = loop.epoch(itertools.count())
        next(batches)
        yield lap_of(step)
