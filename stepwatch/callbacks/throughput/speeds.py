"""Turns the ranks' times for a step into its speeds."""

import torch
from torch import Tensor

from stepwatch.callbacks.throughput.timeline import Mark, Timeline
from stepwatch.core.state import Row, RunScoped, State
from stepwatch.metrics import NamedSums, StepAccumulator
from stepwatch.metrics.accumulator import Partials
from stepwatch.metrics.reductions import ArgMax, Bundle, Max, Min, Sum

# Ranks that were timed, and their active seconds; the least of those; the longest pause; the
# largest share of waiting for data; and the slowest rank.
_TIMES = Bundle((Sum, Sum, Min, Max, Max, ArgMax))


class Speeds(StepAccumulator, RunScoped):
    """Each rank fills in its `times` once the device has got to the step's marks."""

    times: Tensor
    weight: Tensor

    def __init__(self, state: State, timeline: Timeline, flops: tuple[float, float, float]) -> None:
        super().__init__()
        self._rank, self._size = state.ranks.rank, state.ranks.size
        self.add_state("times", _TIMES.identity(1, torch.device("cpu"))[0], "sum")
        self.add_state("weight", torch.zeros((), dtype=torch.float64, device=state.device), "sum")
        self.notes = NamedSums()
        self._timeline = timeline
        self._flops_per_step, self._flops_per_weight, self._peak_flops = flops
        self._marks: list[Mark] = []
        self._unread: list[tuple[list[Mark], Tensor]] = []

    def update(self, marks: list[Mark], weight: Tensor, **notes: bool) -> None:
        self._marks = marks
        self.weight.add_(weight)
        self.notes.update(notes)

    def take(self) -> Partials:
        taken = super().take()
        taken["times"] = taken["times"]._replace(merge=_TIMES)
        self._unread.append((self._marks, taken["times"].values))
        if self._timeline.accelerator is None:
            self.read_marks()
        return taken

    def read_marks(self) -> None:
        """Fill in the times of the steps that were logged. It waits for the device."""
        for marks, times in self._unread:
            loading, working, waiting, paused = self._timeline.seconds(marks)
            # With none, a pause hid work, or the run failed before its events were read.
            if active := loading + working + waiting:
                slowest = loading + working, self._rank, 0
                times.numpy()[:] = 1, active, -active, paused, loading / active, *slowest
        self._unread.clear()

    def compute(self) -> Row:
        timed, total, negated_least, paused, wait_share, _, slowest, _ = self.times.tolist()
        had_loss, seen_backward = map(self.notes.compute().get, ("had_loss", "seen_backward"))
        if timed < self._size:
            return {}
        # While one rank writes a checkpoint, the others wait for it in their next step.
        seconds = -negated_least if paused else total / timed
        weight = self.weight.item()
        row = {"steps_per_second": 1 / seconds, "data_wait_share": wait_share}
        if had_loss:
            row["weight_per_second"] = weight / seconds
        if seen_backward == self._size:
            row["slowest_rank"] = slowest
        if self._flops_per_step or (self._flops_per_weight and had_loss):
            flops = self._flops_per_step or self._flops_per_weight * weight
            row["mfu"] = flops / (seconds * self._peak_flops * self._size)
        return row
