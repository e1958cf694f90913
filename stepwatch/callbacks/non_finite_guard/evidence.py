"""What a step leaves on the device about non-finite values."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.callbacks.non_finite_guard.locator import Locator
from stepwatch.callbacks.non_finite_guard.own_gradients import OwnGradients
from stepwatch.compat.modules import overflow_flags
from stepwatch.core.progress import TOTAL
from stepwatch.core.state import RunScoped, State
from stepwatch.distributed.shard import Shard
from stepwatch.metrics import StepAccumulator
from stepwatch.metrics.accumulator import Partial, Partials, SparsePartial
from stepwatch.metrics.kernels import SUMS, Summarizer
from stepwatch.metrics.reductions import sums

# A rank's fields: the totals of its loss and of its gradients before they met other ranks', how
# many final gradients are non-finite, how many of those no scaler noticed, and the locator's code.
LOSS, OWN_GRADIENTS, GRADIENTS, UNNOTICED, PLACE = FIELDS = range(5)

# How bad a step is. The worst rank decides.
HEALTHY, OVERFLOW, BROKEN = range(3)

COLUMN = "nonfinite"  # Of the gradients' summary.


def severity(loss: Tensor, gradients: Tensor, unnoticed: Tensor) -> Tensor:
    """Judge these fields of a rank, or of each rank."""
    broken = (loss - loss + unnoticed) != 0  # The difference is NaN unless the loss is finite.
    return gradients.clamp(max=OVERFLOW).masked_fill_(broken, BROKEN)


class Evidence(StepAccumulator, RunScoped):
    """The evidence of the step in progress. It computes how bad that is.

    Attributes:
        table: This rank's line. Once merged, each rank's, if any of them has something to show.
        counts: Once merged, the non-finite elements in the gradient of each of `names`.
        names: The parameters of all ranks. The last stands for any that came after the run began.
    """

    table: Tensor
    counts: Tensor

    def __init__(self, state: State, *, locate: bool) -> None:
        super().__init__()
        self._state = state
        self.names = [*state.inventory.aliases, "(a parameter added during the run)"]
        table = torch.zeros(1, len(FIELDS), dtype=torch.float64, device=state.device)
        self.add_state("table", table, "sum")
        self.add_state("counts", table.new_zeros(len(self.names)), "sum")
        self._own = self.table[0].unbind()
        self._found = self.table[0, GRADIENTS : UNNOTICED + 1]
        self._totals = table.new_tensor([field < GRADIENTS for field in FIELDS])
        self._kernel = Summarizer([COLUMN])
        self._rows = self._kernel.new_state(len(self.names), state.device)
        self._counts = self._rows[:, SUMS.index(COLUMN)]
        self._counts_twice = self._counts.expand(2, -1)
        self._listed: list[Tensor] | None = None
        self.locator = Locator(state, self._own[PLACE]) if locate else None
        self.own_gradients = OwnGradients(state, self._own[OWN_GRADIENTS])

    def update(self) -> None:
        """Look at an update's final gradients."""
        state, own = self._state, self._own
        summary = state.summarize_gradients(COLUMN, as_stored=True)
        self._kernel.merge_into(self._rows, summary.rows, summary.groups(self._slots()))
        if state.inventory.source.skips_overflows:
            torch.sum(self._counts, 0, out=own[GRADIENTS])
            return
        if state.scaler is None:
            torch.sum(self._counts_twice, 1, out=self._found)
            return
        new = self._counts.sum().sub_(own[GRADIENTS])
        own[GRADIENTS].add_(new)
        for found in overflow_flags(state.scaler, state.updating):
            new.masked_fill_(found.to(state.device).sum() != 0, 0)
        own[UNNOTICED].add_(new)

    def judge_update(self) -> Tensor:
        """Return this rank's severity, with the loss behind the update."""
        self._own[LOSS].copy_(self._state.losses.update_total)
        return self._severity()

    def clear(self) -> None:
        """Keep a bad update that has been dealt with from the judgement of the step's next one."""
        self.table.zero_()
        self._counts.zero_()
        if self.locator is not None:
            self.locator.end_step(healthy=self._counts.any())

    def withdraw(self, optimizers: list[Optimizer]) -> None:
        """Forget the gradients of optimizers that did not step on them."""
        inventory, slots = self._state.inventory, self._slots()
        held = [(s.parameter, slot) for s, slot in slots.items() if s is not None]
        held += [(parameter, slots[None]) for parameter in inventory.unsurveyed]
        idle = [slot for p, slot in held if set(inventory.holders[id(p)]) <= set(optimizers)]
        self._counts[idle] = 0
        self._found.clamp_(max=self._counts.sum())

    def compute(self) -> int:
        loss, _, gradients, unnoticed, _ = self.table.unbind(1)
        return int(severity(loss, gradients, unnoticed).max())

    def end_step(self) -> None:
        # The last loss comes late from a step function that steps its optimizer and then returns.
        self._own[LOSS].copy_(self._state.losses.window[TOTAL])
        if self.locator is not None:
            self.locator.end_step(healthy=self._severity() == HEALTHY)

    def take(self) -> Partials:
        line, counts = self._if_suspect(), self._kernel.take(self._rows)[:, SUMS.index(COLUMN)]
        self.table.zero_()
        return {
            "table": SparsePartial(sums(len(FIELDS)), line, (self._state.ranks.rank,)),
            "counts": Partial(sums(1), counts),
        }

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        table = torch.zeros_like(self.table, device="cpu")
        if (lines := merged.get("table")) is not None:
            table = table.new_zeros(self._state.ranks.size, len(FIELDS))
            table[list(lines.labels or ())] = lines.values
        return super().with_states({**merged, "table": Partial(sums(1), table)})

    def of_all_ranks(self) -> "Evidence":
        """Merge now, for a step that cannot wait for a report. All ranks must ask."""
        ranks = self._state.ranks
        own = self._if_suspect()[0].tolist(), (self._counts > 0).tolist()
        table = torch.zeros(ranks.size, len(FIELDS), dtype=torch.float64, device="cpu")
        counts = table.new_zeros(len(self.names))
        for (line, bad), holders in ranks.distinct(own, f"the non-finite step {self._state.step}"):
            table[list(holders)] = table.new_tensor(line)
            counts += table.new_tensor(bad)
        states = {"table": Partial(sums(1), table), "counts": Partial(sums(1), counts)}
        return super().with_states(states)

    def _severity(self) -> Tensor:
        return severity(self._own[LOSS], self._own[GRADIENTS], self._own[UNNOTICED])

    def _if_suspect(self) -> Tensor:
        """Blank the totals that are finite, so that a healthy rank has nothing to send."""
        line = self.table.addcmul(self.table.nan_to_num(0, 0, 0), self._totals, value=-1)
        return line if self.locator is None else line.where((line[:, :PLACE] != 0).any(), 0.0)

    def _slots(self) -> dict[Shard | None, int]:
        """Keep to those that an optimizer holds: nobody applies or clears the others' gradients."""
        inventory = self._state.inventory
        if self._listed is not inventory.parameters:
            self._listed, last = inventory.parameters, len(self.names) - 1
            slot_of = {name: slot for slot, name in enumerate(self.names)}
            held = (s for s in inventory.shards if id(s.parameter) in inventory.optimized)
            self._slot_by_shard = {None: last, **{s: slot_of.get(s.name, last) for s in held}}
        return self._slot_by_shard
