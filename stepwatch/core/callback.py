"""The class that users subclass."""

import difflib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from stepwatch.core.hooks import Hook
from stepwatch.core.progress import Event
from stepwatch.core.schedule import At, Every, Schedule
from stepwatch.core.state import Row, State

# What each host first asks of its own callbacks, and how to give it ours instead.
_HOST_PROBES = {
    ("state_key", "setup"): "Trainer(callbacks=[LightningAdapter([{}])])",
    ("on_train_epoch_start", "on_eval_start", "on_predict_start"): "callbacks=[TNTAdapter([{}])]",
    ("on_init_end", "on_train_begin"): "TransformersAdapter([{}]).attach(trainer)",
}


class Declaration(NamedTuple):
    """What the run has to know of a callback before it starts.

    Attributes:
        name: Tells it from the others in a checkpoint. By default, the name of its class.
        settings: What all ranks must agree on, or `None` if they need not all have it.
        keys: Those that it logs, as far as they are known, so that a clash shows at once.
        reads: `"gradients"` makes clipping before they are ready an error, and `"outputs"` has
            them kept. A managed hook in which they can be read implies it.
        skips_steps: Whether it may call `skip_step`. A call in one of its methods implies it.
        not_capturable: Why a graph cannot hold its part of a step, and what to use instead.
        replicated: Whether its `state_dict` follows from the rows, and is that of every rank.
        starts_early: Whether its unmanaged hooks also follow the host's setup, before the run.
        summarizes: The columns that it asks of `state.summarize_gradients` in
            `on_gradients_ready`, if it reads gradients in no other way.
        extends_schedule: Whether it may call `state.extend_schedule`.

    Examples:
        >>> class Named(Callback):
        ...     def declare(self):
        ...         return Declaration(name="accuracy", keys=["accuracy"])
    """

    name: str | None = None
    settings: str | None = None
    keys: Collection[str] = ()
    reads: Collection[str] = ()
    skips_steps: bool = False
    not_capturable: str | None = None
    replicated: bool = False
    starts_early: bool = False
    summarizes: Collection[str] = ()
    extends_schedule: bool = False


class Callback:
    """Code that runs at fixed points of a run, the same under every host.

    Override the hooks that you need. torchmetrics `Metric` attributes are moved to the device,
    keep separate state for each phase and loader, and are checkpointed.

    Args:
        every: Run the hooks of a training step only at steps that this divides.
        at: Run them at these steps. With neither given they run at every step, and with
            `every=None` alone at none.

    Examples:
        >>> class LearningRate(Callback):
        ...     def on_gradients_ready(self, state):
        ...         state.log("lr", state.optimizers[0].param_groups[0]["lr"])
        >>> callback = LearningRate(every=10)
    """

    _schedule = Schedule()

    def __init__(self, *, every: Every = "auto", at: At = None) -> None:
        self._schedule = Schedule.parse(every, at)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in dir(cls):
            is_meant = name.startswith("on_") or isinstance(vars(cls).get(name), Hook)
            if is_meant and name not in HOOKS and callable(getattr(cls, name)):
                (nearest,) = difflib.get_close_matches(name, HOOKS, n=1, cutoff=0)
                raise TypeError(
                    f"{cls.__name__}.{name} is not a stepwatch hook, and would never be called. "
                    f"Did you mean {nearest}? The hooks are {', '.join(HOOKS)}."
                )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            for probes, mend in _HOST_PROBES.items():
                if name in probes:
                    own = type(self).__name__
                    raise TypeError(
                        f"{own} is a stepwatch callback, which a host cannot run by itself. "
                        f"Wrap it in an adapter: {mend.format(f'{own}()')}"
                    )
            inherited = getattr(super(), "__getattr__", None)
            return inherited(name) if inherited else object.__getattribute__(self, name)

    def declare(self) -> Declaration:
        """Say what does not follow from the hooks."""
        return Declaration()

    def on_run_start(self, state: State) -> None:
        """Before any run, also one that only evaluates, and before `load_state_dict`."""

    def on_run_end(self, state: State) -> None:
        """After the last rows of a run that did not fail."""

    def on_train_start(self, state: State) -> None:
        """Before the first epoch of a training run, or of its resumption."""

    def on_train_end(self, state: State) -> None:
        """After the last epoch of a training run that did not fail."""

    def on_epoch_start(self, state: State) -> None:
        """Before each pass over a loader, in any phase."""

    def on_epoch_end(self, state: State) -> None:
        """After each pass over a loader, in any phase."""

    def on_microbatch_start(self, state: State) -> None:
        """After the loader gave a batch and before its forward pass, in any phase."""

    def on_microbatch_end(self, state: State) -> None:
        """After each microbatch, in any phase. May run inside a captured graph."""

    def on_gradients_ready(self, state: State) -> None:
        """Once an update, with gradients final, unscaled and unclipped. May run inside a graph."""

    def on_train_step_end(self, state: State) -> None:
        """Once a step, after the optimizer. The gradients may be gone."""

    def on_checkpoint(self, state: State) -> None:
        """Before the callbacks' state is taken for a checkpoint."""

    def on_progress(self, state: State, event: Event) -> None:
        """At the points that have no hook of their own, such as the wait for a batch."""

    def on_before_report(self, state: State, rows: list[Row]) -> None:
        """At a report, before the sinks get the rows. It may add keys, the same on every rank."""

    def on_report(self, state: State, rows: list[Row]) -> None:
        """At a report, with the same rows on every rank."""

    def on_exception(self, state: State, error: BaseException) -> None:
        """When the run fails, after the rows so far have reached the sinks."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint should keep: tensors, numbers, text, lists and dicts."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `on_train_start`."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
