"""stepwatch in a hand-written training loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, Self, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwatch.core.callback import Callback
from stepwatch.core.progress import Phase
from stepwatch.core.schedule import at_least_one
from stepwatch.graphs.graph import graph_for
from stepwatch.graphs.region import Region
from stepwatch.integrations.adapter import Adapter
from stepwatch.integrations.deepspeed_engine import start_run

Batch = TypeVar("Batch")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Epoch(Iterator[Batch]):
    """The batches of a pass, with the loader's length for a progress bar."""

    def __init__(self, batches: Iterator[Batch], loader: Any) -> None:
        self._batches, self._loader = batches, loader

    def __next__(self) -> Batch:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True


class LoopAdapter(Adapter):
    """Runs callbacks around your own loop. The `with` block is the run.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        model: The model, with its DDP, FSDP or compile wrappers.
        optimizer: One or several. Leave it out to only evaluate or predict.
        scaler: The `GradScaler`. By default it is found when it scales the model's loss.
        **options: `report_every`, `sinks`, `layouts`, `data_parallel_group`, `graphs` and
            `failure_file`.

    Examples:
        >>> import torch
        >>> import stepwatch as sw
        >>> model, sink = torch.nn.Linear(2, 1), sw.MemorySink()
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with LoopAdapter(model=model, optimizer=optimizer, sinks=[sink]) as loop:
        ...     for batch in loop.epoch([torch.ones(3, 2)]):
        ...         sw.weighted_loss(model(batch).square().sum(), len(batch)).backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> sink.rows[0]["train/weight"]
        3.0
    """

    def __init__(
        self,
        callbacks: Sequence[Callback] | None = None,
        *,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scaler: GradScaler | None = None,
        **options: Any,
    ) -> None:
        super().__init__(callbacks, **options)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        self._model, self._scaler = model, scaler
        several = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizers = [each for each in several if each is not None]

    def __enter__(self) -> Self:
        if self._host.running:
            raise RuntimeError(f"This {self._name} is already in a with block. Make another one.")
        self._start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end_block(error)

    def epoch(
        self, loader: Iterable[Batch], phase: Phase = "train", name: str | None = None
    ) -> Iterator[Batch]:
        """Yield the loader's batches, as the microbatches of one pass. `break` ends the pass.

        Args:
            loader: Any iterable.
            phase: `"train"`, `"eval"` or `"predict"`. An evaluation may be nested in training.
            name: Tells several loaders apart in the keys, as in `eval/loss/<name>`.
        """
        if phase == "train" and not self._optimizers:
            raise ValueError(f"To train, give {self._name} the optimizer=. Or pass phase='eval'.")
        return _Epoch(self._batches(loader, phase, None if name is None else str(name)), loader)

    def graphed(
        self, step_fn: Callable[Arguments, Result], warmup: int = 3
    ) -> Callable[Arguments, Result]:
        """Return `step_fn` as a function that runs in a CUDA graph once it is warmed up.

        Every call is a real step, and returns a detached copy of what `step_fn` returned. Tensors
        among the arguments are moved to the model's device. A call with other shapes runs eagerly,
        as do all calls where there is no CUDA device.

        Args:
            step_fn: Runs a microbatch's forward and backward pass. It may go on with
                `gradients_ready`, clipping and the optimizer's step.
            warmup: How many calls run eagerly before the capture. DDP needs 11.
        """
        if not callable(step_fn):
            raise TypeError(f"step_fn must be a function, not a {type(step_fn).__name__}.")
        return self._host.graphed(step_fn, at_least_one("warmup", warmup), graph_for)

    def graph_region(self) -> Region:
        """Return the context managers for a graph that you capture with `torch.cuda.graph`.

        Put its warm-up steps under `region.warmup()`, its capture under `region.capture()`, and
        each replay under `region.replay()`.
        """
        return self._host.graph_region()

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _start(self) -> None:
        start_run(self._host, self._model, self._optimizers, scaler=self._scaler)

    def _batches(self, loader: Iterable[Batch], phase: Phase, name: str | None) -> Iterator[Batch]:
        return self._host.batches(loader, phase, name)
