"""What changes in a run once parts of it may be captured in a CUDA graph."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from stepwatch.core.schedule import Schedule
from stepwatch.metrics.pieces import Piece


class Capture:
    """Drives schedules by flags on the device, since a replay runs no Python.

    Attributes:
        armed: From now on storage stays fixed, and there are flags.
        gated: Whether `flag` returns gates, for work in the graph of a single module.
        in_region: Whether this is the warm-up or capture of a graph whose replays we will hear of.
        call_hook: Meanwhile, what runs the hooks inside it.
        queues: Where watchers keep pieces from a backward pass until the gradients are ready.
    """

    on_cpu: ClassVar[bool] = False  # Set by the stand-in for a CUDA graph, while it captures.

    def __init__(self, device: torch.device) -> None:
        self.armed = self.in_region = self.gated = False
        self.call_hook: Callable[..., Any] | None = None
        self.queues: list[list[Piece]] = []
        self.device, self._on_cuda = device, device.type == "cuda"
        self._flags: dict[Schedule, Tensor] = {}
        self._gates: dict[Schedule, Tensor] = {}
        self._step = 1

    @property
    def active(self) -> bool:
        """Whether a graph is being captured at this moment."""
        on_cuda = self._on_cuda and torch.cuda.is_current_stream_capturing()
        return on_cuda or Capture.on_cpu

    @property
    def unannounced(self) -> bool:
        return not self.in_region and self.active

    def arm(self, schedules: Iterable[Schedule]) -> None:
        if not self.armed:
            self.armed = True
            self._flags = {s: self._new_flag() for s in schedules if s.every != 1 and not s.never}
            self.advance(self._step)

    def advance(self, step: int) -> None:
        """Prepare for the step with this number."""
        if step != self._step:
            for queue in self.queues:  # A graph fills them in steps that are not due, too.
                queue.clear()
        self._step = step
        for schedule, flag in self._flags.items():
            flag.fill_(schedule.due(step))

    def wants(self, schedule: Schedule) -> bool:
        """Whether work on this schedule has to be launched now."""
        return schedule.due(self._step) or (self.in_region and schedule in self._flags)

    def flag(self, schedule: Schedule) -> Tensor | None:
        """Return the flag that must mask such work, if it needs one."""
        if self.gated:
            return self._gates[schedule]
        return self._flags.get(schedule) if self.in_region else None

    def add_gate(self, schedule: Schedule) -> None:
        """Make a flag for the graphs of single modules, which may be replayed at any time."""
        if schedule not in self._gates:
            self._gates[schedule] = self._new_flag()

    def set_gates(self, *, measuring: bool) -> None:
        for schedule, gate in self._gates.items():
            gate.fill_(measuring and schedule.due(self._step))

    def _new_flag(self) -> Tensor:
        return torch.zeros((), dtype=torch.bool, device=self.device)
