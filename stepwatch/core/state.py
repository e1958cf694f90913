"""What a hook gets to see of the run."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric, MetricCollection

from stepwatch.core.progress import Phase
from stepwatch.loss.entry import DIVISOR, TOTAL, WEIGHT

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class State:
    """A read-only view of the run, which every hook is given.

    Example:
        >>> def on_microbatch_end(self, state):
        ...     state.log(f"{state.phase}/rows", len(state.batch))
    """

    __slots__ = ("_run",)

    def __init__(self, run: "Run") -> None:
        self._run = run

    @property
    def step(self) -> int:
        """The optimizer step in progress, from 1. Between steps, the last finished one."""
        return self._run.step + self._run.in_step

    @property
    def epoch(self) -> int:
        """The training epoch, from 1."""
        return max(self._run.epoch, 1)

    @property
    def phase(self) -> Phase:
        """One of "train", "eval" and "predict"."""
        return self._run.phase

    @property
    def model(self) -> nn.Module:
        """The user's model, without what DDP or `torch.compile` wrap around it."""
        return self._run.model

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._run.setup.optimizers)

    @property
    def loader(self) -> str | None:
        """The loader's name, where there are several."""
        return self._run.passes[-1].name if self._run.passes else None

    @property
    def batch(self) -> Any:
        microbatch = self._run.microbatch
        return microbatch.batch if microbatch else None

    @property
    def outputs(self) -> Any:
        """What the step function returned, or gave to `sw.record`, detached."""
        microbatch = self._run.microbatch
        return microbatch.outputs if microbatch else None

    @property
    def loss(self) -> Tensor | None:
        """The microbatch's mean loss, detached, and not divided for accumulation."""
        microbatch = self._run.microbatch
        if microbatch is None or microbatch.entry is None:
            return None
        total, divisor = microbatch.entry[TOTAL], microbatch.entry[DIVISOR]
        return torch.where(divisor == 0, 0.0, total / divisor).to(microbatch.dtype)

    @property
    def weight(self) -> Tensor | None:
        """The microbatch's weight, as given to `weighted_loss`. A plain mean weighs 1."""
        microbatch = self._run.microbatch
        if microbatch is None or microbatch.entry is None:
            return None
        return microbatch.entry[WEIGHT].clone()

    def log(
        self,
        key: str,
        value: float | Tensor | Metric | MetricCollection,
        weight: float | Tensor = 1,
    ) -> None:
        """Record the weighted mean of `value` over the step (in evaluation, the epoch) and ranks.

        A tensor with several elements gives that many values, and may have a weight for each. A
        `Metric` is computed and reset, which must happen on all ranks, and outside graphs.
        """
        self._run.dispatcher.log(key, value, weight)
