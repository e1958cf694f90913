"""How much memory a run takes, on any vendor's device and on the host."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.hooks import early, late
from stepwatch.core.state import RankGroup, Row, State
from stepwatch.distributed import devices
from stepwatch.metrics import StepAccumulator
from stepwatch.metrics.accumulator import Partial, Partials
from stepwatch.metrics.reductions import Bundle, Reduction, maxima

_ALLOCATOR = {
    "allocated": "allocated_bytes.all.current",
    "reserved": "reserved_bytes.all.current",
    "peak": "allocated_bytes.all.peak",
    "retries": "num_alloc_retries",
}
_LARGEST = (*_ALLOCATOR, "resident")
_GAUGES = ("resident", "peak", "free")  # The later, the better it tells how full a device is.


class Fullest(Reduction):
    """Keeps the highest of the states `(gauge, fullness, -rank, total)`, compared in that order."""

    identity = (-math.inf,) * 4

    @staticmethod
    def fold(states: Tensor) -> Tensor:
        return states.new_tensor(max(states.tolist()))


class MemoryFigures(StepAccumulator):
    """The largest of each figure over ranks and their devices, and which of them is fullest."""

    largest: Tensor
    fullest: Tensor

    def __init__(self, ranks: RankGroup) -> None:
        super().__init__()
        self._rank, self._several = ranks.rank, ranks.size > 1
        for name, width in ("largest", len(_LARGEST)), ("fullest", len(Fullest.identity)):
            unknown = torch.full((width,), -math.inf, dtype=torch.float64, device="cpu")
            self.add_state(name, unknown, "max")

    def update(self, readings: list[Row]) -> None:
        self.largest.numpy()[:] = [
            max(each.get(name, -math.inf) for each in readings) for name in _LARGEST
        ]
        candidates = (
            (
                gauge,
                -each[name] if name == "free" else each[name],
                -self._rank,
                each.get("total", 0),
            )
            for each in readings
            for gauge, name in enumerate(_GAUGES)
            if name in each
        )
        self.fullest.numpy()[:] = max(candidates, default=Fullest.identity)

    def take(self) -> Partials:
        states = self._take_states()
        return {
            "largest": Partial(maxima(len(_LARGEST)), states["largest"]),
            "fullest": Partial(Bundle((Fullest,)), states["fullest"]),
        }

    def compute(self) -> Row:
        row = {n: v for n, v in zip(_LARGEST, self.largest.tolist(), strict=True) if v > -math.inf}
        gauge, fullness, rank, total = self.fullest.tolist()
        if gauge == _GAUGES.index("free"):
            row |= {"free": abs(fullness), "total": total}
        if gauge >= 0 and self._several:
            row["fullest_rank"] = abs(rank)
        return row


class DeviceMemory(Callback):
    """Logs memory after a step, with the same arguments on NVIDIA, AMD and CPU.

    It asks only torch and the operating system, adds no sync and no collective, and resets no
    counter. A figure that cannot be had is left out. Sizes are in bytes. It covers each
    device that the run trains on or that holds parameters.

    | Key | Value |
    |---|---|
    | `memory/allocated` | Held by tensors, on the device that has most. |
    | `memory/reserved` | Held by torch's allocator, likewise. |
    | `memory/peak` | The most that was allocated since the counter was last reset, likewise. |
    | `memory/retries` | How often an allocator had to free its cache so far, likewise. |
    | `memory/free`, `memory/total` | The driver's figures for the device with least free. |
    | `memory/resident` | The resident memory of the largest process. On a CPU, the only size. |
    | `memory/fullest_rank` | Of several: the one with least free, or else the highest peak. |

    Args:
        every: Measure at the steps that this divides.
        at: Measure at these steps.

    Example:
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


def _read(source: Callable[..., Row], *device: torch.device) -> Row:
    with suppress(Exception):  # Each backend has its own way to say that it cannot tell.
        return source(*device)
    return {}


def _allocator(device: torch.device) -> Row:
    stats = torch.accelerator.memory_stats(device)
    return {name: stats[key] for name, key in _ALLOCATOR.items() if key in stats}


def _driver(device: torch.device) -> Row:
    free, total = torch.accelerator.get_memory_info(device)
    return {"free": free, "total": total}


def _process() -> Row:
    try:
        return {"resident": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE}
    except OSError:
        import psutil  # Optional, for systems other than Linux.

        return {"resident": psutil.Process().memory_info().rss}
