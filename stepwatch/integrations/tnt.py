"""stepwatch under TorchTNT."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torchmetrics import Metric

from stepwatch.compat.extras import needs_extra
from stepwatch.compat.patches import wrap_method
from stepwatch.core.callback import Callback
from stepwatch.core.progress import Phase
from stepwatch.integrations.adapter import Adapter, HostSink, supply_returned_loss
from stepwatch.run import checkpoint
from stepwatch.run.run import Run
from stepwatch.run.setup import Plan, Setup

with needs_extra("tnt", "torchtnt", "pkg_resources"):
    from torchtnt.framework import callback as tnt
    from torchtnt.framework._unit_utils import _step_requires_iterator
    from torchtnt.framework.auto_unit import AutoUnit

Result = TypeVar("Result")

_ATTRIBUTE = "stepwatch"


class TNTAdapter(Adapter, tnt.Callback):
    """A TorchTNT callback that runs stepwatch callbacks in train, fit, evaluate and predict.

    It attaches itself to the unit as `unit.stepwatch`, so that TNT's checkpoints hold its state.
    To resume, load them through `restore`.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        sinks: TNT's loggers are welcome here. By default, those that are attributes of the unit.
        **options: `report_every`, `layouts`, `data_parallel_group`, `graphs` and `failure_file`.

    Example:
        >>> import stepwatch as sw
        >>> callbacks = [TNTAdapter([sw.MicrobatchLoss(), sw.GradientStats()])]  # For train().
    """

    def __init__(
        self,
        callbacks: Sequence[Callback] | None = None,
        *,
        sinks: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(sinks, list | tuple):
            sinks = [HostSink(sink.log_dict) if _is_logger(sink) else sink for sink in sinks]
        super().__init__(callbacks, sinks=sinks, **options)
        self._last_progress = 0  # TNT's count of train steps that `_last_state` belongs to.
        self._iterators: dict[Phase, Iterator[Any]] = {}

    def restore(
        self, restore: Callable[..., Result], path: str, unit: Any, **options: Any
    ) -> Result:
        """Load a TNT checkpoint with our state, or one from before the adapter was added.

        Args:
            restore: A saver's `restore`, `restore_from_latest` or `restore_from_best`.
            path: Its first argument.
            unit: Its second argument.
            **options: Its other arguments, such as `train_dataloader`.
        """
        name = self._attach_to(unit)
        try:
            return restore(path, unit, **options)
        except BaseException as error:  # A distributed checkpoint's error is no Exception.
            if not any(f"{name}{separator}format" in str(error) for separator in "./"):
                raise
        delattr(unit, name)
        return restore(path, unit, **options)

    def state_dict(self) -> dict[str, Any]:
        # One value, because TNT's savers load only the keys that a fresh object already has.
        return {"format": checkpoint.FORMAT, "state": checkpoint.to_bytes(super().state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(checkpoint.from_bytes(checkpoint.check_format(state_dict)["state"]))

    def on_train_start(self, state: Any, unit: Any) -> None:
        self._attach_to(unit)
        limits = state.train_state.max_steps, state.train_state.max_epochs
        self._start(state, unit, training=True).setup.idle = 0 in limits

    def on_train_epoch_start(self, state: Any, unit: Any) -> None:
        self._running().end_resumed_epoch()
        self._in_pass(state, "train")

    def on_train_end(self, state: Any, unit: Any) -> None:
        self._last_progress = done = unit.train_progress.num_steps_completed
        self._running().setup.idle |= state.should_stop
        if planned := state.train_state.max_steps:
            self._running().setup.plan = Plan(planned, done, state.should_stop)
        self._finish()

    def on_eval_start(self, state: Any, unit: Any) -> None:
        self._begin_pass(state, unit, "eval")

    def on_predict_start(self, state: Any, unit: Any) -> None:
        self._begin_pass(state, unit, "predict")

    def on_eval_end(self, state: Any, unit: Any) -> None:
        if not self._running().setup.training:
            self._finish()

    def on_predict_end(self, state: Any, unit: Any) -> None:
        self._finish()

    def on_exception(self, state: Any, unit: Any, exc: BaseException) -> None:
        self._fail(exc)

    def _attach_to(self, unit: Any) -> str:
        for name, stateful in unit.tracked_misc_statefuls().items():
            if stateful is self:
                return name
        setattr(unit, _ATTRIBUTE, self)
        return _ATTRIBUTE

    def _start(self, state: Any, unit: Any, *, training: bool) -> Run:
        if self._loaded is None:
            self._loaded = self._state_for(unit, training=training)
        elif not training and hasattr(unit, "train_progress"):  # The training may yet follow.
            self._last_progress = unit.train_progress.num_steps_completed
        optimizers = list(unit.tracked_optimizers().values()) if training else []
        statefuls = unit.tracked_misc_statefuls().values()
        scaler = next((each for each in statefuls if isinstance(each, GradScaler)), None)
        setup = Setup(_model_of(unit, optimizers), optimizers, scaler, training=training)
        run = self._begin(
            setup, [HostSink(a.log_dict) for a in vars(unit).values() if _is_logger(a)]
        )
        run.cleanup.callback(self._iterators.clear)

        # TNT's step hooks see no batch, and its savers may come before us at an epoch's end.
        wrap = partial(wrap_method, run.cleanup, unit)
        for phase in ("train", "eval", "predict"):
            if getattr(state, f"{phase}_state") is not None:
                wrap(f"get_next_{phase}_batch", partial(_fail_on_interrupt, run, _fetch, run))
                wrap(f"{phase}_step", partial(_fail_on_interrupt, run, self._step, unit, phase))
                wrap(f"on_{phase}_epoch_end", partial(self._end_pass, phase))
        if training and state.eval_state is not None:  # The unit's hook comes before ours.
            wrap("on_eval_start", partial(_set_up_evaluation, run))
        if isinstance(unit, AutoUnit):
            wrap("compute_loss", partial(_compute_loss, run, unit))
            wrap("_update_weights", partial(_update_weights, run))
        return run

    def _state_for(self, unit: Any, *, training: bool) -> checkpoint.Checkpoint | None:
        progress = getattr(unit, "train_progress", None)
        if progress is None or not progress.num_steps_completed:
            return None
        if progress.num_steps_completed == self._last_progress and self._last_state:
            return self._last_state
        window = getattr(unit, "gradient_accumulation_steps", 1)
        epochs, rest = progress.num_epochs_completed, progress.num_steps_completed_in_epoch
        per_epoch = (progress.num_steps_completed - rest) / max(epochs, 1)
        step = epochs * math.ceil(per_epoch / window) + rest // window
        if training:
            warnings.warn(
                f"The unit has trained before, but stepwatch has no state from that, and goes on "
                f"from about step {step}. If the checkpoint has its state, load it with "
                "adapter.restore(Saver.restore, path, unit).",
                stacklevel=2,
            )
        return checkpoint.at_position(step, epochs)

    def _begin_pass(self, state: Any, unit: Any, phase: Phase) -> None:
        if not self._live_run:
            self._start(state, unit, training=False)
        # A pass that TNT will cut short before its first batch says nothing of the loader.
        if not state.should_stop and getattr(state, f"{phase}_state").max_steps_per_epoch != 0:
            self._in_pass(state, phase)

    def _in_pass(self, state: Any, phase: Phase) -> Run:
        """Begin the pass if need be: an epoch resumed in its middle gets no hook for that."""
        run = self._running()
        if not run.passes or run.phase != phase:
            run.begin_pass(phase, getattr(state, f"{phase}_state").dataloader)
            self._iterators.pop(phase, None)
        return run

    def _step(
        self, unit: Any, phase: Phase, step: Callable[..., Any], state: Any, data: Any
    ) -> Any:
        run, batch = self._in_pass(state, phase), data
        if isinstance(data, Iterator) and _step_requires_iterator(step):
            if phase not in self._iterators:  # Look whether there is any batch at all.
                self._iterators[phase] = chain([next(data)], data)
            data, batch = self._iterators[phase], None
        if phase == "train":
            run.gradients.follow(list(unit.tracked_optimizers().values()))
        run.begin_microbatch(batch, _steps_early(unit))
        try:
            result = step(state, data)
        except StopIteration:
            run.cancel_microbatch()
            raise
        if phase == "predict":
            run.intake.supply(outputs=result)
        elif not isinstance(unit, AutoUnit):
            supply_returned_loss(run, result[0] if isinstance(result, tuple) and result else result)
        run.end_item()
        return result

    def _end_pass(self, phase: Phase, on_epoch_end: Callable[[Any], None], state: Any) -> None:
        on_epoch_end(state)
        run = self._running()
        if run.passes and run.phase == phase:
            run.end_pass()
        elif phase == "train":
            run.end_resumed_epoch()


def _fail_on_interrupt(run: Run, method: Callable[..., Any], *args: Any) -> Any:
    try:
        return method(*args)
    except (KeyboardInterrupt, SystemExit) as error:  # TNT calls on_exception for neither.
        run.fail(error)
        raise


def _fetch(run: Run, get_next: Callable[..., Any], *args: Any) -> Any:
    run.begin_fetch()
    return get_next(*args)


def _set_up_evaluation(run: Run, on_eval_start: Callable[[Any], None], state: Any) -> None:
    run.dispatcher.private("_on_evaluation_setup")
    on_eval_start(state)


def _steps_early(unit: Any) -> bool | None:
    """Whether an `AutoUnit` has seen the loader's end coming, and cuts its window short."""
    if not isinstance(unit, AutoUnit):
        return None
    count = unit.train_progress.num_steps_completed_in_epoch + 1
    return bool(unit._is_last_batch and count % unit.gradient_accumulation_steps)


def _compute_loss(run: Run, unit: Any, compute: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    loss, outputs = compute(*args, **kw)
    if run.phase != "train":
        run.intake.supply(outputs, loss)
    elif loss.requires_grad:
        run.intake.supply(outputs)
        loss = run.loss.weigh_returned(loss, unit.gradient_accumulation_steps)
    return loss, outputs


def _update_weights(run: Run, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run.gradients_ready()
    return update(*args, **kwargs)


def _is_logger(candidate: Any) -> bool:
    return hasattr(type(candidate), "log_dict") and not isinstance(candidate, nn.Module)


def _model_of(unit: Any, optimizers: Sequence[Any]) -> nn.Module:
    """Return the module that is trained. If there are several, their attribute names are kept."""
    if isinstance(unit, AutoUnit):
        return unit.module
    modules = {n: m for n, m in unit.tracked_modules().items() if not isinstance(m, Metric)}
    held = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    chosen = {
        name: module
        for name, module in modules.items()
        if any(id(parameter) in held or not held for parameter in module.parameters())
    }
    return next(iter(chosen.values())) if len(chosen) == 1 else nn.ModuleDict(chosen)
