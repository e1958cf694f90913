"""`sw.watch`, and the watcher's start and end."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepwatch.callbacks.health_guard import HealthError, HealthGuard
from stepwatch.callbacks.recommended import recommended
from stepwatch.compat.autograd import BACKWARD_ENTRY, begins_accumulation
from stepwatch.compat.modules import takes_step_hooks, unwrap_optimizer
from stepwatch.compat.ops import compiled_only_inline, never_a_frame
from stepwatch.compat.patches import wrap_method
from stepwatch.core.callback import Callback
from stepwatch.core.errors import Finding
from stepwatch.integrations.adapter import Adapter
from stepwatch.integrations.deepspeed_engine import start_run
from stepwatch.integrations.watching.events import Events
from stepwatch.integrations.watching.exits import end_in_time
from stepwatch.integrations.watching.host import WatchingHost
from stepwatch.integrations.watching.loaders import Loaders
from stepwatch.integrations.watching.models import Forwards, Models, Several, as_one
from stepwatch.run.shield import Shield

_open: list["Watcher"] = []


def watch(
    model: Models,
    optimizer: Optimizer | Sequence[Optimizer],
    callbacks: Sequence[Callback] | None = None,
    **options: Any,
) -> "Watcher":
    """Watch the training loop that follows, as it is written.

    The watcher ends at `close()`, at the end of a `with` block, or when the process exits. A fault
    in stepwatch ends it with a warning, and the training goes on.

    Args:
        model: A module, or a list or dict of modules, with their DDP or FSDP wrappers.
        optimizer: One or several.
        callbacks: By default `recommended()`, and then a guard's error is only a finding.
        **options: As for `LoopAdapter`.

    Examples:
        >>> import stepwatch as sw
        >>> model, sink = nn.Linear(2, 1), sw.MemorySink()
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> watcher = sw.watch(model, optimizer, sinks=[sink])
        >>> for _ in range(3):
        ...     optimizer.zero_grad()
        ...     model(torch.ones(4, 2)).square().mean().backward()
        ...     optimizer.step()
        >>> watcher.close()
        >>> [row["step"] for row in sink.rows if "train/loss" in row]
        [1, 2, 3]
    """
    shield = Shield(guards_raise=callbacks is not None)
    chosen = recommended() if callbacks is None else callbacks
    return Watcher(model, optimizer, chosen, shield=shield, **options)


class Watcher(Adapter):
    """What `watch` returns: a context manager that watches from the moment that it is made."""

    _host: WatchingHost

    def __init__(
        self,
        model: Models,
        optimizer: Optimizer | Sequence[Optimizer],
        callbacks: Sequence[Callback],
        *,
        shield: Shield,
        loaders: Loaders | None = None,
        scaler: GradScaler | None = None,
        **options: Any,
    ) -> None:
        """For `watch` and `stepwatch run`. This, `add` and `end` are not public, and may change.

        Code that learns of a model only at a backward pass can make one from a wrapper of
        `torch.autograd.backward`, before that calls the original: the pass is then step 1's first.
        From a wrapper of autograd's own entry, call that entry anew in place of the original.

        Args:
            shield: Takes the faults, and the guards' errors.
            loaders: Has listened since before the loop, and so knows the first epoch's loader.
            scaler: The `GradScaler`, which is otherwise found when it next scales a loss.
        """
        super().__init__(callbacks, **options)
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"scaler must be a GradScaler, not a {type(scaler).__name__}.")
        self._model, self._optimizers = as_one(model), _checked_optimizers(optimizer)
        self._shield, self._process = shield, os.getpid()
        self._host._use_shield(shield)
        own = set(self._model.parameters())
        for earlier in [each for each in _open if not own.isdisjoint(each._model.parameters())]:
            earlier._finish(idle=True)  # A notebook's cell is run again.
        shield.contain(self._start)(scaler, loaders)
        if state := self._host.state:  # Out here, it is spared a second layer of the shield.
            self._listen_to_backward(state.cleanup)

    def _make_host(self, callbacks: Sequence[Callback] | None, **options: Any) -> WatchingHost:
        return WatchingHost(callbacks, **options)

    @property
    def findings(self) -> list[Finding]:
        """Those of `HealthGuard`, and the first error of each kind that another guard raised."""
        guards = [each for each in self._host.callbacks if isinstance(each, HealthGuard)]
        named = [finding for guard in guards for finding in guard.findings]
        raised = [each for each in self._shield.findings if each.check != HealthError.__name__]
        return sorted([*raised, *named], key=lambda finding: finding.step)

    def add(self, optimizer: Optimizer, name: str = "", module: nn.Module | None = None) -> None:
        """Watch a further optimizer. To add its module too, begin with a list or dict of them."""
        if module is not None and not isinstance(self._model, Several):
            raise TypeError("To add a module, begin to watch with a list or dict of modules.")
        self._optimizers += _checked_optimizers(optimizer)
        if module is not None:
            self._model.add_module(name or str(len(list(self._model.children()))), module)
        if self._host.running:
            self._contained(self._forwards.add)(self._model)
            self._contained(self._host.take_in)(self._optimizers)

    def _expect(self, optimizers: Sequence[Optimizer], *, in_use: bool) -> None:
        """Say whether a step is to wait for them. One that steps is in use from then on."""
        for optimizer in optimizers if self._host.running else ():
            self._events._rounds.expect(optimizer, in_use=in_use)

    def state_dict(self) -> dict[str, Any]:
        """Report, and return the state of all ranks. While it watches, every rank must call it."""
        if self._host.running:
            self._contained(self._events.settle)()
        return self._contained(super().state_dict)() or super().state_dict()

    def close(self) -> None:
        """Write the last rows, and end the watching. Every rank must call it."""
        self._finish()

    def end(self, error: BaseException | None) -> None:
        """End with the script's error, or with none where other ranks may not be ending."""
        if not self._host.running or os.getpid() != self._process:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._contained(self._exit)(error or SystemExit(0))
        else:
            self._host.fail(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close() if error is None else self.end(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of whatever holds it is not watched."""
        return type(None), ()

    def _start(self, scaler: GradScaler | None, loaders: Loaders | None) -> None:
        state = start_run(self._host, self._model, self._optimizers, scaler=scaler)
        cleanup, contained = state.cleanup, self._contained
        _open.append(self)
        cleanup.callback(_open.remove, self)
        loaders = loaders or Loaders(cleanup)
        events = Events(self._host, state.progress, loaders, alone=state.ranks.size == 1)
        self._events, self._forwards = events, Forwards(cleanup, contained(events.forward))
        self._forwards.add(self._model)
        state.progress.tell = contained(events.hear)
        loaders.before_fetch = contained(events.before_fetch)
        loaders.after_fetch = contained(events.after_fetch)
        end_in_time(cleanup, self.end, several_ranks=state.ranks.size > 1)

    def _listen_to_backward(self, cleanup: ExitStack) -> None:
        before = self._contained(self._events.before_backward)
        after = self._contained(self._events.after_backward)

        @never_a_frame
        def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not begins_accumulation(kwargs):
                return original(*args, **kwargs)
            before(args[0])
            result = original(*args, **kwargs)
            after(*args[:2])
            return result

        wrap_method(cleanup, torch.autograd, BACKWARD_ENTRY, run_backward)

    def _contained(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """It does nothing in a loader's forked worker, nor in a hook, nor after the run."""
        shielded = self._shield.contain(function)

        @compiled_only_inline
        def entry(*args: Any) -> Any:
            is_on = self._host.listening and os.getpid() == self._process
            return shielded(*args) if is_on else None

        return entry

    def _finish(self, *, idle: bool = False) -> None:
        def finish() -> None:
            with self._host.failing():
                self._events.settle(for_good=True)
            self._host.finish(idle=idle)

        self._contained(finish)()

    def _exit(self, error: SystemExit) -> None:
        with self._host.failing():
            self._events.settle(for_good=True)
        self._host.exit(error)


def _checked_optimizers(given: Any) -> list[Optimizer]:
    several = list(given) if isinstance(given, list | tuple) else [given]
    for each in several or [given]:
        if not takes_step_hooks(unwrap_optimizer(each)):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer or a list of them, not {each!r:.80}."
            )
    return list(dict.fromkeys(map(unwrap_optimizer, several)))
