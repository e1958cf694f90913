"""One line a report, for a person to read."""

import sys

from stepwatch.core.state import Row

_FIRST = ("train/loss", "train/epoch_loss", "eval/loss")
_MOST_KEYS = 12


class ConsoleSink:
    """Prints the latest value of each key at each report, above any tqdm progress bar.

    A line shows losses first, and overall values before those of groups, up to twelve in all.

    Examples:
        >>> ConsoleSink().write([{"step": 10, "train/loss": 2.5, "grad/l2": 0.123456}])
        step 10  train/loss 2.5  grad/l2 0.1235
    """

    def write(self, rows: list[Row]) -> None:
        latest = {key: value for row in rows for key, value in row.items()}
        step = latest.pop("step")
        keys = sorted(latest, key=lambda key: (not key.startswith(_FIRST), max(key.count("/"), 1)))
        words = [f"step {step}", *(f"{key} {_short(latest[key])}" for key in keys[:_MOST_KEYS])]
        if len(keys) > _MOST_KEYS:
            words.append(f"(and {len(keys) - _MOST_KEYS} more)")
        # Only a program that has imported tqdm can have one of its bars on the screen.
        show = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
        show("  ".join(words))
        sys.stdout.flush()

    def close(self) -> None:
        """There is nothing to close."""


def _short(value: float) -> str:
    return f"{value:.0f}" if abs(value) < 1e7 and value == round(value) else f"{value:.4g}"
