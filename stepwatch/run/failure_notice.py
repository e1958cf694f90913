"""A failure in the forms that machines read: a JSON file, and a GitHub Actions annotation."""

import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stepwatch.compat.files import write_json
from stepwatch.core.errors import GuardError
from stepwatch.core.state import Row

FORMAT = 1

_DEEPEST = 8
_MOST_ELEMENTS = 100
# Gloo raises a plain RuntimeError, so only the words tell.
_LOST_CONNECTION = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Broken pipe)|remote process exited", re.IGNORECASE
)
_MESSAGE_ESCAPES = {ord("%"): "%25", ord("\r"): "%0D", ord("\n"): "%0A"}
_TITLE_ESCAPES = _MESSAGE_ESCAPES | {ord(":"): "%3A", ord(","): "%2C"}


class Notice(NamedTuple):
    """An error as plain data, which any rank can unpickle."""

    error: str
    message: str
    step: int
    rank: int | None
    details: dict[str, Any]

    @classmethod
    def of(cls, error: BaseException, step: int) -> "Notice":
        """`step` stands in if the error has none of its own."""
        own = vars(error) if isinstance(error, GuardError) else {}
        step = step if own.get("step") is None else own["step"]
        fields = step, own.get("rank"), own.get("details", {})
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        return cls(type(error).__name__, message, *map(_strict, fields))

    @property
    def cause(self) -> str:
        return f"{self.error}: {self.message}"

    @property
    def is_lost_connection(self) -> bool:
        return self.rank is None and bool(_LOST_CONNECTION.search(self.message))

    @property
    def is_sigterm(self) -> bool:
        return self.rank is None and "SIGTERM" in self.cause

    def as_echo_of(self, lost: int | None, *, seen_by: int) -> "Notice":
        """Blame the rank that has gone, and not the one that noticed."""
        message = (
            f"{'Another rank' if lost is None else f'Rank {lost}'} ended and left no error, as "
            "when it is killed or crashes. Look for its exit code in the launcher's output, and "
            "for a lack of memory in its machine's log."
        )
        details = {"seen_by_rank": seen_by, "seen_as": self.cause}
        return Notice("RankLostError", message, self.step, lost, details)

    def write(self, path: Path, rows: Iterable[Row]) -> None:
        write_json(path, {"format": FORMAT, **self._asdict(), "rows": _strict(list(rows))})

    def annotation(self) -> str:
        where = "" if self.rank is None else f" on rank {self.rank}"
        title = f"{self.error} at step {self.step}{where}".translate(_TITLE_ESCAPES)
        return f"::error title={title}::{(self.message or self.error).translate(_MESSAGE_ESCAPES)}"


def _strict(value: Any, depth: int = 0) -> Any:
    """Return what strict JSON can hold. Anything else becomes its `repr`."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        small = math.prod(value.shape) <= _MOST_ELEMENTS
        try:
            value = value.tolist() if small else value
        except RuntimeError:  # It is sparse or sharded, or its device has failed.
            return type(value).__name__
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if depth < _DEEPEST and isinstance(value, Mapping):
        return {str(key): _strict(each, depth + 1) for key, each in value.items()}
    if depth < _DEEPEST and isinstance(value, list | tuple | set | frozenset):
        return [_strict(each, depth + 1) for each in value]
    return repr(value)
