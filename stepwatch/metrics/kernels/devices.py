"""One device's kernels, and which of them gets each piece of work."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from operator import attrgetter

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from stepwatch.compat.tensors import count_dispatch_modes, count_function_modes, foreach_copy_
from stepwatch.metrics.kernels.choice import fused_kernel_name, load_fused_kernel
from stepwatch.metrics.kernels.columns import join_rows, take_rows
from stepwatch.metrics.kernels.freed import require_memory
from stepwatch.metrics.kernels.fused import FusedKernel
from stepwatch.metrics.kernels.memory import find_spans, lie_alike, span_of
from stepwatch.metrics.kernels.merging import merge_rows, owners_of
from stepwatch.metrics.kernels.plans import PlanCache
from stepwatch.metrics.kernels.portable import PortableKernel
from stepwatch.metrics.kernels.scaling import multiply

Slot = Callable[[Tensor, Tensor | None], None]  # Takes a tensor, and whether it is due.

_is_cpu, _device_of = attrgetter("is_cpu"), attrgetter("device")


class DeviceKernels:
    """The fused kernel and the portable one, each made when it is first needed."""

    def __init__(self, device: torch.device, wanted: Collection[str]) -> None:
        self._device, self._wanted = device, wanted
        self._on_cpu = device.type == "cpu"
        self._name = fused_kernel_name(device)
        self._owners: PlanCache[Tensor] = PlanCache(device)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Whether all the tensors are on this device, and it has float64."""
        if self._on_cpu:
            return all(map(_is_cpu, tensors))
        return self._device.type != "mps" and set(map(_device_of, tensors)) == {self._device}

    def summarize(
        self,
        tensors: Sequence[Tensor],
        due: Tensor | None,
        joined: bool,
        scale: Tensor | None,
        moments: bool,
    ) -> Tensor:
        fused = self._fused_for(due)
        spans, others = find_spans(tensors) if fused else (None, [])
        if fused is None or spans is None or len(others) == len(tensors):
            require_memory(tensors)
            return self._by_torch(tensors, joined, scale, moments)
        if rest := [tensors[position] for position in others]:
            require_memory(rest)
        summary = fused.summarize(
            spans, self._here(due), joined=joined, scale=self._here(scale), moments=moments
        )
        if scale is not None:
            increment_version(tensors)
        if rest:
            rows = self._by_torch(rest, joined, scale, moments)
            if joined:
                return join_rows(torch.cat([summary, rows]))
            foreach_copy_([summary[position] for position in others], rows.unbind())
        return summary

    def summarize_changes(
        self, tensors: Sequence[Tensor], since: Sequence[Tensor], moments: bool
    ) -> Tensor:
        require_memory([*tensors, *since])
        with torch.no_grad():
            return self._portable.summarize_changes(tensors, since, moments)

    def try_add_to(
        self,
        state: Tensor,
        tensors: Sequence[Tensor],
        groups: tuple[int, ...],
        due: Tensor | None,
        since: Sequence[Tensor] | None,
    ) -> bool:
        """Do all of `add_to` in the fused kernel if that can, and say whether it did."""
        fused = self._fused_for(due)
        if fused is None or not self.holds(tensors):
            return False
        spans, others = find_spans(tensors)
        if others:
            return False
        earlier = None
        if since is not None:
            earlier, others = find_spans(since)
            if others or not self.holds(since) or earlier.formats != spans.formats:
                return False
            if not all(map(lie_alike, tensors, since)):
                return False
        fused.add_to(state, spans, groups, self._here(due), since=earlier)
        return True

    def slot(self, state: Tensor, group: int, otherwise: Slot) -> Slot:
        """Return a function that gives a tensor straight to the fused kernel, if it can."""
        if self._fused is None:
            return otherwise
        add_span, device = self._fused.slot(state, group), self._device

        def add(tensor: Tensor, due: Tensor | None) -> None:
            if tensor.device == device and self._fused_for(due) and (span := span_of(tensor)):
                add_span(span, due if due is None else self._here(due))
            else:
                otherwise(tensor, due)

        return add

    def merge_into(
        self, state: Tensor, rows: Tensor, groups: tuple[int, ...], due: Tensor | None
    ) -> None:
        if (fused := self._fused_for(due)) and type(rows) is Tensor:
            fused.merge_into(state, rows, groups, self._here(due))
        else:
            merge_rows(state, rows, groups, self._here(due), self._cached_owners)

    def take(self, state: Tensor) -> Tensor:
        fused = self._fused_for(None)
        return fused.take(state) if fused else take_rows(state)

    @cached_property
    def _fused(self) -> FusedKernel | None:
        return load_fused_kernel(self._name, self._device, self._wanted) if self._name else None

    @cached_property
    def _portable(self) -> PortableKernel:
        return PortableKernel(self._device, self._wanted)

    def _fused_for(self, due: Tensor | None) -> FusedKernel | None:
        """Whatever records a CPU's work sees torch operations only, and would miss a fused pass."""
        is_captured = due is not None and self._name == "numba"
        return None if self._on_cpu and (is_captured or count_dispatch_modes()) else self._fused

    def _by_torch(
        self, tensors: Sequence[Tensor], joined: bool, scale: Tensor | None, moments: bool
    ) -> Tensor:
        if scale is not None:
            is_seen = count_dispatch_modes() or count_function_modes()
            may_read = self._on_cpu and scale.is_cpu and not is_seen
            if not (may_read and scale.item() == 1):
                multiply(tensors, scale)
        with torch.no_grad():
            return self._portable.summarize(tensors, joined, moments)

    def _here(self, scalar: Tensor | None) -> Tensor | None:
        if scalar is None or scalar.device == self._device:
            return scalar
        return scalar.to(self._device)

    def _cached_owners(self, groups: tuple[int, ...], size: int, device: torch.device) -> Tensor:
        return self._owners.get(
            (groups, size), len(groups), lambda: owners_of(groups, size, device)
        )
