"""The exact loss and gradient of a step."""

from collections.abc import Mapping
from typing import Any, Self, cast, get_args

import torch
from torch import Tensor
from torch.utils.data import BatchSampler

from stepwatch.compat.metrics import unsynced_copy
from stepwatch.compat.tensors import foreach_copy_
from stepwatch.compat.trees import tensors_in
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import name_loader
from stepwatch.core.hooks import early, late, told_of
from stepwatch.core.progress import DIVISOR, FIELDS, TOTAL, WEIGHT, Event, Pass, length_of
from stepwatch.core.state import Row, State
from stepwatch.distributed.topology import Topology
from stepwatch.loss.scaler import Scaling
from stepwatch.metrics import RatioOfSums, StepAccumulator, reductions
from stepwatch.metrics.accumulator import Partial, Partials

_SIZE_UNKNOWN = (
    "The loss of the {loader} is a plain mean, and MicrobatchLoss cannot tell a batch's size: "
    "its tensors have no first dimension in common. Such a batch weighs 1, so eval/loss depends "
    "on the batch size. Make the loss with sw.weighted_loss(total, count)."
)
_OTHER_BATCHES = (
    "Ranks that split the model between them gave different weights in step {step}, so they do not "
    "see the same batch. Pass the ranks that see different batches, and whose gradients are "
    "averaged, as data_parallel_group=."
)
_SUMS = reductions.sums(1)
_STEPS_AT_ONCE = 100


class StepLoss(StepAccumulator):
    """Computes a step's `loss` and `weight`.

    Args:
        topology: If there are several ranks.
    """

    sums: Tensor

    def __init__(
        self, topology: Topology | None = None, device: torch.device | None = None
    ) -> None:
        super().__init__()
        # Ranks that share a batch must agree on its weight, or they do not share one.
        shares = [1, topology.leads, 1 / topology.copies] if topology else []
        self._shares = torch.tensor(shares, dtype=torch.float64, device=device) if shares else None
        self.add_state("sums", torch.zeros(FIELDS, dtype=torch.float64), "sum")

    def update(self, sums: Tensor) -> None:
        """Take a copy of the step's. No graph holds this state, so it need not stay in place."""
        vars(self)["sums"] = sums if self._shares is None else self._shares.outer(sums)

    def take(self) -> Partials:
        return {"sums": Partial(_SUMS, self.sums)}

    def with_states(self, merged: Mapping[Any, Partial]) -> Self:
        copy = unsynced_copy(self, {})
        vars(copy)["sums"] = merged["sums"].values
        return copy

    def compute(self) -> Row:
        sums = self.sums.tolist()
        (total, divisor, _, entries), leaders = (sums, sums) if self._shares is None else sums[:2]
        if not entries:
            return {}
        return ({"loss": total / divisor} if leaders[WEIGHT] else {}) | {"weight": leaders[WEIGHT]}

    def finish(self, step: int) -> Row:
        if self._shares is not None:
            _, weight, mean_of_copies = (each[WEIGHT] for each in self.sums.tolist())
            if abs(weight - mean_of_copies) > 1e-9 * weight:
                raise RuntimeError(_OTHER_BATCHES.format(step=step))
        return self.compute()


class MicrobatchLoss(Callback):
    """Makes each step's gradient and logged loss those of the joined batch of all ranks.

    That takes a loss from `weighted_loss`. A plain mean keeps the host's gradients, and is logged
    undivided. It weighs 1 in training, and its batch's size in evaluation.

    | Key | Value |
    |---|---|
    | `train/loss` | `sum(total) / sum(weight)` over the step. Left out if the weight is 0. |
    | `train/weight` | `sum(weight)` over the step. |
    | `train/epoch_loss` | The same ratio over the epoch, without steps that a guard dropped. |
    | `train/epoch_loss/<loader>` | That, for a training loader with a name. |
    | `eval/loss`, or `eval/loss/<loader>` | The same ratio over an evaluation pass. |

    Args:
        scaling: `"microbatch"` averages the microbatches' means instead, over as many as ran.
            `"host"` logs the same keys as `"weight"`, and leaves the gradients as they are.

    Examples:
        >>> callbacks = [MicrobatchLoss()]
    """

    def __init__(self, scaling: Scaling = "weight") -> None:
        super().__init__()
        if scaling not in get_args(Scaling):
            raise ValueError(f"scaling must be 'weight', 'microbatch' or 'host', not {scaling!r}.")
        self._scaling = scaling
        self._pass_loss = RatioOfSums()
        self._pass_loss.between_steps = True

    def declare(self) -> Declaration:
        keys = "train/loss", "train/weight", "train/epoch_loss", "eval/loss"
        return Declaration("MicrobatchLoss", f"scaling={self._scaling!r}", keys)

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()  # The run saves the metrics next.
        return super().state_dict()

    @early
    def on_run_start(self, state: State) -> None:
        state.losses.weigh(self._scaling)
        topology = state.inventory.topology if state.ranks.size > 1 else None
        self._step_loss = StepLoss(topology, state.device)
        self._steps: list[Tensor] = []  # Those whose sums the epoch's loss has yet to get.
        # Of a step that began in an earlier epoch: its sums in this one, and the last entry.
        self._rest: Tensor | None = None
        self._last_entry: Tensor | None = None

    @early
    def on_epoch_start(self, state: State) -> None:
        if not state.progress.passes[-1].earlier:
            self._pass_loss.reset()

    @early
    def on_microbatch_end(self, state: State) -> None:
        self._add_microbatch(state)

    @told_of("late_loss", "report", "discard")
    def on_progress(self, state: State, event: Event) -> None:
        if event.name == "late_loss":
            self._add_microbatch(state)
        elif event.name == "report" and len(self._steps) >= _STEPS_AT_ONCE:
            self._catch_up()
        elif event.name == "discard" and self._rest is not None:
            self._rest = self._rest.masked_fill(event.detail, 0.0)

    @early
    def on_checkpoint(self, state: State) -> None:
        self._catch_up()  # A subclass may have a `state_dict` of its own.

    @late
    def on_train_step_end(self, state: State) -> None:
        self._step_loss.update(sums := state.losses.ledger.copy_window())
        if self._rest is not None:
            self._add_microbatch(state)  # A graph may have held its end.
        self._add_step(state, sums)
        self._rest = None
        state.log("train", self._step_loss, exact=True, finish=StepLoss.finish)

    @late
    def on_epoch_end(self, state: State) -> None:
        if state.phase == "train":  # It may end inside a step.
            self._add_step(state, state.losses.window)
            self._catch_up()
            self._rest = (
                torch.zeros_like(state.losses.window) if state.progress.microbatches else None
            )
        if state.phase != "predict":
            key = "train/epoch_loss" if state.phase == "train" else "eval/loss"
            key += "" if state.loader is None else f"/{state.loader}"
            state.log(key, self._pass_loss, exact=True)

    def _add_step(self, state: State, sums: Tensor) -> None:
        # During an evaluation, the metric has other states than these.
        self._epoch = self._pass_loss.total, self._pass_loss.weight
        self._steps.append(
            state.progress.unless_skipped(sums if self._rest is None else self._rest)
        )

    def _catch_up(self) -> None:
        if steps := vars(self).get("_steps"):
            self._steps = []
            # One after another, so that no bit depends on how many have waited.
            terms = torch.stack(self._epoch)[None], torch.stack(steps)[:, TOTAL : DIVISOR + 1]
            foreach_copy_(self._epoch, torch.cat(terms).cumsum(0)[-1].unbind())

    def _add_microbatch(self, state: State) -> None:
        progress, loss = state.progress, self._pass_loss
        if progress.phase == "train" and self._rest is None:  # The step will add its sums.
            return
        if (microbatch := progress.microbatch) is None or (entry := microbatch.entry) is None:
            return
        if progress.phase == "train":
            if entry is not self._last_entry and not state.graph.active:
                self._rest, self._last_entry = entry + cast(Tensor, self._rest), entry
        elif not (microbatch.plain and progress.phase == "eval"):
            loss.update(entry[TOTAL], entry[DIVISOR])
        elif size := self._batch_size(state):
            loss.update(entry[TOTAL] * size, size)

    def _batch_size(self, state: State) -> int:
        current = state.progress.passes[-1]
        if planned := _planned_size(current):  # It holds however the batch is laid out.
            return planned
        sizes = {tensor.size(0) for tensor in tensors_in(state.batch) if tensor.ndim}
        if len(sizes) == 1:
            return sizes.pop()
        if state.ranks.size > 1 or length_of(current.loader) != 1:
            loader = name_loader(current.phase, current.name)
            state.warn_once(_SIZE_UNKNOWN.format(loader=loader), topic="batch size")
        return 1


def _planned_size(current: Pass) -> int:
    """Return how many rows a `DataLoader` has put into the present batch, or 0."""
    batches = getattr(current.loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or not current.itemized:
        return 0
    if (rows := length_of(batches.sampler)) is None:
        return 0
    before = current.skipped + current.microbatches - 1
    return max(0, min(batches.batch_size, rows - before * batches.batch_size))
