"""The torchmetrics attributes of callbacks: their device, and a state for each phase and loader."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers.abstract import WrapperMetric

from stepwatch.compat import metrics as compat
from stepwatch.compat.autograd import version_of
from stepwatch.compat.trees import map_tensors
from stepwatch.core.errors import warn
from stepwatch.metrics.accumulator import Accumulator, StepAccumulator

TRAIN = "train"

MetricState = dict[str, Any]
Saved = dict[str, dict[str, MetricState]]  # By scope, then by the metric's path in its callback.


def metrics_of(owner: object) -> Iterator[tuple[str, Metric]]:
    """Find the metrics among an object's attributes, also inside containers and other metrics."""
    return ((path, module) for path, module in _modules_of(owner) if isinstance(module, Metric))


def share_group_states(owner: object) -> None:
    """Let the metrics of a compute group share their state again, as their next update would."""
    for _, module in _modules_of(owner):
        if isinstance(module, MetricCollection):
            compat.share_states_again(module)


def _modules_of(owner: object) -> Iterator[tuple[str, nn.Module]]:
    return (found for name, value in vars(owner).items() for found in _modules_in(name, value))


def _modules_in(path: str, value: Any) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module) and not isinstance(value, StepAccumulator):
        yield from value.named_modules(prefix=path)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, nn.Module | dict | list | tuple):
                yield from _modules_in(f"{path}.{key}", item)


def tensor_states(metric: Metric) -> dict[str, Tensor]:
    states = {name: vars(metric).get(name) for name in compat.defaults_of(metric)}
    return {name: state for name, state in states.items() if isinstance(state, Tensor)}


def _own_defaults(metric: Metric) -> MetricState:
    """Leave out the states that a wrapper only passes on from the metric inside it."""
    extra = compat.UNDECLARED if isinstance(metric, WrapperMetric) else {}
    defaults = {compat.UPDATE_COUNT: 0, **extra, **compat.defaults_of(metric)}
    return {name: value for name, value in defaults.items() if name in vars(metric)}


def reset_in_place(metric: Metric | MetricCollection) -> None:
    """Reset a metric, and keep the storage that a graph may have captured."""
    members = [module for module in metric.modules() if isinstance(module, Metric)]
    before = [(member, tensor_states(member)) for member in members]
    metric.reset()
    for member, states in before:
        # A wrapper keeps its count, and a collection spreads that.
        compat.set_update_count(member, 0)
        for name, old in states.items():
            new = getattr(member, name)
            # A state that was assigned, not updated, may be a tensor that the user still needs.
            alike = (old.shape, old.dtype) == (new.shape, new.dtype)
            if old is not new and version_of(old) and alike:
                vars(member)[name] = old.detach().copy_(new)


class MetricStates:
    """Swaps the states of the callbacks' metrics whenever the phase or the loader changes."""

    def __init__(
        self, owners: Mapping[str, object], model: nn.Module, device: torch.device
    ) -> None:
        # A callback may refer to the model, whose own metrics are the host's business.
        self._foreign = {id(module) for module in model.modules()}
        self._owners = owners
        self._device = device
        self._scope = TRAIN
        self._shelved: dict[tuple[str, str, str], MetricState] = {}
        # Further ranks' saved states and their scopes. Only the metric knows how they merge.
        self._unmerged: dict[tuple[str, str], list[tuple[str, MetricState]]] = {}
        self._adopted: list[tuple[str, str, Metric]] = []
        self._marked: dict[tuple[str, str, str], MetricState] = {}
        for collection in self._collections():
            compat.stop_guessing_groups(collection)
        for _, _, metric in self._metrics():
            metric.reset()
        self.adopt()

    def adopt(self) -> None:
        """Move metrics to the device, and give their saved state to any that a hook has made."""
        for collection in self._collections():
            if not compat.guessed_groups(collection):  # A graph may hold those made by now.
                compat.stop_guessing_groups(collection)
        self._adopted = list(self._metrics())
        for owner, path, metric in self._adopted:
            if metric.device != self._device:
                metric.to(self._device)
            for scope, more in self._unmerged.pop((owner, path), ()):
                key = scope, owner, path
                self._shelved[key] = _merged(metric, self._shelved.get(key, {}), more)
            if (state := self._shelved.pop((self._scope, owner, path), None)) is not None:
                _install(metric, state)

    def catch_up(self) -> None:
        """Like `adopt`, after a hook that may have made a metric and updated it at once."""
        if self._shelved and any(scope == self._scope for scope, _, _ in self._shelved):
            for owner, path, metric in self._metrics():
                if (self._scope, owner, path) in self._shelved:
                    so_far = self._scope, _moved(_current(metric), self._device)
                    self._unmerged.setdefault((owner, path), []).append(so_far)
            self.adopt()

    def drop_unclaimed(self) -> None:
        """After a resumed epoch that had no microbatch left.

        Its end could not log or reset a metric that is yet to be made, so the saved state would
        leak into the next epoch.
        """
        self.catch_up()
        for key in [key for key in self._shelved if key[0] == self._scope]:
            _, owner, path = key
            more = self._unmerged.get((owner, path), [])
            self._unmerged[owner, path] = [each for each in more if each[0] != self._scope]
            if _has_data(self._shelved.pop(key)):
                warn(
                    f"The resumed epoch ended before {owner} made its metric {path}, whose saved "
                    "state is lost. Make the metric in __init__ or on_train_start."
                )

    def switch(self, scope: str) -> None:
        if scope != self._scope:
            self.adopt()
            for owner, path, metric in self._metrics():
                self._shelved[self._scope, owner, path] = _current(metric)
                _install(metric, self._shelved.pop((scope, owner, path), {}))
            self._scope = scope
        self.adopt()

    def mark(self) -> None:
        """Keep the states as a step begins, in case it has to begin anew."""
        self._marked = {
            (TRAIN, owner, path): _copied(metric)
            for owner, path, metric in self._adopted
            if not getattr(metric, "between_steps", False)
        }

    def rewind(self) -> None:
        """Go back to the mark, in the storage that a graph may have captured."""
        for owner, path, metric in self._adopted:
            for name, state in self._marked.get((TRAIN, owner, path), {}).items():
                now = vars(metric)[name]
                # A kernel writes to an accumulator's states with no change of their version.
                is_own = isinstance(now, Tensor) and (
                    isinstance(metric, Accumulator) or version_of(now)
                )
                if is_own and now.shape == state.shape:
                    now.detach().copy_(state)
                elif not isinstance(metric, compat.GrowingMetric):
                    vars(metric)[name] = _copy(state)
            compat.forget_result(metric)

    def unmark(self) -> None:
        self._marked = {}

    def forget(self, scope: str) -> None:
        """Drop the saved states of an evaluation that does not go on."""
        self._shelved = {key: state for key, state in self._shelved.items() if key[0] != scope}
        for more in self._unmerged.values():
            more[:] = [each for each in more if each[0] != scope]

    def save(self, *, marked: bool) -> dict[str, Saved]:
        """Return copies on the CPU, by owner."""
        live = {(self._scope, owner, path): _current(m) for owner, path, m in self._metrics()}
        earlier = self._marked if marked else {}
        saved: dict[str, Saved] = {owner: {} for owner in self._owners}
        for (scope, owner, path), state in (self._shelved | live | earlier).items():
            saved[owner].setdefault(scope, {})[path] = _moved(state, torch.device("cpu"))
        return saved

    def load(self, owner: str, shares: Sequence[Saved]) -> None:
        """Take over what these ranks saved. There are several if the job has shrunk."""
        for share in shares:
            for scope, states in share.items():
                for path, state in states.items():
                    state = _moved(state, self._device)
                    if self._shelved.setdefault((scope, owner, path), state) is not state:
                        self._unmerged.setdefault((owner, path), []).append((scope, state))
        self.adopt()

    def _collections(self) -> Iterator[MetricCollection]:
        for owner in self._owners.values():
            for _, module in _modules_of(owner):
                if isinstance(module, MetricCollection) and id(module) not in self._foreign:
                    yield module

    def _metrics(self) -> Iterator[tuple[str, str, Metric]]:
        seen = set(self._foreign)
        for name, owner in self._owners.items():
            for path, metric in metrics_of(owner):
                if id(metric) not in seen:
                    seen.add(id(metric))
                    yield name, path, metric


def _current(metric: Metric) -> MetricState:
    return {name: vars(metric)[name] for name in _own_defaults(metric)}


def _copied(metric: Metric) -> MetricState:
    return {name: _copy(state) for name, state in _current(metric).items()}


def _copy(state: Any) -> Any:
    """The tensors in a list state are only ever added to."""
    return state.detach().clone() if isinstance(state, Tensor) else copy.copy(state)


def _install(metric: Metric, state: MetricState) -> None:
    if isinstance(metric, compat.GrowingMetric):
        state = metric.fit_states(state)
    fresh = {name: default for name, default in _own_defaults(metric).items() if name not in state}
    vars(metric).update(_moved(fresh, metric.device))
    compat.forget_result(metric)
    vars(metric).update(state)


def _moved(state: MetricState, device: torch.device) -> MetricState:
    return map_tensors(lambda tensor: tensor.detach().to(device, copy=True), state)


def _merged(metric: Metric, first: MetricState, second: MetricState) -> MetricState:
    if isinstance(metric, compat.GrowingMetric):
        first, second = metric.fit_states(first), metric.fit_states(second)
    if _is_blank(metric, first):
        return second
    if _is_blank(metric, second):
        return first
    merged = first | second
    for name in first.keys() & second.keys():
        pair = [first[name], second[name]]
        reduce = compat.reductions_of(metric).get(name)
        if not isinstance(pair[0], Tensor):
            merged[name] = pair[0] + pair[1]
        elif name in compat.UNDECLARED:
            continue  # Every rank computed the same.
        elif callable(reduce):
            concatenates = getattr(reduce, "__name__", "") == "dim_zero_cat"
            merged[name] = reduce(pair if concatenates else torch.stack(pair))
        else:
            raise ValueError(
                f"The checkpoint's state {name} of {type(metric).__name__} does not say how to "
                "merge. Resume from the end of an epoch, or else on as many ranks as saved it, "
                "with a metric that is made before the first microbatch."
            )
    return merged


def _has_data(state: MetricState) -> bool:
    """Guess it with no metric at hand. Our own count no updates."""
    tensors = (value for value in state.values() if isinstance(value, Tensor))
    return bool(state.get(compat.UPDATE_COUNT)) or any(t.nan_to_num(0, 0, 0).any() for t in tensors)


def _is_blank(metric: Metric, state: MetricState) -> bool:
    defaults = _own_defaults(metric)
    return all(name in defaults and _equal(value, defaults[name]) for name, value in state.items())


def _equal(value: Any, default: Any) -> bool:
    if isinstance(value, Tensor):
        return isinstance(default, Tensor) and torch.equal(value.cpu(), default.cpu())
    return value == default
