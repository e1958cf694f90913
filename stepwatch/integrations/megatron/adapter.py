"""Translates Megatron Core's schedules and optimizers into a run's events."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from stepwatch.compat.patches import wrap_method
from stepwatch.core.callback import Callback
from stepwatch.integrations.adapter import Adapter
from stepwatch.integrations.megatron.gradients import MainGradients
from stepwatch.integrations.megatron.graph_settings import graph_plan
from stepwatch.integrations.megatron.loss import Loss
from stepwatch.integrations.megatron.optimizer import stand_in_for
from stepwatch.integrations.megatron.partition import Chunks, partition_of
from stepwatch.integrations.megatron.support import check_settings, checked_chunks, optimizers_in

Function = Callable[..., Any]

_UNWATCHED = (
    "A forward step ran without gradients outside `with adapter.evaluation():`, so it is not "
    "watched, and there is no eval/loss."
)
_AFTER_FINAL = (
    "A forward step ran after the gradients of step {step} were final, and before "
    "optimizer.step(). Give one call of the schedule all of a step's microbatches. To give up a "
    "step, call zero_grad_buffer()."
)
_UNWRAPPED = (
    "The optimizer is stepping, but no forward step was seen. Give the schedule "
    "forward_step_func=adapter.forward_step(function)."
)


class MegatronAdapter(Adapter):
    """Runs callbacks around Megatron Core's schedules. The `with` block is the run.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        model: This rank's chunks, or its only one, each in Megatron's `DistributedDataParallel`.
        optimizer: From `get_megatron_optimizer`.
        **options: `report_every`, `sinks`, `layouts`, `graphs` and `failure_file`. By default
            `graphs` is the plan in the model's config.

    Examples:
        >>> with MegatronAdapter(model=chunks, optimizer=optimizer) as adapter:  # doctest: +SKIP
        ...     for _ in range(steps):
        ...         zero_gradients()
        ...         schedule(forward_step_func=adapter.forward_step(forward_step), **arguments)
        ...         optimizer.step()
    """

    def __init__(
        self,
        callbacks: Sequence[Callback] | None = None,
        *,
        model: Any,
        optimizer: Any,
        **options: Any,
    ) -> None:
        self._chunks, self._optimizer = checked_chunks(model), optimizer
        self._links, self._config = optimizers_in(optimizer), self._chunks[0].config
        plan = options.pop("graphs", None) or graph_plan(self._config)
        super().__init__(callbacks, graphs=plan, **options)
        check_settings(self._chunks, optimizer, plan)
        # A later stage's forward step waits for an earlier one's, so ranks cannot meet inside one.
        # A step is then one item, which begins where all stages zero their buffers.
        self._pipelined = self._config.pipeline_model_parallel_size > 1

    def __enter__(self) -> Self:
        if self._host.running:
            raise RuntimeError("This MegatronAdapter is already in a with block. Make another one.")
        partition = partition_of(self._chunks, self._links)
        self._gradients = MainGradients(self._chunks, partition.parameters)
        self._stand_in, self._forwarded = stand_in_for(self._links), False
        self._state = self._host.start(
            Chunks(self._chunks), [self._stand_in], gradients=self._gradients, partition=partition
        )
        try:
            self._loss = Loss(self._host, self._state, self._config)
            self._listen()
            self._host.begin_pass("train")
            self._begin_item()
        except BaseException as error:
            self._host.fail(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end_block(error)

    def forward_step(self, function: Function) -> Function:
        """Return your `forward_step_func`, for the schedule. Outside a run it is unchanged."""
        if not callable(function):
            raise TypeError(f"forward_step() takes a function, not a {type(function).__name__}.")

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not (self._host.running and self._begin_forward()):
                return function(*args, **kwargs)
            output, loss_func = function(*args, **kwargs)
            if not self._pipelined:
                self._host.supply(output)
            return output, loss_func and functools.partial(self._loss, loss_func)

        return watched

    @contextmanager
    def evaluation(self, name: str | None = None) -> Iterator[None]:
        """Go around the calls of the schedule that make one evaluation, on all ranks.

        Args:
            name: Tells several apart in the keys, as in `eval/loss/<name>`.
        """
        self._host.begin_pass("eval", None, name)
        self._begin_item()
        yield
        self._host.end_pass("eval")

    def state_dict(self) -> dict[str, Any]:
        """Report, and return the state of all ranks. During a run, every rank must call it."""
        if not self._host.running or self._forwarded or not self._in_training_item():
            return super().state_dict()
        self._host.cancel_microbatch()  # Or the next step would seem to have begun.
        state_dict = super().state_dict()
        self._begin_item()
        return state_dict

    def _listen(self) -> None:
        listen = functools.partial(wrap_method, self._state.cleanup)
        listen(self._chunks[0], "zero_grad_buffer", self._zero_grad_buffer)
        if self._gradients.is_exact:
            listen(self._chunks[0], "scale_gradients", self._scale_gradients)
        if self._config.finalize_model_grads_func is not None:
            listen(self._config, "finalize_model_grads_func", self._finalize)
        listen(self._optimizer, "prepare_grads", self._prepare_grads)
        listen(self._optimizer, "step_with_ready_grads", self._apply)
        listen(self._optimizer, "step", self._step)

    def _in_training_item(self) -> bool:
        return self._state.phase == "train" and self._state.progress.microbatch is not None

    def _begin_item(self) -> None:
        if self._pipelined and self._state.progress.microbatch is None:
            self._host.begin_microbatch(None)

    def _begin_forward(self) -> bool:
        """Return whether it is watched."""
        state = self._state
        if state.phase == "train":
            if not torch.is_grad_enabled():
                state.warn_once(_UNWATCHED)
                return False
            if state.progress.ready:
                raise RuntimeError(_AFTER_FINAL.format(step=state.step))
            self._forwarded = True
        if not self._pipelined or state.progress.microbatch is None:
            self._host.begin_microbatch(None)
        return True

    def _end_step(self) -> None:
        if not self._forwarded:
            return
        self._forwarded = False
        self._host.cancel_step()  # Only if its gradients never became final.
        self._host.end_microbatch()

    def _zero_grad_buffer(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._end_step()
        self._begin_item()
        return original(*args, **kwargs)

    def _scale_gradients(self, original: Function, scaling_factor: Any) -> Any:
        self._gradients.see_scaling(scaling_factor)
        return original(scaling_factor)

    def _finalize(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._forwarded:
            self._host.gradients_ready()
        return result

    def _prepare_grads(self, original: Function) -> bool:
        """Megatron takes true for an overflow, and leaves out the update."""
        if not self._forwarded:
            raise RuntimeError(_UNWRAPPED)
        self._host.gradients_ready()
        return self._state.progress.skipping or original()

    def _apply(self, original: Function) -> bool:
        if self._state.progress.skipping:
            return False
        with self._gradients.as_applied():
            self._stand_in.step(apply=lambda: not original())
        return not self._stand_in.overflowed

    def _step(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._end_step()
        return result
