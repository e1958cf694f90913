"""How fast a run trains, and what holds it back."""

from stepwatch.callbacks.arguments import positive
from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.callbacks.throughput.speeds import Speeds
from stepwatch.callbacks.throughput.timeline import Activity, Timeline
from stepwatch.callbacks.throughput.waits import Waits
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.hooks import early, late
from stepwatch.core.progress import WEIGHT, Event
from stepwatch.core.schedule import At, Every
from stepwatch.core.state import State
from stepwatch.distributed import devices

_NAMES = ("steps_per_second", "weight_per_second", "data_wait_share", "slowest_rank", "mfu")


class Throughput(Callback):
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

    Examples:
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
        self._flops_per_weight = positive("flops_per_weight", flops_per_weight, 0.0)
        self._flops_per_step = positive("flops_per_step", flops_per_step, 0.0)
        self._peak_flops = positive("peak_flops", peak_flops, 0.0)

    def declare(self) -> Declaration:
        keys = [f"throughput/{name}" for name in _NAMES]
        return Declaration(settings=str(self._schedule), keys=keys)

    @early
    def on_run_start(self, state: State) -> None:
        self._timeline = Timeline(devices.accelerator_of(state.main_device))
        self._waits = Waits(state, self._timeline)
        flops = self._flops_per_step, self._flops_per_weight, self._peak_flops
        self._speeds = Speeds(state, self._timeline, flops)
        self._after_item = False
        self._pause_hides_work = False  # Nobody says when it ends, and training goes on in it.
        drop_at_end(state, self, "_timeline", "_waits", "_speeds")
        if state.ranks.size > 1 and state.progress.training and not state.schedule.never:
            self._waits.attach()

    @early
    def on_epoch_start(self, state: State) -> None:
        self._timeline.recording = state.schedule.due(state.progress.steps + 1)
        self._begin(state, Activity.LOADING)

    @early
    def on_microbatch_start(self, state: State) -> None:
        self._begin(state, Activity.WORKING)

    @early
    def on_gradients_ready(self, state: State) -> None:
        self._begin(state, Activity.WORKING)

    @late
    def on_train_step_end(self, state: State) -> None:
        marks = self._timeline.cut(record_next=state.schedule.due(state.step + 1))
        seen_backward, self._waits.seen_backward = self._waits.seen_backward, False
        hidden, self._pause_hides_work = self._pause_hides_work, False
        if state.schedule.due(state.step):
            losses, leads = state.losses, state.inventory.topology.leads
            self._speeds.update(
                [] if hidden else marks,
                losses.window[WEIGHT] * leads,
                had_loss=bool(losses.kinds - {"unseen"}),
                seen_backward=seen_backward,
            )
            state.log("throughput", self._speeds, exact=True)

    @early
    def on_epoch_end(self, state: State) -> None:
        self._begin(state, Activity.PAUSED)
        if state.progress.pending_training:
            self._timeline.begin(Activity.WORKING)
            self._pause_hides_work |= state.progress.passes[-1].abandoned

    @early
    def on_progress(self, state: State, event: Event) -> None:
        match event.name:
            case "fetch" | "evaluation_setup":
                if self._after_item:  # The host's code came between. Lightning's has a collective.
                    self._timeline.relabel(Activity.WAITING)
                self._begin(state, Activity.LOADING if event.name == "fetch" else Activity.PAUSED)
            case "item_end" if self._timeline.activity != Activity.PAUSED:
                self._begin(state, Activity.LOADING)
                self._after_item = True
            case "fetched":
                self._begin(state, Activity.WORKING)
            case "checkpoint":
                self._begin(state, Activity.PAUSED)
                self._pause_hides_work |= state.progress.pending_training is not None
            case "exchange":
                self._waits.begin()
            case "exchanged":
                self._waits.end()
            case "report":
                self._speeds.read_marks()

    def _begin(self, state: State, activity: Activity) -> None:
        self._after_item = False
        if not state.graph.active:
            self._timeline.begin(activity if state.phase == "train" else Activity.PAUSED)
