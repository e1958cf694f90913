"""The insides of torchmetrics."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers.abstract import WrapperMetric

from stepwatch.compat.tensors import wide_device
from stepwatch.compat.trees import map_tensors

AnyMetric = TypeVar("AnyMetric", bound=Metric)

_CPU = torch.device("cpu")

UPDATE_COUNT = "_update_count"
CACHES = (UPDATE_COUNT, "_computed", "_state_is_copy")
# What wrappers keep outside their declared states, with its first value.
UNDECLARED: dict[str, Any] = {
    "_num_vals_seen": 0,
    "min_val": torch.tensor(torch.inf),
    "max_val": torch.tensor(-torch.inf),
}

defaults_of: Callable[[Metric], dict[str, Any]] = attrgetter("_defaults")
reductions_of: Callable[[Metric], dict[str, Any]] = attrgetter("_reductions")


def children_of(metric: Metric) -> dict[str, Any]:
    """Like `named_children`, which hashes each metric and so takes ten times as long."""
    return {name: child for name, child in metric._modules.items() if child is not None}


def set_update_count(metric: Metric, count: int) -> None:
    metric._update_count = count


def forget_result(metric: Metric) -> None:
    metric._computed = None


def has_updates(metric: Metric) -> bool:
    if isinstance(metric, WrapperMetric):  # It does not count its updates, and may start at 1.
        return bool(vars(metric).get("_num_vals_seen"))  # As `Running` counts.
    return metric.update_called


def syncs_as_usual(metric: Metric) -> bool:
    options = metric.process_group, metric.dist_sync_fn, metric.distributed_available_fn
    return metric.sync_on_compute and options == (None, None, jit_distributed_available)


def set_syncing(metric: Metric, syncs: bool) -> None:
    metric._to_sync = syncs and metric.sync_on_compute


def share_states_again(collection: MetricCollection) -> None:
    """Let the metrics of a compute group share their state, as their next update would."""
    if collection._groups_checked:
        collection._state_is_copy = False
        collection._compute_groups_create_state_ref()


def guessed_groups(collection: MetricCollection) -> list[list[str]]:
    """Return the metrics that share one state only because theirs were equal after one update."""
    guesses = collection._enable_compute_groups is True
    return [names for names in collection._groups.values() if guesses and len(names) > 1]


def stop_guessing_groups(collection: MetricCollection) -> None:
    """Give each metric its own state and its own updates, unless the user listed the groups."""
    if collection._enable_compute_groups is True:
        collection._state_is_copy = False
        collection._compute_groups_create_state_ref(copy=True)
        vars(collection).update(_enable_compute_groups=False, _groups_checked=False, _groups={})


def remove_state(metric: Metric, name: str) -> None:
    for registry in (vars(metric), metric._defaults, metric._persistent, metric._reductions):
        del registry[name]


def unsynced_copy(metric: AnyMetric, children: dict[str, Any]) -> AnyMetric:
    """Return a shallow copy for states on the CPU, whose `compute` is the class's own."""
    copy = object.__new__(type(metric))
    own = vars(metric).copy()
    own["_device"], own["_modules"] = _CPU, children
    own.update(children)  # Where they are found ten times as fast.
    del own["compute"], own["update"]
    object.__setattr__(copy, "__dict__", own)
    return copy


class InPlaceMetric(Metric):
    """A metric whose states stay where they were allocated, and which counts and caches nothing."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "compute_with_cache": False})
        self._device = wide_device(self._device)

    @property
    def update_called(self) -> bool:
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        state = vars(self).get(name)
        if state is None or not isinstance(vars(self).get("_defaults", {}).get(name), Tensor):
            super().__setattr__(name, value)
        elif state.shape != value.shape or not torch.can_cast(value.dtype, state.dtype):
            raise ValueError(
                f"The state {name} of {type(self).__name__} has shape {tuple(state.shape)} and "
                f"{state.dtype}. It cannot take shape {tuple(value.shape)} and {value.dtype}."
            )
        elif value is not state:
            state.copy_(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # torch.multiprocessing unpickles into shared memory, where ranks would add to one tensor.
        with torch.inference_mode(False):
            vars(self).update(map_tensors(torch.clone, {n: state[n] for n in self._defaults}))

    def _as_called(self, update: Callable[..., None]) -> Callable[..., None]:
        """Return what a call of `update` runs. It must be a new object."""
        return functools.partial(update)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(update)(self._as_called(update))

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Self:
        """Follow a move to another device, but never a change of dtype."""
        for child in self.children():
            child._apply(fn)
        self._device = wide_device(fn(torch.zeros(1, device=self.device)).device)
        with torch.inference_mode(False):
            for name in self._defaults:
                for held in (self._defaults, vars(self)):
                    held[name] = map_tensors(lambda tensor: tensor.to(self._device), held[name])
        return self


class GrowingMetric(InPlaceMetric):
    """A metric that lacks states which a checkpoint, another metric or another rank may have."""

    # Takes states by name, makes room for them, and returns them as it would hold them.
    fit_states: Callable[..., dict[str, Any]]
    _check_mergeable: Callable[..., None]  # Takes states by name.
    _make_room_for_ranks: Callable[..., None]  # Takes a function that gathers a tensor.

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        own = [name for name in state_dict if name.startswith(prefix)]
        states = self.fit_states({name.removeprefix(prefix): state_dict.pop(name) for name in own})
        state_dict.update({prefix + name: state for name, state in states.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        self._check_mergeable(incoming_state)
        incoming_state = self.fit_states(incoming_state)
        super()._reduce_states(self._defaults | incoming_state)

    def _sync_dist(
        self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None
    ) -> None:
        group = process_group or self.process_group
        self._make_room_for_ranks(functools.partial(dist_sync_fn, group=group))
        self._cache = self._defaults | (self._cache or {})
        self._reductions = dict(sorted(self._reductions.items()))  # One order on all ranks.
        super()._sync_dist(dist_sync_fn, process_group)
