"""Turns the ranks' times for a step into its speeds."""

import torch
from torch import Tensor

from stepwatch.callbacks.throughput.timeline import Activity, Mark, Timeline
from stepwatch.core.state import Row, RunScoped, State
from stepwatch.metrics import NamedSums, StepAccumulator
from stepwatch.metrics.accumulator import Partials


class Speeds(StepAccumulator, RunScoped):
    """Each rank fills its own row of `seconds`, once the device has got to the step's marks."""

    seconds: Tensor
    weight: Tensor

    def __init__(self, state: State, timeline: Timeline, flops: tuple[float, float, float]) -> None:
        super().__init__()
        shape, self._rank = (state.ranks.size, len(Activity)), state.ranks.rank
        self.add_state("seconds", torch.zeros(shape, dtype=torch.float64, device="cpu"), "sum")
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
        self._unread.append((self._marks, taken["seconds"].values))
        if self._timeline.accelerator is None:
            self.read_marks()
        return taken

    def read_marks(self) -> None:
        """Fill in the times of the steps that were logged. It waits for the device."""
        for marks, seconds in self._unread:
            seconds.numpy()[self._rank] = self._timeline.seconds(marks)
        self._unread.clear()

    def compute(self) -> Row:
        loading, working, waiting, paused = self.seconds.unbind(1)
        had_loss, seen_backward = map(self.notes.compute().get, ("had_loss", "seen_backward"))
        active = loading + working + waiting
        if not active.all():  # A pause hid work, or the run failed before its events were read.
            return {}
        # While one rank writes a checkpoint, the others wait for it in their next step.
        seconds = (active.min() if paused.any() else active.mean()).item()
        weight = self.weight.item()
        row = {"steps_per_second": 1 / seconds, "data_wait_share": (loading / active).max().item()}
        if had_loss:
            row["weight_per_second"] = weight / seconds
        if seen_backward == len(active):
            row["slowest_rank"] = float((loading + working).argmax())
        if self._flops_per_step or (self._flops_per_weight and had_loss):
            flops = self._flops_per_step or self._flops_per_weight * weight
            row["mfu"] = flops / (seconds * self._peak_flops * len(active))
        return row
