"""The one entry to the kernels, which gives each tensor to the fastest that can read it."""

from collections.abc import Collection, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.tensors import count_dispatch_modes, foreach_copy_, wide_device
from stepwatch.metrics.kernels.choice import FusedKernel, fused_kernel_name, load_fused_kernel
from stepwatch.metrics.kernels.columns import COLUMNS, PEAKS, SUMS, join_rows
from stepwatch.metrics.kernels.freed import require_memory
from stepwatch.metrics.kernels.memory import find_spans
from stepwatch.metrics.kernels.portable import PortableKernel, summarize_for_compiler

_device_of = attrgetter("device")


class Summarizer:
    """Reduces each tensor of a list to one float64 row: the columns `SUMS`, then `PEAKS`.

    Sums are accumulated in float64, and counts and peaks are exact. NaN and inf propagate. An empty
    tensor gives sums of 0 and peaks of -inf. One whose memory has been freed is an error.

    The kernel is numba's on CPU and Triton's on CUDA, where those are installed, and otherwise the
    portable one. `STEPWATCH_KERNEL=portable|numba|triton` allows no other fused kernel than the one
    named. A fused kernel checks itself once a process and device, which is the only time that
    anything is read back from an accelerator.

    A call may be captured in a CUDA graph after one with the same shapes outside it. The graph then
    uses this object's memory, so keep the object as long as the graph. Use one object from one
    thread and stream at a time on each device. Copies and pickles start with empty caches.

    Args:
        wanted: The columns that will be read. Any other but the count may hold anything.

    Example:
        >>> summarize = Summarizer()
        >>> summarize([torch.tensor([3.0, -4.0, 0.0])]).tolist()
        [[3.0, -1.0, 7.0, 25.0, 1.0, 0.0, 3.0, 4.0]]
    """

    def __init__(self, wanted: Collection[str] = SUMS + PEAKS) -> None:
        self._wanted = frozenset(wanted)
        self._devices: dict[torch.device, _DeviceKernels] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (sorted(self._wanted),)

    def __call__(
        self, tensors: Sequence[Tensor], due: Tensor | None = None, *, joined: bool = False
    ) -> Tensor:
        """Summarize real tensors of any shapes, layouts, dtypes and devices.

        Args:
            tensors: What to summarize.
            due: In a captured region, a 0-dim bool tensor. When it is false the work may be
                skipped, and the result holds arbitrary values.
            joined: Whether to give one row for them all, which is faster.

        Returns:
            Rows of 8 columns on the first tensor's device, or on the CPU for MPS.
        """
        if not tensors:
            return torch.empty(0, COLUMNS, dtype=torch.float64)
        if torch.compiler.is_compiling():
            rows = [summarize_for_compiler(tensor) for tensor in tensors]
            rows = [row.to(rows[0].device) for row in rows]
        else:
            require_memory(tensors)
            # Scratch made in inference mode could not be written to outside it.
            with torch.inference_mode(False), torch.no_grad():
                devices = list(map(_device_of, tensors))
                if devices.count(devices[0]) == len(devices) and devices[0].type != "mps":
                    return self._kernels(devices[0])(tensors, due, joined)
                rows = self._rows_by_device(tensors, devices, due)
        summary = torch.stack(rows)
        return join_rows(summary) if joined else summary

    def _rows_by_device(
        self, tensors: Sequence[Tensor], devices: list[torch.device], due: Tensor | None
    ) -> list[Tensor]:
        rows, target = {}, wide_device(devices[0])
        for device in dict.fromkeys(devices):
            own = [tensor for tensor in tensors if tensor.device == device]
            if device.type == "mps":  # which has no float64
                summary = torch.cat([self([tensor.cpu()]) for tensor in own])
            else:
                summary = self._kernels(device)(own, due, False)
            rows[device] = iter(summary.to(target, non_blocking=target.type != "cpu"))
        return [next(rows[device]) for device in devices]

    def _kernels(self, device: torch.device) -> "_DeviceKernels":
        if device not in self._devices:
            self._devices[device] = _DeviceKernels(device, self._wanted)
        return self._devices[device]


class _DeviceKernels:
    """One device's kernels, each made when it is first needed."""

    def __init__(self, device: torch.device, wanted: Collection[str]) -> None:
        self._device, self._wanted = device, wanted
        self._on_cpu = device.type == "cpu"
        self._name = fused_kernel_name(device)

    @cached_property
    def _fused(self) -> FusedKernel | None:
        return load_fused_kernel(self._name, self._device) if self._name else None

    @cached_property
    def _portable(self) -> PortableKernel:
        return PortableKernel(self._device, self._wanted)

    def __call__(self, tensors: Sequence[Tensor], due: Tensor | None, joined: bool) -> Tensor:
        if self._needs_torch_operations(due) or self._fused is None:
            return self._portable(tensors, joined)
        spans, others = find_spans(tensors)
        if len(others) == len(tensors):
            return self._portable(tensors, joined)
        own_due = due if due is None or due.device == self._device else None
        summary = self._fused(spans, own_due, joined)
        if others:
            rows = self._portable([tensors[position] for position in others], joined)
            if joined:
                return join_rows(torch.cat([summary, rows]))
            foreach_copy_([summary[position] for position in others], rows.unbind())
        return summary

    def _needs_torch_operations(self, due: Tensor | None) -> bool:
        """Whatever records a CPU's work sees torch operations only, and would miss a fused pass."""
        is_captured = due is not None and self._name == "numba"
        return self._on_cpu and (count_dispatch_modes() > 0 or is_captured)
