"""The TorchTNT callback that turns the hooks and steps of a unit into a run's events."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torchmetrics import Metric

from stepwatch.compat.extras import needs_extra
from stepwatch.compat.patches import before_method, wrap_method
from stepwatch.core.callback import Callback
from stepwatch.core.progress import Phase
from stepwatch.integrations.adapter import Adapter, packed, unpacked
from stepwatch.integrations.deepspeed_engine import engine_in
from stepwatch.integrations.host import Host, Plan, Position
from stepwatch.integrations.tnt.loggers import host_logger, is_logger
from stepwatch.integrations.tnt.loss import weigh_losses

with needs_extra("tnt", "torchtnt", "pkg_resources"):
    from torchtnt.framework import callback as tnt
    from torchtnt.framework._unit_utils import _step_requires_iterator
    from torchtnt.framework.auto_unit import AutoUnit
    from torchtnt.utils.distributed import get_world_size

Result = TypeVar("Result")

_ATTRIBUTE = "stepwatch"
# Ours for each of TNT's. Only its newer versions have a test.
_PHASES: dict[str, Phase] = {"train": "train", "eval": "eval", "test": "eval", "predict": "predict"}


class TNTAdapter(Adapter, tnt.Callback):
    """A TorchTNT callback that runs stepwatch callbacks in train, fit, evaluate, test and predict.

    It attaches itself to the unit as `unit.stepwatch`, so that TNT's checkpoints hold its state.
    To resume, load them through `restore`.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        sinks: TNT's loggers are welcome here. By default, those that are attributes of the unit.
        **options: `report_every`, `layouts`, `data_parallel_group`, `graphs` and `failure_file`.

    Examples:
        >>> import stepwatch as sw
        >>> callbacks = [TNTAdapter([sw.MicrobatchLoss(), sw.GradientStats()])]  # For train().
    """

    _chosen: Sequence[Any] = ()  # The loggers among the sinks.

    def __init__(
        self,
        callbacks: Sequence[Callback] | None = None,
        *,
        sinks: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(sinks, list | tuple):
            self._chosen = list(filter(is_logger, sinks))
            sinks = [sink for sink in sinks if not is_logger(sink)]
        super().__init__(callbacks, sinks=sinks, **options)
        self._iterators: dict[str, Iterator[Any]] = {}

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
        return packed(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(unpacked(state_dict))

    def on_train_start(self, state: Any, unit: Any) -> None:
        self._attach_to(unit)
        self._start(state, unit, training=True)

    def on_train_epoch_start(self, state: Any, unit: Any) -> None:
        self._host.end_pass("train")
        self._in_pass(state, unit, "train")

    def on_train_end(self, state: Any, unit: Any) -> None:
        steps, epochs = state.train_state.max_steps, state.train_state.max_epochs
        plan = Plan(steps, unit.train_progress.num_steps_completed, state.should_stop)
        idle = state.should_stop or 0 in (steps, epochs)
        self._host.finish(idle=idle, plan=plan if steps else None)

    def on_eval_start(self, state: Any, unit: Any) -> None:
        self._begin_pass(state, unit, "eval")

    def on_test_start(self, state: Any, unit: Any) -> None:
        self._begin_pass(state, unit, "test")

    def on_predict_start(self, state: Any, unit: Any) -> None:
        self._begin_pass(state, unit, "predict")

    def on_eval_end(self, state: Any, unit: Any) -> None:
        if (run := self._host.state) and not run.progress.training:
            self._host.finish()

    on_test_end = on_predict_end = on_eval_end

    def on_exception(self, state: Any, unit: Any, exc: BaseException) -> None:
        self._host.fail(exc)

    def _attach_to(self, unit: Any) -> str:
        for name, stateful in unit.tracked_misc_statefuls().items():
            if stateful is self:
                return name
        setattr(unit, _ATTRIBUTE, self)
        return _ATTRIBUTE

    def _start(self, state: Any, unit: Any, *, training: bool) -> None:
        optimizers = list(unit.tracked_optimizers().values()) if training else []
        statefuls = unit.tracked_misc_statefuls().values()
        scaler = next((each for each in statefuls if isinstance(each, GradScaler)), None)
        host = self._host
        own = {id(each): each for each in vars(unit).values() if is_logger(each)}
        for each in self._chosen:
            own.pop(id(each), None)
        if training and any(map(engine_in, unit.tracked_modules().values())):
            raise RuntimeError("stepwatch does not support DeepSpeed under TorchTNT.")
        cleanup = self._start_run(
            _model_of(unit, optimizers),
            optimizers,
            training=training,
            scaler=scaler,
            world_size=get_world_size(),
            loggers=list(map(host_logger, own.values())),
            chosen=list(map(host_logger, self._chosen)),
            position=_position(unit),
        ).cleanup
        cleanup.callback(self._iterators.clear)

        # TNT's step hooks see no batch, and its savers may come before us at an epoch's end.
        wrap, before = partial(wrap_method, cleanup, unit), partial(before_method, cleanup, unit)
        for phase in _PHASES:
            if getattr(state, f"{phase}_state", None) is not None:
                before(f"get_next_{phase}_batch", partial(host.notify, "fetch"))
                wrap(f"get_next_{phase}_batch", partial(_fail_on_interrupt, host))
                wrap(f"{phase}_step", partial(_fail_on_interrupt, host, self._step, unit, phase))
                wrap(f"on_{phase}_epoch_end", partial(self._end_pass, phase))
        if training and state.eval_state is not None:  # The unit's hook comes before ours.
            before("on_eval_start", partial(host.notify, "evaluation_setup"))
        if training:  # In which the unit may end its tracker's run.
            before("on_train_end", self._loggers.release)
        if isinstance(unit, AutoUnit):
            weigh_losses(cleanup, host, unit)
            before("_update_weights", host.gradients_ready)

    def _begin_pass(self, state: Any, unit: Any, phase: str) -> None:
        if not self._host.running:
            self._start(state, unit, training=False)
        # A pass that TNT will cut short before its first batch says nothing of the loader.
        if not state.should_stop and getattr(state, f"{phase}_state").max_steps_per_epoch != 0:
            self._in_pass(state, unit, phase)

    def _in_pass(self, state: Any, unit: Any, phase: str) -> None:
        """Begin the pass if need be: an epoch resumed in its middle gets no hook for that."""
        self._loggers.release()
        loader = getattr(state, f"{phase}_state").dataloader
        goes_on = getattr(unit, f"{phase}_progress").num_steps_completed_in_epoch > 0
        if self._host.begin_pass(_PHASES[phase], loader, goes_on=goes_on):
            self._iterators.pop(phase, None)

    def _step(self, unit: Any, phase: str, step: Callable[..., Any], state: Any, data: Any) -> Any:
        self._in_pass(state, unit, phase)
        host, batch = self._host, data
        if isinstance(data, Iterator) and _step_requires_iterator(step):
            if phase not in self._iterators:  # Look whether there is any batch at all.
                self._iterators[phase] = chain([next(data)], data)
            data, batch = self._iterators[phase], None
        optimizers = unit.tracked_optimizers().values() if phase == "train" else None
        host.begin_microbatch(batch, closes_epoch=_steps_early(unit), optimizers=optimizers)
        try:
            result = step(state, data)
        except StopIteration:
            host.cancel_microbatch()
            raise
        if phase == "predict":
            host.supply(outputs=result)
        elif not isinstance(unit, AutoUnit):
            host.supply(returned=result[0] if isinstance(result, tuple) and result else result)
        host.end_microbatch()
        return result

    def _end_pass(self, phase: str, on_epoch_end: Callable[[Any], None], state: Any) -> None:
        on_epoch_end(state)
        self._loggers.hold()  # More hooks follow, in which the user may log.
        self._host.end_pass(_PHASES[phase])


def _position(unit: Any) -> Position | None:
    if (progress := getattr(unit, "train_progress", None)) is None:
        return None
    window = getattr(unit, "gradient_accumulation_steps", 1)
    epochs, rest = progress.num_epochs_completed, progress.num_steps_completed_in_epoch
    per_epoch = (progress.num_steps_completed - rest) / max(epochs, 1)
    step = epochs * math.ceil(per_epoch / window) + rest // window
    warning = (
        "The unit has trained before, but stepwatch has no state from that, and goes on from about "
        f"step {step}. If the checkpoint has its state, load it with "
        "adapter.restore(Saver.restore, path, unit)."
    )
    return Position(step, epochs, lambda: progress.num_steps_completed, warning=warning)


def _fail_on_interrupt(host: Host, method: Callable[..., Any], *args: Any) -> Any:
    try:
        return method(*args)
    except (KeyboardInterrupt, SystemExit) as error:  # TNT calls on_exception for neither.
        host.fail(error)
        raise


def _steps_early(unit: Any) -> bool | None:
    """Whether an `AutoUnit` has seen the loader's end coming, and cuts its window short."""
    if not isinstance(unit, AutoUnit):
        return None
    count = unit.train_progress.num_steps_completed_in_epoch + 1
    return bool(unit._is_last_batch and count % unit.gradient_accumulation_steps)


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
