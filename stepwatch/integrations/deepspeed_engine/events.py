"""Tells a run of an engine's backward passes and steps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.compat.modules import is_deepspeed_engine
from stepwatch.compat.patches import wrap_method
from stepwatch.core.state import State
from stepwatch.distributed.names import unwrapped
from stepwatch.integrations.deepspeed_engine.gradients import EngineGradients, gradients_of
from stepwatch.integrations.deepspeed_engine.support import refusal, refuse_unsupported
from stepwatch.integrations.host import Host, Partition, StandInOptimizer

_OWN_BACKWARD = "accumulation and a direct loss.backward(). Call engine.backward(loss)"
_AFTER_ERROR = (
    "a step that goes on after engine.backward() has raised, since ZeRO keeps a part of that "
    "pass's gradients where zero_grad() does not reach. Resume from a checkpoint"
)


def engine_in(model: nn.Module) -> Any:
    """Return the engine that the model is or holds, if any."""
    return next(filter(is_deepspeed_engine, model.modules()), None)


def optimizer_of(engine: Any) -> StandInOptimizer:
    """Return the one optimizer that callbacks see of an engine."""
    if "_stepwatch_optimizer" not in vars(engine):
        groups = gradients_of(engine).groups()
        vars(engine)["_stepwatch_optimizer"] = StandInOptimizer(engine.basic_optimizer, groups)
    return vars(engine)["_stepwatch_optimizer"]


def start_run(
    host: Host, model: nn.Module, optimizers: Sequence[Optimizer] = (), **options: Any
) -> State:
    """As `Host.start`, for a model that may be an engine."""
    if (engine := engine_in(model)) is not None:
        refuse_unsupported(engine, training=bool(optimizers))
        options["world_size"] = engine.world_size  # Without GPUs, Accelerate counts one.
    if engine is None or not optimizers:
        return host.start(model, optimizers, **options)
    if len(optimizers) > 1:
        raise refusal("several engines or optimizers in one run")
    source, optimizer = gradients_of(engine), optimizer_of(engine)
    partition = Partition(unwrapped(model), parameters=source.portions())
    options |= {"scaler": None, "gradients": source, "partition": partition}
    state = host.start(model, [optimizer], **options)
    _Events(host, state, engine, source, optimizer)
    return state


class _Events:
    def __init__(
        self,
        host: Host,
        state: State,
        engine: Any,
        source: EngineGradients,
        optimizer: StandInOptimizer,
    ) -> None:
        self._host, self._state, self._engine = host, state, engine
        self._source, self._optimizer = source, optimizer
        self._has_raised = False
        wrap = partial(wrap_method, state.cleanup)
        wrap(engine, "backward", self._backward)
        wrap(engine, "_backward_epilogue", self._reduce)
        wrap(engine, "_take_model_step", self._clip_and_step)
        wrap(engine.optimizer, "step", self._step)

    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kw: Any) -> Any:
        if self._state.graph.armed:
            raise refusal("CUDA graphs")
        self._require_intact()
        divides = args[1] if len(args) > 1 else kw.get("scale_wrt_gas", True)
        window = self._engine.gradient_accumulation_steps()
        # Where the engine does not divide, the caller may have.
        with self._host.dividing(loss if divides else None, window if divides else 1):
            self._has_raised = self._engine.zero_optimization()
            result = backward(loss, *args, **kw)
            self._has_raised = False
        return result

    def _reduce(self, reduce: Callable[[], None]) -> None:
        engine = self._engine
        # It divides such a pass at the model's outputs, which a term of the loss may go around.
        if not engine._running_engine_backward and engine.gradient_accumulation_steps() > 1:
            raise refusal(_OWN_BACKWARD)
        reduce()
        self._source.final = engine.is_gradient_accumulation_boundary()
        if self._host.running:
            self._host.gradients_moved()

    def _clip_and_step(self, step: Callable[..., None], *args: Any, **kw: Any) -> None:
        self._require_intact()
        self._source.finish()
        # Only at stage 0 can the script have clipped `.grad`.
        self._host.gradients_ready(announced=self._engine.zero_optimization())
        skips = self._state.progress.skipping
        step(*args, **kw)
        self._source.final = False
        if skips:
            self._engine._step_applied = False

    def _step(self, step: Callable[..., Any], *args: Any, **kw: Any) -> None:
        self._source.finish()
        self._optimizer.step(apply=partial(self._apply, partial(step, *args, **kw)))

    def _apply(self, step: Callable[[], Any]) -> bool:
        self._source.rescale()
        wrapper, real = self._engine.optimizer, self._engine.basic_optimizer
        if not self._state.progress.skipping:
            step()
        elif wrapper is not real:
            # Only the wrapper's step clears its buffers, so it runs, with no update inside.
            with ExitStack() as cleanup:
                wrap_method(cleanup, real, "step", lambda *_, **__: None)
                if vars(wrapper).get(linked := "_hp_optimizer_states_linked") is False:
                    cleanup.callback(setattr, wrapper, linked, False)  # There are none yet.
                step()
        return getattr(wrapper, "overflow", False)

    def _require_intact(self) -> None:
        if self._has_raised:
            raise refusal(_AFTER_ERROR)
