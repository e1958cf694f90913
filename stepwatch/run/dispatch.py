"""Calls the callbacks' hooks, and takes what they log."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from stepwatch.core.builtin import BuiltIn
from stepwatch.core.callback import Callback
from stepwatch.core.errors import GuardError
from stepwatch.run.reports.logbook import Logbook
from stepwatch.run.reports.metric_values import compute_and_reset

if TYPE_CHECKING:
    from stepwatch.run.run import Run

_CAPTURED_HOOKS = ("on_microbatch_end", "on_gradients_ready")


def claims_of(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Return the owner of each key that is known before the run, or raise if one has two."""
    owners: dict[str, Callback] = {}
    for callback in callbacks:
        for key in callback._claims() if isinstance(callback, BuiltIn) else ():
            _claim(owners, key, callback)
    return owners


def _claim(owners: dict[str, Callback], key: str, callback: Callback) -> None:
    owner = owners.setdefault(key, callback)
    if owner is not callback:
        raise ValueError(
            f"{type(owner).__name__} and {type(callback).__name__} both log the key {key!r}. "
            "Remove one, or rename its key; TensorStats takes name= for that."
        )


def _overrides(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", None) is not getattr(BuiltIn, hook)


def _numbered(names: Sequence[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"


class Dispatcher:
    """Runs one hook of every callback that overrides it.

    Attributes:
        named: The callbacks, under the names by which a checkpoint knows them.
        built_ins: The built-in ones among them, in an order that does not depend on the user's.
    """

    def __init__(self, run: "Run", callbacks: Sequence[Callback]) -> None:
        names = [c._identity() if isinstance(c, BuiltIn) else type(c).__name__ for c in callbacks]
        self.named = dict(zip(_numbered(names), callbacks, strict=True))
        self.built_ins = {n: c for n, c in sorted(self.named.items()) if isinstance(c, BuiltIn)}
        self._run = run
        self._owners = claims_of(callbacks)
        self._listeners: dict[str, list[Callback]] = {}
        self._caller: Callback | None = None
        self._logbook: Logbook | None = None
        self._due: Tensor | None = None
        self._raised_by_all: GuardError | None = None

    def listeners(self, hook: str) -> list[Callback]:
        if hook not in self._listeners:
            candidates = self.built_ins if hook.startswith("_") else self.named
            self._listeners[hook] = [c for c in candidates.values() if _overrides(c, hook)]
        return self._listeners[hook]

    def private(self, hook: str, *args: Any) -> None:
        for callback in self.listeners(hook):
            try:
                getattr(callback, hook)(*args)
            except GuardError as error:
                self._stamp(error)
                raise

    def public(
        self,
        hook: str,
        logbook: Logbook | None,
        arguments: Callable[[], tuple[Any, ...]] = tuple,
        *,
        scheduled: bool = False,
    ) -> None:
        """Call `hook`. A guard that trips lets the other callbacks have their turn first."""
        run = self._run
        tripped: list[GuardError] = []
        for callback in self.listeners(hook):
            due = None
            call_in_graph = run.capture.call_hook if hook in _CAPTURED_HOOKS else None
            if call_in_graph:
                if not run.capture.wants(callback._schedule):
                    continue
                due = run.capture.flag(callback._schedule)
            elif scheduled and not callback._schedule.due(run.state.step):
                continue
            self._caller, self._logbook, self._due = callback, logbook, due
            try:
                with outside_inference_mode():
                    if call_in_graph:
                        call_in_graph(callback, hook)
                    else:
                        getattr(callback, hook)(run.state, *arguments())
            except GuardError as error:
                if error is self._raised_by_all:
                    raise
                tripped.append(self._stamp(error))
            finally:
                self._caller = self._logbook = self._due = None
        if tripped:
            first = min(tripped, key=lambda error: (error.step, type(error).__name__, str(error)))
            run.ranks.trip(first, f"{hook} of step {run.state.step} ({run.phase})")

    def log(self, key: str, value: Any, weight: Any) -> None:
        if self._logbook is None or self._caller is None:
            raise RuntimeError(
                f"state.log({key!r}) has no row to go to. Call it from a hook other than on_report "
                "and on_exception."
            )
        if not isinstance(key, str) or key in ("", "step"):
            raise ValueError(f"state.log needs a text key other than 'step', not {key!r}.")
        run = self._run
        entries = [(key, value, weight)]
        if isinstance(value, Metric | MetricCollection):
            try:
                entries = compute_and_reset(key, value, run.ranks, run.capture)
            except GuardError as error:  # From the meeting of ranks that this takes.
                self._raised_by_all = error
                raise
        loader = run.state.loader
        suffix = "" if loader is None or f"/{loader}/" in f"/{key}/" else f"/{loader}"
        for name, value, weight in entries:
            _claim(self._owners, name + suffix, self._caller)
            self._logbook.add(name + suffix, value, weight, self._due)

    def _stamp(self, error: GuardError) -> GuardError:
        if getattr(error, "step", None) is None:
            error.step = self._run.state.step
        vars(error).setdefault("rank", None)
        vars(error).setdefault("details", {})
        return error


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Keep state that is made during evaluation writable during training."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
