"""What `SkipSpikes` adds to the default callbacks, which does not grow with the model's size."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

import stepwatch as sw
from benchmarks.overhead import small_model, step_time
from benchmarks.table import Figure, cost
from benchmarks.timing import Bench
from benchmarks.training import STEPS, Lap, lap_of
from benchmarks.workloads import default_callbacks, running


def skip(bench: Bench) -> Iterator[Figure]:
    forms = partial(_training, skips=True), partial(_training, skips=False)
    both, defaults = bench.race(*(partial(step_time, bench, form) for form in forms), rounds=15)
    work = "`SkipSpikes`, small model, fused AdamW"
    yield cost(work, both - defaults, "the step with the default callbacks", defaults)


@contextmanager
def _training(*, skips: bool) -> Iterator[Lap]:
    job = small_model()
    job.optimizer = torch.optim.AdamW(job.model.parameters(), lr=1e-5, fused=True)
    callbacks = default_callbacks()
    if skips:
        callbacks.append(sw.SkipSpikes())
    with running(callbacks, job.model, job.optimizer, report_every=STEPS) as advance:

        def step() -> None:
            job.watched_step()
            advance()

        yield lap_of(step)
