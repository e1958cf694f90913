"""What all adapters share: their arguments, their state, and the way to their host's loggers."""

from collections.abc import Callable, Sequence
from typing import Any

from stepwatch.core.callback import Callback
from stepwatch.core.state import Row, State
from stepwatch.integrations.deepspeed_engine import start_run
from stepwatch.integrations.host import Host
from stepwatch.integrations.loggers import HostLogger, HostLoggers
from stepwatch.run import checkpoint


class Adapter:
    """Runs stepwatch callbacks under one host. Its arguments are those of `Host`."""

    def __init__(self, callbacks: Sequence[Callback] | None = None, **options: Any) -> None:
        self._host = self._make_host(callbacks, **options)
        self._loggers = HostLoggers()

    def _make_host(self, callbacks: Sequence[Callback] | None, **options: Any) -> Host:
        return Host(callbacks, **options)  # LightningCLI reads this call to learn the options.

    def state_dict(self) -> dict[str, Any]:
        """Report, and return the state of all ranks. During a run, every rank must call it."""
        self._loggers.release()  # A resumed run would not log those rows again.
        return self._host.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next run, or one that has had no epoch yet, go on from this state."""
        self._host.load_state_dict(checkpoint.check_format(state_dict))

    def _start_run(
        self,
        *args: Any,
        loggers: Sequence[HostLogger],
        chosen: Sequence[HostLogger] = (),
        mirrors: Sequence["HostSink"] = (),
        **options: Any,
    ) -> State:
        """As `Host.start`. If there are sinks, only the `chosen` loggers get rows."""
        written, others = (loggers, ()) if self._host._sinks is None else (chosen, loggers)
        self._loggers = sink = HostLoggers(written, others, self._loggers)
        if self._host._sinks is None and loggers:
            state = start_run(self._host, *args, loggers=[sink], mirrors=mirrors, **options)
        else:
            state = start_run(self._host, *args, mirrors=[*mirrors, sink], **options)
        sink.attach(state)
        return state

    def _end_block(self, error: BaseException | None) -> None:
        """End the run of a `with` block."""
        if error is None:
            self._host.finish()
        elif isinstance(error, SystemExit) and not error.code:
            self._host.exit(error)
        else:
            self._host.fail(error)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loggers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_host" not in state:  # In 0.1.0, the adapter itself held these.
            host = Host([])
            vars(host).update({name: state.pop(name) for name in vars(host).keys() & state.keys()})
            count = state.pop("_last_global_step", state.pop("_last_progress", 0))
            host._last_count, state["_host"] = count, host
        vars(self).update(state, _loggers=HostLoggers())


def packed(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state as one value, for a host that loads only the keys that it already has."""
    return {"format": state["format"], "state": checkpoint.to_bytes(state)}


def unpacked(state: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.from_bytes(checkpoint.check_format(state)["state"])


class HostSink:
    """Hands each row to a function of the host, as its values and its step."""

    def __init__(self, log: Callable[[Row, int], object], *, every_rank: bool = False) -> None:
        self._log = log
        self.every_rank = every_rank

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            step = int(row.pop("step"))
            self._log(row, step)

    def close(self) -> None:
        """There is nothing to close."""
