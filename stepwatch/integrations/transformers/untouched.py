"""The total and weight behind the Trainer's loss, for `MicrobatchLoss(scaling="host")`."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch import Tensor

from stepwatch.compat.tensors import at_least_single
from stepwatch.integrations.transformers.loss import ONLY_READ, Counts, TrainerLoss
from stepwatch.integrations.transformers.watched import WatchedCount, WatchedSetting
from stepwatch.loss.weighted import weighted_loss

_OWN_RANK_FACTOR = (
    "Your compute_loss divides by num_items_in_batch, which counts all ranks. If it also "
    "multiplies by the number of processes, train/loss is too large by that factor. Multiply only "
    "`if self.args.average_tokens_across_devices`, as the Trainer does."
)


class UntouchedLoss(TrainerLoss):
    """Lets `compute_loss` have the Trainer's own count and settings, and works back from there."""

    def _computing(self, model: Any, counts: Counts) -> ExitStack:
        stack, args = super()._computing(model, counts), self._trainer.args
        self._averages_tokens = setting = WatchedSetting(True)
        if args.average_tokens_across_devices and counts.given is not None:
            stack.enter_context(patch.object(args, "average_tokens_across_devices", setting))
        return stack

    def _without_rank_factor(self, loss: Tensor) -> Tensor:
        ranks = self._ranks_in_count() if self._averages_tokens.asked else 1
        return loss if ranks == 1 else at_least_single(loss) / ranks

    def _weigh_call(self, loss: Tensor, counts: Counts, divisor: int | None) -> Tensor:
        value = self._without_rank_factor(self._undivided(loss, divisor, counts))
        if self._state.phase == "train":
            return self._state.losses.weigh_returned(loss, 1, value)
        self._host.supply(loss=value)
        return loss

    def _weigh(self, loss: Tensor, counts: Counts, divisor: int | None) -> Tensor:
        value = at_least_single(self._without_rank_factor(loss.detach())).to(self._device)
        # The Trainer puts its factor on the model's loss in place.
        found = self._total_and_weight(value, counts, loss, int(self._averages_tokens.asked))
        if found is None:
            self._take_plain_mean(value if self._averages_tokens.asked else loss, counts, divisor)
        elif self._state.phase != "train":
            weighted_loss(*found)
        elif loss.requires_grad:
            self._state.losses.count_as(loss, *found)
        return loss

    def _total_and_weight(
        self, value: Tensor, counts: Counts, loss: Tensor, edits: int
    ) -> tuple[Tensor, Tensor] | None:
        labels, per_rank, seen = counts.labels, counts.per_rank, self._targets_behind(loss, edits)
        divided = per_rank is not None and WatchedCount.divided
        for_other_use = self._stock_loss and not WatchedCount.divided_a_loss
        targets = labels if seen is None else seen.weight.to(self._device)
        if seen is not None and seen.total is None and self._known_head:
            divided &= not for_other_use
        self._state.losses.by_weight = divided
        if per_rank is None or not divided:
            stock = self._follows_model and self._stock_head and self._stock_method
            is_mean = stock or (self._known_head and seen is not None and seen.total is None)
            return (value * targets, targets) if is_mean and targets is not None else None
        count = per_rank * self._ranks_in_count()
        if seen is not None and seen.total is not None and self._stock_head:
            # What the model adds, such as a router's loss, is a mean of this microbatch.
            total, weight = (each.detach().to(self._device) for each in (seen.total, seen.weight))
            return total + (value - total / count) * weight, weight
        if not WatchedCount.divided_a_loss:
            self._warn_where_joined(ONLY_READ)
        if self._ranks_in_count() > 1 and not self._averages_tokens.asked:
            self._state.warn_once(_OWN_RANK_FACTOR)
        if targets is None or not self._stock_count:
            targets = per_rank / self._window
        return value * count, targets
