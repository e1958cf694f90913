"""Rows in the Trainer's loggers and `callback_metrics`, beside what `self.log` puts there."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from stepwatch.core.state import Row
from stepwatch.integrations.loggers import HostLogger, kinds_of


def of(trainer: Any) -> list[HostLogger]:
    """A tracker's module is imported only if it is in use."""
    return [_kind_for(each)(each, trainer) for each in trainer.loggers]


def show_to_callbacks(trainer: Any, values: Row, step: int) -> None:
    theirs = {key for _, plain, forked in _self_logged(trainer) for key in (plain, forked)}
    values = {key: value for key, value in values.items() if key not in theirs}
    tensors = torch.tensor(list(values.values()), dtype=torch.float64, device="cpu")
    trainer.callback_metrics.update(zip(values, map(torch.clone, tensors), strict=True))


def _self_logged(trainer: Any) -> Iterator[tuple[bool, str, str]]:
    """Yield whether each `self.log` is for the loggers, its key, and the key that they get."""
    fit = trainer.fit_loop.epoch_loop
    for loop in (fit, fit.val_loop, trainer.validate_loop, trainer.test_loop):
        for result in list(loop._results.values()):
            for on_step in (True, False):
                yield result.meta.logger, *loop._results._forked_name(result, on_step)


class _Logger(HostLogger):
    def __init__(self, logger: Any, trainer: Any) -> None:
        super().__init__(logger)
        self._trainer = trainer
        prefix = getattr(logger, "_prefix", "")
        self.prefix = f"{prefix}{getattr(logger, 'LOGGER_JOIN_CHAR', '-')}" if prefix else ""

    def log(self, values: Row, step: int) -> None:
        self.logger.log_metrics(values, step)

    def flush(self) -> None:
        self.logger.save()

    def attach(self, cleanup: ExitStack) -> None:
        self.listen(cleanup, self.logger, "log_metrics", "save")
        self.finish_before(cleanup, "finalize")

    def announced(self) -> Iterable[str]:
        return [key for logged, _, key in _self_logged(self._trainer) if logged]


class _TensorBoard(_Logger):
    hides_later_steps = True

    def attach(self, cleanup: ExitStack) -> None:
        super().attach(cleanup)
        if not self.prefix:
            self.listen(cleanup, self.logger.experiment, "add_scalar")


class _Wandb(_Logger):
    def __init__(self, logger: Any, trainer: Any) -> None:
        super().__init__(logger, trainer)
        self._syncs = bool(logger._wandb_init.get("sync_tensorboard"))

    def log(self, values: Row, step: int) -> None:
        if not self._syncs:
            return super().log(values, step)
        # The logger would leave out the step, and has made TensorBoard's the axis of every key.
        named = {self.prefix + key: value for key, value in values.items()}
        return self.logger.experiment.log(named | {"global_step": step})

    def attach(self, cleanup: ExitStack) -> None:
        from stepwatch.integrations.wandb import keep_users_values, ways_to_log

        super().attach(cleanup)
        run = self.logger.experiment
        keep_users_values(run, "global_step" if self._syncs else "trainer/global_step")
        for owner in () if self.prefix else ways_to_log(run):
            self.listen(cleanup, owner, "log")


def _kind_for(logger: Any) -> type[_Logger]:
    kinds = kinds_of(logger, "lightning", "pytorch_lightning")
    if "MLFlowLogger" not in kinds:
        is_wandb = "WandbLogger" in kinds
        return _TensorBoard if "TensorBoardLogger" in kinds else _Wandb if is_wandb else _Logger
    from stepwatch.integrations.mlflow import MLflowHostLogger

    class MLflow(_Logger, MLflowHostLogger):
        def tracking_uri(self) -> str:
            return str(self.logger._tracking_uri)

        def run_id(self) -> str | None:
            is_stock = type(self.logger).log_metrics is kinds["MLFlowLogger"].log_metrics
            return self.logger.run_id if is_stock else None

    return MLflow
