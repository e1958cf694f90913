"""Hand-written loops may evaluate or save at the top of their body, ahead of the batch's work."""

from collections.abc import Sequence

from stepwatch.core.progress import Pass


def pending_training(passes: Sequence[Pass]) -> Pass | None:
    """Return the training pass that has given a batch which is yet to be trained on."""
    for current in passes:
        microbatch = current.microbatch
        if current.phase == "train" and microbatch and not (microbatch.begun or microbatch.ended):
            return current
    return None
