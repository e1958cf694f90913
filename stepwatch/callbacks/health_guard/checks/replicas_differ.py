"""The check `replicas_differ`."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch

from stepwatch.callbacks.health_guard.check import Check, Verdict
from stepwatch.callbacks.health_guard.evidence import Facts
from stepwatch.callbacks.health_guard.parameters import ENOUGH, SHORT_RUN, samples, some
from stepwatch.compat.distributed import is_dtensor
from stepwatch.compat.tensors import widen
from stepwatch.distributed.collectives import is_partial
from stepwatch.distributed.names import join
from stepwatch.distributed.shard import Shard
from stepwatch.distributed.topology import wrapper_ranks

_TOLERANCE = 1e-6  # Of the weights' size. Unreduced copies may part by a kernel's rounding.
_OWN = "If each rank's tensor is meant to be its own, say so with layouts=, as in sw.Owned()."
_CAUSES = {
    "start": "They were unequal before the first update. Make all parameters before wrapping the "
    f"model in DDP, or else use one seed on all ranks or broadcast the weights. {_OWN}",
    "late": "They joined the training late, and no update has kept them equal. Make and unfreeze "
    f"all parameters before wrapping the model in DDP, or wrap it again. {_OWN}",
    "wrapped": "Their updates differ, although the model has a wrapper. Call the wrapper, and not "
    "its .module or another method; leave no_sync() for a step's last backward pass; wrap after "
    "adding or unfreezing parameters; and clip, schedule and step alike on all ranks.",
    "bare": "Their updates differ, and nothing wraps the model. Wrap it in DDP, or "
    f"all-reduce every gradient before the step. {_OWN}",
}


class _Sums(NamedTuple):
    """Over the ranks. `gap` is the sum of the copies' fingerprints, each less the first copy's.

    Unlike a maximum, it takes one row however many sets of copies a sharded tensor has.
    """

    gap: float
    gap_by_rank: float
    gap_by_square: float
    missing: float  # Is 0 if all copies took part.
    copies: float
    fingerprint: float
    size: float

    @property
    def differ(self) -> bool:
        return abs(self.gap) > _TOLERANCE * self.size / self.copies

    @property
    def odd_rank(self) -> int | None:
        """The one copy that differs from the first, if no other does."""
        mean, square = self.gap_by_rank / self.gap, self.gap_by_square / self.gap
        is_one = abs(mean - round(mean)) < 0.01 and abs(square - mean**2) < 0.01
        return round(mean) if is_one else None


class ReplicasDiffer(Check):
    """Looks before an update, by when any gathering of the last one's weights is over."""

    name = "replicas_differ"

    def start(self) -> None:
        self._step = 0
        self._first: dict[str, _Sums] = {}
        self._since: dict[str, int] = {}  # Of those that differed at the latest look.
        self._averaged: set[str] = set()
        if self.state.ranks.size == 1:
            self.switch_off("The run has one rank.")
        else:
            self.unchecked = "The run was too short, or no rank has a copy of another's parameters."

    def probes(self, step: int) -> bool:
        return super().probes(step) or (step < self.first_step + SHORT_RUN and step % 4 == 0)

    def on_gradients_ready(self) -> None:
        state = self.state
        if self._step == state.step or not self.probes(state.step):
            return
        self._step = state.step
        if any(hasattr(optimizer, "averager") for optimizer in state.optimizers):
            self.switch_off("Under local SGD the replicas are meant to differ.")
        elif shards := self._replicated():
            values = widen(samples([shard.weights() for shard in shards], state.main_device))
            # Any uneven factors will do. Random ones would draw on the script's generator.
            factors = (
                torch.arange(1, values.size(1) + 1, device=values.device).square().double().cos()
            )
            prints, ones = (values * factors).sum(1), torch.ones_like(values[:, 0])
            columns = [prints] * 3 + [ones, ones, prints, values.norm(dim=1)]
            share = cache(self._share)
            shares = torch.tensor(
                [share(s.copies) for s in shards], dtype=values.dtype, device="cpu"
            )
            rows = torch.stack(columns, 1) * shares.to(values.device, non_blocking=True)
            self.note("sums", rows, [shard.name for shard in shards])
            self.note("wrapped", self._is_wrapped(), merge="max")

    def judge(self, facts: Facts, step: int) -> Iterator[Verdict]:
        found = {name: _Sums(*row) for name, row in facts["sums"].items()}
        found = {name: sums for name, sums in found.items() if not sums.missing}
        self._first = found | self._first
        differing = [name for name, sums in found.items() if sums.differ]
        self._averaged |= self._since.keys() & found.keys() - {*differing}  # As in local SGD.
        self._since = {name: self._since.get(name, step) for name in differing}
        if found and step >= self.first_step + ENOUGH:
            self.unchecked = None
        lasting = [name for name, since in self._since.items() if step - since >= ENOUGH]
        lasting = [name for name in lasting if name not in self._averaged]
        (wrapped,) = facts["wrapped"][None]
        from_start = [name for name in lasting if self._first[name].differ]
        drifted = [name for name in lasting if not self._first[name].differ]
        if all("expert" in name for name in drifted):  # Those of the ranks may start out equal.
            drifted = []
        # A script may split tensors by hand, and not say so.
        from_start = [n for n in from_start if not (n.startswith("optimizer.") or "expert" in n)]
        if not wrapped and len(differing) < len(found):
            from_start = [
                name for name in from_start if _move_alike(self._first[name], found[name])
            ]
        if names := from_start or drifted:
            cause = "start" if from_start else "wrapped" if wrapped else "bare"
            odd = {found[name].odd_rank for name in names}
            where = "between the ranks" if odd & {None} or len(odd) > 1 else f"on rank {odd.pop()}"
            since = min(self._since[name] for name in names)
            if cause == "start" and since > self.first_step + 1:
                cause = "late"
            seen = f"The copies of {some(names)} have differed {where} since step {since}."
            yield Verdict("differ", f"{seen} {_CAUSES[cause]}")

    def _replicated(self) -> list[Shard]:
        inventory = self.state.inventory
        ignored = {
            join(entry.name, name)
            for entry in inventory.modules
            for wrapper in entry.wrappers
            for name in getattr(wrapper, "parameters_to_ignore", ())
        }
        return [
            shard
            for shard in inventory.shards
            if len(shard.copies) > 1
            and id(shard.parameter) in inventory.optimized
            and shard.parameter.requires_grad
            and shard.name not in ignored
            and not (is_dtensor(shard.parameter) and is_partial(shard.parameter))
        ]

    def _share(self, copies: tuple[int, ...]) -> list[int]:
        """Return this rank's factor for each of `_Sums`."""
        rank = self.state.ranks.rank
        if rank != copies[0]:
            return [1, rank, rank**2, 1, 1, 1, 1]
        others = copies[1:]
        return [-len(others), -sum(others), -sum(r**2 for r in others), -len(others), 1, 1, 1]

    def _is_wrapped(self) -> bool:
        inventory = self.state.inventory
        return wrapper_ranks(inventory.modules, None, self.state.ranks.size) is not None


def _move_alike(first: _Sums, now: _Sums) -> bool:
    """Whether the copies have had the same updates, which the parts of a split tensor have not."""
    return abs(now.gap - first.gap) < 0.05 * abs(now.fingerprint - first.fingerprint)
