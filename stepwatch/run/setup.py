"""What a run can be made from: the user's settings, and what the host provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwatch.compat.modules import takes_step_hooks
from stepwatch.core.callback import Callback
from stepwatch.distributed.gradient_source import GradientSource
from stepwatch.distributed.partition import Partition
from stepwatch.metrics.layouts import Layout
from stepwatch.run.reports.reporter import Sink
from stepwatch.run.shield import Shield
from stepwatch.taps.graph_plan import GraphPlan


@dataclass(frozen=True)
class Settings:
    callbacks: Sequence[Callback]
    report_every: int
    layouts: Mapping[str, Layout]
    data_parallel_group: dist.ProcessGroup | None
    graphs: GraphPlan | None
    failure_file: Path | None = None
    shield: Shield | None = None


@dataclass
class Setup:
    """The training that a run watches.

    Attributes:
        model: With its wrappers.
        training: False for a run that only evaluates or predicts.
        distributed: False if the host runs on one process, whatever process group exists.
        inferred: Whether passes are guessed from a script's calls, so that ranks may differ.
    """

    model: nn.Module
    optimizers: list[Optimizer] = field(default_factory=list)
    scaler: GradScaler | None = None
    device: torch.device | None = None
    training: bool = True
    distributed: bool = True
    sinks: Sequence[Sink] = field(default_factory=list)
    gradients: GradientSource = field(default_factory=GradientSource)
    inferred: bool = False
    partition: Partition | None = None


def refuse_unsupported(optimizer: Any) -> None:
    kind = type(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise RuntimeError(
            "stepwatch does not support LBFGS: it evaluates the loss many times in one step, so "
            "the step has no one gradient to weigh or measure. Use another optimizer."
        )
    if not takes_step_hooks(optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {kind.__name__}.")
