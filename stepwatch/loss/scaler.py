"""Counts each microbatch's loss, and weighs its backward pass by `weight / reference`.

The step's whole weight is not known until its last pass. `correction.py` then divides by it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.compat.autograd import backward_accumulates, backward_id, in_backward
from stepwatch.compat.tensors import widen
from stepwatch.core.capture import Capture
from stepwatch.core.errors import WarnOnce
from stepwatch.core.progress import DIVISOR, FIELDS, TOTAL, Microbatch, Progress
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.pipelining import Pipelining
from stepwatch.loss import misuse, weighted
from stepwatch.loss.call import Call, scalar
from stepwatch.loss.grad_scaler import Scaler
from stepwatch.loss.ledger import Power, loss_dtype
from stepwatch.loss.ledgers import ledger_for
from stepwatch.loss.outside_terms import OutsideTerms
from stepwatch.loss.reference import Reference
from stepwatch.loss.shares import Shares

Scaling = Literal["weight", "microbatch", "host"]


@dataclass(eq=False)
class LossScaler:
    """The loss of the step in progress.

    Attributes:
        scaling: How to weigh microbatches, or `None` to leave gradients alone.
        by_weight: Whether a microbatch's say in the gradient is its weight. Otherwise all are
            taken to have the same.
        logged: Whether a callback logs the loss, whatever becomes of the gradients.
        window: The sum of the entries of this step's microbatches on this rank. Until the step
            ends, it lacks those of its earlier turns.
        kinds: Those of their losses: "weighted", "plain", or "unseen" but for a backward pass.
        averages_updates: At a step's end: whether its total is not the sum of its microbatches'.
        correction: What the gradients were multiplied by, if anything.
        host_divisor: What a host divides by in the backward pass that the user's code asks for.
        shares: If there are several optimizers, the losses behind the gradients of each.
    """

    _progress: Progress
    _capture: Capture
    _inventory: Inventory
    _grad_scaler: Scaler
    _cleanup: ExitStack
    _warn: WarnOnce
    _before_call: Callable[[], None]  # Is told of each `weighted_loss` in a forward pass.
    _before_backward: Callable[[], None]  # And of a backward pass, before any gradient changes.

    def __post_init__(self) -> None:
        inventory, cleanup = self._inventory, self._cleanup
        self._device, self._size = self._capture.device, inventory.ranks.size
        self.scaling: Scaling | None = None
        self.logged = self.by_weight = self._was_given = self._had_calls = False
        self.ledger = ledger_for(self._device)
        self.window = self.ledger.window
        self._divisor = self.window[DIVISOR]
        self.kinds: frozenset[str] = frozenset()
        self.correction: Tensor | None = None
        self.host_divisor: float = 1
        self.outside_terms = OutsideTerms(self.ledger, inventory, self._awaits_own_backward)
        self._pipelining = Pipelining(cleanup, self._weighs)
        self._one = torch.ones((), dtype=torch.float64, device=self._device)
        self.reference = Reference(inventory, self.ledger.reference)
        self.shares = Shares(self._progress.optimizers, inventory)
        self._earlier_turns: Tensor | None = None
        self._updates: dict[frozenset[Optimizer], tuple[Tensor, int]] = {}  # Sum and number.
        self.averages_updates = False
        self._last_task = -1
        self._returned: Call | None = None  # The host's loss, while its backward pass is awaited.
        self._calls_in_returned = 0
        self._last_counted: Call | None = None
        weighted.scalers.append(self)
        cleanup.callback(weighted.scalers.remove, self)

    def weigh(self, scaling: Scaling) -> None:
        """From now on, give each step the gradient of the joined batch, or leave it the host's."""
        self.logged = True
        if scaling == "microbatch" and self._inventory.source.is_exact:
            raise ValueError(misuse.EXACT_BY_ITSELF)
        if scaling == "host" or self._inventory.source.is_exact:
            return
        self.scaling, self.by_weight = scaling, scaling == "weight"
        self.outside_terms.watch(self._cleanup)
        self.outside_terms.on_injection = self._warn_of_injection
        if self._size > 1:
            self._pipelining.listen()

    def follow_backward(self) -> None:
        """Get ready for calls of `backward_factor`."""
        if self._size > 1:
            self._pipelining.follows_backward = True
            self._pipelining.listen()

    def backward_factor(self, out: Tensor) -> Tensor:
        """Once gradients are ready: write what makes those inside a backward pass the step's."""
        out.fill_(1 / (self._inventory.topology.gradient_divisor * self._pipelining.divisor))
        if self.correction is not None:
            out.mul_(self.correction)
        if (scale := self._loss_scale()) is not None:
            out.div_(scale.to(self._device))
        return out

    @property
    def may_overflow(self) -> bool:
        """Whether a loss scaler skips the steps whose gradients are not finite."""
        return self._grad_scaler.enabled or self._inventory.source.skips_overflows

    @property
    def has_one_factor(self) -> bool:
        """Whether `backward_factor` holds for all of the step's backward passes."""
        return not (self.by_share and (self.corrects or self._loss_scale() is not None))

    def note(self, call: Call, *, tracked: bool, hidden: bool) -> None:
        """Hear of a call. Its node is in autograd's graph if `tracked`, and will be if `hidden`."""
        self._progress.tell("loss" if tracked or hidden else "untracked loss")
        self._before_call()
        if self._capture.unannounced:
            raise RuntimeError(misuse.UNANNOUNCED_CAPTURE)
        microbatch = self._progress.microbatch
        if microbatch is None or microbatch.ended or in_backward():
            return
        if self._progress.phase != "train" or hidden:
            microbatch.calls.append(call)
        elif tracked:
            microbatch.marks += 1
        self.reference.see_forward(call.device)

    def weigh_returned(
        self, loss: Tensor, divisor: float | Tensor, value: Tensor | None = None
    ) -> Tensor:
        """Return the loss for a host that will divide it by `divisor` and run the backward pass.

        Args:
            value: What to count in its place, if the host has already multiplied it by something.
        """
        microbatch = self._progress.microbatch
        if microbatch is None or microbatch.ended:
            return loss
        mean = scalar(loss)
        calls = list(islice(weighted.calls_behind(loss), microbatch.marks)) or microbatch.calls
        if len(calls) > 1:
            raise RuntimeError(misuse.TWO_RESULTS)
        if not calls:
            microbatch.recorded_loss = widen(mean)
            microbatch.dtype = loss_dtype(mean)
            return loss
        self._returned = calls[0].for_returned(mean if value is None else scalar(value))
        self._calls_in_returned = 0
        return _Returned.apply(mean, self._returned, divisor, self)

    def count_as(self, loss: Tensor, total: Tensor, weight: Tensor | float) -> None:
        """Count a backward pass through a host's own loss as one through `total / weight`."""
        call = Call(
            self.ledger, scalar(total), scalar(weight) if torch.is_tensor(weight) else weight
        )
        loss.register_hook(
            lambda seed: self._count_backward(call, seed) if self._trains() else None
        )

    def see_differentiated(self, loss: Tensor, seed: Tensor) -> None:
        """Keep what a backward pass began from, unless the user says what the loss is."""
        microbatch = self._progress.microbatch
        if microbatch is None or microbatch.ended or self._was_given or self.weighted:
            return
        value = scalar(loss.detach() * seed)
        if (scale := self._loss_scale()) is not None:
            value = widen(value).to(self._device) / scale.to(self._device).reshape(())
        earlier = microbatch.differentiated
        microbatch.differentiated = value if earlier is None else widen(earlier) + value
        microbatch.dtype = loss_dtype(loss)

    def _awaits_own_backward(self) -> bool:
        """Whether the microbatch has a call in its graph, and no host weighs its whole loss."""
        microbatch = self._progress.microbatch
        return microbatch is not None and microbatch.marks > 0 and self._returned is None

    def _warn_of_injection(self, function: str) -> None:
        if self.corrects and function not in self._inventory.source.weighed_injections:
            self._warn(misuse.INJECTED.format(function=function))

    def through_call(self, call: Call, gradient: Tensor) -> Tensor:
        """Return the gradient of a call's total."""
        if self._returned is not None:
            self._calls_in_returned += backward_accumulates(self._inventory.parameters)
            if self._calls_in_returned > 1:
                raise RuntimeError(misuse.TWO_RESULTS)
            return call.derivative(gradient)
        if not self._trains():
            return call.derivative(gradient)
        task = backward_id()
        if task == self._last_task and self.logged:
            raise RuntimeError(misuse.TWO_RESULTS)
        self._last_task = task
        self._count_backward(call, gradient, self.host_divisor)
        if self.scaling is None:
            return call.derivative(gradient)
        power: Power = 0 if self.scaling == "weight" else -1
        return self.ledger.pass_back(call.entry, gradient, self.host_divisor, power, relative=True)

    def through_returned(self, call: Call, gradient: Tensor, divisor: float | Tensor) -> Tensor:
        """Return the gradient of a host's whole loss."""
        if not self._trains():
            return gradient
        undivided, number = (
            (gradient * divisor, 1) if isinstance(divisor, Tensor) else (gradient, divisor)
        )
        number *= self.host_divisor  # An engine under the trainer may divide once more.
        self._count_backward(call, undivided, number)
        if self.scaling is None:
            return gradient
        if self.scaling == "weight":
            return self.ledger.pass_back(
                call.entry, undivided.to(gradient), number, 1, relative=True
            )
        return undivided * (number / self.reference.value).to(gradient)

    def close_microbatch(self, microbatch: Microbatch) -> None:
        """Settle the microbatch's entry, which stays `None` if it has no loss."""
        returned, self._returned = self._returned, None
        if returned is not None and returned.counted != bool(self._calls_in_returned):
            raise RuntimeError(misuse.NOT_IN_RETURNED if returned.counted else misuse.NOT_WEIGHED)
        calls, microbatch.calls = microbatch.calls, []
        if microbatch.failed:  # A step function may still have returned the loss.
            return
        loss, training = microbatch.recorded_loss, self._progress.phase == "train"
        self._was_given |= training and (loss is not None or microbatch.entry is not None)
        divisor = self._one
        if not self._was_given and microbatch.differentiated is not None:
            # These add up, so only the step's first counts in the divisor.
            loss, earlier = microbatch.differentiated, self._earlier_turns
            if self.kinds or earlier is not None:
                so_far = self._divisor if earlier is None else self._divisor + earlier[DIVISOR]
                divisor = so_far.logical_not()
        if not training and calls:
            if loss is not None and len(calls) == 1:
                if not microbatch.loss_is_guess or calls[0].gave(loss):
                    calls = [calls[0].for_returned(loss)]
                elif not calls[0].compiled:
                    self._warn(misuse.OTHER_SCALAR)
            for call in calls:
                self.ledger.see(call.entry)
                self._enter(microbatch, call)
        elif microbatch.entry is None and loss is not None:
            total = widen(loss).to(self._device)
            microbatch.entry = torch.stack([total, divisor, self._one, self._one])
            microbatch.plain = True
            if training:
                self.window.add_(microbatch.entry)
                self.kinds |= {"plain"}
        elif microbatch.entry is None and microbatch.backward:
            self.kinds |= {"unseen"}

    @property
    def any_plain(self) -> bool:
        """Whether the step has a plain mean, or a backward pass from a loss we did not see."""
        if self.by_share:  # One optimizer's loss may be weighted, and another's plain.
            return self.shares.mixed
        # The early stages of a pipeline have such passes, and rightly so.
        one_stage = self._inventory.topology.stage_size == self._size
        return "plain" in self.kinds or ("unseen" in self.kinds and (self.weighted or one_stage))

    @property
    def update_total(self) -> Tensor:
        """The sum of the losses behind the update in progress."""
        if self.by_share:
            entries = [self.entry_of(each) for each in self._progress.updating]
            if totals := [entry[TOTAL] for entry in entries if entry is not None]:
                return torch.stack(totals).sum()
        return self.window[TOTAL]

    def entry_behind(self, parameter: Tensor) -> Tensor:
        """Return the sum of the entries of the passes that its next update will apply."""
        holders = self._inventory.holders.get(id(parameter)) if self.by_share else None
        entry = self.entry_of(holders[0]) if holders else None
        return self.window if entry is None else entry

    def end_turn(self, optimizers: frozenset[Optimizer]) -> None:
        """Book the scalars that were differentiated as one update of these."""
        if not self._was_given:
            total, count = self._updates.get(optimizers, (0.0, 0))
            self._updates[optimizers] = self.window[TOTAL] + total, count + 1

    def next_turn(self) -> None:
        earlier = self._earlier_turns
        self._earlier_turns = self.window.clone() if earlier is None else earlier + self.window
        self.window.zero_()
        self.correction, self._last_counted = None, None

    def join_turns(self) -> None:
        if self._earlier_turns is not None:
            self.window.add_(self._earlier_turns)
            self._earlier_turns = None
        updates, self._updates = self._updates.values(), {}
        self.averages_updates = not self._was_given and any(count > 1 for _, count in updates)
        if self.averages_updates:
            self.window[TOTAL] = sum(total / count for total, count in updates)

    def take_findings(self, *, ends_step: bool) -> Tensor | None:
        """Return the evidence of misuse, if any call has counted. A step's end clears its sums."""
        first = 0 if ends_step else FIELDS
        if ends_step:
            self._forget_window()
        if self._size == 1 and self.ledger.drop_if_clean(first):  # Ranks must all send the same.
            return None
        findings = self.ledger.take(first)
        return findings if self._had_calls else None

    def _forget_window(self) -> None:
        self.shares.mixed = False
        self.kinds, self.correction, self._last_counted = frozenset(), None, None

    def restart_window(self) -> None:
        """Forget the step so far. A pass that failed may be tried again on the same graph."""
        if self._last_counted is not None:
            self._last_counted.counted = False
        self._calls_in_returned = 0
        self.window.zero_()
        self._forget_window()

    def discard(self, discarded: Tensor) -> None:
        """If that is true, the backward passes so far are no part of the step."""
        self.window.masked_fill_(discarded, 0.0)
        if (microbatch := self._progress.microbatch) and microbatch.entry is not None:
            microbatch.entry = microbatch.entry.masked_fill(discarded, 0.0)
        if microbatch and microbatch.differentiated is not None:
            value = widen(microbatch.differentiated).to(self._device)
            microbatch.differentiated = value.masked_fill(discarded, 0.0)

    @property
    def weighted(self) -> bool:
        return "weighted" in self.kinds

    @property
    def corrects(self) -> bool:
        return self.weighted and self.scaling is not None

    @property
    def by_share(self) -> bool:
        """Whether each optimizer's gradients have a weight of their own."""
        return self._progress.take_turns and not self._capture.armed

    def entry_of(self, optimizer: Optimizer) -> Tensor | None:
        """Return its share's entry, or the turn's if no pass was seen to reach it (FSDP1)."""
        if optimizer not in self.shares:
            return self.window if self._last_counted is not None else None
        entry = self.shares[optimizer].entry
        return None if entry is None else entry.to(self._device)

    def _loss_scale(self) -> Tensor | None:
        scaler = self._grad_scaler
        return scaler.scale if scaler.enabled else self._inventory.source.loss_scale()

    def _weighs(self) -> bool:
        microbatch = self._progress.microbatch
        called = self.weighted or (microbatch is not None and microbatch.marks > 0)
        return called and self.scaling is not None

    def _trains(self) -> bool:
        """Whether the backward pass in progress adds to the gradients of a step."""
        if self._progress.closed or self._progress.phase != "train":
            return False
        if not backward_accumulates(self._inventory.parameters):
            return False
        if not self._progress.passes:
            if self._progress.microbatches and self.scaling:
                raise RuntimeError(misuse.OUTSIDE_EPOCH)
            self._warn(misuse.OUTSIDE_EPOCH, topic=misuse.UNWATCHED)
            return False
        return True

    def _count_backward(self, call: Call, gradient: Tensor, divisor: float = 1) -> None:
        self._before_backward()
        self.kinds |= {"weighted"}
        self.shares.call = call
        microbatch = self._progress.microbatch
        if call.counted or microbatch is None:
            return
        call.counted, self._last_counted = True, call
        if self.scaling == "microbatch":
            call.count_as_mean()
        self._enter(microbatch, call)
        if self.scaling is None:
            self.ledger.count(call.entry, None, 1, None)
            return
        scale = self._loss_scale()
        self.ledger.count(call.entry, gradient, divisor, scale)
        if not self.reference.seeded:
            self.reference.seed(call.entry[DIVISOR], scaled=scale is not None)

    def _enter(self, microbatch: Microbatch, call: Call) -> None:
        entry = call.entry
        if call.device != self._device:  # A model may span devices.
            entry = entry.to(self._device)
        microbatch.entry = entry if microbatch.entry is None else microbatch.entry + entry
        microbatch.dtype, self._had_calls = call.dtype, True


class _Returned(torch.autograd.Function):
    """Gives a host's whole loss, with any terms added to the call, the weight of the call."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, call: Call, divisor: float | Tensor, scaler: LossScaler
    ) -> Tensor:
        ctx.returned, ctx.divisor, ctx.scaler = call, divisor, scaler
        return loss.to(call.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.scaler.through_returned(ctx.returned, gradient, ctx.divisor), None, None, None
