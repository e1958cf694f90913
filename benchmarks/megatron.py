"""What the default callbacks add under Megatron Core, and to the same model under DDP."""

import logging
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.overhead import step_time
from benchmarks.table import Figure, cost
from benchmarks.timing import Bench
from benchmarks.training import STEPS, Lap, Training, bare, lap_of, watched
from benchmarks.workloads import LastRow
from examples import megatron_on_cpu
from stepwatch.integrations.megatron import MegatronAdapter

_FOLDER = Path(sys.prefix, "megatron", "0.19.2")  # Where `make bench` installs it.
_BATCH = torch.ones(4, 16)


class _Layers(nn.Sequential):
    """So small that only the fixed costs show, with what a schedule asks of a model."""

    model_type, pre_process = None, True

    def __init__(self, config: Any = None) -> None:
        super().__init__(*(nn.Linear(16, 16) for _ in range(24)))
        self.config = config

    def set_input_tensor(self, _: Any) -> None:
        """There is one stage."""


def megatron(bench: Bench) -> Iterator[Figure]:
    # The patches for a CPU last as long as their process.
    with ProcessPoolExecutor(1, multiprocessing.get_context(bench.start_method())) as process:
        plain, ddp, *engine = process.submit(_measure, bench, torch.get_num_threads()).result()
    for mode, (alone, with_us) in ("", engine[:2]), (", distributed optimizer", engine[2:]):
        work = f"Small model, default callbacks, Megatron Core{mode}"
        yield cost(work, with_us - alone, "under DDP", ddp - plain, 1.5)


def _measure(bench: Bench, threads: int) -> list[float]:
    torch.set_num_threads(threads)
    sys.path.insert(0, str(_FOLDER))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    megatron_on_cpu.patch()
    from megatron.core import parallel_state

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    forms: list[Callable[[], AbstractContextManager[Lap]]] = [
        lambda: bare(_under_ddp()),
        lambda: watched(_under_ddp()),
        *(partial(_under_megatron, a, b) for a in (False, True) for b in (False, True)),
    ]
    return bench.race(*(partial(step_time, bench, form, rounds=2) for form in forms), rounds=16)


def _loss(output: Tensor) -> tuple[Tensor, Tensor]:
    return output.square().sum(), torch.tensor(len(output), dtype=torch.int)


def _under_ddp() -> Training:
    model = nn.parallel.DistributedDataParallel(layers := _Layers())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return Training(model, layers, optimizer, lambda: _loss(model(_BATCH)))


@contextmanager
def _under_megatron(sharded: bool, watching: bool) -> Iterator[Lap]:
    from megatron.core import distributed, optimizer, pipeline_parallel, transformer

    config = transformer.TransformerConfig(num_layers=24, hidden_size=16, num_attention_heads=1)
    config.finalize_model_grads_func = distributed.finalize_model_grads
    wrapping = distributed.DistributedDataParallelConfig(use_distributed_optimizer=sharded)
    model = distributed.DistributedDataParallel(config, wrapping, _Layers(config))
    settings = optimizer.OptimizerConfig(lr=1e-5, use_distributed_optimizer=sharded)
    adam = optimizer.get_megatron_optimizer(settings, [model])
    sizes = {"num_microbatches": 1, "seq_length": 1, "micro_batch_size": len(_BATCH)}
    schedule = partial(pipeline_parallel.get_forward_backward_func(), data_iterator=None, **sizes)

    def forward_step(_: None, model: nn.Module) -> tuple[Tensor, Any]:
        return model(_BATCH), lambda output: (*_loss(output), {})

    adapter = MegatronAdapter(model=model, optimizer=adam, report_every=STEPS, sinks=[LastRow()])
    function = adapter.forward_step(forward_step) if watching else forward_step

    def step() -> None:
        model.zero_grad_buffer()
        adam.zero_grad()
        schedule(forward_step_func=function, model=model)
        adam.step()

    with adapter if watching else nullcontext():
        yield lap_of(step)
