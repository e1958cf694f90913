"""A clock that divides time among activities, on the host or in the device's stream."""

import time
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from stepwatch.core.state import RunScoped


class Activity(IntEnum):
    LOADING = 0
    WORKING = 1
    WAITING = 2  # For other ranks, or in code of which we cannot tell.
    PAUSED = 3  # Evaluation and checkpoints.


class Mark(NamedTuple):
    """An activity, and the time or device event at which it began."""

    activity: Activity
    stamp: Any


class Timeline(RunScoped):
    """The marks of the step in progress.

    The host runs ahead of an accelerator, so its clock would time launches, and then charge all
    the work to the step that reads a value. There a mark is an event in the stream: it is stamped
    when the device gets to it, and a slow loader counts only for as long as the device is idle.

    Attributes:
        recording: Whether anyone wants this step's marks.
    """

    def __init__(self, accelerator: torch.device | None) -> None:
        self.accelerator = accelerator
        self.activity = Activity.PAUSED
        self.recording = False
        self._marks: list[Mark] = []

    def begin(self, activity: Activity) -> None:
        if self.recording and (activity != self.activity or not self._marks):
            self._marks.append(Mark(activity, self._stamp()))
        self.activity = activity

    def relabel(self, activity: Activity) -> None:
        """Say that the current activity has been this one all along."""
        self.activity = activity
        if self._marks:
            self._marks[-1] = self._marks[-1]._replace(activity=activity)

    def cut(self, *, record_next: bool) -> list[Mark]:
        """End a step, and return its marks. The next one begins at the same instant."""
        now = [Mark(self.activity, self._stamp())] if self.recording or record_next else []
        marks = self._marks + now if self.recording else []
        self._marks, self.recording = (now if record_next else []), record_next
        return marks

    def seconds(self, marks: list[Mark]) -> list[float]:
        """Return the time spent on each activity. It waits until the device has passed `marks`."""
        totals = [0.0] * len(Activity)
        if self.accelerator is not None:
            for mark in marks:
                mark.stamp.synchronize()
        for (activity, start), (_, end) in pairwise(marks):
            on_host = self.accelerator is None
            totals[activity] += end - start if on_host else start.elapsed_time(end) / 1000
        return totals

    def _stamp(self) -> Any:
        if self.accelerator is None:
            return time.perf_counter()
        event = torch.Event(self.accelerator, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.accelerator))
        return event
