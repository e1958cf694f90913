"""A pass that is driven by iterating over its batches, and may be left with `break`."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from stepwatch.compat.distributed import joinable
from stepwatch.core.progress import Pass, Phase
from stepwatch.run.joining import Joining, unwatched
from stepwatch.run.run import Run

Batch = TypeVar("Batch")


def batches_of(
    run: Run, loader: Iterable[Batch], phase: Phase, name: str | None
) -> Iterator[Batch]:
    if run.apart:
        yield from unwatched(run, loader)
        return
    run.end_abandoned()
    batches: Iterable[Batch] = loader
    if phase == "train":
        while run.progress.passes:  # An earlier epoch that was left, but is still referred to.
            run.end_pass()
        if run.resumed.epoch and run.resumed.epoch["complete"]:
            # A stateful loader has nothing left of that epoch. Any other begins the next.
            rest = iter(loader)
            if first := list(islice(rest, 1)):
                run.end_resumed_epoch()
            batches = chain(first, rest) if first else ()
        if run.ranks.size > 1 and (ddp := joinable(run.setup.model)) is not None:
            batches = Joining(run, ddp, batches)
    run.begin_pass(phase, loader, name)
    current = run.progress.passes[-1]
    first_was_idle = False
    for batch in batches:
        run.begin_microbatch(batch)
        try:
            yield batch
        except GeneratorExit:
            # A break or an error. Nothing can be raised from here, so the pass ends later.
            current.abandoned = True
            raise
        if not _return_to(run, current):
            raise RuntimeError("This loop.epoch() has ended, since another one has begun.")
        run.end_item()
        run.dispatcher.notify("fetch")
        first_was_idle |= not current.leaves_traces
    if phase == "eval" and first_was_idle and current.leaves_traces:
        warnings.warn(
            "The first batches of this evaluation had no loss or outputs. If something reads "
            "ahead of loop.epoch(), the last ones are missing from its values: put that "
            "inside, as in loop.epoch(prefetch(loader)).",
            stacklevel=3,
        )
    run.end_pass()
    if isinstance(batches, Joining):
        yield from batches.rest()


def _return_to(run: Run, current: Pass) -> bool:
    """End the passes that were begun inside this one, and say whether it is still open."""
    if current not in run.progress.passes:
        return False
    while run.progress.passes[-1] is not current:
        run.end_pass()
    return True
