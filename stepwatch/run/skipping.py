"""`state.skip_step`: one rank's wish becomes that of all."""

from torch import Tensor
from torch.optim import Optimizer

from stepwatch.core.capture import Capture
from stepwatch.core.errors import CaptureError
from stepwatch.core.progress import Progress
from stepwatch.distributed.holdings import held_by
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
        self._hidden: dict[Tensor, Tensor] = {}

    def ask(self, hook: Bound, condition: bool | Tensor, *, as_fused: bool = False) -> None:
        """With `as_fused`, all ranks ask alike, and the script keeps its gradients for now."""
        if self._progress.phase != "train":
            raise RuntimeError("state.skip_step() belongs in training. Check state.phase first.")
        if self._capture.active or (hook.managed and self._capture.in_region):
            raise CaptureError(
                f"{type(hook.callback).__name__} calls state.skip_step(), and a replay would step "
                "regardless. Keep sw.gradients_ready() and the optimizer's step outside the graph. "
                "Only a call with on_device=True can be captured, if the optimizer has fused=True."
            )
        if as_fused and self._inventory.in_grad:
            if condition:
                self._mark()
        elif hook.managed or not self._progress.ready:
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

    def before_step(self, optimizer: Optimizer) -> None:
        """Take away what a skipped update still has of gradients."""
        hides = self._progress.dropped and self._inventory.in_grad
        parameters = held_by(optimizer) if hides else ()
        self._hidden = {p: p.grad for p in parameters if p.grad is not None}
        for parameter in self._hidden:
            parameter.grad = None

    def after_step(self) -> None:
        """Give them back as zeros, since the optimizer may be the one that clears them."""
        while self._hidden:
            parameter, gradient = self._hidden.popitem()
            if gradient.dtype == parameter.dtype:  # Under FSDP1 it may not be.
                parameter.grad = gradient.detach().zero_()

    def _mark(self) -> None:
        self._progress.skipped.add(self._progress.steps + 1)
        self._progress.dropped = True

    def _drop(self) -> None:
        self._mark()
        self._progress.summarized, inventory = False, self._inventory
        inventory.source.drop([p for p in inventory.parameters if not inventory.waits(p)])
