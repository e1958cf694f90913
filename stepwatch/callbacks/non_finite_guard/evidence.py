"""What a step leaves on the device about non-finite values."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepwatch.callbacks.non_finite_guard.locator import Locator
from stepwatch.callbacks.non_finite_guard.own_gradients import OwnGradients
from stepwatch.core.builtin import Cells
from stepwatch.distributed.shard import Shard
from stepwatch.loss.entry import TOTAL
from stepwatch.loss.rescale import stored_values
from stepwatch.metrics.grouped import Cell
from stepwatch.metrics.kernels import SUMS, Summarizer
from stepwatch.metrics.pieces import as_real
from stepwatch.metrics.reductions import sums
from stepwatch.run.reports import ledger

if TYPE_CHECKING:
    from stepwatch.run.run import Run

# A rank's fields: the totals of its loss and of its gradients before they met other ranks', whether
# its final gradients are non-finite, whether no scaler has noticed that, and the locator's code.
LOSS, OWN_GRADIENTS, GRADIENTS, UNNOTICED, PLACE = FIELDS = range(5)

# How bad a step is. The worst rank decides.
HEALTHY, OVERFLOW, BROKEN = range(3)

_NONFINITE = SUMS.index("nonfinite")


def severity(fields: Tensor) -> Tensor:
    """Judge one rank's fields, or those of all ranks."""
    broken = ~fields[..., LOSS].isfinite() | (fields[..., UNNOTICED] > 0)
    return torch.where(broken, BROKEN, fields[..., GRADIENTS] * OVERFLOW).max()


class Evidence:
    """One rank's evidence of the step in progress, in storage that never moves.

    Attributes:
        names: The parameters of all ranks. The last stands for any that came after the run began.
    """

    def __init__(self, run: "Run", *, locate: bool) -> None:
        self._run = run
        self.names = [*run.inventory.aliases, "(a parameter added during the run)"]
        # Each rank fills its own line, so that a sum over ranks keeps them apart.
        self._table = torch.zeros(
            run.ranks.size, len(FIELDS), dtype=torch.float64, device=run.device
        )
        self._own = self._table[run.ranks.rank]
        self._counts = self._table.new_zeros(len(self.names))
        self._no_values = torch.empty(0, device=run.device)
        self._summarize = Summarizer(["nonfinite"])
        self._listed: list[Tensor] | None = None
        self._list_parameters()
        self.locator = Locator(run, self._own[PLACE]) if locate else None
        self._own_gradients = OwnGradients(run, self._own[OWN_GRADIENTS])

    def begin_pass(self) -> None:
        self._own_gradients.hook_trainable()

    def examine(self) -> Tensor:
        """Look at the final gradients and the loss, and return this rank's severity."""
        self._list_parameters()
        self._counts.zero_()
        if gradients := [self._values(parameter, shard) for parameter, shard in self._held]:
            counts = self._summarize(gradients)[:, _NONFINITE]
            self._counts.index_add_(0, self._slots, counts.to(self._run.device))
        bad = self._counts.any()
        self._own[GRADIENTS].copy_(bad)
        for found in self._scaler_findings():
            bad = bad & (found.to(self._run.device).sum() == 0)
        self._own[UNNOTICED].copy_(bad)
        self._own[LOSS].copy_(self._run.loss.window[TOTAL])
        return severity(self._own)

    def cells(self) -> Cells:
        # The last loss comes late from a step function that steps its optimizer and then returns.
        self._own[LOSS].copy_(self._run.loss.window[TOTAL])
        return {
            "ranks": Cell(sums(len(FIELDS)), self._table.clone()),
            "parameters": Cell(sums(1), self._counts[:, None].clone()),
        }

    def cells_of_all_ranks(self) -> Cells:
        """Merge the cells now, for a step that cannot wait for a report. All ranks must ask."""
        page = ledger.Page(0, self._run.state.step)
        parts = ledger.to_host([ledger.Part(page, "", *each) for each in self.cells().items()])
        parts = ledger.exchange(parts, self._run.ranks, f"the non-finite step {page.step}")
        return ledger.merge(parts)[page][""]

    def end_step(self) -> None:
        if self.locator is not None:
            self.locator.end_step(healthy=severity(self._own) == HEALTHY)
        self._own.zero_()

    def _list_parameters(self) -> None:
        """Keep to those that an optimizer holds: nobody applies or clears the others' gradients."""
        run = self._run
        if self._listed is run.gradients.parameters:
            return
        self._listed = run.gradients.parameters
        known = set(map(id, run.inventory.parameters))
        every: list[tuple[Tensor, Shard | None]] = [(s.parameter, s) for s in run.inventory.shards]
        every += [(parameter, None) for parameter in self._listed if id(parameter) not in known]
        self._held = [entry for entry in every if id(entry[0]) in run.gradients.held]
        slot_of = {name: slot for slot, name in enumerate(self.names)}
        slots = [slot_of[shard.name if shard else self.names[-1]] for _, shard in self._held]
        self._slots = torch.tensor(slots, dtype=torch.int64, device=run.device)

    def _values(self, parameter: Tensor, shard: Shard | None) -> Tensor:
        if parameter.grad is None:
            return self._no_values
        values = stored_values(shard.own_part(parameter.grad) if shard else parameter.grad)
        return as_real(values)

    def _scaler_findings(self) -> list[Tensor]:
        """Return the flags by which the scaler will decide to skip the step."""
        setup = self._run.setup
        if setup.scaler is None or not setup.scaler.is_enabled():
            return []
        states = (setup.scaler._per_optimizer_states.get(id(each)) for each in setup.optimizers)
        return [flag for s in states if s for flag in s["found_inf_per_device"].values()]
