"""Stops a run in which one rank has fewer batches than the others."""

from dataclasses import dataclass
from typing import NoReturn

from stepwatch.core.builtin import BuiltIn
from stepwatch.core.errors import GuardError, name_loader, name_ranks
from stepwatch.core.progress import Pass
from stepwatch.distributed.holdings import is_dtensor, is_fsdp1
from stepwatch.distributed.traffic import collectives_begun


class UnevenDataError(GuardError):
    """Some ranks ran out of batches first. It has `ranks`, `phase`, `epoch` and `batches`."""


@dataclass
class _Watched:
    """A pass in which the ranks must keep pace.

    Attributes:
        collectives: How many this rank had begun at the last roll call.
    """

    length: int | None
    collectives: int = 0


class UnevenDataGuard(BuiltIn):
    """Raises `UnevenDataError` on all ranks when one runs out of batches, where they would hang.

    Evaluation and prediction may be uneven, unless their batches take collectives, as under FSDP.
    It logs no keys. It costs one small CPU collective a microbatch, and no device sync. All ranks
    must run the same number of microbatches in each step.

    Example:
        >>> callback = UnevenDataGuard()
    """

    def __init__(self) -> None:
        super().__init__()  # It takes no schedule.

    def _start(self) -> None:
        self._watched: dict[int, _Watched] = {}  # By the depth of the pass.
        self._window: int | None = None
        self._evaluates_by = 0  # The epoch's length, if evaluation follows this microbatch.
        model = self._run.setup.model
        self._sharded = any(map(is_dtensor, model.parameters())) or any(
            map(is_fsdp1, model.modules())
        )
        self._has_buffers = next(model.buffers(), None) is not None

    def _on_pass_start(self, current: Pass) -> None:
        if self._run.ranks.size > 1:
            self._watched[len(self._run.passes)] = _Watched(current.length)

    def _on_evaluation_due(self, length: int) -> None:
        self._evaluates_by = length

    def _on_microbatch_start(self, current: Pass) -> None:
        self._call_roll(current, has_batch=True)
        self._evaluates_by = 0

    def _on_gradients(self) -> None:
        self._window = max(self._window or 0, self._run.window_microbatches)

    def _on_pass_end(self, current: Pass) -> None:
        self._call_roll(current, has_batch=False)

    def _call_roll(self, current: Pass, *, has_batch: bool) -> None:
        ranks, depth = self._run.ranks, len(self._run.passes)
        if (watched := self._watched.get(depth)) is None:
            return
        training, done = current.phase == "train", current.microbatches - has_batch
        closes = training and has_batch and self._closes_epoch(current, watched)
        needs_all = training or self._takes_collectives(watched, done)
        said = has_batch, closes, needs_all, self._evaluates_by
        roll = ranks.meet(f"the next {current.phase} batch", *said)
        have, closing, needing, lengths = zip(*roll, strict=True)
        if any(needing) and any(have) and not all(have):
            self._raise(current, [rank for rank, has in enumerate(have) if not has], done)
        # A rank that sees its end coming leaves for collectives from which it would never return.
        if any(closing) and not all(closing):
            self._raise(current, [rank for rank, last in enumerate(closing) if last], done + 1)
        if any(lengths) and not all(lengths):
            shortest = min(filter(None, lengths))
            short = [rank for rank, length in enumerate(lengths) if length == shortest]
            why = " So the ranks would begin validation at different batches."
            self._raise(current, short, shortest - current.earlier, why)
        if not all(have) or (done > 1 and not any(needing)):
            del self._watched[depth]
        elif not training:
            watched.collectives = sum(collectives_begun().values())

    def _closes_epoch(self, current: Pass, watched: _Watched) -> bool:
        assert current.microbatch is not None
        if current.microbatch.closes_epoch is not None:
            return current.microbatch.closes_epoch
        # Hand-written code steps at `i == len(loader)`, which is early unless the window is full.
        last = watched.length in (current.microbatches, current.earlier + current.microbatches)
        return last and self._run.window_microbatches != self._window

    def _takes_collectives(self, watched: _Watched, done: int) -> bool:
        """Judge by the previous batch whether an evaluation batch needs all ranks."""
        if not done:
            return self._sharded
        if done == 1 and self._has_buffers and not self._sharded:
            return False  # DDP broadcasts buffers in the first batch only.
        return sum(collectives_begun().values()) > watched.collectives

    def _raise(self, current: Pass, short: list[int], batches: int, why: str = "") -> NoReturn:
        run = self._run
        batches += current.earlier
        loader = name_loader(current.phase, current.name)
        if current.phase != "train":
            why = " Each batch takes collectives that need them all."
        raise UnevenDataError(
            f"{name_ranks(short)} ran out of data: the {loader} ends there after {batches} "
            f"batch{'es' * (batches != 1)} in epoch {run.state.epoch}, while other ranks have "
            f"more.{why}\nGive every rank the same number of batches: use a DistributedSampler, "
            "or cut all ranks to the shortest with limit_train_batches, max_steps_per_epoch or "
            "itertools.islice(loader, n).",
            step=run.step + (current.phase == "train"),
            rank=short[0],
            ranks=short,
            phase=current.phase,
            epoch=run.state.epoch,
            batches=batches,
        )
