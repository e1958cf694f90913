"""Stops a run in which one rank has fewer batches than the others."""

from dataclasses import dataclass
from typing import NoReturn

from stepwatch.compat.distributed import collectives_begun, is_dtensor, is_fsdp1
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import GuardError, name_loader, name_ranks
from stepwatch.core.hooks import early, told_of
from stepwatch.core.progress import Event, Pass, length_of
from stepwatch.core.state import State


class UnevenDataError(GuardError):
    """Some ranks ran out of batches first. It has `ranks`, `phase`, `epoch` and `batches`."""


@dataclass
class _Watched:
    """A pass in which the ranks must keep pace.

    Attributes:
        collectives: How many this rank had begun when the ranks last compared.
    """

    length: int | None
    collectives: int = 0


class UnevenDataGuard(Callback):
    """Raises `UnevenDataError` on all ranks when one runs out of batches, where they would hang.

    Evaluation and prediction may be uneven, unless their batches take collectives, as under FSDP.
    It logs no keys. It costs one small CPU collective a microbatch, and no device sync. All ranks
    must run the same number of microbatches in each step.

    Examples:
        >>> callback = UnevenDataGuard()
    """

    def __init__(self) -> None:
        super().__init__()  # It takes no schedule.

    def declare(self) -> Declaration:
        return Declaration(settings="")

    @early
    def on_run_start(self, state: State) -> None:
        self._watched: dict[int, _Watched] = {}  # By the depth of the pass.
        self._window: int | None = None
        self._evaluates_by = 0  # The epoch's length, if evaluation follows this microbatch.
        model = state.wrapped_model
        has_dtensors = any(map(is_dtensor, model.parameters()))
        self._sharded = has_dtensors or any(map(is_fsdp1, model.modules()))
        self._has_buffers = next(model.buffers(), None) is not None

    @early
    def on_epoch_start(self, state: State) -> None:
        if state.ranks.size > 1:
            passes = state.progress.passes
            self._watched[len(passes)] = _Watched(length_of(passes[-1].loader))

    @told_of("evaluation_due")
    def on_progress(self, state: State, event: Event) -> None:
        self._evaluates_by = event.detail

    @early
    def on_microbatch_start(self, state: State) -> None:
        self._compare_with_others(state, has_batch=True)
        self._evaluates_by = 0

    @early
    def on_gradients_ready(self, state: State) -> None:
        self._window = max(self._window or 0, state.progress.microbatches)

    @early
    def on_epoch_end(self, state: State) -> None:
        self._compare_with_others(state, has_batch=False)

    def _compare_with_others(self, state: State, *, has_batch: bool) -> None:
        current = state.progress.passes[-1]
        ranks, depth = state.ranks, len(state.progress.passes)
        if (watched := self._watched.get(depth)) is None:
            return
        training, done = current.phase == "train", current.microbatches - has_batch
        closes = training and has_batch and self._closes_epoch(state, current, watched)
        needs_all = training or self._takes_collectives(watched, done)
        said = has_batch, closes, needs_all, self._evaluates_by
        have, closing, needing, lengths = ranks.meet(f"the next {current.phase} batch", *said)
        if needing.highest and not have.agreed:
            _raise(state, current, _ranks_where(state, not has_batch), done)
        # A rank that sees its end coming leaves for collectives from which it would never return.
        if not closing.agreed:
            _raise(state, current, _ranks_where(state, closes), done + 1)
        if lengths.highest and not lengths.lowest:
            (known,) = ranks.meet("the shortest loader", self._evaluates_by or lengths.highest)
            shortest = known.lowest
            short = _ranks_where(state, self._evaluates_by == shortest)
            why = " So the ranks would begin validation at different batches."
            _raise(state, current, short, shortest - current.earlier, why)
        if not have.lowest or (done > 1 and not needing.highest):
            del self._watched[depth]
        elif not training:
            watched.collectives = sum(collectives_begun().values())

    def _closes_epoch(self, state: State, current: Pass, watched: _Watched) -> bool:
        assert current.microbatch is not None
        if current.microbatch.closes_epoch is not None:
            return current.microbatch.closes_epoch
        # Hand-written code steps at `i == len(loader)`, which is early unless the window is full.
        last = watched.length in (current.microbatches, current.earlier + current.microbatches)
        return last and state.progress.microbatches != self._window

    def _takes_collectives(self, watched: _Watched, done: int) -> bool:
        """Judge by the previous batch whether an evaluation batch needs all ranks."""
        if not done:
            return self._sharded
        if done == 1 and self._has_buffers and not self._sharded:
            return False  # DDP broadcasts buffers in the first batch only.
        return sum(collectives_begun().values()) > watched.collectives


def _ranks_where(state: State, condition: bool) -> list[int]:
    return list(dict(state.ranks.distinct(condition, "a loader that has run out"))[True])


def _raise(state: State, current: Pass, short: list[int], batches: int, why: str = "") -> NoReturn:
    batches += current.earlier
    loader = name_loader(current.phase, current.name)
    if current.phase != "train":
        why = " Each batch takes collectives that need them all."
    raise UnevenDataError(
        f"{name_ranks(short)} ran out of data: the {loader} ends there after {batches} "
        f"batch{'es' * (batches != 1)} in epoch {state.epoch}, while other ranks have "
        f"more.{why}\nGive every rank the same number of batches: use a DistributedSampler, "
        "or cut all ranks to the shortest with limit_train_batches, max_steps_per_epoch or "
        "itertools.islice(loader, n).",
        step=state.progress.steps + (current.phase == "train"),
        rank=short[0],
        ranks=short,
        phase=current.phase,
        epoch=state.epoch,
        batches=batches,
    )
