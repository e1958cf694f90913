"""Translates the Trainer's steps and passes into a run's events."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import TrainerCallback

from stepwatch.callbacks.empty_dataloader_guard import EmptyDataloaderGuard
from stepwatch.compat.patches import wrap_method
from stepwatch.core.progress import Phase
from stepwatch.integrations.transformers import loaders
from stepwatch.integrations.transformers.loss import TrainerLoss
from stepwatch.run.run import Run
from stepwatch.run.setup import Settings

_HOOKS_WITH_OUTPUTS = ("on_microbatch_end", "on_gradients_ready", "on_train_step_end")


def guards_loaders(settings: Settings) -> bool:
    return any(isinstance(callback, EmptyDataloaderGuard) for callback in settings.callbacks)


class Events(TrainerCallback):
    """Follows one run, and leaves the Trainer as it was when that ends.

    Attributes:
        ran_dry: Whether the last training epoch had no batch.
    """

    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._loss = TrainerLoss(trainer, run)
        self._begun_early = self.ran_dry = False
        self._window = 0  # How many microbatches the Trainer has fetched for this step.
        self._wants_outputs = any(map(run.dispatcher.listeners, _HOOKS_WITH_OUTPUTS))
        wrappers: dict[str, Callable[..., Any]] = {
            "_run_epoch": self._run_epoch,
            "get_batch_samples": self._get_batch_samples,
            "_get_num_items_in_batch": self._get_num_items_in_batch,
            "training_step": self._training_step,
            "prediction_step": self._prediction_step,
            "compute_loss": self._loss.compute,
        }
        for name, wrapper in wrappers.items():
            wrap_method(run.cleanup, trainer, name, wrapper)
        # First, so that the step is over when another callback evaluates or reads the log.
        trainer.callback_handler.callbacks.insert(0, self)
        run.cleanup.callback(trainer.pop_callback, self)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._run.end_item()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._run.end_item()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._run.begin_fetch()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self._run
        self.ran_dry = not run.passes[-1].microbatches
        run.end_pass()
        if self.ran_dry and guards_loaders(run.settings) and state.global_step < state.max_steps:
            control.should_training_stop = False  # It would exit 0. The guard's threshold decides.

    @contextmanager
    def evaluation(self, phase: Phase, loader: Any, name: str | None) -> Iterator[None]:
        self._run.begin_pass(phase, loader, name)
        with ExitStack() as cleanup:
            loaders.expose_emptiness(cleanup, loader)
            try:
                yield
            except loaders.NoBatchError:
                self._run.end_pass()
                raise
        self._run.end_pass()

    def _run_epoch(self, run_epoch: Callable[..., None], **kw: Any) -> None:
        run = self._run
        if kw["epoch"] >= run.epoch:
            run.end_resumed_epoch()
        run.begin_pass("train", kw["train_dataloader"])
        with ExitStack() as cleanup:
            loaders.expose_emptiness(cleanup, kw["train_dataloader"])
            run_epoch(**kw)

    def _get_batch_samples(self, fetch: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        self._run.begin_fetch()
        try:
            return fetch(*args, **kw)
        except loaders.NoBatchError:
            return [], None

    def _get_num_items_in_batch(self, count: Callable[..., Any], window: Any, *args: Any) -> Any:
        # Counting is a collective, so the guards must have heard of a rank with no batch by then.
        if window and self._run.phase == "train" and self._run.microbatch is None:
            self._window = len(window)
            self._begin_microbatch(window[0])
            self._begun_early = True
        return count(window, *args)

    def _training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        if not self._begun_early:
            self._begin_microbatch(inputs)
        self._begun_early, self._loss.logged_share = False, 1.0
        with self._taking_outputs(model):
            loss = step(model, inputs, *args, **kw)
        if self._trainer.accelerator.sync_gradients:  # The Trainer's own hook comes after clipping.
            self._run.gradients_ready()
        return loss * self._loss.logged_share

    def _begin_microbatch(self, batch: Any) -> None:
        # Only the end of the loader makes the Trainer step before its window is full.
        full = self._trainer.args.gradient_accumulation_steps
        steps_early = self._run.window_microbatches + 1 == self._window < full
        self._run.begin_microbatch(batch, closes_epoch=steps_early)

    def _prediction_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        def predict(batch: Any) -> Any:
            return step(model, batch, *args, **kw)

        run, device = self._run, self._trainer.args.device
        if run.phase == "train" or not run.passes:  # The user's own call, outside any evaluation.
            return predict(inputs)
        rows = loaders.real_rows(run.passes[-1].loader, self._trainer.accelerator)
        if rows is None:
            return self._watch(predict, model, inputs)
        # The Trainer needs the batch with its repeated rows, and the callbacks need it without.
        # Every rank runs it twice, since a forward pass may hold collectives.
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            if rows[0]:
                self._watch(predict, model, loaders.first_rows(inputs, *rows))
            else:
                run.begin_microbatch(inputs)  # For the guards: this rank has not run dry.
                run.passes[-1].microbatch = None
                predict(inputs)
        return predict(inputs)

    def _watch(self, predict: Callable[[Any], Any], model: Any, batch: Any) -> Any:
        run = self._run
        run.begin_microbatch(batch)
        self._loss.computed = False
        with self._taking_outputs(model):
            result = predict(batch)
        if run.phase == "eval" and not self._loss.computed and result[0] is not None:
            self._loss.take_mean(result[0], batch)
        run.end_item()
        return result

    @contextmanager
    def _taking_outputs(self, model: torch.nn.Module) -> Iterator[None]:
        """Keep the model's outputs, which are large, only for a callback that can read them."""
        with ExitStack() as cleanup:
            if self._wants_outputs:
                cleanup.enter_context(model.register_forward_hook(self._on_forward))
            yield

    @torch._disable_dynamo
    def _on_forward(self, model: torch.nn.Module, args: Any, outputs: Any) -> None:
        self._run.intake.supply(outputs)
