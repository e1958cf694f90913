"""The weighted means behind `state.log`."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.trees import whole
from stepwatch.core.arguments import NUMBER
from stepwatch.core.capture import Capture
from stepwatch.metrics.accumulator import widen
from stepwatch.metrics.grouped import Cell
from stepwatch.metrics.reductions import sums

# The weighted total, the weight, and how many weights were negative.
_FIELDS = sums(3)


class Logbook:
    """What has been logged for one row. Numbers are summed on the host, tensors on the device."""

    def __init__(self, device: torch.device, capture: Capture | None = None) -> None:
        self._device = device
        self._capture = capture
        self._on_host: dict[str, tuple[float, float, float]] = {}
        self._on_device: dict[str, Tensor] = {}

    @property
    def _fixed(self) -> bool:
        return self._capture is not None and self._capture.armed

    def add(self, key: str, value: Any, weight: Any, due: Tensor | None = None) -> None:
        for name, given in (("value", value), ("weight", weight)):
            if not isinstance(given, Tensor | NUMBER):
                raise TypeError(
                    f"state.log({key!r}): {name} must be a number or a tensor, "
                    f"not a {type(given).__name__}."
                )
            if isinstance(given, Tensor) and given.is_complex():
                raise TypeError(f"state.log({key!r}): {name} is complex. Log its abs() or real.")
        if not isinstance(weight, Tensor) and not weight >= 0:
            raise ValueError(f"state.log({key!r}): weight must be 0 or more, not {weight}.")

        if not (self._fixed or isinstance(value, Tensor) or isinstance(weight, Tensor)):
            if weight:
                total, so_far, _ = self._on_host.get(key, (0.0, 0.0, 0.0))
                weight = float(weight)
                self._on_host[key] = total + float(value) * weight, so_far + weight, 0.0
            return
        entry = self._entry(key, value, weight)
        if due is not None:
            entry = torch.where(due, entry, 0.0)
        if key in self._on_device:
            self._on_device[key].add_(entry)
        elif self._capture is not None and self._capture.active:
            raise RuntimeError(
                f"state.log({key!r}) was first called inside a graph capture, so its value has no "
                "place to be kept. Log the same keys in the warm-up steps."
            )
        else:
            self._on_device[key] = entry

    def take(self) -> Iterator[tuple[Hashable, Cell]]:
        """Hand over the sums, and start again."""
        if self._on_host:
            values = torch.tensor(list(self._on_host.values()), dtype=torch.float64, device="cpu")
            yield "means", Cell(_FIELDS, values, tuple(self._on_host))
            self._on_host.clear()
        if self._on_device:
            entries = list(self._on_device.values())
            yield "means", Cell(_FIELDS, torch.stack(entries), tuple(self._on_device))
            if self._fixed:
                torch._foreach_zero_(entries)
            else:
                self._on_device.clear()

    def _entry(self, key: str, value: Any, weight: Any) -> Tensor:
        values, weights = self._wide(value), self._wide(weight)
        one_weight_each = weights.shape == values.shape or values.numel() == weights.numel() == 1
        if not one_weight_each and (isinstance(weight, Tensor) or weight != 1):
            raise ValueError(
                f"state.log({key!r}) got a value of shape {tuple(values.shape)} and a weight of "
                f"shape {tuple(weights.shape)}. Give one weight for each value, or log a mean."
            )
        values, weights = torch.broadcast_tensors(values, weights)
        entry = torch.stack(
            [torch.where(weights == 0, 0.0, values * weights), weights, weights < 0]
        )
        return entry.flatten(1).sum(1) if entry.ndim > 1 else entry

    def _wide(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return widen(whole(value)).to(self._device, non_blocking=value.is_cpu)
        return torch.full((), float(value), dtype=torch.float64, device=self._device)


def finish_means(cells: Mapping[Hashable, Cell], step: int) -> dict[str, float]:
    means = cells["means"]
    row = {}
    for key, (total, weight, negative) in zip(
        means.labels or (), means.values.tolist(), strict=True
    ):
        if negative:
            raise ValueError(f"state.log({key!r}) was given a negative weight at step {step}.")
        if weight:
            row[key] = total / weight
    return row
