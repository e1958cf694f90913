"""Rows that a sampler repeats, so that all ranks have as many."""

from torch.utils.data import DistributedSampler

from stepwatch.core.errors import name_loader
from stepwatch.core.progress import Pass

# The second is Lightning's. Other subclasses often exist to do without the repeats.
_KNOWN_TO_PAD = ("DistributedSampler.__iter__", "DistributedSamplerWrapper.__iter__")
_COUNTED_TWICE = (
    "The {loader}'s DistributedSampler fills its {rows} rows up to {total} with repeats, to give "
    "{ranks} ranks as many each, and eval/loss and the callbacks' values count the repeats. Make "
    "the number of rows a multiple of {ranks}, or give the loader a sampler that repeats none: "
    "sampler=range(rank, len(dataset), world_size), or under Lightning "
    "lightning.pytorch.overrides.distributed.UnrepeatedDistributedSampler(dataset, shuffle=False). "
    "With FSDP all ranks still need as many batches."
)


def describe_repeats(current: Pass) -> str | None:
    """Return a warning if this finished pass has evaluated rows more than once.

    Training is left out: its repeats are trained on, so it is right to count them.
    """
    batches = getattr(current.loader, "batch_sampler", None)
    sampler = getattr(current.loader if batches is None else batches, "sampler", None)
    if current.phase == "train" or not isinstance(sampler, DistributedSampler):
        return None
    if type(sampler).__iter__.__qualname__ not in _KNOWN_TO_PAD:
        return None
    rows, total = len(sampler.dataset), sampler.total_size  # type: ignore[arg-type]
    # The repeats come last, where a limit on batches or drop_last may leave them out.
    size = getattr(batches, "batch_size", None) or 1
    if total <= rows or current.microbatches * size < len(sampler):
        return None
    loader = name_loader(current.phase, current.name)
    return _COUNTED_TWICE.format(loader=loader, rows=rows, total=total, ranks=sampler.num_replicas)
