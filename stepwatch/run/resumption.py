"""How the passes that a checkpoint was taken in go on."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwatch.core.progress import Pass, is_restorable, length_of
from stepwatch.run.metric_states import MetricStates
from stepwatch.run.reports.pending_row import PendingRow


class OpenEvaluation(NamedTuple):
    """How far an evaluation had got.

    Attributes:
        step: The training step that it followed.
        length: Of its loader, if that has one.
    """

    scope: str
    step: int
    microbatches: int
    length: int | None

    @classmethod
    def of(cls, current: Pass, step: int) -> "OpenEvaluation":
        unfinished = current.microbatch is not None and not current.microbatch.ended
        length = current.whole_length or length_of(current.loader)
        return cls(current.scope, step, current.earlier + current.microbatches - unfinished, length)

    def goes_on_with(self, loader: object) -> bool:
        """Whether the loader has been restored, or is what remained."""
        shorter = (length := length_of(loader)) is not None and length < (self.length or 0)
        return shorter or is_restorable(loader)


@dataclass
class Resumption:
    """What a checkpoint says of its open passes, until they go on.

    Attributes:
        fresh: Whether there has been no training pass since.
        means: What the evaluation had logged.
    """

    fresh: bool = False
    epoch: dict[str, Any] | None = None
    evaluation: OpenEvaluation | None = None
    means: dict[str, list[float]] = field(default_factory=dict)

    def go_on_training(self, current: Pass) -> bool:
        """Return whether this epoch is the one that was open."""
        epoch, self.epoch = self.epoch, None
        current.follows_resume, self.fresh = self.fresh, False
        current.earlier = epoch["microbatches"] if epoch else 0
        return epoch is not None

    def go_on_evaluating(
        self, current: Pass, row: PendingRow, metrics: MetricStates, *, step: int, allowed: bool
    ) -> bool:
        """The same. An evaluation that begins anew does so without the saved metrics."""
        if (saved := self.evaluation) is None or saved.scope != current.scope:
            return False
        means, self.means, self.evaluation = self.means, {}, None
        if saved.step == step:
            current.whole_length = saved.length
            if allowed and saved.microbatches and saved.goes_on_with(current.loader):
                current.earlier = saved.microbatches
                row.go_on_from(means)
                return True
        metrics.forget(saved.scope)
        return False


def describe_gap(current: Pass) -> str | None:
    """After an evaluation that was resumed: say if its batches do not add up."""
    seen = current.earlier + current.microbatches
    if current.whole_length in (None, seen):
        return None
    return (
        f"The checkpoint was taken in this evaluation, whose values now cover {seen} batches "
        f"where its loader has {current.whole_length}. Unless you limit the batches, the loader "
        "did not go on from where it was. Restore it too, or save outside evaluations."
    )
