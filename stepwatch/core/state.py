"""What a hook gets to see of the run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection

from stepwatch.core.capture import Capture
from stepwatch.core.progress import DIVISOR, TOTAL, WEIGHT, Phase, Progress
from stepwatch.core.schedule import Schedule

T = TypeVar("T")
Row = dict[str, float]
Finish = Callable[[Any, int], Any]


class RunScoped:
    """Belongs to one run. In a copy or a pickle of whatever holds it, it becomes `None`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Span(NamedTuple):
    """What the ranks said of one number."""

    lowest: int
    highest: int

    @property
    def agreed(self) -> bool:
        return self.lowest == self.highest


class RankGroup(Protocol):
    """All ranks. Each must make the same calls: if they differ, all get a `RankMismatchError`."""

    rank: int
    size: int
    alone: bool  # Whether exchanges are with this rank only, as in a pass that others may lack.
    store: Any  # A `torch.distributed.Store` of this run, if there are several ranks.

    def gather(self, value: T, purpose: str = ...) -> list[T]:
        """Return each rank's `value`, which may be anything small that can be pickled."""

    def distinct(self, value: T, purpose: str) -> list[tuple[T, Sequence[int]]]:
        """Return each different value once, with the ranks that have it."""

    def meet(self, purpose: str, *numbers: int) -> list[Span]:
        """Return the span of each of up to four whole numbers, in one collective."""

    def all_reduce_in_step(self, tensor: Tensor, op: Any = ...) -> None:
        """Reduce a tensor in place, on its device. Nothing checks that all ranks do."""


class State(RunScoped, ABC):
    """A read-only view of the run, which every hook is given.

    Attributes:
        model: The user's model, without what DDP or `torch.compile` wrap around it.
        wrapped_model: The model with those wrappers.
        device: Where accumulators are kept.
        main_device: Where the training runs. It is `device`, unless it lacks float64.
        scaler: The `GradScaler`, if one is enabled.
        callbacks: All of the run's.
        declarations: Their `Declaration`s, with what their code implies filled in.
        ranks: This `rank`, their `size`, and small exchanges between them.
        progress: How far the run has got.
        graph: Whether a CUDA graph is being captured.
        inventory: The modules and parameters of all ranks, and this rank's shards of them.
        losses: The sums of the step's loss, and the scaling of its gradients.
        cleanup: Is closed when the run ends, however it ends.

    Examples:
        >>> def on_microbatch_end(self, state):
        ...     state.log(f"{state.phase}/rows", len(state.batch))
    """

    model: nn.Module
    wrapped_model: nn.Module
    device: torch.device
    main_device: torch.device
    scaler: GradScaler | None
    callbacks: Sequence[Any]
    declarations: Sequence[Any]
    ranks: RankGroup
    progress: Progress
    graph: Capture
    inventory: Any
    losses: Any
    cleanup: ExitStack

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"state.{name} cannot be set. Keep it on your callback.")

    @property
    def step(self) -> int:
        """The optimizer step in progress, from 1. Between steps, the last finished one."""
        return self.progress.step

    @property
    def epoch(self) -> int:
        """The training epoch, from 1."""
        return max(self.progress.epochs, 1)

    @property
    def phase(self) -> Phase:
        """One of "train", "eval" and "predict"."""
        return self.progress.phase

    @property
    def optimizers(self) -> list[Optimizer]:
        """All of the run's optimizers."""
        return list(self.progress.optimizers)

    @property
    def updating(self) -> list[Optimizer]:
        """In `on_gradients_ready`: those of `optimizers` whose gradients these are."""
        return list(self.progress.updating)

    @property
    def loader(self) -> str | None:
        """The loader's name, where there are several."""
        return self.progress.passes[-1].name if self.progress.passes else None

    @property
    def dataloader(self) -> Any:
        """The open pass's loader itself, or `None`."""
        return self.progress.passes[-1].loader if self.progress.passes else None

    @property
    @abstractmethod
    def schedulers(self) -> list[LRScheduler]:
        """Those of `optimizers`, without any that another one holds, as `SequentialLR` does."""

    @property
    def batch(self) -> Any:
        """The microbatch as the loader gave it, or `None` outside one."""
        microbatch = self.progress.microbatch
        return microbatch.batch if microbatch else None

    @property
    def outputs(self) -> Any:
        """What the step function returned, or gave to `sw.record`, detached."""
        microbatch = self.progress.microbatch
        return microbatch.outputs if microbatch else None

    @property
    def loss(self) -> Tensor | None:
        """The microbatch's mean loss, detached, and not divided for accumulation."""
        microbatch = self.progress.microbatch
        if microbatch is None or microbatch.entry is None:
            return None
        total, divisor = microbatch.entry[TOTAL], microbatch.entry[DIVISOR]
        return (total / torch.where(divisor == 0, 1.0, divisor)).to(microbatch.dtype)

    @property
    def weight(self) -> Tensor | None:
        """The microbatch's weight, as given to `weighted_loss`. A plain mean weighs 1."""
        microbatch = self.progress.microbatch
        if microbatch is None or microbatch.entry is None:
            return None
        return microbatch.entry[WEIGHT].clone()

    @property
    @abstractmethod
    def schedule(self) -> Schedule:
        """The `every` and `at` of the callback whose hook is running."""

    @property
    @abstractmethod
    def gradients(self) -> Mapping[str, Tensor]:
        """In `on_gradients_ready`: this rank's parts. Over all ranks, each element comes once."""

    @abstractmethod
    def summarize_gradients(self, *columns: str, as_stored: bool = False) -> Any:
        """Where `gradients` can be read: return a `GradientSummary` of them as they are now.

        Hooks that are `read_only` share one pass. Any other takes a pass for each call.

        Args:
            columns: Those that will be read, out of `count`, `sum`, `abs_sum`, `square_sum`,
                `zeros`, `nonfinite`, `max` and `negated_min`.
            as_stored: Take no collective, even for a DTensor that is yet to be reduced.
        """

    @abstractmethod
    def summarize_backward(self, column: str) -> Any:
        """In `on_run_start`: return a summary of this rank's gradients as autograd makes them.

        It reads the backward passes that begin while its `active` is true, before their gradients
        are accumulated or reduced over ranks. Its `take()` returns `column`, one of those of
        `summarize_gradients`, for the sum of those passes, and begins anew. That is a tensor with
        the scale of `losses.backward_factor` still missing, or NaN if it cannot be had. Since
        its last `reset()`, `passes` counts the training's backward passes, and `edited` says if
        the gradients were zeroed or changed between two of them.
        """

    @abstractmethod
    def log(
        self,
        key: str,
        value: float | Tensor | Metric | MetricCollection,
        weight: float | Tensor = 1,
        *,
        exact: bool = False,
        finish: Finish | None = None,
    ) -> None:
        """Record the weighted mean of `value` over the step (in evaluation, the epoch) and ranks.

        A tensor with several elements gives that many values, and may have a weight for each. A
        metric is reset, and must be logged on all ranks. An `Accumulator` is computed at the
        report. Any other is computed now, which a graph cannot hold.

        Args:
            exact: Leave the loader's name out of the key.
            finish: For an `Accumulator`: is called in place of its `compute`, with the merged
                accumulator and the row's step.
        """

    @abstractmethod
    def watch(
        self,
        source: str,
        function: Callable[[str, Tensor], None],
        match: type[nn.Module] | str | None = None,
        *,
        modules: Iterable[str] | None = None,
    ) -> Any:
        """In `on_run_start`: have `function(name, tensor)` called for modules' training tensors.

        `source` and `match` are those of `TensorStats`. `modules` names the modules outright. An
        unmanaged `on_gradients_ready` may call it too, for the steps that follow, until a graph
        has been captured.
        """

    @abstractmethod
    def skip_step(self, condition: bool | Tensor = True, *, on_device: bool = False) -> None:
        """Drop this update's gradients on all ranks, if `condition` holds on any.

        Args:
            on_device: In `on_gradients_ready`: a promise that all ranks make this call, with the
                same value in a tensor. torch's fused optimizers are then handed it unread, which
                a graph can hold. With any other optimizer it is read.
        """

    @abstractmethod
    def extend_schedule(self, count: int) -> None:
        """Make the next `count` steps that have not begun due for the callback that is running.

        All ranks must make the same call, as they do in `on_report` if it follows from the rows.
        The callback must declare `extends_schedule`. Checkpoints keep the steps that are left.
        """

    @abstractmethod
    def report(self) -> None:
        """Report the finished rows now. All ranks must call it."""

    @abstractmethod
    def wind_down(self, error: BaseException, patience: float) -> None:
        """From a thread that is about to end the process: write the rows, and tell of `error`."""

    @abstractmethod
    def warn_once(self, message: str, *, topic: str | None = None) -> None:
        """Warn, unless this run has given this warning, or one on this topic."""
