"""The time before a run can start, in which a host already touches the data."""

from stepwatch.distributed.ranks import Ranks
from stepwatch.run.reports.publisher import Publisher
from stepwatch.run.reports.reporter import Reporter
from stepwatch.run.run import Run
from stepwatch.run.setup import Settings, Setup


class Prelude(Run):
    """A run that measures nothing, and can only stall or fail.

    The model has no wrappers and optimizers yet. So the only callbacks to be started are the
    built-in ones that have `_on_prelude`.
    """

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.ranks = Ranks(setup.distributed)
        self.cleanup.callback(self.ranks.close)
        self.reporter = Reporter(self.ranks, [])
        self.publisher = Publisher(self)
        for callback in self.dispatcher.built_ins.values():
            if callback in self.dispatcher.listeners("_on_prelude"):
                callback._run = self
                self.cleanup.callback(vars(callback).pop, "_run", None)
                callback._start()

    def move(self, place: str) -> None:
        self.dispatcher.private("_on_prelude", place)

    def hand_over(self) -> None:
        """End once all ranks are here, as a run's start waits for them before anything watches."""
        self.move("at the run's start")
        self.ranks.meet("the run's start")
        self.close()

    def close(self) -> None:
        self._close()
