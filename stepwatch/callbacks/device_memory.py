"""How much memory a run takes, on any vendor's device and on the host."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.hooks import early, late
from stepwatch.core.state import Row, State
from stepwatch.distributed import devices
from stepwatch.metrics import StepAccumulator

_ALLOCATOR = {
    "allocated": "allocated_bytes.all.current",
    "reserved": "reserved_bytes.all.current",
    "peak": "allocated_bytes.all.peak",
    "retries": "num_alloc_retries",
}
_FIGURES = (*_ALLOCATOR, "free", "total", "resident")


class MemoryTable(StepAccumulator):
    """Each rank fills its own row, so that a sum over ranks keeps them all."""

    table: torch.Tensor

    def __init__(self, ranks: int) -> None:
        super().__init__()
        table = torch.zeros(ranks, len(_FIGURES), dtype=torch.float64, device="cpu")
        self.add_state("table", table, "sum")

    def update(self, rank: int, figures: Row) -> None:
        self.table.numpy()[rank] = [figures.get(name, math.nan) for name in _FIGURES]

    def compute(self) -> Row:
        by_name = {
            name: known
            for name, column in zip(_FIGURES, self.table.T.tolist(), strict=True)
            if (known := {rank: v for rank, v in enumerate(column) if not math.isnan(v)})
        }
        row = {name: max(known.values()) for name, known in by_name.items()}
        if gauge := next((n for n in ("free", "peak", "resident") if n in by_name), None):
            known = by_name[gauge]
            fullest = (min if gauge == "free" else max)(known, key=known.__getitem__)
            if gauge == "free":
                row |= {"free": known[fullest], "total": by_name["total"][fullest]}
            if len(self.table) > 1:
                row["fullest_rank"] = float(fullest)
        return row


class DeviceMemory(Callback):
    """Logs memory after a step, with the same arguments on NVIDIA, AMD and CPU.

    It asks only torch and the operating system, adds no sync and no collective, and resets no
    counter. A figure that cannot be had is left out. Sizes are in bytes.

    | Key | Value |
    |---|---|
    | `memory/allocated` | Held by tensors, on the rank that has most. |
    | `memory/reserved` | Held by torch's allocator, likewise. |
    | `memory/peak` | The most that was allocated since the counter was last reset, likewise. |
    | `memory/retries` | How often an allocator had to free its cache so far, likewise. |
    | `memory/free`, `memory/total` | The driver's figures for the fullest rank's device. |
    | `memory/resident` | The resident memory of the largest process. On a CPU, the only size. |
    | `memory/fullest_rank` | Of several: the one with least free, or else the highest peak. |

    Args:
        every: Measure at the steps that this divides.
        at: Measure at these steps.

    Example:
        >>> callback = DeviceMemory(every=100, at=[1, 2])
    """

    def declare(self) -> Declaration:
        keys = [f"memory/{name}" for name in (*_FIGURES, "fullest_rank")]
        return Declaration(settings=str(self._schedule), keys=keys)

    @early
    def on_run_start(self, state: State) -> None:
        self._table = MemoryTable(state.ranks.size)
        self._sources: list[Callable[[], Row]] = [_process]
        if (device := devices.accelerator_of(state.main_device)) is not None:
            self._sources += [partial(_allocator, device), partial(_driver, device)]

    @late
    def on_train_step_end(self, state: State) -> None:
        if not state.schedule.due(state.step):
            return
        own: Row = {}
        for source in self._sources:
            with suppress(Exception):  # Each backend has its own way to say that it cannot tell.
                own |= source()
        self._table.update(state.ranks.rank, own)
        state.log("memory", self._table, exact=True)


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
