"""Where a run is: its steps, its passes over loaders, and their microbatches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

Phase = Literal["train", "eval", "predict"]
Activity = Literal["activation", "loss", "untracked loss", "record", "log", "backward", "step"]

# The fields of an entry: the float64 vector that says what a microbatch adds to a step's loss. The
# mean loss is TOTAL / DIVISOR. COUNT is 1, so in a sum of entries it tells how many there were.
FIELDS = 4
TOTAL, DIVISOR, WEIGHT, COUNT = range(FIELDS)


class Event(NamedTuple):
    """What `on_progress` is told of."""

    name: str
    detail: Any = None


class Plan(NamedTuple):
    """The host's `max_steps` and how far it got, both as the host counts steps."""

    planned: int
    done: int
    stopped_on_purpose: bool


@dataclass
class Microbatch:
    """One item from the loader.

    Attributes:
        closes_epoch: Whether the host acts on its being the epoch's last, if the adapter knows.
        recorded_loss: What `sw.record` or the host gave as its mean loss.
        loss_is_guess: Whether that is a bare returned scalar, which could be anything.
        averaged: Of how many backward passes' losses it is the mean, if it was taken from those.
        differentiated: The scalar that its backward pass began from, for want of any other loss.
        entry: Its share of the loss sums, once that is known.
        plain: Whether that is from a plain mean, which says nothing of its weight.
        calls: Calls of `weighted_loss` that no walk over the autograd graph can find.
        marks: How many calls such a walk may find.
        begun: Whether a backward pass or a `sw.record` has been seen.
        backward: Whether a backward pass has.
        repeats: Whether it is only a further backward pass over the batch of the one before.
        failed: Whether it was given up after an error, with no backward pass since.
    """

    batch: Any
    closes_epoch: bool | None = None
    outputs: Any = None
    recorded_loss: Tensor | None = None
    loss_is_guess: bool = False
    averaged: int = 0
    differentiated: Tensor | None = None
    entry: Tensor | None = None
    plain: bool = False
    dtype: torch.dtype = torch.float32
    calls: list[Any] = field(default_factory=list)
    marks: int = 0
    begun: bool = False
    backward: bool = False
    repeats: bool = False
    failed: bool = False
    ended: bool = False

    def forget(self) -> None:
        """Drop the results of an attempt that failed."""
        self.outputs = self.recorded_loss = self.differentiated = self.entry = None
        self.calls, self.backward, self.failed = [], False, True

    @property
    def used(self) -> bool:
        given = self.outputs is not None or self.recorded_loss is not None
        return self.begun or given or bool(self.calls)


@dataclass(eq=False)
class Pass:
    """One pass over a loader.

    Attributes:
        name: The loader's name, where there are several.
        earlier: How many microbatches the pass had before the run was resumed.
        follows_resume: Whether it is the first training pass after a resume.
        whole_length: Of the loader of an evaluation that a checkpoint was taken in.
        abandoned: Whether a plain loop has left it with `break`, and it has yet to be ended.
        leaves_traces: Whether any of its microbatches had a loss or outputs.
        itemized: Whether its microbatches are the loader's items, from the first on.
        reported: Whether a report follows its end.
        repeating: Whether the host runs a batch again that has been counted.
    """

    phase: Phase
    loader: Any
    name: str | None
    earlier: int = 0
    follows_resume: bool = False
    whole_length: int | None = None
    abandoned: bool = False
    leaves_traces: bool = False
    itemized: bool = True
    reported: bool = True
    repeating: bool = False
    microbatches: int = 0
    microbatch: Microbatch | None = None

    @property
    def scope(self) -> str:
        """Metrics have a state for each."""
        return "/".join(filter(None, (self.phase, self.name)))

    @property
    def skipped(self) -> int:
        """The `earlier` ones that the loader's length counts. A slice has only what remained."""
        return self.earlier if is_restorable(self.loader) else 0


def length_of(items: Any) -> int | None:
    """A wrapper may have `__len__` although what it wraps has no length."""
    try:
        return len(items)
    except (TypeError, RuntimeError, ValueError):
        return None


def is_restorable(loader: Any) -> bool:
    return hasattr(loader, "load_state_dict")


class Progress:
    """Where the run is. Only the run changes it.

    Attributes:
        training: False for a run that only evaluates or predicts.
        steps: How many steps are finished.
        closing: The latest step whose end has begun.
        epochs: How many training epochs have begun.
        passes: Those that are open. An evaluation may be inside a training pass.
        microbatches: How many the step in progress has begun.
        last_backward: The id of the latest backward pass, or -1.
        ready: Whether the gradients of the step's latest update are final.
        updating: The optimizers that this update is for.
        applied: Whether an optimizer has stepped on it.
        edited: Whether the script had changed its gradients by hand before they were ready.
        summarized: Whether nothing can have changed them since they were last summarized.
        dropped: Whether a callback has skipped it.
        take_turns: Whether an optimizer has stepped without another that had gradients or a turn.
        stepped: The optimizers that have stepped in the step, or were skipped by the scaler.
        skipped: The steps of this run in which a callback has skipped an update. One that was
            skipped on the device is added at its report.
        skip_flag: Whether the step in progress has such a skip, once a callback has asked for any.
        idle: At the end: whether the host may have taken no step, because it was told to.
        plan: At the end, if the host was given a number of steps to run.
        tell: For a host that infers its events: is told what the user's code is found doing.
    """

    def __init__(self, optimizers: list[Optimizer], *, training: bool) -> None:
        self.optimizers, self.training = optimizers, training
        self.steps = self.closing = self.epochs = self.microbatches = 0
        self.passes: list[Pass] = []
        self.phase: Phase = "train" if training else "eval"
        self.last_backward = -1
        self.ready = self.idle = self.closed = False
        self.applied = self.edited = self.summarized = self.dropped = self.take_turns = False
        self.updating = optimizers
        self.stepped: list[Optimizer] = []
        self.skipped: set[int] = set()
        self.skip_flag: Tensor | None = None
        self.plan: Plan | None = None
        self.tell: Callable[[Activity], object] = id

    def enter(self, current: Pass) -> None:
        self.passes.append(current)
        self.phase = current.phase

    def leave(self) -> None:
        """A run that does not train stays in the phase of its last pass."""
        self.passes.pop()
        if self.passes or self.training:
            self.phase = self.passes[-1].phase if self.passes else "train"

    @property
    def is_inferred(self) -> bool:
        return self.tell is not id

    @property
    def microbatch(self) -> Microbatch | None:
        return self.passes[-1].microbatch if self.passes else None

    @property
    def step(self) -> int:
        """The step in progress, from 1. Between steps, the last finished one."""
        begun = self.microbatch is not None and self.microbatches > 0
        return self.steps + (self.phase == "train" and (self.ready or begun))

    @property
    def measuring(self) -> bool:
        """Whether a forward or backward pass at this moment is part of a training step."""
        if self.phase != "train" or not self.passes or not (given := self.passes[-1].microbatch):
            return False
        return not given.ended or self.between_turns

    @property
    def between_turns(self) -> bool:
        """Whether an update has been applied, and the step may have one for another optimizer."""
        return self.applied and not self.all_stepped

    @property
    def all_stepped(self) -> bool:
        return self.ready and len(self.stepped) == len(self.optimizers)

    @property
    def taken(self) -> int:
        """How many steps the weights have behind them, whether or not the last one has ended."""
        return max(self.steps + self.all_stepped, self.closing)

    @property
    def skipping(self) -> bool:
        return self.steps + 1 in self.skipped

    def unless_skipped(self, sums: Tensor) -> Tensor:
        """Return `sums`, or zeros if the step in progress is skipped, on the host or the device."""
        if self.skipping:
            return torch.zeros_like(sums)
        return sums if self.skip_flag is None else sums.masked_fill(self.skip_flag, 0)

    @property
    def pending_training(self) -> Pass | None:
        """The pass with a batch yet to be trained on: loops may evaluate or save at their top."""
        for current in self.passes:
            given = current.microbatch
            if current.phase == "train" and given and not (given.begun or given.ended):
                return current
        return None
