"""What `state.log` has been given for one row."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwatch.compat.tensors import NUMBER, foreach_zero_, widen
from stepwatch.compat.trees import whole
from stepwatch.core.capture import Capture
from stepwatch.core.schedule import Schedule
from stepwatch.core.state import Row
from stepwatch.metrics.accumulator import Partial, Partials
from stepwatch.metrics.reductions import sums
from stepwatch.run.reports.exchange import Name

# The weighted total, the weight, and how many weights were negative.
_FIELDS = sums(3)


class Logged(NamedTuple):
    """States that wait for a report, and what makes values of them once they are merged.

    Attributes:
        schedule: The steps in which they count, if a graph takes them in every step.
    """

    name: Name
    states: Partials
    finish: Callable[[Partials, int], Row]
    schedule: Schedule | None = None


class PendingRow:
    """Numbers are summed on the host, and tensors on the device.

    Attributes:
        logged: The states of accumulators.
    """

    def __init__(self, device: torch.device, capture: Capture | None = None) -> None:
        self._device = device
        self._capture = capture
        self._on_host: dict[str, tuple[float, float, float]] = {}
        self._on_device: dict[str, Tensor] = {}
        self.logged: list[Logged] = []

    @property
    def _fixed(self) -> bool:
        return self._capture is not None and self._capture.armed

    def add(
        self,
        key: str,
        value: Any,
        weight: Any,
        due: Tensor | None = None,
        caller: str = "state.log",
    ) -> None:
        for name, given in (("value", value), ("weight", weight)):
            if not isinstance(given, Tensor | NUMBER):
                raise TypeError(
                    f"{caller}({key!r}): {name} must be a number or a tensor, "
                    f"not a {type(given).__name__}."
                )
            if isinstance(given, Tensor) and given.is_complex():
                raise TypeError(f"{caller}({key!r}): {name} is complex. Log its abs() or real.")
        if not isinstance(weight, Tensor) and not weight >= 0:
            raise ValueError(f"{caller}({key!r}): weight must be 0 or more, not {weight}.")

        if not (self._fixed or isinstance(value, Tensor) or isinstance(weight, Tensor)):
            if weight:
                total, so_far, _ = self._on_host.get(key, (0.0, 0.0, 0.0))
                weight = float(weight)
                self._on_host[key] = total + float(value) * weight, so_far + weight, 0.0
            return
        entry = self._entry(key, value, weight, caller)
        if due is not None:
            entry = torch.where(due, entry, 0.0)
        if key in self._on_device:
            self._on_device[key].add_(entry)
        elif self._capture is not None and self._capture.active:
            raise RuntimeError(
                f"{caller}({key!r}) was first called inside a graph capture, so its value has no "
                "place to be kept. Log the same keys in the warm-up steps."
            )
        else:
            self._on_device[key] = entry

    def means(self) -> dict[str, list[float]]:
        """Return the total and the weight of each key so far. It reads from the device."""
        on_device = {key: entry.tolist() for key, entry in self._on_device.items()}
        return added([on_device, self._on_host])

    def go_on_from(self, means: dict[str, list[float]]) -> None:
        self._on_host = {key: (total, weight, 0.0) for key, (total, weight) in means.items()}

    def take(self, step: int) -> list[Logged]:
        """Hand over everything, and start again."""
        calls = defaultdict(list)
        for each in self.logged:
            if each.schedule is None or each.schedule.due(step):
                calls[each.name].append(each)
        self.logged = []
        taken = [alike[0] if len(alike) == 1 else _joined(alike) for alike in calls.values()]
        means: Partials = {}
        if self._on_host:
            values = torch.tensor(list(self._on_host.values()), dtype=torch.float64, device="cpu")
            means["host"] = Partial(_FIELDS, values, tuple(self._on_host))
            self._on_host.clear()
        if self._on_device:
            entries = list(self._on_device.values())
            means["device"] = Partial(_FIELDS, torch.stack(entries), tuple(self._on_device))
            if self._fixed:
                foreach_zero_(entries)
            else:
                self._on_device.clear()
        return [*taken, Logged(("means",), means, _finish_means) if means else _NO_MEANS]

    def _entry(self, key: str, value: Any, weight: Any, caller: str) -> Tensor:
        values, weights = self._wide(value), self._wide(weight)
        one_weight_each = weights.shape == values.shape or values.numel() == weights.numel() == 1
        if not one_weight_each and (isinstance(weight, Tensor) or weight != 1):
            raise ValueError(
                f"{caller}({key!r}) got a value of shape {tuple(values.shape)} and a weight of "
                f"shape {tuple(weights.shape)}. Give one weight for each value, or log a mean."
            )
        values, weights = torch.broadcast_tensors(values, weights)
        totals = torch.where(weights == 0, 0.0, values * weights)
        entry = torch.stack([totals, weights, weights < 0])
        return entry.flatten(1).sum(1) if entry.ndim > 1 else entry

    def _wide(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return widen(whole(value)).to(self._device, non_blocking=value.is_cpu)
        return torch.full((), float(value), dtype=torch.float64, device=self._device)


def check_key(key: Any, caller: str) -> None:
    if not isinstance(key, str) or key in ("", "step"):
        raise ValueError(f"{caller} needs a text key other than 'step', not {key!r}.")


def loader_suffix(key: str, loader: str | None) -> str:
    return "" if loader is None or f"/{loader}/" in f"/{key}/" else f"/{loader}"


def added(shares: Iterable[Mapping[str, Sequence[float]]]) -> dict[str, list[float]]:
    means: dict[str, list[float]] = {}
    for share in shares:
        for key, (total, weight, *_) in share.items():
            earlier = means.get(key, [0.0, 0.0])
            means[key] = [earlier[0] + total, earlier[1] + weight]
    return means


def _joined(calls: list[Logged]) -> Logged:
    states: Partials = {(n, k): v for n, call in enumerate(calls) for k, v in call.states.items()}
    return Logged((*calls[0].name, len(calls)), states, partial(_average, calls))


def _average(calls: list[Logged], merged: dict[Any, Partial], step: int) -> Row:
    found = defaultdict(list)
    for number, call in enumerate(calls):
        own = {key: state for (n, key), state in merged.items() if n == number}
        for key, value in call.finish(own, step).items():
            found[key].append(value)
    return {key: sum(values) / len(values) for key, values in found.items()}


def _finish_means(merged: Partials, step: int) -> Row:
    shares = [dict(zip(keys or (), v.tolist(), strict=True)) for _, v, keys in merged.values()]
    for share in shares:
        for key, (_, _, negative) in share.items():
            if negative:
                raise ValueError(f"{key!r} was logged with a negative weight at step {step}.")
    return {key: total / weight for key, (total, weight) in added(shares).items() if weight}


_NO_MEANS = Logged(("means",), {}, _finish_means)  # Other ranks may have some.
