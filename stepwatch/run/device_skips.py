"""`state.skip_step(on_device=True)`: a fused optimizer leaves out the update by itself.

It is told as a `GradScaler` tells it of an overflow, by its attribute `found_inf`. The scaler's own
flags stay as they are, so its scale does not back off.
"""

from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from stepwatch.core.progress import Progress
from stepwatch.core.state import Row
from stepwatch.metrics.accumulator import Partial, Partials
from stepwatch.metrics.reductions import maxima
from stepwatch.run.reports.pending_row import Logged, PendingRow

_FUSED = optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad  # A subclass may do more in its step.


class DeviceSkips:
    """Keeps its flags in storage that a graph can hold."""

    def __init__(self, progress: Progress, device: torch.device) -> None:
        self._progress, self._device = progress, device
        self._flags: dict[Optimizer, Tensor] = {}  # For each one's latest update.
        self._lent: set[Optimizer] = set()  # Those whose `found_inf` no scaler will remove.

    def ask(self, condition: Tensor, due: Tensor | None) -> bool:
        """Skip the update if `condition` holds. Return false if its optimizers cannot.

        Args:
            due: In a graph, whether the hook that asks is due.
        """
        progress, condition = self._progress, condition.to(self._device, torch.bool).reshape(())
        if due is not None:
            condition = condition & due
        if progress.skip_flag is None:  # Also on a rank that cannot, whose rows must be alike.
            progress.skip_flag = torch.zeros_like(condition)
        if not all(map(self._can_skip, progress.updating)):
            return False
        progress.skip_flag.logical_or_(condition)
        for optimizer in progress.updating:
            if optimizer not in self._flags:
                self._flags[optimizer] = torch.zeros_like(condition, dtype=torch.float32)
            self._flags[optimizer].masked_fill_(condition, 1.0)
        return True

    def begin_update(self) -> None:
        for optimizer in self._flags.keys() & self._progress.updating if self._flags else ():
            self._flags[optimizer].zero_()

    def before_step(self, optimizer: Optimizer) -> None:
        if (flag := self._flags.get(optimizer)) is None or not self._can_skip(optimizer):
            return
        _start_momentum(optimizer)
        overflow = vars(optimizer).get("found_inf")
        if overflow is None or optimizer in self._lent:
            self._lent.add(optimizer)
        else:
            flag = overflow.maximum(flag.to(overflow.device))
        vars(optimizer)["found_inf"] = flag

    def after_step(self) -> None:
        while self._lent:
            vars(self._lent.pop()).pop("found_inf", None)

    def end_step(self, row: PendingRow) -> None:
        """Have the report note a skipped step, before any callback judges its row."""
        if (flag := self._progress.skip_flag) is not None:
            states: Partials = {"flag": Partial(maxima(1), flag.double())}
            row.logged.insert(0, Logged(("skips",), states, self._note))
            flag.zero_()

    def _note(self, merged: Partials, step: int) -> Row:
        if merged["flag"].values.item():
            self._progress.skipped.add(step)
        return {}

    def _can_skip(self, optimizer: Optimizer) -> bool:
        def can(group: dict[str, Any]) -> bool:
            is_here = all(p.device.type == self._device.type for p in group["params"][:1])
            return bool(group.get("fused")) and not group.get("dampening") and is_here

        return type(optimizer) in _FUSED and all(map(can, optimizer.param_groups))


def _start_momentum(optimizer: Optimizer) -> None:
    """A skipped first step of fused SGD would leave its buffers uninitialized.

    Without dampening, a step from zeros is the same as a first one.
    """
    for group in optimizer.param_groups:
        for p in group["params"] if group.get("momentum") else ():
            if p.grad is not None and optimizer.state[p].get("momentum_buffer") is None:
                optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p.grad)
