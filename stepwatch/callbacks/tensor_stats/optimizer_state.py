"""Statistics of an optimizer's state, such as Adam's moments."""

from torch.optim import Optimizer

from stepwatch.callbacks.tensor_stats.parameters import ParameterWatcher
from stepwatch.callbacks.tensor_stats.statistics import ParameterStatistics
from stepwatch.core.errors import listed, warn
from stepwatch.core.state import Row, RunScoped, State
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.names import OPTIMIZER_STATE
from stepwatch.distributed.optimizer_state import OptimizerState
from stepwatch.distributed.shard import Shard
from stepwatch.distributed.stand_in import has_overflowed
from stepwatch.metrics import NamedSums
from stepwatch.metrics.pieces import Piece


class OptimizerStateWatcher(ParameterWatcher):
    """Feeds `optimizer.<name>` to its accumulator, after the step."""

    def on_gradients(self) -> None:
        """The state is yet to be updated."""

    def on_step_end(self) -> None:
        name, inventory = self._source.removeprefix(OPTIMIZER_STATE), self._inventory
        states = {each: OptimizerState(each) for each in self._state.optimizers}
        groups, pieces, votes = self._statistics.indices, list[Piece](), {}
        for shard in (each for each in inventory.shards if each.name in groups):
            holders = [states[each] for each in inventory.holders.get(id(shard.parameter), ())]
            found = (each.pieces(shard, name, groups[shard.name]) for each in holders)
            if (own := next((each for each in found if each is not None), None)) is not None:
                pieces += own
            elif _is_copied(shard) and not any(each.is_spread for each in holders):
                votes[shard.name, shard.copies[0]] = 1 - len(shard.copies) * shard.counts
        self._statistics.update(pieces)
        self._statistics.notes.update(votes)

    def finish(self, merged: ParameterStatistics, step: int) -> Row:
        if names := merged.unknown():
            self._state.warn_once(
                f"Of the ranks with copies of {listed(names, 3)}, some have {self._source} and "
                "the first does not. Its statistics and the overall ones are left out. Of the "
                "optimizers that divide their state so, only ZeroRedundancyOptimizer is known.",
                topic=f"lacking {self._source}",
            )
        return merged.compute()


def _is_copied(shard: Shard) -> bool:
    return len(shard.copies) > 1 and shard.size > 0


class NameCheck(RunScoped):
    """Finds out if any optimizer has a state. Most make theirs only in their first real step.

    It goes by the run's first reports, whatever the schedule, and takes no collective of its own.
    """

    def __init__(self, state: State, source: str) -> None:
        self._state, self._source = state, source
        self._name, self._notes = source.removeprefix(OPTIMIZER_STATE), NamedSums()
        self._stepping: list[Optimizer] = []
        self._names: list[str] | None = None  # Those that there are, until it is among them.
        self._found = False

    def before_step(self, optimizer: Optimizer) -> None:
        if self._found or self._state.progress.dropped:
            return
        if any(self._state.inventory.gradient_of(p) is not None for p in held_by(optimizer)):
            self._stepping.append(optimizer)

    def on_step_end(self) -> None:
        stepped, self._stepping = self._stepping, []
        if self._found:
            return
        for number, optimizer in enumerate(self._state.optimizers):
            names = OptimizerState(optimizer).names()
            has_begun = bool(names) or (optimizer in stepped and not has_overflowed(optimizer))
            self._notes.update({number: has_begun, **dict.fromkeys(names, 1)})
        self._state.log(f"{self._source} names", self._notes, exact=True, finish=self._judge)

    def on_run_end(self) -> None:
        if not self._found and self._names is not None and self._state.ranks.rank == 0:
            warn(f"{self._absent()} An optimizer has none before its first step with gradients.")

    def _judge(self, merged: NamedSums, step: int) -> Row:
        notes = merged.compute()
        self._names = sorted(name for name in notes if isinstance(name, str))
        self._found |= self._name in self._names
        if not self._found and all(notes.values()):
            self._found = True  # So that the rows that are still waiting do not raise again.
            raise ValueError(self._absent())
        return {}

    def _absent(self) -> str:
        sources = [repr(OPTIMIZER_STATE + name) for name in self._names or ()]
        there_are = f"The sources are {listed(sources, len(sources))}." if sources else ""
        return (
            f"TensorStats({self._source!r}): no optimizer has a state named {self._name!r}. "
            f"{there_are or 'They have no state at all, as SGD has none without momentum.'}"
        )
