"""What Lightning's loops are about to do, read from their private state."""

from collections.abc import Callable, Mapping
from typing import Any

from stepwatch.callbacks.empty_dataloader_guard import refuse_loaders_empty_on_some_ranks
from stepwatch.core.progress import Phase
from stepwatch.core.state import State

_ALLOWS_EMPTY = "allow_zero_length_dataloader_with_multiple_devices"


def closes_epoch(trainer: Any) -> bool:
    """Whether the epoch ends with this batch, other than by `max_steps`."""
    loop = trainer.fit_loop.epoch_loop
    ends_run = trainer.global_step + 1 == trainer.max_steps and loop._accumulated_batches_reached()
    return loop._num_ready_batches_reached() and not ends_run


def length_that_times_validation(trainer: Any) -> int | None:
    """Return the epoch's length if validation follows this batch, by the count of batches."""
    if trainer.should_stop or getattr(trainer, "_val_check_time_interval", None) is not None:
        return None
    loop, length = trainer.fit_loop.epoch_loop, trainer.num_training_batches
    if not loop._should_check_val_fx(trainer.fit_loop._data_fetcher):
        return None
    return loop.batch_progress.current.ready if length == float("inf") else int(length)


def named_loaders(combined: Any) -> list[tuple[str | None, Any]]:
    if combined._mode != "sequential" and len(combined.flattened) > 1:
        return [(None, combined)]
    return _each_loader(combined)


def set_up_data(
    trainer: Any, loop: Any, phase: Phase, state: State, setup: Callable[[], None]
) -> None:
    """Set up a loop's loaders. Lightning refuses one of length 0 on its own rank alone."""
    module = trainer.lightning_module
    allowed = any(getattr(owner, _ALLOWS_EMPTY, False) for owner in (module, trainer.datamodule))
    if allowed or state.ranks.size == 1:
        setup()
        return
    setattr(module, _ALLOWS_EMPTY, True)
    try:
        setup()
    finally:
        setattr(module, _ALLOWS_EMPTY, False)
    if loop._combined_loader is not None:
        loaders = _each_loader(loop._combined_loader)
        refuse_loaders_empty_on_some_ranks(state, phase, loaders)


def may_save_now(saver: Any, global_step: int) -> bool:
    """Whether a `ModelCheckpoint` is about to read `callback_metrics` in the middle of an epoch."""
    every = getattr(saver, "_every_n_train_steps", 0)
    by_time = getattr(saver, "_train_time_interval", None) and saver.monitor
    return bool(by_time or (every and global_step % every == 0))


def _each_loader(combined: Any) -> list[tuple[str | None, Any]]:
    loaders, given = combined.flattened, combined.iterables
    if len(loaders) == 1:
        return [(None, loaders[0])]
    is_named = isinstance(given, Mapping) and len(given) == len(loaders)
    names = given if is_named else range(len(loaders))
    return [(str(name), loader) for name, loader in zip(names, loaders, strict=True)]
