"""Tells the run what an `Accelerator` does to the loss, and where its scaler and trackers are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.compat.patches import before_method, wrap_method
from stepwatch.core.callback import Callback
from stepwatch.core.errors import name_loader
from stepwatch.core.progress import Phase
from stepwatch.integrations.accelerate import trackers
from stepwatch.integrations.accelerate.loaders import real_rows
from stepwatch.integrations.loop import Batch, LoopAdapter

_COUNTED_TWICE = (
    "Accelerate fills the last batch of the {loader} with repeated rows, to give all ranks as "
    "many, and eval/loss and the callbacks' values count the repeats. Make the number of rows a "
    "multiple of the batch size of all ranks, or prepare this loader while "
    "accelerator.even_batches = False. With FSDP or gather_for_metrics, all ranks still need as "
    "many batches."
)


class AccelerateAdapter(LoopAdapter):
    """Runs callbacks around a loop that calls `accelerator.backward`. It is used as `LoopAdapter`.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        accelerator: Its trackers are the default sinks.
        model: As `accelerator.prepare` returned it.
        optimizer: One or several, likewise. Leave it out to only evaluate or predict.
        **options: `report_every`, `sinks`, `layouts`, `data_parallel_group`, `graphs` and
            `failure_file`.

    Examples:
        >>> with AccelerateAdapter(  # doctest: +SKIP
        ...     accelerator=accelerator, model=model, optimizer=optimizer
        ... ) as loop:
        ...     for batch in loop.epoch(loader):
        ...         with accelerator.accumulate(model):
        ...             accelerator.backward(sw.weighted_loss(model(batch).sum(), len(batch)))
        ...             optimizer.step()
        ...             optimizer.zero_grad()
    """

    def __init__(
        self,
        callbacks: Sequence[Callback] | None = None,
        *,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(accelerator, Accelerator):
            kind = type(accelerator).__name__
            raise TypeError(f"accelerator must be an accelerate.Accelerator, not a {kind}.")
        super().__init__(callbacks, model=model, optimizer=optimizer, **options)
        self._accelerator = accelerator

    def _start(self) -> None:
        accelerator = self._accelerator
        state = self._start_run(
            self._model,
            self._optimizers,
            scaler=self._scaler or accelerator.scaler,
            world_size=accelerator.num_processes,
            loggers=list(map(trackers.host_logger, accelerator.trackers)),
        )
        if accelerator.distributed_type != DistributedType.DEEPSPEED:  # Or the engine divides.
            wrap_method(state.cleanup, accelerator, "backward", self._backward)
        # It closes the trackers and the process group, which the last report needs.
        before_method(state.cleanup, accelerator, "end_training", self._host.finish)

    def _backward(self, backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        with self._host.dividing(loss, self._accelerator.gradient_accumulation_steps):
            backward(loss, **options)

    def _batches(self, loader: Iterable[Batch], phase: Phase, name: str | None) -> Iterator[Batch]:
        for batch in super()._batches(loader, phase, name):
            # The repeats stay in, since the user's gather_for_metrics() relies on them.
            if phase != "train" and real_rows(loader, self._accelerator) and self._host.state:
                self._host.state.warn_once(_COUNTED_TWICE.format(loader=name_loader(phase, name)))
            yield batch
