"""An evaluation that a checkpoint was taken in."""

from typing import NamedTuple

from stepwatch.core.progress import Pass, is_restorable, length_of


class OpenEvaluation(NamedTuple):
    """How far it had got.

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
