"""Runs callbacks around an engine's loop, and keeps their state in its checkpoints."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from inspect import signature
from typing import Any

from stepwatch.compat.modules import is_deepspeed_engine
from stepwatch.compat.patches import wrap_method
from stepwatch.core.callback import Callback
from stepwatch.integrations.deepspeed_engine import start_run
from stepwatch.integrations.host import Position
from stepwatch.integrations.loop import LoopAdapter

_KEY = "stepwatch"  # In a checkpoint's client state.
_NO_STATE = (
    "The engine has taken steps that this DeepSpeedAdapter has no state of, so the callbacks begin "
    "anew at the engine's step. To resume them, make the adapter before engine.load_checkpoint()."
)


class DeepSpeedAdapter(LoopAdapter):
    """Runs callbacks around a loop that calls `engine.backward` and `engine.step`.

    It is used as `LoopAdapter`. From the moment that it is made, `engine.save_checkpoint` and
    `engine.load_checkpoint` carry its state.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        engine: As `deepspeed.initialize` returned it.
        **options: `report_every`, `sinks`, `layouts` and `failure_file`.

    Examples:
        >>> with DeepSpeedAdapter(engine=engine) as loop:  # doctest: +SKIP
        ...     for batch in loop.epoch(loader):
        ...         engine.backward(sw.weighted_loss(engine(batch).sum(), len(batch)))
        ...         engine.step()
    """

    def __init__(
        self,
        callbacks: Sequence[Callback] | None = None,
        *,
        engine: Any,
        **options: Any,
    ) -> None:
        if not is_deepspeed_engine(engine):
            raise TypeError(
                "engine must be the DeepSpeedEngine, which is the first of what "
                f"deepspeed.initialize returns, not a {type(engine).__name__}."
            )
        super().__init__(callbacks, model=engine, optimizer=engine.basic_optimizer, **options)
        self._engine = engine
        vars(engine).pop("_stepwatch_checkpoints", ExitStack()).close()  # An earlier adapter's.
        wrappers = vars(engine)["_stepwatch_checkpoints"] = ExitStack()
        wrap_method(wrappers, engine, "save_checkpoint", self._save)
        wrap_method(wrappers, engine, "load_checkpoint", self._load)

    def _start(self) -> None:
        engine = self._engine
        position = Position(engine.global_steps, 0, lambda: engine.global_steps, warning=_NO_STATE)
        start_run(self._host, engine, self._optimizers, position=position)

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = signature(save).bind(*args, **kwargs)
        users = call.arguments.get("client_state", {})
        call.arguments["client_state"] = {_KEY: self.state_dict(), **users}
        return save(*call.args, **call.kwargs)

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path, client_state = load(*args, **kwargs)
        only_weights = signature(load).bind(*args, **kwargs).arguments.get("load_module_only")
        progress = self._host.state and self._host.state.progress
        # A run that goes back to earlier weights goes on counting.
        has_begun = progress and (progress.passes or progress.steps or progress.epochs)
        if _KEY in (client_state or {}) and not (only_weights or has_begun):
            self.load_state_dict(client_state[_KEY])
        return path, client_state
