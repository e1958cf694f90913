"""The folder that `stepwatch run` leaves behind."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepwatch.cli.errors import InputError
from stepwatch.cli.failure import read_failure
from stepwatch.cli.json_file import reading
from stepwatch.cli.outputs import FAILURE, FINDINGS, rows_files, rows_name
from stepwatch.cli.report.findings import Finding

FIELD_TYPES = {"check": str, "step": int, "message": str}


class RunFolder:
    """Its logs, one for each training, and what else it tells of them.

    Args:
        lists_failure: Whether a failure is among the findings. Only one can head the page.
    """

    def __init__(self, path: Path, *, lists_failure: bool) -> None:
        try:
            logs = rows_files(path)
        except OSError as error:
            raise InputError(f"can't read {path}: {error.strerror}.") from error
        self.logs = logs or [path / rows_name(1)]
        self.failure = path / FAILURE if (path / FAILURE).exists() else None
        self._findings: list[tuple[Any, Finding]] = []  # With the name of each one's log.
        if self.failure and lists_failure:
            failure = read_failure(self.failure)
            self._findings.append((None, Finding("error", failure.error, failure.message)))
        if (path / FINDINGS).exists():
            with reading(path / FINDINGS, "findings", "Remove it to see the rows.") as fields:
                self._findings += _parse(fields)
        if not (logs or self.failure or self._findings):
            raise InputError(
                f"{path} has no {rows_name(1)}. Give the --out folder of a `stepwatch run` "
                "that watched a training."
            )

    def findings_of(self, log: Path) -> list[Finding]:
        """Those that name no log go with the first."""
        names = [each.name for each in self.logs]
        placed = ((name if name in names else names[0], each) for name, each in self._findings)
        return [finding for name, finding in placed if name == log.name]


def _parse(fields: dict[str, Any]) -> Iterator[tuple[Any, Finding]]:
    findings, faults = fields.get("findings"), fields.get("faults", [])
    if not isinstance(findings, list) or not isinstance(faults, list):
        raise ValueError('"findings" or "faults" is not a list')
    for number, each in enumerate(findings, 1):
        for name, kind in FIELD_TYPES.items():
            if not isinstance(each, dict) or not isinstance(each.get(name), kind):
                raise ValueError(f'"{name}" of finding {number} is missing or of the wrong type')
        title = f"{each['check']} at step {each['step']}"
        yield each.get("rows"), Finding("error", title, each["message"])
    for fault in faults:
        yield None, Finding("warning", "The watching ended early", str(fault))
