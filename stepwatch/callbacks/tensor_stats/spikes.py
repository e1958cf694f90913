"""Hears of spikes and skipped steps, for `on_spike`."""

from collections.abc import Sequence

from stepwatch.core.state import Row, RunScoped, State

_NOBODY_TELLS = (
    "TensorStats(on_spike={count}) waits for a spike or a skipped step, and no callback of this "
    "run finds either. Add sw.SpikeGuard(), sw.SkipSpikes() or sw.NonFiniteGuard(action='skip'). "
    "One of your own may call state.skip_step(), or declare a key 'spike/<name>' and log 1 in it."
)


class SpikeTrigger(RunScoped):
    """Extends the schedule at a report, where all ranks know the same."""

    def __init__(self, state: State, count: int) -> None:
        self._state, self._count, self._skips = state, count, 0
        keys = [key for declared in state.declarations for key in declared.keys]
        spikes = [key for key in keys if key.startswith("spike/")]
        self._marks = [key for key in spikes if not key.startswith("spike/score/")]
        if not (self._marks or any(declared.skips_steps for declared in state.declarations)):
            raise ValueError(_NOBODY_TELLS.format(count=count))

    def see(self, rows: Sequence[Row] = ()) -> None:
        progress = self._state.progress
        skips = len(progress.skipped) - progress.skipping  # An open step waits for its own report.
        if skips > self._skips or any(row.get(key) for row in rows for key in self._marks):
            self._state.extend_schedule(self._count)
        self._skips = skips
