"""Finds the schedulers of a run's optimizers, which keep no reference to them."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

from torch.optim.lr_scheduler import LRScheduler

from stepwatch.compat.classes import wrap_in_subclasses
from stepwatch.compat.modules import unwrap_optimizer
from stepwatch.compat.schedulers import parts_of
from stepwatch.core.progress import Progress
from stepwatch.distributed.stand_in import real_optimizer


class SchedulerSearch:
    """When it is first asked, it looks through the heap. From then on it hears of new ones."""

    def __init__(self, progress: Progress, cleanup: ExitStack) -> None:
        self._progress, self._cleanup, self._searched = progress, cleanup, False
        self._known: WeakValueDictionary[int, LRScheduler] = WeakValueDictionary()

    def find(self) -> list[LRScheduler]:
        if not (self._searched or self._progress.closed) and self._progress.optimizers:
            self._searched, kinds = True, _with_subclasses(LRScheduler)
            self._known.update({id(each): each for each in gc.get_objects() if type(each) in kinds})
            wrap_in_subclasses(self._cleanup, LRScheduler, {"__init__": self._made}, lambda _: None)
        found = [
            scheduler
            for optimizer in self._progress.optimizers
            for scheduler in self._known.values()
            if unwrap_optimizer(vars(scheduler).get("optimizer")) is real_optimizer(optimizer)
        ]
        held = {id(part) for scheduler in found for part in parts_of(scheduler)}
        return [scheduler for scheduler in found if id(scheduler) not in held]

    def _made(
        self, init: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        init(scheduler, *args, **kwargs)
        self._known[id(scheduler)] = scheduler


def _with_subclasses(kind: type[object]) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))
