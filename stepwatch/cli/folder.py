"""The folder that `stepwatch run` leaves behind, or one that holds a host's log."""

from pathlib import Path
from typing import Any

from stepwatch.cli.errors import InputError
from stepwatch.cli.json_file import reading
from stepwatch.cli.outputs import FAILURE, FINDINGS, rows_files, rows_name
from stepwatch.cli.search import no_log_in, search
from stepwatch.cli.verdicts.verdict import Finding, GuardRecord

FIELD_TYPES = {"check": str, "step": int, "message": str}


class RunFolder:
    """Its logs, one for each training, and what else it tells of them.

    Attributes:
        logs: There is always one, though its file may be absent.
        failure: The failure file, if there is one.
        faults: Why the watching ended early.
        has_record: Whether it has a findings file. Then all its files are of one attempt.
    """

    def __init__(self, path: Path) -> None:
        try:
            logs = rows_files(path)
        except OSError as error:
            raise InputError(f"can't read {path}: {error.strerror}.") from error
        if not logs and (found := search(path)):
            logs = [found]
            if found.name == rows_name(1):  # The findings and the failure lie beside it.
                path = found.parent
        self.logs = logs or [path / rows_name(1)]
        self.failure = path / FAILURE if (path / FAILURE).exists() else None
        self.has_record = (path / FINDINGS).exists()
        self.faults: list[str] = []
        self._findings: list[tuple[Any, Finding]] = []  # With the name of each one's log.
        self._unchecked: dict[str, dict[str, str]] = {}  # By the name of the log.
        if self.has_record:
            with reading(path / FINDINGS, "findings", "Remove it to see the rows.") as fields:
                self._parse(fields)
        if not (logs or self.failure or self._findings or self.faults):
            raise no_log_in(path)

    def record_of(self, log: Path) -> GuardRecord | None:
        """Findings that name no log go with the first."""
        names = [each.name for each in self.logs]
        placed = ((name if name in names else names[0], each) for name, each in self._findings)
        findings = [finding for name, finding in placed if name == log.name]
        return GuardRecord(findings, self._unchecked.get(log.name, {})) if self.has_record else None

    def _parse(self, fields: dict[str, Any]) -> None:
        findings, faults = fields.get("findings"), fields.get("faults", [])
        if not isinstance(findings, list) or not isinstance(faults, list):
            raise ValueError('"findings" or "faults" is not a list')
        self.faults = list(map(str, faults))
        trainings = fields.get("trainings")
        for each in trainings if isinstance(trainings, list) else ():
            if isinstance(each, dict) and isinstance(reasons := each.get("unchecked"), dict):
                self._unchecked[str(each.get("rows"))] = {k: str(v) for k, v in reasons.items()}
        for number, each in enumerate(findings, 1):
            for name, kind in FIELD_TYPES.items():
                if not isinstance(each, dict) or not isinstance(each.get(name), kind):
                    raise ValueError(
                        f'"{name}" of finding {number} is missing or of the wrong type'
                    )
            self._findings.append((each.get("rows"), Finding(*map(each.get, FIELD_TYPES))))
