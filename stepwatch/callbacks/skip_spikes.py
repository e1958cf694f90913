"""Drops the steps whose loss or gradient norm is far above the recent ones."""

import math
from collections import defaultdict, deque
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.callbacks.arguments import positive
from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.hooks import hook
from stepwatch.core.schedule import at_least_one
from stepwatch.core.state import Row, State
from stepwatch.metrics import StepAccumulator

_WARM_UP = 20
_LEAST_RISE = 0.01  # Of the mean. A flat curve's deviation is 0, and bfloat16 moves by 0.8%.
_MANY, _SPAN = 20, 400
_ACCEPTED = (
    "SkipSpikes dropped {0} updates in a row (max_in_a_row={0}), or most of the recent ones, and "
    "step {1} is no better. It applied that step, and learns the new level from there. If the data "
    "did not change, the run may be diverging: go back to a checkpoint, and lower the rate."
)
_OFTEN = (
    "SkipSpikes has dropped {0} of the steps from {1} to {2}. If those batches are sound, as of a "
    "rare class or a harder source, the model is not learning them: raise sigmas, or clip instead."
)


class _History:
    """The loss and the norm of recent updates, oldest first. Rows that are yet to come are NaN."""

    def __init__(self, window: int, device: torch.device) -> None:
        self.values = torch.full((window, 2), math.nan, dtype=torch.float64, device=device)
        self.streaks = self.values.new_zeros(2)
        self.in_a_row, self.excess = self.streaks.unbind()  # Of dropped over applied updates.

    def is_ready(self) -> Tensor:
        return ~self.values[-min(_WARM_UP, len(self.values)), 0].isnan()

    def limits(self, sigmas: float) -> Tensor:
        mean = self.values.nanmean(0)
        deviation = (self.values - mean).square_().nanmean(0).sqrt_()
        return mean + torch.maximum(sigmas * deviation, _LEAST_RISE * mean.abs())

    def add(self, latest: Tensor, condition: Tensor) -> None:
        shifted = torch.cat([self.values[1:], latest[None]])
        torch.where(condition, shifted, self.values, out=self.values)


class _RunningStatistics:
    """Those of batch norm as of the last update, since a forward pass has already changed them."""

    def __init__(self, model: nn.Module) -> None:
        alike = defaultdict(list)
        for module in model.modules():
            tracks = getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False) if tracks else ():
                if not nn.parameter.is_lazy(buffer):
                    alike[buffer.device, buffer.dtype].append(buffer)
        self._groups = [(each, torch.cat([b.view(-1) for b in each])) for each in alike.values()]

    def keep_or_restore(self, dropped: Tensor) -> None:
        for buffers, kept in self._groups:
            flat = [buffer.data.view(-1) for buffer in buffers]  # A backward pass may be to come.
            torch.where(dropped.to(kept.device), kept, torch.cat(flat), out=kept)
            torch.split_with_sizes_copy(kept, [len(each) for each in flat], out=flat)


class _Outcome(StepAccumulator):
    """Whether the step was dropped, whether it began a new level, and the count so far."""

    values: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.add_state("values", torch.zeros(3, dtype=torch.float64, device=device), "max")
        self.dropped, self.accepted, self.count = self.values.unbind()

    def update(self, dropped: Tensor, accepted: Tensor) -> None:
        self.dropped.masked_fill_(dropped, 1.0)
        self.accepted.masked_fill_(accepted, 1.0)

    def compute(self) -> Row:
        dropped, _, count = self.values.tolist()
        return {"step": 1.0, "count": count} if dropped else {"count": count}


class SkipSpikes(Callback):
    """Drops a step whose loss or gradient norm is far above the recent ones, on all ranks alike.

    The weights, the optimizer's state and batch norm's running statistics are then those of a run
    without that batch. NaN and infinity count as far above, unless a loss scaler deals with them.
    It drops nothing until it has seen 20 steps, or `window` if that is fewer.

    With a fused optimizer it reads nothing from the device, and can be captured in a graph. With
    any other it reads one scalar a step.

    | Key | Value |
    |---|---|
    | `skip/step` | 1, in the row of a dropped step and no other. |
    | `skip/count` | How many steps it has dropped so far. |

    Args:
        sigmas: How many standard deviations above the recent mean a spike is.
        window: How many recent steps a step is compared with. Dropped ones are left out.
        max_in_a_row: After dropping so many in a row, or three times as many more than it has
            applied, it warns, applies the next step, and begins its history anew.

    Examples:
        >>> callback = SkipSpikes(sigmas=8, max_in_a_row=3)
    """

    _statistics: _RunningStatistics

    def __init__(self, sigmas: float = 6, window: int = 128, max_in_a_row: int = 10) -> None:
        super().__init__()
        self._sigmas = positive("sigmas", sigmas)
        self._window = at_least_one("window", window, 5)
        self._max_in_a_row = at_least_one("max_in_a_row", max_in_a_row)
        self._start(torch.device("cpu"))

    def declare(self) -> Declaration:
        return Declaration(
            settings=f"{self._sigmas}, {self._window}, {self._max_in_a_row}",
            keys=["skip/step", "skip/count"],
            reads=["gradients"],
            summarizes=["square_sum"],
            skips_steps=True,
            replicated=True,
        )

    def state_dict(self) -> dict[str, Any]:
        histories = {
            name: [each.values[each.values[:, 0].isfinite()].tolist(), each.streaks.tolist()]
            for name, each in self._histories.items()
        }
        return {"count": int(self._count), "histories": histories}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._count.fill_(state_dict["count"])
        for name, (values, streaks) in state_dict["histories"].items():
            history = self._history(name)
            rows = [[math.nan] * 2] * self._window + values
            history.values.copy_(history.values.new_tensor(rows[-self._window :]))
            history.streaks.copy_(history.streaks.new_tensor(streaks))

    @hook(priority=-1, managed=False)
    def on_run_start(self, state: State) -> None:
        self._start(state.device)
        self._outcome, self._true = _Outcome(state.device), torch.tensor(True, device=state.device)
        drop_at_end(state, self, "_statistics")

    @hook(priority=1, managed=False)
    def on_epoch_start(self, state: State) -> None:
        if state.phase != "train" or state.progress.microbatches:
            return
        if state.graph.armed and "_statistics" in vars(self):  # A graph may hold their storage.
            self._statistics.keep_or_restore(self._true.logical_not())
        else:
            self._statistics = _RunningStatistics(state.model)

    @hook(priority=2, managed=False, read_only=True)  # NonFiniteGuard has the first word.
    def on_gradients_ready(self, state: State) -> None:
        if state.progress.dropped:
            self._statistics.keep_or_restore(self._true)
            return
        # Optimizers that take turns have a level each.
        history = self._history(str([state.optimizers.index(each) for each in state.updating]))
        latest, is_empty = _measure(state)
        is_finite = latest.isfinite()
        is_high = (latest > history.limits(self._sigmas)).where(is_finite, True)
        if state.losses.may_overflow:  # Such gradients are the loss scaler's to skip.
            is_high[1] &= is_finite[1]
        spike = is_high.any() & history.is_ready() & ~is_empty
        most = self._max_in_a_row
        dropped = spike & (history.in_a_row < most) & (history.excess < 3 * most)
        state.skip_step(dropped, on_device=True)

        accepted, counts = spike ^ dropped, is_finite.all() & ~(dropped | is_empty)
        history.values.masked_fill_(accepted, math.nan)
        history.add(latest, counts)
        history.streaks.add_(dropped)
        history.in_a_row.masked_fill_(counts, 0.0)
        history.excess.sub_(counts.double()).clamp_(min=0).masked_fill_(accepted & counts, 0.0)
        self._statistics.keep_or_restore(dropped)
        self._outcome.update(dropped, accepted)

    @hook(priority=1, managed=False)
    def on_train_step_end(self, state: State) -> None:
        self._outcome.count.copy_(self._count.add_(self._outcome.dropped))
        state.log("skip", self._outcome, exact=True, finish=partial(self._finish, state))

    def _finish(self, state: State, merged: _Outcome, step: int) -> Row:
        if merged.values[1] and state.ranks.rank == 0:
            state.warn_once(_ACCEPTED.format(self._max_in_a_row, step))
        if merged.values[0] and state.ranks.rank == 0:
            (recent := self._recent).append(step)
            if len(recent) == _MANY and step - recent[0] < _SPAN:
                state.warn_once(_OFTEN.format(_MANY, recent[0], step), topic="many skips")
        return merged.compute()

    def _start(self, device: torch.device) -> None:
        self._count = torch.zeros((), dtype=torch.float64, device=device)
        self._histories: dict[str, _History] = {}
        self._recent: deque[int] = deque(maxlen=_MANY)  # The steps that were dropped last.

    def _history(self, name: str) -> _History:
        if name not in self._histories:
            self._histories[name] = _History(self._window, self._count.device)
        return self._histories[name]


def _measure(state: State) -> tuple[Tensor, Tensor]:
    """Return the update's loss and gradient norm over all ranks, and whether it had no data."""
    squares = state.summarize_gradients("square_sum").total("square_sum")
    sums = torch.cat([state.losses.window[:3], squares[None]])
    if state.ranks.size > 1:
        state.ranks.all_reduce_in_step(sums)
    total, divisor, weight, squares = sums.unbind()
    loss = total / divisor.where(divisor != 0, 1.0)
    return torch.stack([loss, squares.sqrt()]), weight + squares == 0
