"""The one entry to the kernels, which gives each tensor to the fastest that can read it."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.tensors import wide_device
from stepwatch.metrics.kernels.columns import (
    COLUMNS,
    COLUMNS_WITH_MOMENTS,
    MOMENTS,
    PEAKS,
    SUMS,
    empty_rows,
    join_rows,
    row_width,
    take_rows,
)
from stepwatch.metrics.kernels.devices import DeviceKernels, Slot
from stepwatch.metrics.kernels.freed import require_memory
from stepwatch.metrics.kernels.merging import merge_rows
from stepwatch.metrics.kernels.portable import summarize_for_compiler
from stepwatch.metrics.kernels.scaling import multiply

_WIDTHS = (COLUMNS, COLUMNS_WITH_MOMENTS)


class Summarizer:
    """Reduces each tensor of a list to one float64 row: the columns `SUMS`, then `PEAKS`.

    Sums are accumulated in float64, and counts and peaks are exact. NaN and inf propagate. An empty
    tensor gives sums of 0 and peaks of -inf. One whose memory has been freed is an error.

    A state is a contiguous float64 tensor of such rows, one for each group of tensors.

    The kernel is numba's on CPU and Triton's on CUDA, where those are installed, and otherwise the
    portable one. `STEPWATCH_KERNEL=portable|numba|triton` allows no other fused kernel than the one
    named. A fused kernel checks itself once a process and device, which is the only time that
    anything is read back from an accelerator.

    A call may be captured in a CUDA graph after one with the same shapes outside it. The graph then
    uses this object's memory, so keep the object as long as the graph. Use one object from one
    thread and stream at a time on each device. Copies and pickles start with empty caches.

    Args:
        wanted: The columns that will be read. Any other but the count may hold anything. With
            `MOMENTS` among them, rows end in the five fields of `reductions.Moments`.

    Examples:
        >>> summarize = Summarizer()
        >>> summarize([torch.tensor([3.0, -4.0, 0.0])]).tolist()
        [[3.0, -1.0, 7.0, 25.0, 1.0, 0.0, 3.0, 4.0]]
    """

    def __init__(self, wanted: Collection[str] = SUMS + PEAKS) -> None:
        self._wanted = frozenset(wanted)
        self._moments = MOMENTS in wanted
        self._devices: dict[torch.device, DeviceKernels] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (sorted(self._wanted),)

    def __call__(
        self,
        tensors: Sequence[Tensor],
        due: Tensor | None = None,
        *,
        joined: bool = False,
        scale: Tensor | None = None,
    ) -> Tensor:
        """Summarize real tensors of any shapes, layouts, dtypes and devices.

        Args:
            tensors: What to summarize.
            due: In a captured region, a 0-dim bool tensor. When it is false the statistics may be
                skipped, and the result holds arbitrary values.
            joined: Whether to give one row for them all, which is faster.
            scale: A 0-dim float64 tensor by which the tensors, which must not overlap, are first
                multiplied in place, whatever `due` is. The product is taken in float32 or wider,
                and rounded once.

        Returns:
            Rows on the first tensor's device, or on the CPU for MPS.
        """
        if not tensors:
            return torch.empty(0, row_width(self._moments), dtype=torch.float64)
        if _in_inference_mode():
            with torch.inference_mode(False):
                return self(tensors, due, joined=joined, scale=scale)
        return self._rows(tensors, due, joined, scale, None, self._moments)

    def new_state(self, groups: int, device: torch.device) -> Tensor:
        """Return an empty state."""
        return empty_rows(groups, row_width(self._moments), device)

    def add_to(
        self,
        state: Tensor,
        tensors: Sequence[Tensor],
        groups: tuple[int, ...],
        due: Tensor | None = None,
        *,
        since: Sequence[Tensor] | None = None,
    ) -> None:
        """Merge `tensors[i]` into row `groups[i]` of `state`, unless `due` is false.

        With `since`, it is `tensors[i] - since[i]`, taken in float64.
        """
        if _in_inference_mode():
            with torch.inference_mode(False):
                self.add_to(state, tensors, groups, due, since=since)
            return
        moments = _check(state, groups, len(tensors)) > COLUMNS
        if since is not None and [old.shape for old in since] != [t.shape for t in tensors]:
            raise ValueError("`since` must have one tensor of the same shape for each tensor.")
        if not tensors:
            return
        if torch.compiler.is_compiling() or not self._kernels(state.device).try_add_to(
            state, tensors, groups, due, since
        ):
            joined = since is None and groups.count(groups[0]) == len(groups)
            rows = self._rows(tensors, due, joined, None, since, moments)
            self.merge_into(state, rows, groups[: len(rows)], due)

    def slot(self, state: Tensor, group: int) -> Slot:
        """Return `add(tensor, due)`: `add_to` for one row, checked once, and for eager code."""
        _check(state, (group,), 1)
        return self._kernels(state.device).slot(
            state, group, lambda tensor, due: self.add_to(state, (tensor,), (group,), due)
        )

    def merge_into(
        self, state: Tensor, rows: Tensor, groups: tuple[int, ...], due: Tensor | None = None
    ) -> None:
        """Merge `rows[i]` into row `groups[i]` of `state`, unless that is -1 or `due` is false."""
        if _in_inference_mode():
            with torch.inference_mode(False):
                self.merge_into(state, rows, groups, due)
            return
        count, width = rows.shape
        columns, device = _check(state, groups, count), state.device
        if width < columns or rows.dtype != torch.float64:
            raise ValueError(
                f"A state of {columns} columns cannot take {rows.dtype} rows of {width}."
            )
        if not count:
            return
        if width > columns or rows.device != device or not rows.is_contiguous():
            rows = rows[:, :columns].to(device).contiguous()
        if torch.compiler.is_compiling():
            merge_rows(state, rows, groups, due)
        else:
            self._kernels(device).merge_into(state, rows, groups, due)

    def take(self, state: Tensor) -> Tensor:
        """Return a copy of `state`, and empty it in place."""
        _check(state, (), 0)
        if torch.compiler.is_compiling():
            return take_rows(state)
        return self._kernels(state.device).take(state)

    def _rows(
        self,
        tensors: Sequence[Tensor],
        due: Tensor | None,
        joined: bool,
        scale: Tensor | None,
        since: Sequence[Tensor] | None,
        moments: bool,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            if scale is not None:
                for tensor in tensors:
                    wide = torch.promote_types(tensor.dtype, torch.float32)
                    tensor.detach().copy_(tensor.to(wide) * scale.to(tensor.device, wide))
            olds: Sequence[Tensor | None] = since or [None] * len(tensors)
            pairs = zip(tensors, olds, strict=True)
            rows = [summarize_for_compiler(*pair, moments) for pair in pairs]
            summary = torch.stack([row.to(rows[0].device) for row in rows])
            return join_rows(summary) if joined else summary
        kernels = self._kernels(tensors[0].device)
        if kernels.holds(tensors):
            if since is not None:
                return kernels.summarize_changes(tensors, since, moments)
            return kernels.summarize(tensors, due, joined, scale, moments)
        require_memory([*tensors, *(since or ())])
        devices = [tensor.device for tensor in tensors]
        by_device, target = {}, wide_device(devices[0])
        for device in dict.fromkeys(devices):
            own = [position for position, each in enumerate(devices) if each == device]
            ours = [tensors[position] for position in own]
            earlier = since and [since[position] for position in own]
            if device.type == "mps":
                summary = self._rows_on_cpu(ours, scale, earlier, moments)
            else:
                summary = self._rows(ours, due, False, scale, earlier, moments)
            by_device[device] = iter(summary.to(target, non_blocking=target.type != "cpu"))
        summary = torch.stack([next(by_device[device]) for device in devices])
        return join_rows(summary) if joined else summary

    def _rows_on_cpu(
        self,
        tensors: Sequence[Tensor],
        scale: Tensor | None,
        since: Sequence[Tensor] | None,
        moments: bool,
    ) -> Tensor:
        """Copy one tensor at a time from a device that has no float64."""
        if scale is not None:
            multiply(tensors, scale)
        rows = [
            self._rows([tensor.cpu()], None, False, None, since and [since[i].cpu()], moments)
            for i, tensor in enumerate(tensors)
        ]
        return torch.cat(rows)

    def _kernels(self, device: torch.device) -> DeviceKernels:
        kernels = self._devices.get(device)
        if kernels is None:
            kernels = self._devices[device] = DeviceKernels(device, self._wanted)
        return kernels


def _in_inference_mode() -> bool:
    """Scratch made in that mode could not be written to outside it."""
    return not torch.compiler.is_dynamo_compiling() and torch.is_inference_mode_enabled()


def _check(state: Tensor, groups: tuple[int, ...], count: int) -> int:
    """Return the state's width. Fused kernels write to raw memory, and trust what passes here."""
    rows, width = state.shape
    if width not in _WIDTHS or state.dtype != torch.float64 or not state.is_contiguous():
        raise ValueError(
            f"A state is a contiguous float64 tensor of {COLUMNS} or {COLUMNS_WITH_MOMENTS} "
            f"columns, and this one is {state.dtype} of shape {tuple(state.shape)}."
        )
    if len(groups) != count or (count and not -1 <= min(groups) <= max(groups) < rows):
        raise ValueError(f"Expected {count} groups from -1 to {rows - 1}, and got {groups}.")
    return width
