"""The file that a failed run leaves behind."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch.cli.json_file import reading
from stepwatch.cli.text import natural_order

STEPS_SHOWN = 8
FIELD_TYPES = {
    "error": str,
    "message": str,
    "step": int | None,
    "rank": int | None,
    "details": dict | None,
    "rows": list | None,
}


@dataclass(frozen=True)
class Failure:
    """A failure, ready to be shown. `last_values` has a list for each key, along `last_steps`."""

    error: str
    message: str
    step: int | None
    rank: int | None
    details: dict[str, str]
    last_steps: list[int]
    last_values: dict[str, list[str]]
    rows: dict[int, dict[str, Any]]

    @property
    def headline(self) -> str:
        at = "" if self.step is None else f" at step {self.step}"
        return self.error + at + ("" if self.rank is None else f" on rank {self.rank}")


def read_failure(path: Path) -> Failure:
    advice = "Give --failure the JSON file that the failed run wrote."
    with reading(path, "failure", advice) as fields:
        return _parse(fields)


def _parse(fields: dict[str, Any]) -> Failure:
    for name, kind in FIELD_TYPES.items():
        if not isinstance(fields.get(name), kind):
            raise ValueError(f'"{name}" is missing or of the wrong type')

    rows: dict[int, dict[str, Any]] = {}
    for row in fields.get("rows") or []:
        if not isinstance(row, dict) or not isinstance(row.get("step"), int):
            raise ValueError('one of its "rows" has no "step"')
        rows.setdefault(row.pop("step"), {}).update(row)
    steps = sorted(rows)[-STEPS_SHOWN:]
    keys = sorted({key for step in steps for key in rows[step]}, key=natural_order)
    details = (fields.get("details") or {}).items()
    return Failure(
        fields["error"],
        fields["message"],
        fields.get("step"),
        fields.get("rank"),
        {name: _as_text(value) for name, value in details if value not in (None, [], {})},
        steps,
        {key: [_as_text(rows[step].get(key, "")) for step in steps] for key in keys},
        rows,
    )


def _as_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
