"""Where a run is: its passes over loaders, and their microbatches."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

if TYPE_CHECKING:
    from stepwatch.loss.call import Call
    from stepwatch.run.reports.logbook import Logbook

Phase = Literal["train", "eval", "predict"]


@dataclass
class Microbatch:
    """One item from the loader.

    Attributes:
        closes_epoch: Whether the host acts on its being the epoch's last, if the adapter knows.
        recorded_loss: What `sw.record` or the host gave as its mean loss.
        loss_is_guess: Whether that is a bare returned scalar, which could be anything.
        entry: Its share of the loss sums, once that is known.
        calls: Calls of `weighted_loss` that no walk over the autograd graph can find.
        marks: How many calls such a walk may find.
        begun: Whether a backward pass or a `sw.record` has been seen.
        backward: Whether a backward pass has.
    """

    batch: Any
    closes_epoch: bool | None = None
    outputs: Any = None
    recorded_loss: Tensor | None = None
    loss_is_guess: bool = False
    entry: Tensor | None = None
    dtype: torch.dtype = torch.float32
    calls: list["Call"] = field(default_factory=list)
    marks: int = 0
    begun: bool = False
    backward: bool = False
    ended: bool = False

    @property
    def used(self) -> bool:
        given = self.outputs is not None or self.recorded_loss is not None
        return self.begun or given or bool(self.calls)


@dataclass
class Pass:
    """One pass over a loader.

    Attributes:
        name: The loader's name, where there are several.
        earlier: How many microbatches the pass had before the run was resumed.
        follows_resume: Whether it is the first training pass after a resume.
        abandoned: Whether a plain loop has left it with `break`, and it has yet to be ended.
        leaves_traces: Whether any of its microbatches had a loss or outputs.
    """

    phase: Phase
    loader: Any
    name: str | None
    logbook: "Logbook"
    earlier: int = 0
    follows_resume: bool = False
    abandoned: bool = False
    leaves_traces: bool = False
    microbatches: int = 0
    microbatch: Microbatch | None = None

    @property
    def length(self) -> int | None:
        try:
            return len(self.loader)
        except (TypeError, NotImplementedError, RuntimeError, ValueError):
            return None
