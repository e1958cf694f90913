"""The schedule of a callback that may call `state.extend_schedule`."""

from stepwatch.core.schedule import Schedule


class OpenSchedule(Schedule):
    """One to which steps are added during a run. It is equal only to itself.

    Attributes:
        added: The latest run of such steps.
    """

    added = range(0)

    @property
    def never(self) -> bool:
        return False

    def due(self, step: int) -> bool:
        return step in self.added or super().due(step)

    def add(self, first: int, count: int) -> None:
        start = min(first, self.added.start) if first <= self.added.stop else first
        self.added = range(start, max(first + count, self.added.stop))

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)
