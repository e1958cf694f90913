"""Training under DDP's `join()`, where a rank that has run out leaves the others to go on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any, Generic, TypeVar

from torch import nn

from stepwatch.compat.distributed import DDP_JOIN_END, join_raises
from stepwatch.compat.patches import wrap_method
from stepwatch.loss import misuse
from stepwatch.run import checkpoint
from stepwatch.run.run import Run

Batch = TypeVar("Batch")

_END: Any = object()
_UNWATCHED = (
    "Under join(), a rank ran out of batches after step {step}. Until join() ends, nothing is "
    "logged or guarded, and no step is counted. Give every rank the same number of batches to "
    "watch them all."
)
_WEIGHTED = (
    "Under join(), a rank ran out of batches after step {step}, and a weighted_loss cannot be "
    "exact without it. Give every rank the same number of batches, with a weight of 0 for any "
    "that only fills up, or use a plain mean."
)


class Joining(Generic[Batch]):
    """Ends the epoch on all ranks where the shortest loader ends, and leaves the rest unwatched."""

    def __init__(self, run: Run, ddp: nn.Module, batches: Iterable[Batch]) -> None:
        self._run, self._ddp, self._batches = run, ddp, batches
        self._rest: Iterable[Batch] | None = None

    def __iter__(self) -> Iterator[Batch]:
        """Yield a batch as long as every rank has one."""
        batches = iter(self._batches)
        for batch in chain(batches, [_END]):
            (have,) = self._run.ranks.meet("the next batch under join()", batch is not _END)
            if not have.agreed:
                self._rest = () if batch is _END else chain([batch], batches)
            if not have.lowest:
                return
            yield batch

    def rest(self) -> Iterator[Batch]:
        """After the epoch has ended: yield the batches that not all ranks have."""
        if self._rest is not None:
            if not join_raises(self._ddp):
                self._part()
            yield from unwatched(self._run, self._rest)

    def _part(self) -> None:
        run, step = self._run, self._run.progress.steps
        if run.ranks.meet("join()", run.loss.reference.seeded)[0].highest:
            raise RuntimeError(_WEIGHTED.format(step=step))
        run.warn_once(_UNWATCHED.format(step=step), topic=misuse.UNWATCHED)
        run.cancel_step()
        run.last_state, run.apart = checkpoint.gather(run), True
        wrapper = run.cleanup.enter_context(ExitStack())

        def end_join(end: Callable[..., None], *args: Any) -> None:
            wrapper.close()
            run.apart = False
            end(*args)

        wrap_method(wrapper, self._ddp, DDP_JOIN_END, end_join)


def unwatched(run: Run, batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        run.dispatcher.notify("fetch")  # This is no stall.
