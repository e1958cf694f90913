"""Turns whatever `Trainer.compute_loss` returns into a microbatch's loss and weight.

Nothing says what that is. It may be a `weighted_loss`, a mean, or a share of the window's loss: a
sum divided by the `num_items_in_batch` that the Trainer passed in.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import Trainer

from stepwatch.compat.tensors import at_least_single
from stepwatch.core.state import State
from stepwatch.integrations.host import Host
from stepwatch.integrations.transformers import models
from stepwatch.integrations.transformers.division import Division
from stepwatch.integrations.transformers.observer import LossObserver, Targets
from stepwatch.integrations.transformers.watched import WatchedCount, WatchedSetting
from stepwatch.loss.call import quotient
from stepwatch.loss.weighted import calls_behind, weighted_loss

DATA_PARALLEL = (
    "MicrobatchLoss does not support nn.DataParallel, which the Trainer uses when one process sees "
    "several GPUs: the replicas' losses come with no weights. Launch with torchrun, or set "
    "CUDA_VISIBLE_DEVICES to one GPU."
)
_PLAIN_MEAN = (
    "MicrobatchLoss cannot tell what the loss of this {model} is a mean over, so each microbatch "
    "weighs 1. train/loss is a mean of means, and the gradient is the Trainer's own, which may not "
    "be that of the joined batch. Return sw.weighted_loss(total, weight) from compute_loss, "
    "compute_loss_func or the model."
)
_NOBODY_DIVIDES = (
    " The Trainer does not divide this loss by the number of microbatches. If your code does, set "
    "loss_is_scaled_for_ga = True on the Trainer, or train/loss is too small by that factor."
)
_LABELS_OR_ROWS = (
    "MicrobatchLoss cannot tell whether the loss of this {model} is a mean over labels or over "
    "rows, and weighs each evaluation batch by its {guess}. If that is wrong, eval/loss depends on "
    "the batch size. Return sw.weighted_loss(total, weight) from compute_loss, compute_loss_func "
    "or the model."
)
ONLY_READ = (
    "Your loss code reads num_items_in_batch, and MicrobatchLoss takes the loss to be a sum over "
    "that number. If it is a mean, the loss, and any gradient that it weighs, are too large. "
    "Divide by the tensor itself, or return sw.weighted_loss(total, weight)."
)
_OWN_RANK_FACTOR = (
    "Your compute_loss divides by num_items_in_batch, of which MicrobatchLoss gives it one rank's "
    "share. If it also multiplies by the number of processes, the loss and the gradient are too "
    "large by that factor. Multiply only `if self.args.average_tokens_across_devices`, as the "
    "Trainer does, or return sw.weighted_loss(total, weight)."
)


class Counts(NamedTuple):
    """A microbatch's labels, a rank's mean share of the window's, and what the loss is told."""

    labels: Tensor | None
    per_rank: Tensor | None = None
    given: Tensor | None = None
    of_tokens: bool = False


class TrainerLoss:
    """Stands between the Trainer and its `compute_loss` for one run.

    Attributes:
        computed: Whether `compute_loss` has been called since this was last cleared.
        logged_share: What the Trainer's own `loss` must be multiplied by to stay a step's mean.
    """

    def __init__(self, trainer: Any, host: Host, state: State) -> None:
        self._trainer, self._host, self._state = trainer, host, state
        self._weighs, self._measures = state.losses.scaling is not None, state.losses.logged
        if self._weighs and trainer.args.n_gpu > 1:
            raise RuntimeError(DATA_PARALLEL)
        head = models.pretrained_model(trainer.model)
        self._known_head = head is not None and models.means_over_labels(head)
        self._stock_head = self._known_head and models.has_stock_forward(head)
        self._stock_loss = self._stock_head and models.has_stock_loss_function(head)
        self._stock_method = not _overrides(trainer, "compute_loss")
        self._own_step = self._weighs and _overrides(trainer, "training_step")
        self._stock_count = not _overrides(trainer, "get_batch_samples", "_get_num_items_in_batch")
        from_model = self._measures and not trainer.compute_loss_func
        self._stock = self._weighs and from_model and self._stock_head and self._stock_method
        self._follows_model = from_model and head is not None
        self._observer = LossObserver(state.cleanup)
        self._division = Division(trainer, state, own_step=self._own_step)
        self._device = trainer.args.device  # Of the counts. The loss may be made on another.
        self._averages_tokens = WatchedSetting()
        self.computed = False
        self.logged_share: Tensor | float = 1.0
        shifts = hasattr(trainer, "_loss_shifts_labels")  # Older Trainers count every label.
        self._shifted = trainer._loss_shifts_labels if shifts else models.has_causal_loss(head)
        if self._known_head and (self._measures or not shifts):
            smoothed = not trainer.compute_loss_func and trainer.label_smoother is not None
            self._shifted = models.shifts_labels(trainer.model, smoothed=smoothed)
        if self._weighs and shifts:
            state.cleanup.enter_context(patch.object(trainer, "_loss_shifts_labels", self._shifted))
        self._shifts_for_trainer = self._weighs and self._stock_count and not shifts

    def to_count(self, window: list[Any]) -> list[Any]:
        """Return the batches in which the Trainer is to count `num_items_in_batch`."""
        if self._shifts_for_trainer and all("labels" in batch for batch in window):
            return [{"labels": models.targets(batch, shifted=self._shifted)} for batch in window]
        return window

    def compute(
        self, compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        """Call `compute_loss`, tell the run of its result, and return what the Trainer needs."""
        progress, microbatch = self._state.progress, self._state.progress.microbatch
        if microbatch is not None and (microbatch.ended or progress.phase == "predict"):
            microbatch = None
        if microbatch is None and (progress.phase == "train" or not progress.passes):
            return compute_loss(model, inputs, *args, **kw)
        kw |= dict(zip(("return_outputs", "num_items_in_batch"), args, strict=False))
        counts = self._counts(inputs, kw.get("num_items_in_batch"))
        if counts.given is not None:
            kw["num_items_in_batch"] = counts.given
        if microbatch is None:  # Only the Trainer's own metric gets this loss.
            with self._computing(model, counts):
                result = compute_loss(model, inputs, **kw)
            return self._for_own_metric(result, counts)

        self.computed = True
        calls = microbatch.marks + len(microbatch.calls)
        with self._computing(model, counts):
            result = compute_loss(model, inputs, **kw)
        loss, outputs = result if isinstance(result, tuple) else (result, None)
        self._host.supply(outputs)

        divisor = self._observer.divisor_of(loss)
        if microbatch.marks + len(microbatch.calls) > calls:
            loss = self._weigh_call(loss, counts, divisor)
        else:
            loss = loss.mean() if self._trainer.args.n_gpu > 1 else loss
            loss = self._weigh(loss, counts, divisor)
        if progress.phase != "train":
            return self._for_own_metric(result, counts)
        return (loss, outputs) if isinstance(result, tuple) else loss

    def _weigh_call(self, loss: Tensor, counts: Counts, divisor: int | None) -> Tensor:
        """Deal with a loss from `weighted_loss` that was seen divided by `divisor`."""
        undivided = self._undivided(loss, divisor, counts) if self._weighs else loss
        return self._hand_over(undivided, counts, share=1 / self._window)

    def _undivided(self, loss: Tensor, divisor: int | None, counts: Counts) -> Tensor:
        """Undo a subclass's division of a `weighted_loss`. If it went unseen, the value tells."""
        if divisor:
            return loss * divisor
        microbatch, counted = self._state.progress.microbatch, counts.given is not None
        evaluates = self._state.phase == "eval"
        if microbatch is None or not self._division.left_to_subclass(counted=counted or evaluates):
            return loss
        call = next(chain(microbatch.calls[-1:], calls_behind(loss)), None)
        if call is None or call.compiled:
            return loss
        return loss * self._division.window_between(loss.detach(), call.mean())

    def _for_own_metric(self, result: Any, counts: Counts) -> Any:
        """The Trainer averages the ranks' losses, so give a rank's mean its share of the labels."""
        labels, per_rank = counts.labels, counts.per_rank
        if not self._stock or labels is None or per_rank is None or self._ranks_in_count() == 1:
            return result
        loss, *others = result if isinstance(result, tuple) else (result,)
        share = (labels / per_rank).to(loss.device)
        loss = torch.where(share == 0, 0.0, loss * share)
        return (loss, *others) if isinstance(result, tuple) else loss

    def _computing(self, model: Any, counts: Counts) -> ExitStack:
        stack = ExitStack()
        if self._weighs:
            # A count for each rank replaces the Trainer's factor, which it puts on any loss.
            self._averages_tokens = off = WatchedSetting()
            args = self._trainer.args
            stack.enter_context(patch.object(args, "average_tokens_across_devices", off))
        evaluates, amend = self._state.phase == "eval", None
        own_code = not self._stock_method or self._trainer.compute_loss_func is not None
        counted = evaluates or counts.given is not None  # An evaluation runs training's code.
        if may_divide := own_code and self._division.left_to_subclass(counted=counted):
            stack.enter_context(self._division.marking_windows())
        if self._follows_model:
            if not self._stock_method:
                self._observer.follow(model)
            if self._weighs and self._stock_head and counts.per_rank is not None:
                share = None if self._stock_count else 1 / self._window
                amend = partial(_as_share, counts.per_rank, share)
        if self._follows_model or may_divide or (self._measures and evaluates):
            stack.enter_context(self._observer.watching(amend))
        return stack

    def _counts(self, inputs: Any, items: Any) -> Counts:
        labels = models.count_labels(inputs, shifted=self._shifted)
        labels = None if labels is None else labels.to(self._device)
        counts = Counts(labels, of_tokens=models.labels_tokens(inputs))
        if items is None:
            return counts
        items = torch.as_tensor(items)
        # An evaluation keeps the NaN of a batch with no label, which the Trainer leaves out.
        least = int(self._state.phase == "train")
        per_rank = items.flatten()[0].clamp(min=least) / self._ranks_in_count()
        if self._stock and labels is not None:
            # Some heads divide by the count and some ignore it. With this one, all give a mean.
            given = labels.clamp(min=least)
        else:
            given = WatchedCount.of(per_rank if self._weighs else items)
        return counts._replace(per_rank=per_rank.to(self._device), given=given)

    def _weigh(self, loss: Tensor, counts: Counts, divisor: int | None) -> Tensor:
        """Deal with a loss that is not from `weighted_loss`, and was seen divided by `divisor`."""
        labels, per_rank, given, _ = counts
        divided = isinstance(given, WatchedCount) and given.divided
        seen = self._targets_behind(loss)
        if self._stock and labels is not None:
            if seen is None:  # A regression, a fused kernel, or several cross-entropies.
                return self._weigh_mean(loss, counts, labels, labels)
            by_given = seen.total is not None and given is not None
            return self._weigh_mean(loss, counts, given if by_given else seen.weight, seen.weight)
        # A stock loss that takes a mean does no more, whatever else the count was used for.
        for_other_use = self._stock_loss and not WatchedCount.divided_a_loss
        mean_is_final = self._known_head and (not divided or for_other_use)
        if seen is not None and seen.total is None and mean_is_final:
            return self._weigh_mean(loss, counts, seen.weight, seen.weight)
        if per_rank is None or not divided:
            self._take_plain_mean(loss, counts, divisor)
            return loss
        if not WatchedCount.divided_a_loss:
            self._warn_where_joined(ONLY_READ)
        may_have_factor = seen is None and not self._averages_tokens.asked
        if self._weighs and self._ranks_in_count() > 1 and may_have_factor:
            self._state.warn_once(_OWN_RANK_FACTOR)
        weight = labels if labels is not None and self._stock_count else per_rank / self._window
        total = at_least_single(loss).to(self._device) * per_rank
        if seen is not None and seen.total is not None and self._stock_count:
            weight = seen.weight.to(self._device)
        if self._weighs:
            return self._hand_over(weighted_loss(total, weight), counts, weight / per_rank)
        self._host.supply(loss=quotient(total.detach(), weight))
        return loss

    def _targets_behind(self, loss: Tensor, edits: int = 0) -> Targets | None:
        """Return the targets that reached the loss, if it is the model's own."""
        observer = self._observer
        if self._follows_model and (self._stock_method or observer.is_models_own(loss, edits)):
            return observer.targets
        return None

    def _weigh_mean(self, loss: Tensor, counts: Counts, divisor: Any, weight: Tensor) -> Tensor:
        """Weigh a loss that is a sum over `divisor`."""
        labels, per_rank = counts.labels, counts.per_rank
        share = 1 / self._window if per_rank is None or labels is None else labels / per_rank
        total = at_least_single(loss).to(self._device) * divisor.to(self._device)
        return self._hand_over(weighted_loss(total, weight.to(self._device)), counts, share)

    def _take_plain_mean(self, loss: Tensor, counts: Counts, divisor: int | None) -> None:
        """Tell the run of a mean that keeps the Trainer's gradients."""
        division, mean = self._division, loss.detach()
        if self._stock_method and counts.given is not None and not self._measures:
            mean = mean / self._ranks_in_count()
        if divisor := divisor or (self._window if division.declared else None):
            mean = at_least_single(mean) * divisor
        evaluates = self._measures and self._state.phase == "eval"
        if evaluates and (weight := self._evaluated_targets(loss, counts)) is not None:
            self._weigh_mean(mean, counts, weight, weight)
            return
        message = _PLAIN_MEAN.format(model=type(self._state.model).__name__)
        unseen = not divisor and division.left_to_subclass(counted=counts.given is not None)
        if self._weighs or unseen:
            self._warn_where_joined(message + _NOBODY_DIVIDES if unseen else message)
        self._host.supply(loss=mean)

    def _evaluated_targets(self, loss: Tensor, counts: Counts) -> Tensor | None:
        """Return what an evaluation's plain mean is over, or `None` for the batch's rows."""
        if (seen := self._observer.targets_of_mean(loss)) is not None:
            return seen.weight
        # The Trainer takes such a loss to be over its count of labels, and so does TRL, whose
        # evaluation passes no count. A loss that had the count and ignored it may be anything.
        expected = counts.given is None and not self._division.left_to_trainer(counted=True)
        labels = counts.labels if self._known_head or expected else None
        if counts.of_tokens and (labels is None or not expected):
            model, guess = type(self._state.model).__name__, "rows" if labels is None else "labels"
            self._state.warn_once(
                _LABELS_OR_ROWS.format(model=model, guess=guess), topic="batch size"
            )
        return labels

    def _warn_where_joined(self, message: str) -> None:
        trainer = self._trainer
        joins = self._window > 1 or trainer.args.world_size > 1
        if self._measures and joins and self._state.phase == "train":
            self._state.warn_once(message)

    def take_mean(self, loss: Tensor, inputs: Any) -> None:
        """Take the loss of an evaluation step that went around `compute_loss`."""
        labels = self._counts(inputs, None).labels
        microbatch = self._state.progress.microbatch
        if not self._known_head or labels is None or (microbatch and microbatch.calls):
            self._host.supply(loss=loss)
        else:
            weighted_loss(at_least_single(loss).to(self._device) * labels, labels)

    def _hand_over(self, loss: Tensor, counts: Counts, share: Tensor | float) -> Tensor:
        if self._state.phase != "train":
            self._host.supply(loss=loss)
            return loss
        divides = self._division.left_to_trainer(counted=counts.given is not None)
        self.logged_share = share if self._weighs and not divides else 1.0
        if not self._own_step:
            again = self._trainer.accelerator.gradient_accumulation_steps  # Not 1 in 5.2.
            again = 1 if self._trainer.is_deepspeed_enabled else again  # The engine tells its own.
            return self._host.weigh(loss, again * (self._window if divides else 1))
        weighed = self._host.weigh(loss)
        if weighed is not loss and weighed.requires_grad:
            self._division.undo_in_backward(weighed)
        return weighed

    @property
    def _window(self) -> int:
        training = self._state.phase == "train"
        return self._trainer.current_gradient_accumulation_steps if training else 1

    def _ranks_in_count(self) -> int:
        trainer = self._trainer
        if not trainer.args.average_tokens_across_devices:
            return 1
        return trainer.accelerator.num_processes // trainer.get_tp_size()


def _as_share(
    per_rank: Tensor, share: float | None, loss: Tensor, total: Tensor, weight: Tensor, count: Any
) -> Tensor:
    """Make all of a stock model's loss a share of the window's, before `compute_loss` changes it.

    What the model adds to `total / count`, such as a router's loss, is a mean of this microbatch.
    """
    if not WatchedCount.divided:  # The count is not the window's.
        return loss
    total, weight, per_rank = (each.to(loss.device) for each in (total, weight, per_rank))
    main = total / (count.to(loss.device) if isinstance(count, Tensor) else count)
    return main + (loss - main) * (weight / per_rank if share is None else share)


def _overrides(trainer: Any, *methods: str) -> bool:
    return any(
        name in vars(trainer) or getattr(type(trainer), name) is not getattr(Trainer, name)
        for name in methods
    )
