"""What the optimizers really applied."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.compat.metrics import unsynced_copy
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.hooks import early, late, told_of
from stepwatch.core.progress import Event
from stepwatch.core.state import Row, State
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.shard import Shard
from stepwatch.distributed.stand_in import has_overflowed
from stepwatch.metrics import StepAccumulator
from stepwatch.metrics.accumulator import Partial, Partials
from stepwatch.metrics.reductions import maxima, sums

_BEFORE, _APPLIED, _UPDATES = range(3)  # Two sums of squares, and how many updates they are of.
_SQUARES = "square_sum"
_ROUNDING = 1e-12  # Of a float64 sum, whose order a kernel may vary.
_CLIP_EPSILON = 1e-6  # What torch, DeepSpeed and Megatron add to the norm that they divide by.
_UNSCALING = 1e-6  # A loss scale may be taken off twice, in ways that round differently.


class _Updates:
    """One optimizer's part of a step, in storage that a graph can hold.

    Attributes:
        rates: By `("first" | "now", group)`. A number stays on the host, as it does in a graph.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer, self.rates = optimizer, dict[tuple[str, str], Any]()
        self.sums = torch.zeros(3, dtype=torch.float64, device=device)
        self._latest = self.sums.new_tensor([0, 0, 1])
        self._fields = self._latest.unbind()
        self._listed: tuple[object, object] = None, None
        self._note_rates("first", "initial_lr")

    def measure(self, field: int, state: State) -> None:
        if field == _BEFORE and state.progress.edited:  # What they were before is lost.
            self._fields[_BEFORE].fill_(math.nan)
            return
        counted = self._counted_shards(state.inventory)
        self._fields[field].copy_(state.summarize_gradients(_SQUARES).total(_SQUARES, counted))

    def count(self, *, scaled: bool) -> None:
        update = self._latest
        if scaled:
            self._fields[_BEFORE].mul_(1 - _UNSCALING)
        # A fused optimizer unscales by itself, and skips an overflow on the device.
        if isinstance(scale := getattr(self.optimizer, "grad_scale", None), Tensor):
            self._fields[_APPLIED].div_(scale.to(update).square().reshape(()))
        if isinstance(overflow := getattr(self.optimizer, "found_inf", None), Tensor):
            update = update.masked_fill(overflow.to(update.device) != 0, 0.0)
        self.sums.add_(update)
        self._note_rates("now", "lr")

    def _counted_shards(self, inventory: Inventory) -> dict[Shard, int]:
        if self._listed[0] is not inventory.shards or self._listed[1] is not inventory.optimized:
            self._listed = inventory.shards, inventory.optimized
            held = set(map(id, held_by(self.optimizer)))
            own = [shard for shard in inventory.shards if id(shard.parameter) in held]
            inventory.require_known_layout([shard.name for shard in own])
            self._shards = {shard: 0 for shard in own if shard.counts}
        return self._shards

    def _note_rates(self, when: str, key: str) -> None:
        groups = self.optimizer.param_groups
        names = [group.get("name") for group in groups]
        for index, (name, group) in enumerate(zip(names, groups, strict=True)):
            label = when, name if isinstance(name, str) and names.count(name) == 1 else str(index)
            if isinstance(rate := group.get(key, group.get("lr")), Tensor):
                if not isinstance(self.rates.get(label), Tensor):
                    self.rates[label] = self.sums.new_zeros(1)
                self.rates[label].copy_(rate.detach(), non_blocking=rate.is_cpu)
            elif rate is not None:
                self.rates[label] = float(rate)


class StepUpdates(StepAccumulator):
    """The sums and rates of all optimizers. Pipeline stages may have different ones."""

    def __init__(self) -> None:
        super().__init__()
        self._taken: Partials = {}
        self._merged: dict[Any, list[float]] = {}

    def update(self, updates: list[_Updates], max_norm: float | None = None) -> None:
        totals = torch.stack([each.sums for each in updates])
        if len(updates) > 1:  # In turns, an optimizer may have several updates in a step.
            totals /= totals[:, _UPDATES:].clamp_min(1)
        self._taken = {"sums": Partial(sums(3), totals, tuple(range(len(updates))))}
        rates = {(n, *at): r for n, each in enumerate(updates) for at, r in each.rates.items()}
        if max_norm is not None:
            rates[0, "limit", ""] = max_norm
        if on_host := {at: [rate] for at, rate in rates.items() if not isinstance(rate, Tensor)}:
            values = torch.tensor(list(on_host.values()), dtype=torch.float64, device="cpu")
            self._taken["numbers"] = Partial(maxima(1), values, tuple(on_host))
        if held := {at: rate for at, rate in rates.items() if at not in on_host}:
            self._taken["tensors"] = Partial(maxima(1), torch.stack([*held.values()]), tuple(held))

    def take(self) -> Partials:
        taken, self._taken = self._taken, {}
        return taken

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        copy = unsynced_copy(self, {})
        vars(copy)["_merged"] = {
            label: row
            for _, values, labels in merged.values()
            for label, row in zip(labels or (), values.tolist(), strict=True)
        }
        return copy

    def compute(self) -> Row:
        applied = [self._merged[number] for number in self._stepped()]
        if not applied:
            return {}
        if limits := self._labelled("limit"):  # The step itself clips, after we have looked.
            ((_, (limit,)),), norm = limits, math.sqrt(sum(each[_APPLIED] for each in applied))
            shrink = min(1.0, limit / (norm + _CLIP_EPSILON))
            applied = [[each[_BEFORE], each[_APPLIED] * shrink**2] for each in applied]
        clipped = any(each[_APPLIED] < each[_BEFORE] * (1 - _ROUNDING) for each in applied)
        known = clipped or not any(math.isnan(each[_BEFORE]) for each in applied)
        squares = sum(each[_APPLIED] for each in applied)
        return ({"clipped": float(clipped)} if known else {}) | {"grad_l2": math.sqrt(squares)}

    def rates(self, when: str) -> dict[str, float]:
        """Return them by group. Those of now are of the optimizers that have stepped."""
        several, stepped = 1 in self._merged, self._stepped()
        return {
            f"{at[0]}/{at[2]}" if several else at[2]: row[0]
            for at, row in sorted(self._labelled(when), key=lambda item: item[0][0])
            if when == "first" or at[0] in stepped
        }

    def _labelled(self, when: str) -> list[tuple[Any, list[float]]]:
        return [(at, r) for at, r in self._merged.items() if type(at) is tuple and at[1] == when]

    def _stepped(self) -> list[int]:
        return [at for at, row in self._merged.items() if type(at) is int and row[_UPDATES]]


class OptimizerStats(Callback):
    """Logs the learning rate and the gradients as the optimizer got them, after any clipping.

    A step that a `GradScaler` or a guard skips applies nothing, and has none of the keys.

    | Key | Value |
    |---|---|
    | `optimizer/lr` | The rate applied to the first group of the first optimizer that stepped. |
    | `optimizer/lr/<group>` | Each group's, if they differ. `<optimizer>/<group>` of several. |
    | `optimizer/clipped` | 1 if the gradients shrank after `on_gradients_ready`, and else 0. |
    | `optimizer/grad_l2` | The norm of the applied gradients, without a loss scale. |

    Args:
        every: Measure the steps that this divides.
        at: Measure these steps.

    Examples:
        >>> callback = OptimizerStats(every=10)
    """

    _by_group = False  # It stays on, so that no curve has holes.

    def declare(self) -> Declaration:
        keys = [f"optimizer/{name}" for name in ("lr", "clipped", "grad_l2")]
        settings = str(self._schedule)
        return Declaration(
            settings=settings,
            keys=keys,
            reads=["gradients"],
            replicated=True,
            summarizes=[_SQUARES],
        )

    def state_dict(self) -> dict[str, Any]:
        return {"by_group": self._by_group}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._by_group = state_dict["by_group"]

    @early
    def on_run_start(self, state: State) -> None:
        self._by_group, self._accumulator = False, StepUpdates()
        self._updates: dict[Optimizer, _Updates] = {}
        self._counted: list[Optimizer] = []  # A subclass's step may call that of its base.
        self._follow_optimizers(state)
        drop_at_end(state, self, "_updates", "_counted")

    @early
    def on_gradients_ready(self, state: State) -> None:
        self._counted.clear()
        if state.graph.wants(self._schedule):
            self._follow_optimizers(state)
            # One with no gradients may step too, and must not keep an earlier step's value.
            for optimizer in state.updating if state.progress.take_turns else state.optimizers:
                self._updates[optimizer].measure(_BEFORE, state)

    @told_of("optimizer_step")
    def on_progress(self, state: State, event: Event) -> None:
        if event.detail in self._counted:
            return
        if state.graph.wants(self._schedule) and not state.progress.dropped:
            self._counted.append(event.detail)
            self._follow_optimizers(state)
            self._updates[event.detail].measure(_APPLIED, state)
            self._updates[event.detail].count(scaled=state.scaler is not None)

    @late
    def on_train_step_end(self, state: State) -> None:
        self._counted.clear()
        due = self._schedule.due(state.step)
        if due and self._updates:
            for optimizer in filter(has_overflowed, self._updates):
                self._updates[optimizer].sums.zero_()
            self._accumulator.update([*self._updates.values()], state.inventory.source.max_norm())
            state.log("optimizer", self._accumulator, exact=True, finish=self._finish)
        for updates in self._updates.values() if due or state.graph.armed else ():
            updates.sums.zero_()

    def _follow_optimizers(self, state: State) -> None:
        known = self._updates
        self._updates = {o: known.get(o) or _Updates(o, state.device) for o in state.optimizers}

    def _finish(self, merged: StepUpdates, step: int) -> Row:
        first, now = merged.rates("first"), merged.rates("now")
        # The first rates tell groups apart while a warm-up has them all at 0.
        self._by_group |= any(len(set(rates.values())) > 1 for rates in (first, now))
        row = merged.compute()
        if self._by_group:
            row |= {f"lr/{group}": rate for group, rate in now.items()}
        if now:
            row["lr"] = next(iter(now.values()))
        return row
