"""The exact loss and gradient of a step."""

from collections.abc import Iterable
from typing import get_args

import torch
from torch import Tensor

from stepwatch.callbacks.row_guard import may_drop_steps, step_is_dropped
from stepwatch.core.builtin import BuiltIn, Cells
from stepwatch.core.callback import Row
from stepwatch.core.progress import Pass
from stepwatch.loss.entry import DIVISOR, FIELDS, TOTAL, WEIGHT
from stepwatch.loss.scaler import Scaling
from stepwatch.metrics import RatioOfSums
from stepwatch.metrics.grouped import Cell
from stepwatch.metrics.reductions import sums


class MicrobatchLoss(BuiltIn):
    """Makes each step's gradient and logged loss those of the joined batch of all ranks.

    That takes a loss from `weighted_loss`. A plain mean keeps the host's gradients, weighs 1, and
    is logged undivided.

    | Key | Value |
    |---|---|
    | `train/loss` | `sum(total) / sum(weight)` over the step. Left out if the weight is 0. |
    | `train/weight` | `sum(weight)` over the step. |
    | `train/epoch_loss` | The same ratio over the epoch, without steps that a guard dropped. |
    | `eval/loss`, or `eval/loss/<loader>` | The same ratio over an evaluation pass. |

    Args:
        scaling: `"microbatch"` averages the microbatches' means instead, over as many as ran.

    Example:
        >>> callbacks = [MicrobatchLoss()]
    """

    def __init__(self, scaling: Scaling = "weight") -> None:
        super().__init__()
        if scaling not in get_args(Scaling):
            raise ValueError(f"scaling must be 'weight' or 'microbatch', not {scaling!r}.")
        self._scaling = scaling
        self._pass_loss = RatioOfSums()

    def _identity(self) -> str:
        return "MicrobatchLoss"

    def _settings(self) -> str:
        return f"scaling={self._scaling!r}"

    def _claims(self) -> Iterable[str]:
        return "train/loss", "train/weight", "train/epoch_loss", "eval/loss"

    def _start(self) -> None:
        self._run.loss.scaling = self._scaling
        self._run.loss.outside_terms.watch()
        self._may_drop = may_drop_steps(self._run)
        self._before_step: Tensor | None = None  # The epoch's sums, should this step be dropped.

    def _on_pass_start(self, current: Pass) -> None:
        if not current.earlier:
            self._pass_loss.reset()
        if current.phase == "train":
            self._before_step = None

    def _on_loss(self, entry: Tensor) -> None:
        if self._may_drop and self._before_step is None and self._run.phase == "train":
            self._before_step = self._pass_sums()
        self._pass_loss.update(entry[TOTAL], entry[DIVISOR])

    def _post_step(self) -> Cells:
        before, self._before_step = self._before_step, None
        if before is not None and step_is_dropped(self._run):
            self._pass_loss.total.copy_(before[0])
            self._pass_loss.weight.copy_(before[1])
        loss, topology = self._run.loss, self._run.topology
        cells: Cells = {"step": Cell(sums(FIELDS), loss.window.clone())}
        if self._run.ranks.size > 1:
            # Ranks that share a batch must agree on its weight, or they do not share one.
            shares = [float(topology.leads), 1 / topology.copies]
            cells["weights"] = Cell(sums(2), torch.stack([loss.window[WEIGHT] * s for s in shares]))
        return cells

    def _post_pass(self, current: Pass) -> Cells:
        if current.phase == "predict":
            return {}
        key = "train/epoch_loss" if current.phase == "train" else "eval/loss"
        key = key if current.name is None else f"{key}/{current.name}"
        return {key: Cell(sums(2), self._pass_sums())}

    def _pass_sums(self) -> Tensor:
        return torch.stack([self._pass_loss.total, self._pass_loss.weight])

    def _finish(self, cells: Cells, step: int) -> Row:
        values = {key: cell.values.tolist() for key, cell in cells.items()}
        if "step" not in values:
            return {str(key): total / weight for key, (total, weight) in values.items() if weight}
        total, divisor, weight, entries = values["step"]
        if not entries:
            return {}
        weight, mean_of_copies = values.get("weights", (weight, weight))
        if abs(weight - mean_of_copies) > 1e-9 * weight:
            raise RuntimeError(
                f"Ranks that split the model between them gave different weights in step {step}, "
                "so they do not see the same batch. Pass the ranks that see different batches, "
                "and whose gradients are averaged, as data_parallel_group=."
            )
        loss = {"train/loss": total / divisor} if weight else {}
        return loss | {"train/weight": weight}
