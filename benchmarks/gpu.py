"""The same questions on a CUDA device. It needs only torch, torchmetrics and Triton."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import profile

import stepwatch as sw
from benchmarks.table import Figure, amount, cost, share
from benchmarks.timing import Bench
from benchmarks.training import STEPS, Extra, Lap, Training, bare, by_hand, lap_of, watched
from benchmarks.workloads import GPT2, fill_gradients
from stepwatch.metrics.kernels import Summarizer

Form = Callable[[Training], AbstractContextManager[Lap]]

_EXTRAS: dict[Extra, str] = {
    None: "default callbacks",
    "outputs": "and each block's `rms` and `absmax`",
    "moments": "and `std` and `kurtosis` too",
    "updates": "defaults and `update_ratio`",
}


def gpu(bench: Bench, device: str = "cuda") -> Iterator[Figure]:
    bench = Bench(bench.quick)  # CPU time says nothing of a device.
    for rows in (_kernel, _launches, _eager, _graphed):
        yield from rows(bench, device)


def _kernel(bench: Bench, device: str) -> Iterator[Figure]:
    for name, dtype in ("fp32", torch.float32), ("bf16", torch.bfloat16):
        with torch.device(device):
            gradients = fill_gradients(GPT2(bench).to(dtype))
        joined = torch.cat([gradient.flatten() for gradient in gradients])
        works = partial(Summarizer(), gradients), joined.sum
        ours, read = bench.race(*(partial(_device_time, device, work) for work in works), rounds=5)
        yield cost(f"GPU: the kernel, GPT-2 small's gradients, {name}", ours, "one read", read, 1.2)


def _launches(bench: Bench, device: str) -> Iterator[Figure]:
    """A second microbatch shows what a microbatch takes. The rest of a step is the step's own."""
    make = partial(_gpt2, bench, device, rows=1)
    plain, defaults, moments = (
        [count(make(), device, microbatches) for microbatches in (1, 2)]
        for count in (_bare_launches, _our_launches, partial(_our_launches, extra="moments"))
    )
    microbatch = (defaults[1] - defaults[0]) - (plain[1] - plain[0])
    step = defaults[0] - plain[0] - microbatch
    activation = ((moments[1] - moments[0]) - (defaults[1] - defaults[0])) / len(make().layers)
    yield amount("GPU: default callbacks, a microbatch", microbatch, "launches", at_most=6)
    yield amount("GPU: default callbacks, a step", step, "launches", at_most=10)
    yield amount("GPU: a watched activation, with moments", activation, "launches", at_most=2)


def _bare_launches(training: Training, device: str, microbatches: int) -> int:
    def step() -> None:
        for _ in range(microbatches):
            torch.div(*training.forward()).backward()
        training.update()

    return _count(device, step)


def _our_launches(training: Training, device: str, microbatches: int, extra: Extra = None) -> int:
    with training.adapter(extra, report_every=1000) as loop:
        batches = loop.epoch(itertools.count())
        next(batches)

        def step() -> None:
            for _ in range(microbatches - 1):
                sw.weighted_loss(*training.forward()).backward()
                next(batches)
            training.watched_step()
            next(batches)

        return _count(device, step)


def _eager(bench: Bench, device: str) -> Iterator[Figure]:
    forms = [partial(form, extra=extra) for extra in _EXTRAS for form in (watched, by_hand)]
    plain, *times = _race(bench, device, [bare, *forms])
    for name, ours, theirs in zip(_EXTRAS.values(), times[::2], times[1::2], strict=True):
        work = f"GPU: eager GPT-2 small, {name}"
        yield share(work, ours - plain, "the step", plain)
        yield share(f"{work}, all by hand", theirs - plain, "the step", plain)


def _graphed(bench: Bench, device: str) -> Iterator[Figure]:
    for padded, name, at_most in (True, "8,192 tokens", 2), (False, "a correction of 1", 1):
        forms: list[Form] = [partial(watched, graphed=True), _bare_graph]
        ours, plain = _race(bench, device, forms, padded=padded)
        work = f"GPU: graphed GPT-2 small, default callbacks, {name}"
        yield share(work, ours - plain, "a bare graph", plain, at_most)


@contextmanager
def _bare_graph(training: Training) -> Iterator[Lap]:
    """A CPU has no graphs, and runs the step itself."""
    step: Callable[[], object] = training.bare_step
    if next(training.model.parameters()).is_cuda:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            lap_of(step)()
        with torch.cuda.graph(graph, stream=stream):
            step()
        step = graph.replay
    yield lap_of(step)


def _gpt2(bench: Bench, device: str, rows: int = 8, *, padded: bool = True) -> Training:
    """With no padding the weight is a power of two, and the loss's correction is 1."""
    with torch.device(device):
        model = GPT2(bench, words=50_304)  # An odd number would slow the step, and flatter us.
    batch = model.batch(rows)
    if padded:
        batch[:, -1] = -100
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=batch.is_cuda)

    def forward() -> tuple[Tensor, Tensor]:
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            return model(batch)

    return Training(model, model.blocks, optimizer, forward)


def _race(bench: Bench, device: str, forms: list[Form], *, padded: bool = True) -> list[float]:
    wait = torch.get_device_module(device).synchronize

    def step(form: Form) -> float:
        with form(_gpt2(bench, device, bench.size(8, 1), padded=padded)) as lap:
            return bench.race(bench.timed(lambda: (lap(), wait())), rounds=2)[0] / STEPS

    return bench.race(*(partial(step, form) for form in forms), rounds=2)


def _device_time(device: str, work: Callable[[], object]) -> float:
    """Leave out the gaps between launches, which a real step fills with other work."""
    return sum(each.time_range.elapsed_us() for each in _events(device, lap_of(work))) / STEPS / 1e6


def _count(device: str, step: Callable[[], object]) -> int:
    for _ in range(3):
        step()
    return len(_events(device, step))


def _events(device: str, work: Callable[[], object]) -> list[Any]:
    """Return the kernels and copies that a GPU ran, or a CPU's operations."""
    wait = torch.get_device_module(device).synchronize
    wait()
    with profile() as profiled:
        work()
        wait()
    on_device = (each for each in profiled.events() if each.device_type.name == device.upper())
    return [each for each in on_device if not each.is_user_annotation]
