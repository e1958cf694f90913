"""Counts each microbatch's loss, and makes the step's gradient that of the joined batch.

Each backward pass is weighted by `weight / reference`, and the gradients are corrected once, when
the step's whole weight is known. The reference is a power of two near a rank's weight in recent
steps: it keeps fp16 gradients in range, and changes no bit of wider ones.
"""

import math
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from stepwatch.compat.trees import whole
from stepwatch.core.progress import Microbatch
from stepwatch.loss import misuse
from stepwatch.loss.call import Call, loss_dtype
from stepwatch.loss.entry import DIVISOR, FIELDS
from stepwatch.loss.outside_terms import OutsideTerms
from stepwatch.loss.rescale import multiply_gradients
from stepwatch.loss.weighted import calls_behind
from stepwatch.metrics.accumulator import on_wide_device, widen

if TYPE_CHECKING:
    from stepwatch.run.run import Run

Scaling = Literal["weight", "microbatch"]


class LossBook:
    """The loss of the step in progress.

    Attributes:
        scaling: How to weigh microbatches, or `None` to leave gradients alone.
        window: The sum of the entries of this step's microbatches on this rank.
        weighted: Whether one of them came from `weighted_loss`.
        plain: Whether one of them was a plain mean.
        correction: What the gradients were multiplied by, if anything.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.scaling: Scaling | None = None
        self.window = torch.zeros(FIELDS, dtype=torch.float64, device=run.device)
        self._divisor = self.window[DIVISOR]
        self.weighted = self.plain = False
        self.correction: Tensor | None = None
        self.audit = misuse.Audit(run.device)
        self.outside_terms = OutsideTerms(run)
        self._one = torch.ones((), dtype=torch.float64, device=run.device)
        self._reference = self._one.clone()
        self._correction = self._one.clone()
        self._unseen = False
        self._seeded = False
        self._saw_fp16 = False
        self._last_task = -1
        self._returned: Call | None = None  # The host's loss, while its backward pass is awaited.
        self._calls_in_returned = 0

    def note(self, call: Call, result: Tensor | None, *, hidden: bool) -> None:
        """Hear of a call in the forward pass."""
        self._run.end_abandoned(training_too=False)
        if self._run.capture.unannounced:
            raise RuntimeError(misuse.UNANNOUNCED_CAPTURE)
        microbatch = self._run.microbatch
        if microbatch is None or microbatch.ended or in_backward():
            return
        call.result = None if result is None else result.detach()
        if self._run.phase != "train" or hidden:
            microbatch.calls.append(call)
        elif result is not None and result.requires_grad:
            microbatch.marks += 1
        if not self._seeded and torch.is_autocast_enabled(kind := call.device.type):
            self._saw_fp16 |= torch.get_autocast_dtype(kind) == torch.float16

    def weigh_returned(self, loss: Tensor, divisor: float) -> Tensor:
        """Return the loss for a host that will divide it by `divisor` and run the backward pass."""
        microbatch = self._run.microbatch
        if microbatch is None or microbatch.ended:
            return loss
        mean = scalar_loss(loss)
        calls = []
        for call in calls_behind(loss) if microbatch.marks else ():
            calls.append(call)
            if len(calls) == microbatch.marks:
                break
        calls = calls or microbatch.calls
        if len(calls) > 1:
            raise RuntimeError(misuse.TWO_RESULTS)
        if not calls:
            microbatch.recorded_loss = widen(mean)
            microbatch.dtype = loss_dtype(mean)
            return loss
        self._returned, self._calls_in_returned = calls[0].for_returned(mean), 0
        return _Returned.apply(mean, self._returned, divisor, self)

    @property
    def awaits_hand_written_backward(self) -> bool:
        """Whether the microbatch has a call in its graph, and no host weighs its whole loss."""
        microbatch = self._run.microbatch
        return microbatch is not None and microbatch.marks > 0 and self._returned is None

    def through_call(self, call: Call, gradient: Tensor) -> Tensor:
        """Return the gradient of a call's total."""
        if self._returned is not None:
            self._calls_in_returned += self._run.gradients.backward_accumulates()
            if self._calls_in_returned > 1:
                raise RuntimeError(misuse.TWO_RESULTS)
            return call.derivative(gradient)
        if not self._trains():
            return call.derivative(gradient)
        task = torch._C._current_graph_task_id()
        if task == self._last_task and self.scaling:
            raise RuntimeError(misuse.TWO_RESULTS)
        self._last_task = task
        self._count_backward(call, gradient)
        if self.scaling == "weight":
            return call.weighted_derivative(gradient, self._reference)
        gradient = call.derivative(gradient)
        return gradient / call.like_loss(self._reference) if self.scaling else gradient

    def through_returned(self, call: Call, gradient: Tensor, divisor: float) -> Tensor:
        """Return the gradient of a host's whole loss."""
        if not self._trains():
            return gradient
        self._count_backward(call, gradient * divisor)
        if self.scaling is None:
            return gradient
        weight = call.weight if self.scaling == "weight" else self._one
        return gradient * call.like_loss(weight * divisor / self._reference)

    def close_microbatch(self, microbatch: Microbatch) -> None:
        """Settle the microbatch's entry, which stays `None` if it has no loss."""
        returned, self._returned = self._returned, None
        if returned is not None and returned.counted and not self._calls_in_returned:
            raise RuntimeError(misuse.NOT_IN_RETURNED)
        calls, microbatch.calls = microbatch.calls, []
        loss, training = microbatch.recorded_loss, self._run.phase == "train"
        if not training and calls:
            if loss is not None and len(calls) == 1:
                if not microbatch.loss_is_guess or calls[0].gave(loss):
                    calls = [calls[0].for_returned(loss)]
                elif calls[0].result is not None:
                    self._run.warn_once(misuse.OTHER_SCALAR)
            for call in calls:
                self._enter(microbatch, call)
        elif microbatch.entry is None and loss is not None:
            total = widen(loss).to(self._run.device)
            microbatch.entry = torch.stack([total, self._one, self._one, self._one])
            if training:
                self.window.add_(microbatch.entry)
                self.plain = True
        elif microbatch.entry is None and microbatch.backward:
            self._unseen = True

    @property
    def any_plain(self) -> bool:
        """Like `plain`, but a backward pass from a loss that we were not shown counts too."""
        # The early stages of a pipeline have such passes, and rightly so.
        one_stage = self._run.topology.stage_size == self._run.ranks.size
        return self.plain or (self._unseen and (self.weighted or one_stage))

    def correct(self) -> None:
        """Give the gradients their final scale, with one scalar collective and one pass."""
        run = self._run
        if self.scaling is None:
            if self.weighted and (run.window_microbatches > 1 or run.topology.data_size > 1):
                run.warn_once(misuse.NO_MICROBATCH_LOSS)
            return
        if not self.weighted and run.ranks.size == 1:
            return
        total = self._divisor
        if run.ranks.size > 1:
            # A rank with no loss of its own, such as an early pipeline stage, takes part too.
            total = total * self.weighted
            dist.all_reduce(total)
        if self.plain and not self.weighted:
            return
        topology = run.topology
        ratio = self._reference / total  # Not finite after an empty window.
        factor = _times(ratio, topology.gradient_divisor * topology.copies)
        self.correction = torch.nan_to_num(factor, 1.0, 1.0, out=self._correction)
        # Gradients that were there and are gone have been dropped on purpose.
        any_now = multiply_gradients(run.gradients.parameters, self.correction)
        if not (any_now or run.gradients.accumulated) and self.weighted and run.ranks.size == 1:
            raise RuntimeError(misuse.NO_GRADIENTS)
        # It falls slowly, so that one short window does not make the next one overflow.
        halvings = _times(ratio, topology.stage_size).log2_().round_().nan_to_num_(0.0, 0.0, 0.0)
        self._reference.div_(halvings.clamp_max_(self._one).exp2_())

    def start_window(self) -> None:
        self.window.zero_()
        self.weighted = self.plain = self._unseen = False
        self.correction = None

    @property
    def kinds(self) -> tuple[bool, bool, bool]:
        """Which kinds of loss the step has had, which a replay would not tell us."""
        return self.weighted, self.plain, self._unseen

    @kinds.setter
    def kinds(self, kinds: tuple[bool, bool, bool]) -> None:
        self.weighted, self.plain, self._unseen = kinds

    def saved_reference(self) -> float | None:
        return self._reference.item() if self._seeded else None

    def restore_reference(self, reference: float | None) -> None:
        if reference is not None:
            self._reference.fill_(reference)
            self._seeded = True

    def _trains(self) -> bool:
        """Whether the backward pass in progress adds to the gradients of a step."""
        run = self._run
        if run.closed or run.phase != "train":
            return False
        if not run.gradients.backward_accumulates():
            return False
        if not run.passes:
            if run.window_microbatches and self.scaling:
                raise RuntimeError(misuse.OUTSIDE_EPOCH)
            run.warn_once(misuse.OUTSIDE_EPOCH)
            return False
        return True

    def _count_backward(self, call: Call, gradient: Tensor) -> None:
        run = self._run
        run.gradients.before_backward()
        self.weighted = True
        microbatch = run.microbatch
        if call.counted or microbatch is None:
            return
        call.counted = True
        if self.scaling is not None:
            call.incoming.copy_(on_wide_device(gradient))
            if (scale := run.gradients.scaler.scale) is not None:
                call.incoming.div_(scale)
        if self.scaling == "microbatch":
            call.total.copy_(call.mean())
            call.divisor.fill_(1.0)
        self.window.add_(self._enter(microbatch, call))
        if not self._seeded and self.scaling is not None:
            self._seed(call.divisor)

    def _enter(self, microbatch: Microbatch, call: Call) -> Tensor:
        entry = call.entry.to(self._run.device)  # A model may span devices.
        self.audit.see(entry)
        microbatch.entry = entry if microbatch.entry is None else microbatch.entry + entry
        microbatch.dtype = call.dtype
        return entry

    def _seed(self, weight: Tensor) -> None:
        """Guess the first step's reference, which matters only for the range of fp16."""
        self._seeded = True
        run = self._run
        if not (self._saw_fp16 or run.gradients.use_fp16()):
            return
        if run.topology.stage_size < run.ranks.size:
            weight = self._one * 0  # Other stages are not here to be asked.
        elif run.ranks.size > 1:
            weight = weight.to(run.device) / run.ranks.size
            dist.all_reduce(weight)
        usable = (weight > 0) & (weight < math.inf)
        self._reference.copy_(torch.where(usable, 4 * weight.log2().round().exp2(), 256.0))


class _Returned(torch.autograd.Function):
    """Gives a host's whole loss, with any terms added to the call, the weight of the call."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, call: Call, divisor: float, book: LossBook) -> Tensor:
        ctx.returned, ctx.divisor, ctx.book = call, divisor, book
        return loss.to(call.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.book.through_returned(ctx.returned, gradient, ctx.divisor), None, None, None


def scalar_loss(loss: Tensor) -> Tensor:
    if loss.numel() != 1:
        raise ValueError(
            f"The loss must be a scalar, but has shape {tuple(loss.shape)}. Take its mean, or use "
            "weighted_loss(loss.sum(), loss.numel())."
        )
    loss = whole(loss)
    return loss.reshape(()) if loss.ndim else loss


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _times(value: Tensor, number: float) -> Tensor:
    return value if number == 1 else value * number
