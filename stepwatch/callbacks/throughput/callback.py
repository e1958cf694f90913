"""How fast a run trains, and what holds it back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepwatch.callbacks.pending import pending_training
from stepwatch.callbacks.throughput.timeline import Activity, Mark, Timeline
from stepwatch.callbacks.throughput.waits import Waits
from stepwatch.core.arguments import positive
from stepwatch.core.builtin import BuiltIn, Cells
from stepwatch.core.callback import Row
from stepwatch.core.progress import Pass
from stepwatch.core.schedule import At, Every
from stepwatch.distributed import devices
from stepwatch.loss.entry import WEIGHT
from stepwatch.metrics.grouped import Cell
from stepwatch.metrics.reductions import sums

_NAMES = ("steps_per_second", "weight_per_second", "data_wait_share", "slowest_rank", "mfu")


class Throughput(BuiltIn):
    """Logs the speed of a step, from the end of the one before, without evaluation and checkpoints.

    On an accelerator the times are the device's own, from events that are read at a report. It
    adds no sync and no collective.

    | Key | Value |
    |---|---|
    | `throughput/steps_per_second` | One over the step's seconds. |
    | `throughput/weight_per_second` | `train/weight` over those seconds: tokens, for example. |
    | `throughput/data_wait_share` | The share spent waiting for the loader, on the worst rank. |
    | `throughput/slowest_rank` | The rank with the most time of its own, outside collectives. |
    | `throughput/mfu` | The model's FLOPs a second, over the peak of all ranks' devices. |

    Args:
        every: Measure the steps that this divides.
        at: Measure these steps.
        flops_per_weight: Forward and backward FLOPs for one unit of weight, such as a token.
        flops_per_step: Or those of a whole step, over all ranks.
        peak_flops: What one device can do in a second, at the precision in use.

    Example:
        >>> callback = Throughput(flops_per_weight=6 * 124e6, peak_flops=989e12)
    """

    def __init__(
        self,
        *,
        every: Every = "auto",
        at: At = None,
        flops_per_weight: float | None = None,
        flops_per_step: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        super().__init__(every=every, at=at)
        counts = (flops_per_weight is not None) + (flops_per_step is not None)
        if counts != (peak_flops is not None):
            raise ValueError(
                "For MFU, Throughput needs peak_flops, and one of flops_per_weight and "
                "flops_per_step."
            )
        self._flops_per_weight = _amount("flops_per_weight", flops_per_weight)
        self._flops_per_step = _amount("flops_per_step", flops_per_step)
        self._peak_flops = _amount("peak_flops", peak_flops)

    def _claims(self) -> Iterable[str]:
        return [f"throughput/{name}" for name in _NAMES]

    def _start(self) -> None:
        run = self._run
        self._timeline = Timeline(devices.accelerator_of(run.setup))
        self._waits = Waits(run, self._timeline)
        self._unread: list[tuple[list[Mark], Tensor]] = []
        self._after_item = False
        self._pause_hides_work = False  # Nobody says when it ends, and training goes on in it.
        run.cleanup.callback(self._let_go)
        if run.ranks.size > 1 and run.setup.training and not self._schedule.never:
            self._waits.attach()

    def _on_pass_start(self, current: Pass) -> None:
        self._timeline.recording = self._schedule.due(self._run.step + 1)
        self._begin(Activity.LOADING)

    def _on_fetch(self) -> None:
        self._after_host_code(Activity.LOADING)

    def _on_evaluation_setup(self) -> None:
        self._after_host_code(Activity.PAUSED)

    def _after_host_code(self, activity: Activity) -> None:
        if self._after_item:  # The host's own code came between, and Lightning's has a collective.
            self._timeline.relabel(Activity.WAITING)
        self._begin(activity)

    def _on_microbatch_start(self, current: Pass) -> None:
        self._begin(Activity.WORKING)

    def _on_gradients(self) -> None:
        self._begin(Activity.WORKING)

    def _on_item_end(self) -> None:
        if self._timeline.activity != Activity.PAUSED:
            self._begin(Activity.LOADING)
            self._after_item = True

    def _on_checkpoint(self) -> None:
        self._begin(Activity.PAUSED)
        self._pause_hides_work |= pending_training(self._run.passes) is not None

    def _on_pass_end(self, current: Pass) -> None:
        self._begin(Activity.PAUSED)
        if pending_training(self._run.passes):
            self._timeline.begin(Activity.WORKING)
            self._pause_hides_work |= current.abandoned

    def _begin(self, activity: Activity) -> None:
        self._after_item = False
        if not self._run.capture.active:
            self._timeline.begin(activity if self._run.phase == "train" else Activity.PAUSED)

    def _post_step(self) -> Cells:
        run = self._run
        marks = self._timeline.cut(record_next=self._schedule.due(run.step + 2))
        seen_backward, self._waits.seen_backward = self._waits.seen_backward, False
        hidden, self._pause_hides_work = self._pause_hides_work, False
        if not marks:
            return {}
        seconds = torch.zeros(run.ranks.size, len(Activity), dtype=torch.float64, device="cpu")
        if not hidden:
            self._unread.append((marks, seconds))
        if self._timeline.accelerator is None:
            self._before_report()
        flags = [run.loss.weighted or run.loss.plain, seen_backward]
        return {
            "seconds": Cell(sums(len(Activity)), seconds),
            "weight": Cell(sums(1), run.loss.window[WEIGHT : WEIGHT + 1] * run.topology.leads),
            "flags": Cell(sums(2), torch.tensor(flags, dtype=torch.float64, device="cpu")),
        }

    def _before_report(self) -> None:
        for marks, seconds in self._unread:
            seconds.numpy()[self._run.ranks.rank] = self._timeline.seconds(marks)
        self._unread.clear()

    def _finish(self, cells: Cells, step: int) -> Row:
        loading, working, waiting, paused = cells["seconds"].values.unbind(1)
        had_loss, seen_backward = cells["flags"].values.tolist()
        active = loading + working + waiting
        if not active.all():  # A pause hid work, or the run failed before its events were read.
            return {}
        # While one rank writes a checkpoint, the others wait for it in their next step.
        seconds = (active.min() if paused.any() else active.mean()).item()
        weight = cells["weight"].values.item()
        row = {"steps_per_second": 1 / seconds, "data_wait_share": (loading / active).max().item()}
        if had_loss:
            row["weight_per_second"] = weight / seconds
        if seen_backward == len(active):
            row["slowest_rank"] = float((loading + working).argmax())
        if self._flops_per_step or (self._flops_per_weight and had_loss):
            flops = self._flops_per_step or self._flops_per_weight * weight
            row["mfu"] = flops / (seconds * self._peak_flops * len(active))
        return {f"throughput/{name}": value for name, value in row.items()}

    def _let_go(self) -> None:
        del self._timeline, self._waits, self._unread

    def __getstate__(self) -> dict[str, Any]:
        live = ("_timeline", "_waits", "_unread")
        return {name: v for name, v in super().__getstate__().items() if name not in live}


def _amount(name: str, value: float | None) -> float:
    return 0.0 if value is None else positive(name, value)
