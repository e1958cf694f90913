"""Memory that grows steadily."""

MIB = 2**20
READINGS = 8  # In a row, each above the last.
# Bytes a step. A list of floats, of detached scalars or of logged rows takes less.
LEAST_ON_DEVICE, LEAST_IN_PROCESS = MIB // 64, MIB // 2
MUCH, MUCH_AT_END = 1024 * MIB, 64 * MIB


class Growth:
    """Follows the latest unbroken rise in readings of the bytes in use."""

    def __init__(self) -> None:
        self._rise: list[tuple[int, float]] = []  # Its first and its last step, with their bytes.
        self._readings, self._paused = 0, False

    def add(self, step: int, used: float, least: float, *, is_excused: bool = False) -> None:
        """A reading that is excused, or under `least` bytes a step higher, ends a rise."""
        last_step, last = self._rise[-1] if self._rise else (step, used + 1)
        is_flat = used - last < least * (step - last_step)
        # The system's allocator may serve one stretch from what it has kept.
        pauses, self._paused = is_flat and self._readings > 0 and not self._paused, is_flat
        if is_excused or (is_flat and not pauses):
            self._rise, self._readings = [], -1
        elif pauses:
            return
        self._rise[1:], self._readings = [(step, used)], self._readings + 1

    def leak(self, much: int) -> tuple[int, float] | None:
        """Since which step it has grown, and by how many MiB, if for long and by `much` bytes."""
        if self._readings >= READINGS and (grown := self._rise[-1][1] - self._rise[0][1]) >= much:
            return self._rise[0][0], grown / MIB
        return None
