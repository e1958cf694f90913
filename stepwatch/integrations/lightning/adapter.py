"""The Lightning callback that turns the Trainer's hooks into a run's events."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepwatch.compat.extras import needs_extra
from stepwatch.compat.modules import is_deepspeed_engine
from stepwatch.compat.patches import before_method, wrap_method
from stepwatch.core.callback import Callback
from stepwatch.core.progress import Phase
from stepwatch.core.state import State
from stepwatch.integrations.adapter import Adapter, HostSink
from stepwatch.integrations.host import Host, Plan, Position
from stepwatch.integrations.lightning import loggers, loops
from stepwatch.integrations.lightning.requeue import postpone_requeue

if TYPE_CHECKING:
    HostCallback = object
else:
    # Each Trainer accepts only subclasses of its own namespace's Callback.
    _namespaces = "lightning.pytorch", "pytorch_lightning"
    _installed = [name for name in _namespaces if find_spec(name.split(".")[0])]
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

    Examples:
        >>> import stepwatch as sw
        >>> adapter = LightningAdapter([sw.MicrobatchLoss(), sw.GradientStats(by="layer")])
        >>> options = {"accumulate_grad_batches": 4, "callbacks": [adapter]}  # For the Trainer.
    """

    def __init__(self, callbacks: Sequence[Callback] | None = None, **options: Any) -> None:
        super().__init__(callbacks, **options)
        self._wrappers = ExitStack()
        self._has_trained = False  # In this call of the Trainer.
        self._loaders: list[tuple[str | None, Any]] = []
        self._loaders_begun = 0
        self._phase: Phase = "eval"

    @property
    def state_key(self) -> str:
        return "stepwatch"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._host.running:  # A finder in mid-run only restores what it has just saved.
            super().load_state_dict(state_dict)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._wrappers.close()
        device = trainer.strategy.root_device
        self._host.prepare(pl_module, device=device, world_size=trainer.world_size)
        self._host.notify("setup", "in the Trainer's setup")
        self._wrap_loops(trainer, stage)

    def _wrap_loops(self, trainer: Any, stage: str) -> None:
        """Hear of what has no hook. A loop whose loaders have length 0 calls none at all."""
        wrap, before = partial(wrap_method, self._wrappers), partial(before_method, self._wrappers)
        if stage == "fit":
            fit = trainer.fit_loop
            wrap(fit, "run", partial(self._run_fit, trainer))
            wrap(fit, "setup_data", partial(self._set_up_data, trainer, fit, "train"))
            before(fit.epoch_loop, "_on_before_fetch", partial(self._in_loader, "train", "fetch"))
            loop, limit = fit.epoch_loop.val_loop, "limit_val_batches"
        else:
            name, limit = _LOOP_AND_LIMIT[stage]
            loop = getattr(trainer, name)
            restorer = trainer._checkpoint_connector
            before(restorer, "resume_end", partial(self._load_from, restorer))
        phase: Phase = "predict" if stage == "predict" else "eval"
        wrap(loop, "run", partial(self._run_passes, trainer, loop, limit))
        wrap(loop, "setup_data", partial(self._set_up_data, trainer, loop, phase))
        before(loop, "_on_before_fetch", partial(self._in_loader, phase, "fetch"))
        if phase == "eval":  # It has collectives that a rank with more batches would not join.
            before(loop, "_store_dataloader_outputs", partial(self._in_run, Host.end_pass, phase))
        # A checkpoint with the weights only does not ask for our state.
        before(trainer, "save_checkpoint", partial(self._in_run, Host.notify, "checkpoint"))

    def _load_from(self, restorer: Any) -> None:
        """An older Lightning restores callbacks only to fit, and an evaluation needs the step."""
        if state := restorer._loaded_checkpoint.get("callbacks", {}).get(self.state_key):
            self.load_state_dict(state)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._wrappers.close()
        self._host.load_state_dict(None)  # What a Tuner has restored is not for a later call.
        self._host.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._wrappers.close()
        self._host.fail(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        host, cleanup = self._host, self._start(trainer, training=True).cleanup
        step = partial(_training_step, trainer, host)
        wrap_method(cleanup, trainer.strategy, "training_step", step)
        # It calls on_before_optimizer_step, in which every callback must find final gradients.
        # Under manual optimization the user may have clipped by then.
        wrap_method(cleanup, trainer.precision_plugin, "_after_closure", partial(_ready, host))
        if trainer.world_size > 1:
            postpone_requeue(cleanup, host, trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._loggers.release()
        loader, finished = trainer.train_dataloader, trainer.current_epoch
        self._host.begin_pass("train", loader, finished_epochs=finished)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self.on_train_epoch_start(trainer, pl_module)  # One that is resumed gets no such hook.
        if length := loops.length_that_times_validation(trainer):
            self._host.notify("evaluation_due", length)
        if is_deepspeed_engine(trainer.strategy.model):  # Its windows go on across epochs.
            self._host.begin_microbatch(batch, closes_epoch=False)
            return
        closes = loops.closes_epoch(trainer)
        self._host.begin_microbatch(batch, closes_epoch=closes, optimizers=trainer.optimizers)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._host.end_microbatch()
        savers = trainer.checkpoint_callbacks
        saves = any(loops.may_save_now(saver, trainer.global_step) for saver in savers)
        schedulers = trainer.lr_scheduler_configs
        if saves or any(each.reduce_on_plateau and each.interval == "step" for each in schedulers):
            self._host.report()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._loggers.hold()  # The module's hook comes after ours.
        self._host.end_pass("train")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        stopped = bool(trainer.should_stop)
        plan = Plan(trainer.max_steps, trainer.global_step, stopped)
        idle = stopped or _is_idle(trainer)
        self._host.finish(idle=idle, plan=plan if plan.planned > 0 else None)

    def _begin_passes(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        if not self._host.running:
            self._start(trainer, training=False)
        combined = trainer._active_loop._combined_loader
        self._loaders, self._loaders_begun = loops.named_loaders(combined), 0
        self._phase = "predict" if trainer.predicting else "eval"
        self._advance_to(0)
        self._loggers.hold()  # Until the module has had its hooks at the loop's end.

    def _begin_batch(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._advance_to(dataloader_idx)
            self._host.begin_microbatch(batch)
        elif not self._host.running:
            self._host.notify("setup", "in a batch of the sanity check")

    def _end_batch(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self._host.supply(outputs, returned=None if trainer.predicting else outputs)
            self._host.end_microbatch()

    def _end_passes(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._advance_to(len(self._loaders) - 1)
            self._host.end_pass(self._phase)

    def _end_loop(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._loggers.release()
            if (state := self._host.state) and not state.progress.training:
                self._host.finish()

    on_validation_start = on_test_start = on_predict_start = _begin_passes
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_passes
    on_validation_end = on_test_end = on_predict_end = _end_loop

    def _start(self, trainer: Any, *, training: bool) -> State:
        self._has_trained = training
        steps = trainer.global_step // max(1, len(trainer.optimizers))
        return self._start_run(
            trainer.strategy.model,
            trainer.optimizers if training else [],
            training=training,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            device=trainer.strategy.root_device,
            world_size=trainer.world_size,
            loggers=loggers.of(trainer),
            mirrors=[HostSink(partial(loggers.show_to_callbacks, trainer), every_rank=True)],
            position=Position(steps, trainer.current_epoch, lambda: trainer.global_step),
        )

    def _advance_to(self, index: int) -> None:
        """Begin the pass over this loader, after those that gave no batch."""
        while self._loaders_begun <= index:
            if self._loaders_begun:
                self._host.end_pass(self._phase)
            name, loader = self._loaders[self._loaders_begun]
            self._host.begin_pass(self._phase, loader, name)
            self._loaders_begun += 1

    def _set_up_data(
        self, trainer: Any, loop: Any, phase: Phase, setup_data: Callable[[], None]
    ) -> None:
        """A stream's first batch is fetched right after this, ahead of any hook."""
        if (state := self._host.state) is None:
            return setup_data()
        if phase != "train" or not self._host.running:
            self._in_loader(phase, "evaluation_setup")
        return loops.set_up_data(trainer, loop, phase, state, setup_data)

    def _in_loader(self, phase: Phase, event: str) -> None:
        if self._host.running:
            self._host.notify(event)
        else:
            self._host.notify("setup", f"in the {phase} loader, before the run's start")

    def _in_run(self, call: Callable[..., None], argument: str) -> None:
        if self._host.running:
            call(self._host, argument)

    def _run_fit(self, trainer: Any, run_loop: Callable[[], None]) -> None:
        self._has_trained = False
        run_loop()
        # A Tuner's trials call no hook either, since it takes all callbacks away for them.
        if not self._has_trained and self in trainer.callbacks:
            self._start(trainer, training=True)
            if not _is_idle(trainer) and trainer.fit_loop.max_batches == 0:
                loader, epochs = trainer.train_dataloader, trainer.current_epoch
                self._host.begin_pass("train", loader, finished_epochs=epochs, may_be_empty=False)
            self.on_train_end(trainer, None)

    def _run_passes(self, trainer: Any, loop: Any, limit: str, run_loop: Callable[[], Any]) -> Any:
        results = run_loop()
        empty = loop._combined_loader is not None and loop.skip and getattr(trainer, limit) != 0
        if empty and self in trainer.callbacks:
            self._begin_passes(trainer, None)
            self._end_passes(trainer, None)
            self._end_loop(trainer, None)
        return results

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_wrappers": ExitStack(), "_loaders": []}


def _is_idle(trainer: Any) -> bool:
    return 0 in (trainer.limit_train_batches, trainer.max_epochs, trainer.max_steps)


def _ready(host: Host, after_closure: Callable[..., None], model: Any, optimizer: Any) -> None:
    host.gradients_ready(announced=model.automatic_optimization, stepping=optimizer)
    after_closure(model, optimizer)


def _training_step(
    trainer: Any, host: Host, step: Callable[..., Any], *args: Any, **kw: Any
) -> Any:
    result = step(*args, **kw)
    outputs = {"loss": result} if isinstance(result, Tensor) else result
    if not trainer.lightning_module.automatic_optimization:
        host.supply(outputs, returned=result)
    elif isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
        host.supply(outputs)
        loss = host.weigh(outputs["loss"], trainer.accumulate_grad_batches)
        return loss if isinstance(result, Tensor) else {**outputs, "loss": loss}
    return result
