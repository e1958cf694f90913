"""Stops a run that has no data."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import GuardError, listed, name_loader, name_ranks, warn
from stepwatch.core.hooks import early
from stepwatch.core.progress import Phase, length_of
from stepwatch.core.schedule import at_least_one
from stepwatch.core.state import State


class EmptyDataloaderError(GuardError):
    """A loader gave no batch, or a run took no step. It has `phase`, `epoch` and `ranks`."""


class EmptyDataloaderGuard(Callback):
    """Fails a run whose loader is empty, where the host would exit 0, or spin for ever.

    It warns at each empty training epoch, and raises `EmptyDataloaderError` after `threshold` in a
    row. It raises at once for an empty evaluation or predict pass, for a rank that has no batch
    while others do, and for a run that ends without a step. The first epoch after a resume may be
    empty. Under a host that shows no loader, it only checks that a step was taken. It logs no keys,
    and costs one small CPU collective at the start of each pass.

    Args:
        threshold: How many empty training epochs in a row stop the run.

    Examples:
        >>> callback = EmptyDataloaderGuard(threshold=2)
    """

    def __init__(self, threshold: int = 2) -> None:
        super().__init__()
        self._threshold = at_least_one("threshold", threshold)
        self._empty_epochs: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        return {"empty_epochs": list(self._empty_epochs)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._empty_epochs = list(state_dict["empty_epochs"])

    def declare(self) -> Declaration:
        return Declaration(settings=f"threshold={self._threshold}")

    @early
    def on_run_start(self, state: State) -> None:
        self._empty_epochs = []
        self._last_cause = ""
        self._phases: set[str] = set()
        self._train_batches = 0

    @early
    def on_microbatch_start(self, state: State) -> None:
        # Before the forward pass, whose collectives a rank with no batch would never join.
        if state.progress.passes[-1].microbatches == 1:
            self._check_all_ranks(state)

    @early
    def on_epoch_end(self, state: State) -> None:
        current = state.progress.passes[-1]
        self._phases.add(current.phase)
        if not current.microbatches:
            self._check_all_ranks(state)
        elif current.phase == "train":
            self._train_batches += current.microbatches
            self._empty_epochs = []

    @early
    def on_run_end(self, state: State) -> None:
        only_evaluated = bool(self._phases) and "train" not in self._phases
        if not state.progress.training or state.progress.idle or only_evaluated:
            return
        # A resumed run may have nothing left to do, but not for lack of data.
        if state.progress.steps and (self._train_batches or not self._last_cause):
            return
        if self._train_batches:
            cause = (
                f"The loader gave {self._train_batches} batches, but the optimizer never stepped. "
                "Check that gradient accumulation does not ask for more than that."
            )
        elif "train" in self._phases:
            cause = (
                self._last_cause or "No batch was seen. Check the data, and the limits on steps."
            )
        else:
            cause = "No training epoch began. Check the number of epochs."
        epoch = state.progress.epochs
        raise EmptyDataloaderError(
            f"the run ended without a single train step, after epoch {epoch}. {cause}",
            phase="train",
            epoch=epoch,
            ranks=list(range(state.ranks.size)),
        )

    def _check_all_ranks(self, state: State) -> None:
        current, phase = state.progress.passes[-1], state.phase
        loader = name_loader(phase, current.name)
        # Without a loader, a pass that has no batch says nothing of the data.
        is_empty = current.loader is not None and not current.microbatches
        empty, cause = _find_empty_ranks(state, loader, current.loader, is_empty)
        if not empty or (phase != "train" and current.earlier):  # A resumed one may be done.
            return
        if len(empty) < state.ranks.size or phase != "train":
            raise _error(state, phase, loader, empty, cause, [state.epoch])
        if current.follows_resume:
            return
        self._last_cause = cause
        self._empty_epochs = [*self._empty_epochs, state.epoch]
        error = _error(state, phase, loader, empty, cause, self._empty_epochs)
        if len(self._empty_epochs) >= self._threshold:
            raise error
        warn(f"EmptyDataloaderGuard: {error}")


def refuse_loaders_empty_on_some_ranks(
    state: State, phase: Phase, loaders: Sequence[tuple[str | None, Any]]
) -> None:
    """Raise on all ranks if one of these named loaders has length 0 on some of them only."""
    for name, loader in loaders:
        described = name_loader(phase, name)
        empty, cause = _find_empty_ranks(state, described, loader, length_of(loader) == 0)
        if 0 < len(empty) < state.ranks.size:
            raise _error(state, phase, described, empty, cause, [state.epoch])


def _find_empty_ranks(
    state: State, described: str, loader: Any, is_empty: bool
) -> tuple[list[int], str]:
    """Return the ranks that have no batch, and the likely cause on the first of them."""
    own = _likely_cause(loader) if is_empty else None
    answers = state.ranks.distinct(own, f"the first batch of the {described}")
    empty = {cause: ranks for cause, ranks in answers if cause is not None}
    return sorted(rank for ranks in empty.values() for rank in ranks), next(iter(empty), "")


def _error(
    state: State, phase: Phase, described: str, empty: list[int], cause: str, epochs: list[int]
) -> EmptyDataloaderError:
    everyone = len(empty) == state.ranks.size
    where = name_ranks(empty) + ("" if everyone else ", while other ranks have data")
    return EmptyDataloaderError(
        f"the {described} gave no batch in epoch{'s' * (len(epochs) > 1)} {listed(epochs)} "
        f"({where}).\n{cause}",
        step=state.progress.steps,  # A rank that has a batch is in the next step already.
        rank=None if everyone and state.ranks.size > 1 else empty[0],
        phase=phase,
        epoch=epochs[-1],
        ranks=empty,
    )


def _likely_cause(loader: Any) -> str:
    loader = getattr(loader, "iterable", loader)  # Behind a progress bar.
    if isinstance(loader, Iterator):
        return (
            "It is an iterator or generator, which can be read only once, and is empty or used "
            "up. Pass something that can be iterated again, such as a list or a DataLoader."
        )
    dataset = getattr(loader, "dataset", loader)
    if isinstance(dataset, IterableDataset) or (rows := length_of(dataset)) is None:
        drops = ", and drop_last=True drops a short batch" * getattr(loader, "drop_last", False)
        return (
            f"Its iterable yielded nothing{drops}. Check its source, its filters and its split "
            "over ranks, and that __iter__ starts anew each time."
        )
    if not rows:
        return "Its dataset has 0 rows. Check its path, its split and its filters."
    return _why_no_batch(loader, rows)


def _why_no_batch(loader: Iterable[Any], rows: int) -> str:
    batches = getattr(loader, "batch_sampler", None) if isinstance(loader, DataLoader) else None
    batches = getattr(batches, "batch_sampler", batches)  # Behind a host's own sampler.
    own = length_of(getattr(batches, "sampler", None))
    has = f"Its dataset has {rows} row{'s' * (rows != 1)}"
    has += f", {own} of them for this rank" * (own not in (None, rows))
    size = getattr(batches, "batch_size", None)
    if getattr(batches, "drop_last", False) and size:
        return (
            f"{has}, with batch_size={size} and drop_last=True. Lower batch_size or set "
            "drop_last=False."
        )
    return f"{has}. Check its sampler, and any limit on the number of batches."
