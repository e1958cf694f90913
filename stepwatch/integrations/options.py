"""Checks the arguments that every adapter takes."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from stepwatch.callbacks.empty_dataloader_guard import EmptyDataloaderGuard
from stepwatch.callbacks.gradient_stats import GradientStats
from stepwatch.callbacks.microbatch_loss import MicrobatchLoss
from stepwatch.compat.modules import is_under_deepspeed
from stepwatch.core.callback import Callback
from stepwatch.core.schedule import at_least_one
from stepwatch.metrics.layouts import Layout
from stepwatch.run.binding import Callbacks
from stepwatch.run.reports.reporter import Sink
from stepwatch.run.setup import Settings
from stepwatch.taps.graph_plan import GraphPlan


def checked(
    callbacks: Any, report_every: int, layouts: Any, group: Any, graphs: Any, failure_file: Any
) -> Settings:
    if callbacks is None:
        callbacks = [MicrobatchLoss(), GradientStats(), EmptyDataloaderGuard()]
    if graphs is not None and not isinstance(graphs, GraphPlan):
        raise TypeError(f"graphs must be a GraphPlan, as from graph_plan(config), not {graphs!r}.")
    callbacks, every = _checked_callbacks(callbacks), at_least_one("report_every", report_every)
    path = None if failure_file is None else _checked_failure_file(failure_file)
    return Settings(callbacks, every, _checked_layouts(layouts or {}), group, graphs, path)


def refuse_hidden_engine(model: nn.Module) -> None:
    if any(map(is_under_deepspeed, model.modules())):
        raise RuntimeError(
            "The model is trained by a DeepSpeed engine, whose gradients are not those in .grad. "
            "Give stepwatch the engine in the model's place, as in DeepSpeedAdapter(engine=engine)."
        )
    is_megatrons = any(type(each).__module__.startswith("megatron.") for each in model.modules())
    if is_megatrons and any(hasattr(each, "main_grad") for each in model.parameters()):
        raise RuntimeError(
            "The model is trained by Megatron Core, whose gradients are not those in .grad. "
            "Use stepwatch.integrations.megatron.MegatronAdapter."
        )


def spans_ranks(world_size: int | None) -> bool:
    """Return whether the run uses the process group, if there is one. Refuse ranks outside it."""
    if world_size is None:  # A plain loop has no count of its own, unless it runs on XLA.
        xla = sys.modules.get("torch_xla.runtime")
        if xla is None or (world_size := xla.world_size()) == 1:
            return True
    reached = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
    if world_size not in (1, reached):
        found = f"a process group of {reached}" if reached else "no process group"
        raise RuntimeError(
            f"The trainer runs on {world_size} ranks, but torch.distributed has {found}, so "
            "stepwatch cannot reach them all, and each would weigh its gradients differently. Call "
            "init_process_group() on all of them first. XLA and Horovod are not supported."
        )
    return world_size > 1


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
    Callbacks(callbacks)  # For its errors.
    return callbacks


def checked_sinks(sinks: Sequence[Sink]) -> list[Sink]:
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
