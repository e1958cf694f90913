"""What a run is made from: the user's settings, and what the host provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwatch.core.callback import Callback
from stepwatch.metrics.layouts import Layout
from stepwatch.run.reports.reporter import Sink
from stepwatch.taps.graph_plan import GraphPlan


@dataclass(frozen=True)
class Settings:
    callbacks: Sequence[Callback]
    report_every: int
    layouts: Mapping[str, Layout]
    data_parallel_group: dist.ProcessGroup | None
    graphs: GraphPlan | None
    failure_file: Path | None = None


@dataclass(frozen=True)
class Plan:
    """The host's `max_steps` and how far it got, both as the host counts steps."""

    planned: int
    done: int
    stopped_on_purpose: bool


@dataclass
class Setup:
    """The training that a run watches.

    Attributes:
        model: With its wrappers.
        training: False for a run that only evaluates or predicts.
        distributed: False if the host runs on one process, whatever process group exists.
        idle: Whether the host may end with no step, because it was told to.
        plan: Set by the adapter at the end, if the host was given a number of steps to run.
    """

    model: nn.Module
    optimizers: list[Optimizer] = field(default_factory=list)
    scaler: GradScaler | None = None
    device: torch.device | None = None
    training: bool = True
    distributed: bool = True
    sinks: Sequence[Sink] = field(default_factory=list)
    idle: bool = False
    plan: Plan | None = None

    def main_device(self) -> torch.device:
        """Return the device on which metrics are kept, and on which ranks exchange tensors."""
        first = next(self.model.parameters(), None)
        device = torch.device(self.device or (first.device if first is not None else "cpu"))
        offloaded = device.type == "cpu" and dist.is_initialized() and dist.get_backend() == "nccl"
        if offloaded or (device.type == "cuda" and device.index is None):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu") if device.type == "cpu" else device
