"""Rows as the metrics of an MLflow run."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import takewhile
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import urlparse

from stepwatch.compat.extras import needs_extra
from stepwatch.integrations.loggers import HostLogger
from stepwatch.sinks.background import BackgroundSink, Rows, stand_in

with needs_extra("mlflow", "mlflow"):
    import mlflow
    from mlflow.entities import Metric

__all__ = ["MLflowSink"]

# A colon is refused too, because a server on Windows would refuse it.
_REFUSED_CHARACTER = re.compile(r"[^\w./ -]")
_MAX_NAME_BYTES = 250
_FLAT_SLASH = "--"


class MLflowSink(BackgroundSink):
    """Logs each key as a metric of a run that you have opened, at its row's step.

    Args:
        run_id: The run. By default it is `mlflow.active_run()`, at the first write.
        tracking_uri: The store or server. By default it is `mlflow.get_tracking_uri()`.
        **options: Beyond `max_queued_values` waiting values (1,000,000), the oldest rows are
            dropped, loudly. `close_timeout` is how many seconds `close` waits for a tracker
            that accepts nothing (120).

    Examples:
        >>> with mlflow.start_run():  # doctest: +SKIP
        ...     train(unit, loader, callbacks=[TNTAdapter(sinks=[MLflowSink()])])
    """

    def __init__(
        self, run_id: str | None = None, *, tracking_uri: str | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        if not isinstance(run_id, str | None):
            raise TypeError(
                f"MLflowSink takes a run's id, not a {type(run_id).__name__}. Pass run.info.run_id."
            )
        self._run_id = run_id
        self._tracking_uri = tracking_uri
        self._run_at_start: _Address | None = None
        self._run_when_pickled: _Address | None = None

    def _on_run_start(self, training: bool) -> None:
        # A run is active in one thread only, and after a stall another one writes the rows.
        self._run_at_start = self._open_run()

    def _current_run(self) -> "_Address | None":
        return self._open_run() or self._run_at_start or self._run_when_pickled

    def _open_run(self) -> "_Address | None":
        active = mlflow.active_run()
        run_id = self._run_id or (active.info.run_id if active else None)
        if run_id is None:
            return None
        return _Address(str(self._tracking_uri or mlflow.get_tracking_uri()), run_id)

    def _destination(self) -> "_Metrics":
        if (address := self._current_run()) is None:
            raise RuntimeError(
                "no MLflow run is active. Call mlflow.start_run() on rank 0 before the training "
                "starts, or pass run_id."
            )
        return _Metrics(address, partial(_name, flat=_in_files(address.tracking_uri)))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process has no active run of its own.
        return {**super().__getstate__(), "_run_when_pickled": self._current_run()}


class MLflowHostLogger(HostLogger):
    """A host's logger for MLflow, whose run gets a report in one request, from a thread.

    Attributes:
        prefix: What the logger puts before each key.
    """

    prefix = ""
    _sink: "_HostRunSink | None" = None

    def tracking_uri(self) -> str:
        raise NotImplementedError

    def run_id(self) -> str | None:
        """Return `None` to have the rows go through the logger."""
        raise NotImplementedError

    def taken(self, keys: Iterable[str]) -> set[str]:
        theirs = self.history.theirs
        if not _in_files(self.tracking_uri()):
            return super().taken(keys)
        folders = {folder for key in theirs for folder in _folders(key)}
        return {
            key for key in keys if key in folders or not theirs.isdisjoint([key, *_folders(key)])
        }

    def send(self, rows: Rows) -> None:
        if _in_files(self.tracking_uri()):
            rows = [{self._beside_total(key): value for key, value in row.items()} for row in rows]
        with self.shielded("did not get all of stepwatch's rows"):
            if self._sink is None and (run_id := self.run_id()) is not None:
                self._sink = _HostRunSink(_Address(self.tracking_uri(), run_id), self.prefix)
            (self._sink.write if self._sink else super().send)(rows)

    def drain(self) -> None:
        super().drain()
        if self._sink is not None:
            with self.shielded("did not get all of stepwatch's rows"):
                self._sink.close()

    def _beside_total(self, key: str) -> str:
        total = next((folder for folder in _folders(key) if folder in self.history.ours), key)
        return total + key.removeprefix(total).replace("/", _FLAT_SLASH)


class _HostRunSink(BackgroundSink):
    def __init__(self, address: "_Address", prefix: str) -> None:
        super().__init__()
        self._address, self._prefix = address, prefix

    def _destination(self) -> "_Metrics":
        return _Metrics(self._address, lambda key: _name(self._prefix + key, flat=False))


class _Address(NamedTuple):
    tracking_uri: str
    run_id: str


class _Metrics:
    def __init__(self, address: _Address, name: Callable[[str], str]) -> None:
        self._uri, self._run_id = address
        self._name = name
        self._accepted: set[str] = set()
        self._timestamp = 0

    @cached_property
    def _client(self) -> mlflow.MlflowClient:
        return mlflow.MlflowClient(self._uri)

    def send(self, rows: Rows, wall_time: float) -> None:
        # What MLflow refuses is a key, so a row with a new one goes alone, and fails alone.
        refusal: Exception | None = None
        while rows:
            known = takewhile(self._accepted.issuperset, rows)
            batch = list(known) or rows[:1]
            rows = rows[len(batch) :]
            try:
                self._log(batch, wall_time)
                self._accepted.update(*batch)
            except Exception as error:
                refusal = error
        if refusal is not None:
            raise refusal

    def _log(self, rows: Rows, wall_time: float) -> None:
        metrics = []
        for row in rows:
            # Of two values with one step and timestamp, MLflow shows the larger, not the later.
            self._timestamp = max(self._timestamp + 1, int(wall_time * 1000))
            metrics += [
                Metric(self._name(key), value, self._timestamp, int(row["step"]))
                for key, value in row.items()
                if key != "step"
            ]
        # The client splits this into requests of the size that a server allows.
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def release(self) -> None:
        """The run is the user's to end."""


def _in_files(tracking_uri: str) -> bool:
    return bool(PurePath(tracking_uri).drive) or urlparse(tracking_uri).scheme in ("", "file")


def _folders(key: str) -> Iterator[str]:
    """Yield `a` and `a/b` for `a/b/c`."""
    return (key[:index] for index, character in enumerate(key) if character == "/")


def _name(key: str, *, flat: bool) -> str:
    # MLflow wants a name that is a normal relative path.
    parts = [
        "_" if part in ("", ".") else re.sub(r"^\.\.", "__", part)
        for part in _REFUSED_CHARACTER.sub("_", key).split("/")
    ]
    altered = "/".join(parts) != key
    if flat:
        # There a name is a file's path, and grad/l2 cannot also be grad/l2/head's directory.
        parts[1:] = [_FLAT_SLASH.join(parts[1:])] if parts[1:] else []
        altered |= _FLAT_SLASH in key
    name = "/".join(parts)
    if not altered and len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    shortened = name.encode()[: _MAX_NAME_BYTES - 10].decode(errors="ignore")
    return stand_in(key, acceptable=shortened)
