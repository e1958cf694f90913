"""The Lightning callback that turns the Trainer's hooks into a run's events."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepwatch.compat.extras import needs_extra
from stepwatch.compat.patches import wrap_method
from stepwatch.core.callback import Callback, Row
from stepwatch.core.progress import Phase
from stepwatch.integrations.adapter import Adapter, HostSink, supply_returned_loss
from stepwatch.integrations.lightning import loops
from stepwatch.loss.grad_scaler import unwrap_optimizer
from stepwatch.run import checkpoint
from stepwatch.run.prelude import Prelude
from stepwatch.run.run import Run
from stepwatch.run.setup import Plan, Setup
from stepwatch.run.unsupported import DEEPSPEED

if TYPE_CHECKING:
    HostCallback = object
else:
    # Each Trainer accepts only subclasses of its own namespace's Callback.
    _installed = [
        n for n in ("lightning.pytorch", "pytorch_lightning") if find_spec(n.split(".")[0])
    ]
    with needs_extra("lightning", "lightning"):
        _bases = [import_module(name).Callback for name in _installed or ["lightning.pytorch"]]

    class HostCallback(*_bases):
        pass


_LOOP_AND_LIMIT = {
    "validate": ("validate_loop", "limit_val_batches"),
    "test": ("test_loop", "limit_test_batches"),
    "predict": ("predict_loop", "limit_predict_batches"),
}


class LightningAdapter(Adapter, HostCallback):
    """A Lightning callback that runs stepwatch callbacks in fit, validate, test and predict.

    Rows go to the Trainer's loggers at their own step, unless `sinks` is given. They always go to
    `trainer.callback_metrics`, where `ModelCheckpoint` and `EarlyStopping` can monitor them.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        **options: `report_every`, `sinks`, `layouts`, `data_parallel_group`, `graphs` and
            `failure_file`.

    Example:
        >>> import stepwatch as sw
        >>> adapter = LightningAdapter([sw.MicrobatchLoss(), sw.GradientStats(by="layer")])
        >>> options = {"accumulate_grad_batches": 4, "callbacks": [adapter]}  # For the Trainer.
    """

    def __init__(self, callbacks: Sequence[Callback] | None = None, **options: Any) -> None:
        super().__init__(callbacks, **options)
        self._wrappers = ExitStack()
        self._prelude: Prelude | None = None
        self._last_global_step = 0
        self._loaders: list[tuple[str | None, Any]] = []
        self._loaders_begun = 0
        self._phase: Phase = "eval"

    @property
    def state_key(self) -> str:
        return "stepwatch"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._live_run:  # A finder in mid-run only restores what it has just saved.
            super().load_state_dict(state_dict)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if any("DeepSpeed" in kind.__name__ for kind in type(trainer.strategy).__mro__):
            raise RuntimeError(DEEPSPEED)
        self._fail(RuntimeError("The run was interrupted, and another one has begun."))
        if not trainer.global_step:
            self._last_state = None
        self._wrappers.close()
        device, distributed = trainer.strategy.root_device, trainer.world_size > 1
        setup = Setup(pl_module, device=device, distributed=distributed)
        self._prelude = Prelude(self._settings, setup)
        self._wrappers.callback(self._prelude.close)
        self._wrappers.callback(setattr, self, "_prelude", None)
        self._prelude.move("in the Trainer's setup")
        self._wrap_loops(trainer, stage)

    def _wrap_loops(self, trainer: Any, stage: str) -> None:
        """Hear of what has no hook. A loop whose loaders have length 0 calls none at all."""
        wrap = partial(wrap_method, self._wrappers)
        if stage == "fit":
            fit = trainer.fit_loop
            wrap(fit, "run", partial(self._run_fit, trainer))
            wrap(fit, "setup_data", partial(self._set_up_data, trainer, fit, "train"))
            wrap(fit.epoch_loop, "_on_before_fetch", partial(self._fetch, "train"))
            loop, limit = fit.epoch_loop.val_loop, "limit_val_batches"
        else:
            name, limit = _LOOP_AND_LIMIT[stage]
            loop = getattr(trainer, name)
        phase: Phase = "predict" if stage == "predict" else "eval"
        wrap(loop, "run", partial(self._run_passes, trainer, loop, limit))
        wrap(loop, "setup_data", partial(self._set_up_data, trainer, loop, phase))
        wrap(loop, "_on_before_fetch", partial(self._fetch, phase))
        if phase == "eval":
            wrap(loop, "_store_dataloader_outputs", self._leave_loader)
        wrap(trainer, "save_checkpoint", self._save_checkpoint)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._wrappers.close()
        self._loaded = None  # What a Tuner has restored is not for a later call of the Trainer.
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        with self._wrappers:
            if self._prelude:
                self._prelude.fail(exception)
        self._last_global_step = trainer.global_step
        self._fail(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        run = self._start(trainer, training=True)
        step = partial(_training_step, trainer, run)
        wrap_method(run.cleanup, trainer.strategy, "training_step", step)
        # It calls on_before_optimizer_step, in which every callback must find final gradients.
        wrap_method(run.cleanup, trainer.precision_plugin, "_after_closure", partial(_ready, run))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._in_train_epoch(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        run = self._in_train_epoch(trainer)
        if length := loops.length_that_times_validation(trainer):
            run.dispatcher.private("_on_evaluation_due", length)
        run.begin_microbatch(batch, loops.closes_epoch(trainer))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        run = self._running()
        run.end_item()
        saves = any(
            loops.may_save_now(saver, trainer.global_step) for saver in trainer.checkpoint_callbacks
        )
        schedulers = trainer.lr_scheduler_configs
        if saves or any(each.reduce_on_plateau and each.interval == "step" for each in schedulers):
            run.publisher.report()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        run = self._running()
        if run.passes:
            run.end_pass()
        run.end_resumed_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._running().setup.idle |= bool(trainer.should_stop)
        if trainer.max_steps > 0:
            plan = Plan(trainer.max_steps, trainer.global_step, bool(trainer.should_stop))
            self._running().setup.plan = plan
        self._last_global_step = trainer.global_step
        self._finish()

    def _begin_passes(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        if not self._live_run:
            self._start(trainer, training=False)
        combined = trainer._active_loop._combined_loader
        self._loaders, self._loaders_begun = loops.named_loaders(combined), 0
        self._phase = "predict" if trainer.predicting else "eval"
        self._advance_to(0)

    def _begin_batch(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._advance_to(dataloader_idx).begin_microbatch(batch)
        elif self._prelude:
            self._prelude.move("in a batch of the sanity check")

    def _end_batch(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            run = self._running()
            run.intake.supply(outputs)
            if not trainer.predicting:
                supply_returned_loss(run, outputs)
            run.end_item()

    def _end_passes(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            run = self._advance_to(len(self._loaders) - 1)
            _end_evaluation(run)
            if not run.setup.training:
                self._finish()

    on_validation_start = on_test_start = on_predict_start = _begin_passes
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_passes

    def _start(self, trainer: Any, *, training: bool) -> Run:
        if self._prelude:
            self._prelude.hand_over()
            self._prelude = None
        if self._loaded is None and trainer.global_step:
            steps = trainer.global_step // max(1, len(trainer.optimizers))
            goes_on = trainer.global_step == self._last_global_step and self._last_state
            self._loaded = goes_on or checkpoint.at_position(steps, trainer.current_epoch)
        setup = Setup(
            trainer.strategy.model,
            [unwrap_optimizer(optimizer) for optimizer in trainer.optimizers if training],
            getattr(trainer.precision_plugin, "scaler", None),
            trainer.strategy.root_device,
            training=training,
            distributed=trainer.world_size > 1,
            idle=0 in (trainer.limit_train_batches, trainer.max_epochs, trainer.max_steps),
        )
        loggers = [HostSink(logger.log_metrics) for logger in trainer.loggers]
        mirror = HostSink(partial(_show_to_callbacks, trainer), every_rank=True)
        return self._begin(setup, loggers, [mirror])

    def _in_train_epoch(self, trainer: Any) -> Run:
        """Begin the epoch if need be: one that is resumed in its middle gets no hook for that."""
        run = self._running()
        if not run.passes:
            if trainer.current_epoch >= run.epoch:
                run.end_resumed_epoch()
            run.begin_pass("train", trainer.train_dataloader)
        return run

    def _advance_to(self, index: int) -> Run:
        """Begin the pass over this loader, after those that gave no batch."""
        run = self._running()
        while self._loaders_begun <= index:
            if self._loaders_begun:
                _end_evaluation(run)
            name, loader = self._loaders[self._loaders_begun]
            run.begin_pass(self._phase, loader, name)
            self._loaders_begun += 1
        return run

    def _set_up_data(
        self, trainer: Any, loop: Any, phase: Phase, setup_data: Callable[[], None]
    ) -> None:
        """A stream's first batch is fetched right after this, ahead of any hook."""
        run = self._prelude or self._live_run
        if run is None:
            return setup_data()
        if self._prelude:
            self._prelude.move(f"in the {phase} loader, before the run's start")
        elif phase != "train":
            run.dispatcher.private("_on_evaluation_setup")
        return loops.set_up_data(trainer, loop, phase, run, setup_data)

    def _fetch(self, phase: Phase, before_fetch: Callable[[], None]) -> None:
        if self._prelude:
            self._prelude.move(f"in the {phase} loader, before the run's start")
        elif run := self._live_run:
            run.begin_fetch()
        before_fetch()

    def _leave_loader(self, reduce_logged_values: Callable[[], None]) -> None:
        """End the pass ahead of collectives that a rank with more batches would not join."""
        if run := self._live_run:
            _end_evaluation(run)
        reduce_logged_values()

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if run := self._live_run:  # One with the weights only does not ask for our state.
            run.dispatcher.private("_on_checkpoint")
        save(*args, **kwargs)

    def _run_fit(self, trainer: Any, run_loop: Callable[[], None]) -> None:
        before = self._last_state
        run_loop()
        # A Tuner's trials call no hook either, since it takes all callbacks away for them.
        if self._last_state is before and self in trainer.callbacks:
            run = self._start(trainer, training=True)
            if not run.setup.idle and trainer.fit_loop.max_batches == 0:
                run.resumed = False  # No resume explains a loader of length 0.
                self._in_train_epoch(trainer)
            self.on_train_end(trainer, None)

    def _run_passes(self, trainer: Any, loop: Any, limit: str, run_loop: Callable[[], Any]) -> Any:
        results = run_loop()
        empty = loop._combined_loader is not None and loop.skip and getattr(trainer, limit) != 0
        if empty and self in trainer.callbacks:
            self._begin_passes(trainer, None)
            self._end_passes(trainer, None)
        return results

    def __getstate__(self) -> dict[str, Any]:
        live: dict[str, Any] = {"_wrappers": ExitStack(), "_prelude": None, "_loaders": []}
        return super().__getstate__() | live


def _end_evaluation(run: Run) -> None:
    if run.passes and run.phase != "train":
        run.end_pass()


def _training_step(trainer: Any, run: Run, step: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    run.gradients.follow([unwrap_optimizer(optimizer) for optimizer in trainer.optimizers])
    result = step(*args, **kw)
    outputs = {"loss": result} if isinstance(result, Tensor) else result
    if not trainer.lightning_module.automatic_optimization:
        run.intake.supply(outputs)
        supply_returned_loss(run, result)
    elif isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
        run.intake.supply(outputs)
        loss = run.loss.weigh_returned(outputs["loss"], trainer.accumulate_grad_batches)
        return loss if isinstance(result, Tensor) else {**outputs, "loss": loss}
    return result


def _ready(run: Run, after_closure: Callable[..., None], pl_module: Any, optimizer: Any) -> None:
    # Under manual optimization the user may have clipped by now.
    run.gradients_ready(announced=pl_module.automatic_optimization)
    after_closure(pl_module, optimizer)


def _show_to_callbacks(trainer: Any, values: Row, step: int) -> None:
    tensors = torch.tensor(list(values.values()), dtype=torch.float64, device="cpu")
    trainer.callback_metrics.update(zip(values, map(torch.clone, tensors), strict=True))
