"""Keeps a series whole in a tracker where a value hides those of later steps."""

from stepwatch.core.state import Row


class LastSteps:
    """Remembers where each series ends.

    A training that goes back to a checkpoint does replace what followed it. An evaluation of
    earlier weights does not, so its values go to a series of their own, `<key>/revisited`.

    Attributes:
        training: Whether the rows come from a run that trains.
    """

    def __init__(self) -> None:
        self.training = True
        self._ends: dict[str, float] = {}

    def keep(self, rows: list[Row]) -> list[Row]:
        """Return the rows, with new keys for the values that would hide others."""
        return [{self._name(key, row["step"]): value for key, value in row.items()} for row in rows]

    def _name(self, key: str, step: float) -> str:
        if key != "step" and not self.training and step < self._ends.get(key, step):
            return f"{key}/revisited"
        self._ends[key] = step
        return key
