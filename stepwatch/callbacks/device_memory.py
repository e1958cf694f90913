"""How much memory a run takes, on any vendor's device and on the host."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from stepwatch.compat.devices import allocator_stats, free_and_total
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.hooks import early, late
from stepwatch.core.state import RankGroup, Row, State
from stepwatch.distributed import devices
from stepwatch.metrics import StepAccumulator
from stepwatch.metrics.accumulator import Partials
from stepwatch.metrics.reductions import ArgMax, Bundle, maxima

_ALLOCATOR = {
    "allocated": "allocated_bytes.all.current",
    "reserved": "reserved_bytes.all.current",
    "peak": "allocated_bytes.all.peak",
    "retries": "num_alloc_retries",
}
_LARGEST = (*_ALLOCATOR, "resident")
# Their signs. The later, the better it tells how full a device is.
_GAUGES = {"resident": 1, "peak": 1, "free": -1}
_FULLEST = Bundle((ArgMax,))


class MemoryFigures(StepAccumulator):
    """The largest of each figure over ranks and their devices, and the fullest by each gauge."""

    largest: Tensor
    fullest: Tensor

    def __init__(self, ranks: RankGroup) -> None:
        super().__init__()
        self._rank, self._several = ranks.rank, ranks.size > 1
        cpu = torch.device("cpu")
        self.add_state("largest", maxima(len(_LARGEST)).identity(1, cpu)[0], "max")
        self.add_state("fullest", _FULLEST.identity(len(_GAUGES), cpu), "max")

    def update(self, readings: list[Row]) -> None:
        self.largest.numpy()[:] = [
            max(each.get(name, -math.inf) for each in readings) for name in _LARGEST
        ]
        for row, (name, sign) in enumerate(_GAUGES.items()):
            known = [(sign * r[name], self._rank, r.get("total", 0)) for r in readings if name in r]
            self.fullest.numpy()[row] = max(known, default=ArgMax.identity)

    def take(self) -> Partials:
        taken = super().take()
        return taken | {"fullest": taken["fullest"]._replace(merge=_FULLEST)}

    def compute(self) -> Row:
        row = {n: v for n, v in zip(_LARGEST, self.largest.tolist(), strict=True) if v > -math.inf}
        for name, (fullness, rank, total) in zip(_GAUGES, self.fullest.tolist(), strict=True):
            if fullness > -math.inf:
                row |= {"free": abs(fullness), "total": total} if name == "free" else {}
                row |= {"fullest_rank": rank} if self._several else {}
        return row


class DeviceMemory(Callback):
    """Logs memory after a step, with the same arguments on NVIDIA, AMD and CPU.

    It asks only torch and the operating system, adds no sync and no collective, and resets no
    counter. A figure that cannot be had is left out. Sizes are in bytes. It covers each
    device that the run trains on or that holds parameters.

    | Key | Value |
    |---|---|
    | `memory/allocated` | Held by tensors, on the device that has most. |
    | `memory/reserved` | Held by torch's allocator, on the device that has most. |
    | `memory/peak` | The most that any device had allocated since its counter was last reset. |
    | `memory/retries` | How often an allocator has had to free its cache, on the worst device. |
    | `memory/free`, `memory/total` | The driver's figures for the device with least free. |
    | `memory/resident` | The resident memory of the largest process. On a CPU, the only size. |
    | `memory/fullest_rank` | Of several ranks, the one with least free, or else the highest peak. |

    Args:
        every: Measure at the steps that this divides.
        at: Measure at these steps.

    Examples:
        >>> callback = DeviceMemory(every=100, at=[1, 2])
    """

    def declare(self) -> Declaration:
        keys = [f"memory/{name}" for name in (*_LARGEST, "free", "total", "fullest_rank")]
        return Declaration(settings=str(self._schedule), keys=keys)

    @early
    def on_run_start(self, state: State) -> None:
        self._figures = MemoryFigures(state.ranks)
        used = {state.main_device, *(each.device for each in state.wrapped_model.parameters())}
        self._devices = sorted(set(filter(None, map(devices.accelerator_of, used))), key=str)

    @late
    def on_train_step_end(self, state: State) -> None:
        if not state.schedule.due(state.step):
            return
        readings = [_read(_allocator, each) | _read(_driver, each) for each in self._devices]
        self._figures.update([_read(_process), *readings])
        state.log("memory", self._figures, exact=True)


def bytes_in_use(device: torch.device | None) -> int | None:
    """Return what tensors hold on an accelerator, or else the process, without mapped files."""
    size = _read(_allocator, device).get("allocated") if device else _read(_private).get("private")
    return None if size is None else int(size)


def _read(source: Callable[..., Row], *device: torch.device) -> Row:
    with suppress(Exception):  # Each backend has its own way to say that it cannot tell.
        return source(*device)
    return {}


def _allocator(device: torch.device) -> Row:
    stats = allocator_stats(device)
    return {name: stats[key] for name, key in _ALLOCATOR.items() if key in stats}


def _driver(device: torch.device) -> Row:
    free, total = free_and_total(device)
    return {"free": free, "total": total}


def _private() -> Row:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return {"private": (resident - shared) * mmap.PAGESIZE}


def _process() -> Row:
    try:
        return {"resident": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE}
    except OSError:
        import psutil  # Optional, for systems other than Linux.

        return {"resident": psutil.Process().memory_info().rss}
