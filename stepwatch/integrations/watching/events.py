"""Tells a `Host` of the microbatches and steps that a script's own calls amount to."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepwatch.compat.autograd import in_backward, in_func_transform, is_forward_grad_enabled
from stepwatch.core.progress import Activity, Progress
from stepwatch.integrations.watching.host import WatchingHost
from stepwatch.integrations.watching.loaders import Iteration, Loaders
from stepwatch.integrations.watching.passes import Passes
from stepwatch.integrations.watching.rounds import Rounds


class _Aside(NamedTuple):
    """A forward pass that is no training. It becomes an evaluation if a loss is given for it."""

    batch: Any
    tracked: bool


class Events:
    """A microbatch begins with its first forward pass, or else with the first sign of one.

    Args:
        alone: Whether this is the only rank.
    """

    def __init__(
        self, host: WatchingHost, progress: Progress, loaders: Loaders, *, alone: bool
    ) -> None:
        self._host, self._progress, self._loaders, self._alone = host, progress, loaders, alone
        self._passes = Passes(host, progress, loaders)
        self._rounds = Rounds(progress)
        self._thread = threading.get_ident()  # The one that trains.
        self._aside: _Aside | None = None
        self._called: set[int] = set()  # The modules of an evaluation's microbatch.
        self._saw_forward = False  # In this step.
        self._in_eval_mode = False  # Whether the last one was.
        self._hidden: bool | None = None  # Whether the last step's forward passes went unseen.
        self._reached = False  # Whether the backward pass in progress has reached a parameter.
        self._announced_fetch = False

    def forward(self, module: nn.Module, batch: Any) -> None:
        # Checkpointing runs it again. The others give it tensors that are no batch.
        if in_backward() or torch.jit.is_tracing() or in_func_transform():
            return
        passes, tracked = self._passes, _is_tracked()
        # An evaluation may have forgotten no_grad().
        if tracked and (module.training or not passes.holds_other_item()):
            self._thread = threading.get_ident()
            self._train(batch)
            self._saw_forward, self._in_eval_mode = True, not module.training
        elif threading.get_ident() == self._thread:
            if self._awaits_backward and module.training:
                return
            self._aside = _Aside(batch, tracked)
            # A teacher or a target network sees the step's own item.
            within_step = self._progress.microbatches or passes.holds_training_item()
            if passes.holds_other_item() or passes.evaluating or not within_step:
                self._evaluate(batch, again=id(module) in self._called)
                self._called.add(id(module))

    def hear(self, activity: Activity) -> None:
        """Hear of what the run finds out by itself, before it acts on it."""
        if activity == "step":
            self._end_step()
        elif activity == "backward":
            self._reached, self._hidden = True, not self._saw_forward
            if not self._awaits_backward:
                earlier = None if self._passes.evaluating else self._progress.microbatch
                self._train(batch := earlier and earlier.batch)
                if batch is not None and (microbatch := self._progress.microbatch):
                    microbatch.repeats = True
        elif not (in_backward() or (self._awaits_backward and self._aside is None)):
            self._hear_of_forward(activity)

    def before_backward(self, roots: Sequence[Any]) -> None:
        self._reached = False
        self._host.before_backward(roots)

    def after_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        if not self._reached:
            return
        self._aside = self._loaders.latest = None
        if all(map(_is_whole_scalar, roots)):
            for root, seed in zip(roots, seeds, strict=True):
                self._host.supply_differentiated(root, seed)

    def before_fetch(self, iteration: Iteration) -> None:
        if threading.get_ident() != self._thread or not iteration.repeats(self._passes.epoch):
            return
        self._passes.return_to(iteration)
        if not self._passes.evaluating:
            if self._progress.stepped and not self._awaits_backward:  # Optimizers take turns.
                self._host.end_microbatch()
            self._announced_fetch = True
            self._host.notify("fetch")

    def after_fetch(self, iteration: Iteration) -> None:
        if threading.get_ident() != self._thread:
            return
        if self._announced_fetch:
            self._announced_fetch = False
            self._host.notify("fetched")
        if iteration.exhausted and not iteration.items and self._alone:
            self._passes.see_empty(iteration)

    def settle(self, *, for_good: bool = False) -> None:
        """End what is over, ahead of a checkpoint, or else everything."""
        self._passes.end_evaluation()
        if for_good and self._awaits_backward:
            self._drop_microbatch()
        self._passes.end(unfinished_too=for_good)

    @property
    def _awaits_backward(self) -> bool:
        microbatch = self._progress.microbatch
        is_open = microbatch is not None and not (microbatch.ended or microbatch.backward)
        return is_open and not self._passes.evaluating

    def _hear_of_forward(self, activity: Activity) -> None:
        """These are all that tells of a forward pass in compiled code, or through a method."""
        aside, passes = self._aside, self._passes
        elsewhere = aside is not None or passes.holds_other_item()
        if activity in ("loss", "activation"):
            trains = _is_tracked() and not (aside and aside.tracked)
        elif activity == "untracked loss" or self._progress.measuring:
            trains = False  # It may come after the backward pass.
        elif activity == "log":  # Once the next item is there, it is about that one.
            trains = _is_tracked() and passes.holds_training_item()
        else:  # It may come after the step, or after the end of no_grad().
            trains = _is_tracked() and (not elsewhere if self._hidden is None else self._hidden)
        if trains:
            self._train(None)
        elif activity == "activation" or threading.get_ident() != self._thread:
            return
        elif activity == "log":
            if aside is None and passes.holds_other_item():
                self._evaluate(None, again=False)
        elif self._awaits_backward and torch.is_grad_enabled() and activity == "record":
            return
        elif (
            elsewhere
            or passes.evaluating
            or (activity != "record" and not self._progress.measuring)
        ):
            self._evaluate(aside and aside.batch, again=aside is None or not passes.evaluating)

    def _train(self, batch: Any) -> None:
        host, progress, self._aside = self._host, self._progress, None
        host.bring_forward()
        self._passes.end_evaluation()
        if self._awaits_backward and progress.microbatch is not None:
            if progress.stepped or not self._passes.fetched:
                if progress.microbatch.batch is None:
                    progress.microbatch.batch = batch
                return
            self._drop_microbatch()
        if self._rounds.go_on(has_loader=self._passes.has_loader):
            host.begin_microbatch(batch, same_step=True)
            return
        host.end_microbatch()
        self._passes.train()
        host.begin_microbatch(batch)

    def _drop_microbatch(self) -> None:
        """No backward pass came of its forward pass."""
        if self._in_eval_mode and self._progress.microbatches == 1:
            self._host.cancel_step()
        self._host.drop_microbatch()

    def _evaluate(self, batch: Any, *, again: bool) -> None:
        host, progress = self._host, self._progress
        if not self._passes.evaluating:
            # The end of a step takes all ranks, and others may not evaluate.
            if (progress.ready or progress.stepped) and not (self._alone and progress.stepped):
                return
            if self._awaits_backward:
                self._drop_microbatch()
            host.end_microbatch()
        host.bring_forward()
        before = progress.microbatch
        self._passes.evaluate(batch, again=again)
        if progress.microbatch is not before:
            self._called.clear()

    def _end_step(self) -> None:
        """At once, since this is the one place to which all ranks are sure to come."""
        self._aside = self._loaders.latest = None
        self._rounds.see_step()
        if self._progress.all_stepped:
            self._saw_forward = False
            self._host.end_microbatch()
            if self._passes.epoch is not None:
                self._host.notify("fetched")


def _is_whole_scalar(root: Any) -> bool:
    """A DTensor that has yet to be reduced would take a collective in the job's own group."""
    is_scalar = isinstance(root, Tensor) and root.numel() == 1
    return is_scalar and all(each.is_replicate() for each in getattr(root, "placements", ()))


def _is_tracked() -> bool:
    """Autograd is off inside reentrant checkpointing and compiled code too, but not for good."""
    if torch.is_grad_enabled():
        return True
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())
