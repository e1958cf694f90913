"""`state.skip_step`: one rank's wish becomes that of all."""

from torch import Tensor

from stepwatch.core.capture import Capture
from stepwatch.core.errors import CaptureError
from stepwatch.core.progress import Progress
from stepwatch.distributed.inventory import Inventory
from stepwatch.run.binding import Bound, Callbacks

BEFORE_THE_OPTIMIZER = ("on_microbatch_start", "on_microbatch_end", "on_gradients_ready")
_MEND = (
    "Call it on all, each with its own condition, or have the callback's declare() return "
    "sw.Declaration(skips_steps=True)."
)


class Skipping:
    """The ranks meet once in each update in which a managed hook may ask for a skip."""

    def __init__(
        self, callbacks: Callbacks, progress: Progress, capture: Capture, inventory: Inventory
    ) -> None:
        self._progress, self._capture, self._inventory = progress, capture, inventory
        declared = callbacks.declaring(lambda each: each.skips_steps).values()
        managed = set(map(id, callbacks.managed(*BEFORE_THE_OPTIMIZER)))
        self._schedules = [each._schedule for each in declared if id(each) in managed]
        self._asked = self._wanted = False

    def ask(self, hook: Bound, condition: bool | Tensor) -> None:
        if self._progress.phase != "train":
            raise RuntimeError("state.skip_step() belongs in training. Check state.phase first.")
        if self._capture.active or (hook.managed and self._capture.in_region):
            raise CaptureError(
                f"{type(hook.callback).__name__} calls state.skip_step(), and a replay would step "
                "regardless. Keep sw.gradients_ready() and the optimizer's step outside the graph. "
                "Only a call with on_device=True can be captured, if the optimizer has fused=True."
            )
        if hook.managed or not self._progress.ready:
            self._asked, self._wanted = True, self._wanted or bool(condition)
        elif condition:
            self._drop()

    def settle(self) -> None:
        """After the managed hooks have seen the gradients."""
        if not (self._asked or self._schedules):
            return
        step = self._progress.steps + 1
        expected = any(schedule.due(step) for schedule in self._schedules)
        asked, wanted, self._asked, self._wanted = self._asked, self._wanted, False, False
        if self._capture.in_region or not (asked or expected):
            return
        purpose = f"state.skip_step() in step {step}"
        if self._inventory.ranks.meet(purpose, wanted, mend="" if expected else _MEND)[0].highest:
            self._drop()

    def _drop(self) -> None:
        progress, inventory = self._progress, self._inventory
        progress.skipped.add(progress.steps + 1)
        progress.dropped, progress.summarized = True, False
        inventory.source.drop([p for p in inventory.parameters if not inventory.waits(p)])
