"""What all adapters share: their arguments, and the beginning and end of a run."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from stepwatch.callbacks.empty_dataloader_guard import EmptyDataloaderGuard
from stepwatch.callbacks.gradient_stats import GradientStats
from stepwatch.callbacks.microbatch_loss import MicrobatchLoss
from stepwatch.core.callback import Callback, Row
from stepwatch.core.schedule import at_least_one
from stepwatch.metrics.layouts import Layout
from stepwatch.run import checkpoint
from stepwatch.run.checkpoint import Checkpoint
from stepwatch.run.dispatch import claims_of
from stepwatch.run.reports.reporter import Sink
from stepwatch.run.run import Run
from stepwatch.run.setup import Settings, Setup
from stepwatch.sinks.console import ConsoleSink
from stepwatch.taps.graph_plan import GraphPlan


class Adapter:
    """Runs stepwatch callbacks under one host.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        report_every: How many steps' rows wait on the device before they reach the sinks.
        sinks: By default the host's own loggers, or else the console.
        layouts: Declarations, by glob, for tensors whose sharding cannot be inferred.
        data_parallel_group: The ranks that see different batches, and whose gradients are
            averaged, where no DDP or FSDP wrapper tells.
        graphs: Which parts of the model the host captures in CUDA graphs.
        failure_file: Where to write the error and the last rows, as JSON, if the run fails.
    """

    def __init__(
        self,
        callbacks: Sequence[Callback] | None = None,
        *,
        report_every: int = 10,
        sinks: Sequence[Sink] | None = None,
        layouts: Mapping[str, Layout] | None = None,
        data_parallel_group: ProcessGroup | None = None,
        graphs: GraphPlan | None = None,
        failure_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if callbacks is None:
            callbacks = [MicrobatchLoss(), GradientStats(), EmptyDataloaderGuard()]
        if graphs is not None and not isinstance(graphs, GraphPlan):
            raise TypeError(
                f"graphs must be a GraphPlan, as from graph_plan(config), not {graphs!r}."
            )
        self._settings = Settings(
            _checked_callbacks(callbacks),
            at_least_one("report_every", report_every),
            _checked_layouts(layouts or {}),
            data_parallel_group,
            graphs,
            None if failure_file is None else _checked_failure_file(failure_file),
        )
        self._sinks = None if sinks is None else _checked_sinks(sinks)
        self._run: Run | None = None
        self._loaded: Checkpoint | None = None  # For the next run.
        self._last_state: Checkpoint | None = None  # Of the last run.

    def state_dict(self) -> dict[str, Any]:
        """Report, and return the state of all ranks. During a run, every rank must call it."""
        if run := self._live_run:
            return run.state_dict()
        self._let_go()
        return checkpoint.check_loadable(
            self._loaded or self._last_state or checkpoint.at_position(0, 0)
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next run go on from this state."""
        self._loaded = checkpoint.check_format(state_dict)

    @property
    def _live_run(self) -> Run | None:
        return None if self._run is None or self._run.closed else self._run

    def _running(self) -> Run:
        if not (run := self._live_run):
            raise RuntimeError(
                f"The run of this {type(self).__name__} has not begun, or is over. In a plain "
                "loop, it is the `with` block."
            )
        return run

    def _begin(
        self, setup: Setup, loggers: Sequence[Sink] = (), mirrors: Sequence[Sink] = ()
    ) -> Run:
        """Start a run. The host's `loggers` are the default sinks, and `mirrors` get every row."""
        self._fail(RuntimeError("The run was interrupted, and another one has begun."))
        sinks = (loggers or [ConsoleSink()]) if self._sinks is None else self._sinks
        setup.sinks = [*sinks, *mirrors]
        saved, self._loaded, self._last_state = self._loaded, None, None
        self._run = Run(self._settings, setup)
        self._run.start(saved)
        return self._run

    def _finish(self) -> None:
        try:
            if run := self._live_run:
                run.finish()
        finally:
            self._let_go()

    def _fail(self, error: BaseException) -> None:
        try:
            if run := self._live_run:
                run.fail(error)
        finally:
            self._let_go()

    def _let_go(self) -> None:
        if self._run is not None:
            self._last_state, self._run = self._run.last_state, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}


class HostSink:
    """Hands each row to a function of the host, as its values and its step."""

    def __init__(self, log: Callable[[Row, int], object], *, every_rank: bool = False) -> None:
        self._log = log
        self.every_rank = every_rank

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            step = int(row.pop("step"))
            self._log(row, step)

    def close(self) -> None:
        """The host closes its own loggers."""


def supply_returned_loss(run: Run, result: Any) -> None:
    """Pass on the loss in what a step function returned: a scalar, alone or under "loss"."""
    named = isinstance(result, Mapping)
    loss = result.get("loss") if named else result
    if not (isinstance(loss, Tensor) and loss.is_floating_point()):
        return
    # With no name and no weighted_loss, one element may be the prediction for a batch of one.
    expected = named or bool(run.microbatch and run.microbatch.calls)
    if not loss.ndim or (expected and loss.numel() == 1):
        run.intake.supply(loss=loss, guess=not named)


def _as_list(name: str, items: Any) -> list[Any]:
    if isinstance(items, Callback | Sink | str) or not hasattr(items, "__iter__"):
        raise TypeError(f"{name} must be a list. Write {name}=[{type(items).__name__}(...)].")
    return list(items)


def _checked_callbacks(callbacks: Sequence[Callback]) -> list[Callback]:
    callbacks = _as_list("callbacks", callbacks)
    for callback in callbacks:
        if isinstance(callback, type) and issubclass(callback, Callback):
            raise TypeError(f"callbacks has the class {callback.__name__}. Add () after it.")
        if not isinstance(callback, Callback):
            raise TypeError(
                f"callbacks has a {type(callback).__module__}.{type(callback).__name__}, which is "
                "no stepwatch.Callback. A host's own callbacks go to the host, beside the adapter."
            )
        if sum(other is callback for other in callbacks) > 1:
            raise ValueError(f"callbacks has one {type(callback).__name__} twice. Remove one.")
    claims_of(callbacks)
    return callbacks


def _checked_sinks(sinks: Sequence[Sink]) -> list[Sink]:
    sinks = _as_list("sinks", sinks)
    for sink in sinks:
        if isinstance(sink, type) or not isinstance(sink, Sink):
            raise TypeError(
                f"sinks takes objects with write(rows) and close(), such as JsonlSink(path), "
                f"not {sink!r}."
            )
    return sinks


def _checked_failure_file(given: str | os.PathLike[str]) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"failure_file must be a path, such as 'failure.json', not {given!r}.")
    path = Path(given).expanduser().absolute()
    if path.is_dir():
        raise IsADirectoryError(f"failure_file needs the path of a file, and {path} is a folder.")
    return path


def _checked_layouts(layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    for glob, layout in layouts.items():
        if not isinstance(glob, str) or not isinstance(layout, Layout):
            raise TypeError(
                "layouts maps globs to Sharded(...), FlatShard(...), Owned(), Tied(...) or "
                f"Replicated(), not {glob!r} to {layout!r}."
            )
    return dict(layouts)
