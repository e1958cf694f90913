"""Rows in TorchTNT's loggers."""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

from torch import nn

from stepwatch.core.state import Row
from stepwatch.integrations.loggers import HostLogger, kinds_of


def is_logger(candidate: Any) -> bool:
    return hasattr(type(candidate), "log_dict") and not isinstance(candidate, nn.Module)


def host_logger(logger: Any) -> HostLogger:
    kinds = kinds_of(logger, "torchtnt")
    for name, kind in _KINDS.items():
        if name in kinds:
            return kind(logger)
    return _Logger(logger)


class _Logger(HostLogger):
    def log(self, values: Row, step: int) -> None:
        self.logger.log_dict(values, step)

    def flush(self) -> None:
        if hasattr(self.logger, "flush"):
            self.logger.flush()

    def attach(self, cleanup: ExitStack) -> None:
        self.listen(cleanup, self.logger, "log", "log_dict", "flush")
        self.finish_before(cleanup, "close")


class _TensorBoard(_Logger):
    hides_later_steps = True

    def attach(self, cleanup: ExitStack) -> None:
        super().attach(cleanup)
        self.listen(cleanup, self.logger.writer, "add_scalar")


class _Buffered(_Logger):
    """It keeps all values by their step, and a flush writes all of them again."""

    takes_back, may_use_thread = True, False

    def log(self, values: Row, step: int) -> None:
        for key in values:
            self.history.steps[key].append(step)
        super().log(values, step)

    def take_back(self, key: str) -> None:
        for step in self.history.steps.pop(key, ()):
            self.logger._log_buffer.get(step, {}).pop(key, None)


class _InMemory(_Buffered):
    def flush(self) -> None:
        """Its own would print everything."""


class _Csv(_Buffered):
    def attach(self, cleanup: ExitStack) -> None:
        super().attach(cleanup)
        # For good: our rows stay in the logger, and it flushes them again when it closes.
        if not isinstance(self.logger._log_buffer, _SameColumns):
            self.logger._log_buffer = _SameColumns(self.logger._log_buffer)

    def flush(self) -> None:
        super().flush()
        if self.logger._thread is not None:
            self.logger._thread.join()


class _SameColumns(OrderedDict[int, Row]):
    """`CSVLogger` takes its header from the first row, and fails on a later one with other keys."""

    def values(self) -> list[dict[str, Any]]:  # type: ignore[override]
        rows: list[dict[str, Any]] = [dict(row) for row in super().values()]
        header = {key: "" for row in rows for key in row}
        return [header | row for row in rows[:1]] + rows[1:]


_KINDS = {
    "TensorBoardLogger": _TensorBoard,
    "CSVLogger": _Csv,
    "JSONLogger": _Buffered,
    "InMemoryLogger": _InMemory,
}
