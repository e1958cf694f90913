"""How keys, counts and lists are put into words."""

import re
from collections.abc import Sequence


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """A sort key that puts `layers.2` before `layers.10`."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)]


def printable(name: str) -> str:
    """Spell out control characters, so that a name can't start a line or drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def plural(count: int, noun: str) -> str:
    """`1 step`, `1,200 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Sequence[object], total: int | None = None, most: int = 6) -> str:
    """`a, b and c`, or `a, b and 7 more`. Give `total` when `items` are only the first few."""
    words = [printable(str(item)) for item in items[:most]]
    if rest := (total or len(items)) - len(words):
        words.append(f"{rest:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def name_steps(steps: Sequence[int], total: int | None = None) -> str:
    """`step 7`, `steps 7 and 9`."""
    return f"{'step' if len(steps) == 1 else 'steps'} {listing(steps, total)}"


class StepTally:
    """Counts the steps at which something happened, and remembers the first few."""

    REMEMBERED = 6

    def __init__(self) -> None:
        self.count = 0
        self.first: list[int] = []

    def add(self, step: int) -> None:
        self.count += 1
        if len(self.first) < self.REMEMBERED:
            self.first.append(step)

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        return name_steps(self.first, self.count)
