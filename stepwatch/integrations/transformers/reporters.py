"""Rows in the Trainer's log history, its reporters, and the `on_log` of its other callbacks."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from stepwatch.callbacks.microbatch_loss import MicrobatchLoss
from stepwatch.compat.patches import wrap_method
from stepwatch.core.callback import Callback
from stepwatch.core.state import Row
from stepwatch.integrations.loggers import HostLogger, kinds_of

_REPORTERS = "transformers.integrations"
_IGNORE_THE_STEP = {"AzureMLCallback", "DVCLiveCallback"}
# By name, since a sink's module imports its tracker.
_SAME_TRACKER = [
    ("wandb", "WandbCallback", "WandbSink", "run"),
    ("tensorboard", "TensorBoardCallback", "TensorBoardSink", "folder"),
]
_MIXED_SERIES = (
    "The Trainer reports to {tracker}, and so does {sink}. The Trainer's reporter renames its own "
    "loss and eval_loss to train/loss and eval/loss, so in one {place} they mix with stepwatch's "
    "values in one series. Take {tracker!r} out of report_to, or leave out {sink}."
)


def warn_of_mixed_series(reporters: Iterable[Any], sinks: Iterable[Any]) -> None:
    names = {kind.__name__ for item in (*reporters, *sinks) for kind in type(item).__mro__}
    for tracker, reporter, sink, place in _SAME_TRACKER:
        if {reporter, sink} <= names:
            message = _MIXED_SERIES.format(tracker=tracker, sink=sink, place=place)
            warnings.warn(message, stacklevel=3)


class TrainerLog:
    """Does as `Trainer.log` does, but at a row's own step, and with no line printed a step."""

    def __init__(self, trainer: Any, callbacks: Sequence[Callback], cleanup: ExitStack) -> None:
        self.trainer = trainer
        self._positions: dict[int, Row] = {}  # What `Trainer.log` would have added, by step.
        # What follows a loss's key is a loader's name, and what follows any other is a layer's.
        measuring = (each for each in callbacks if not isinstance(each, MicrobatchLoss))
        self._by_layer = tuple(f"{key}/" for each in measuring for key in each.declare().keys)
        for method in ("_save_checkpoint", "_tune_save_checkpoint", "save_state"):
            wrap_method(cleanup, trainer, method, self._save_without_layers)

    def loggers(self) -> list[HostLogger]:
        reporters = [c for c in self.trainer.callback_handler.callbacks if kinds_of(c, _REPORTERS)]
        return [_History(self, reporters), *(_kind_for(each)(self, each) for each in reporters)]

    def note_step(self) -> None:
        """Keep the epoch of the step that has just ended, for its rows."""
        self._positions[self.trainer.state.global_step] = self._position()

    def position(self, step: int) -> Row:
        return self._positions.get(step) or self._position()

    def call(self, callback: Any, logs: Row, step: int) -> None:
        state, handler = copy.copy(self.trainer.state), copy.copy(self.trainer.callback_handler)
        vars(state).update(self.position(step), global_step=step)
        handler.callbacks = [callback]
        # The handler's on_log would also cancel a log of the Trainer's own that is due.
        handler.call_event("on_log", self.trainer.args, state, self.trainer.control, logs=logs)

    def _position(self) -> Row:
        state = self.trainer.state
        position = {} if state.epoch is None else {"epoch": state.epoch}
        if self.trainer.args.include_num_input_tokens_seen != "no":
            position["num_input_tokens_seen"] = state.num_input_tokens_seen
        return position

    def _save_without_layers(self, save: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """Each `trainer_state.json` holds the whole history, which these keys would swell."""
        state = self.trainer.state

        def save_to_json(_: Any, *args: Any, **kw: Any) -> None:
            saved, by_layer = copy.copy(state), self._by_layer
            saved.log_history = [
                {key: value for key, value in row.items() if not str(key).startswith(by_layer)}
                for row in state.log_history
            ]
            type(state).save_to_json(saved, *args, **kw)

        with ExitStack() as cleanup:
            wrap_method(cleanup, state, "save_to_json", save_to_json)
            return save(*args, **kw)


class _History(HostLogger):
    """`log_history`, and the callbacks that are no reporters. They may do anything in `on_log`."""

    every_rank, takes_back, may_use_thread = True, True, False

    def __init__(self, log: TrainerLog, reporters: Sequence[Any]) -> None:
        super().__init__(log.trainer)
        self._log, self._reporters = log, reporters
        self._entries: list[Row] = []

    def attach(self, cleanup: ExitStack) -> None:
        self.listen(cleanup, self.logger.callback_handler, "on_log")

    def log(self, values: Row, step: int) -> None:
        logs = self._log.position(step) | values
        self._entries.append(logs | {"step": step})
        self.logger.state.log_history.append(self._entries[-1])
        for callback in list(self.logger.callback_handler.callbacks):
            prints = isinstance(callback, PrinterCallback | ProgressCallback)
            if not prints and callback not in self._reporters:
                with self.shielded(f"refused stepwatch's row of step {step}", callback):
                    self._log.call(callback, logs, step)

    def take_back(self, key: str) -> None:
        for entry in self._entries:
            entry.pop(key, None)


class _Reporter(HostLogger):
    def __init__(self, log: TrainerLog, reporter: Any) -> None:
        super().__init__(reporter)
        self._log, self._kinds = log, kinds_of(reporter, _REPORTERS)
        self._is_stock = type(reporter).on_log.__module__.startswith("transformers.")
        self.every_rank, self.may_use_thread = not self._is_stock, self._is_stock
        self.hides_later_steps = "TensorBoardCallback" in self._kinds

    def attach(self, cleanup: ExitStack) -> None:
        self.listen(cleanup, self._log.trainer.callback_handler, "on_log")

    def log(self, values: Row, step: int) -> None:
        if not _IGNORE_THE_STEP.isdisjoint(self._kinds):
            return self.warn(
                f"{self.name} counts its own steps, and stepwatch's rows would shift yours, so it "
                "gets none. They are in trainer.state.log_history."
            )
        if "WandbCallback" in self._kinds:
            from stepwatch.integrations.wandb import keep_users_values, wandb

            if wandb.run is not None:
                keep_users_values(wandb.run, "train/global_step")
        # A reporter makes a series of the epoch too, which is the Trainer's to write.
        logs = values if self._is_stock else self._log.position(step) | values
        return self._log.call(self.logger, logs, step)


def _kind_for(reporter: Any) -> type[_Reporter]:
    if "MLflowCallback" not in kinds_of(reporter, _REPORTERS):
        return _Reporter
    from stepwatch.integrations.mlflow import MLflowHostLogger, mlflow

    class MLflow(_Reporter, MLflowHostLogger):
        _run_at_setup: Any = None

        def attach(self, cleanup: ExitStack) -> None:
            super().attach(cleanup)
            self.listen(cleanup, mlflow, "log_metric", "log_metrics")
            wrap_method(cleanup, self.logger, "on_train_begin", self._on_train_begin)

        def _on_train_begin(self, begin: Callable[..., None], *args: Any, **kw: Any) -> None:
            begin(*args, **kw)
            self._run_at_setup = mlflow.active_run()  # Which another thread could not find.

        def tracking_uri(self) -> str:
            return str(mlflow.get_tracking_uri())

        def run_id(self) -> str | None:
            run = mlflow.active_run() or self._run_at_setup
            return run.info.run_id if run and self._is_stock and self.logger._initialized else None

        def flush(self) -> None:
            if self.logger._initialized and self._log.trainer.is_world_process_zero():
                mlflow.flush_async_logging()

    return MLflow
