"""Statistics of any tensor of a model."""

import difflib
from collections.abc import Iterable
from typing import Any, cast

from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.callbacks.tensor_stats.activations import ActivationWatcher, OutputGradientWatcher
from stepwatch.callbacks.tensor_stats.optimizer_state import NameCheck, OptimizerStateWatcher
from stepwatch.callbacks.tensor_stats.parameters import ParameterWatcher, summary_columns
from stepwatch.callbacks.tensor_stats.spikes import SpikeTrigger
from stepwatch.callbacks.tensor_stats.statistics import accumulator_for
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import warn
from stepwatch.core.hooks import early, hook, late, told_of
from stepwatch.core.progress import Event
from stepwatch.core.schedule import At, Every, at_least_one, is_unset
from stepwatch.core.state import Row, State
from stepwatch.distributed import names as naming
from stepwatch.distributed.names import OPTIMIZER_STATE, PARAMETER_SOURCES, SOURCES, check_source
from stepwatch.distributed.survey import require_agreement
from stepwatch.metrics.catalogue import ReplicaDrift, UpdateRatio, choose
from stepwatch.metrics.plan import StatisticPlan
from stepwatch.metrics.statistic import Statistic
from stepwatch.taps.selection import GROUPINGS, By, Groups, Match, Selection

_UNGROUPED = Selection(None, "all")


class TensorStats(Callback):
    """Statistics of whole logical tensors, over a training step's microbatches and ranks.

    | Key | Value |
    |---|---|
    | `<source>/<statistic>` | Over everything that `match` selects. |
    | `<source>/<statistic>/<group>` | Over one group, unless `by="all"`. |

    Args:
        source: `"param"`, `"grad"`, `"update"`; a module's `"input"`, `"output"`, `"residual"` or
            `"output_grad"`; `"optimizer.<state name>"`, such as `"optimizer.exp_avg_sq"`, after
            the step; or a name given to `observe`.
        stats: Names of built-in statistics, or instances of `Statistic`.
        match: A glob over parameter or module names, or a module class. By default all
            parameters, or each layer and each leaf module outside the layers.
        by: `"all"`, `"layer"`, `"tensor"`, or a function from a name to its group or `None`. For
            the first three sources and an optimizer's state also `"optimizer"`, whose groups are
            `0`, `1` and so on.
        name: Replaces `<source>` in the keys.
        every: Measure at steps that this divides. By default at every step, unless `at` or
            `on_spike` is given.
        at: Measure at these steps.
        on_spike: Also measure this many steps after each report that shows a spike of
            `SpikeGuard`'s or a skipped step.

    Examples:
        >>> callback = TensorStats("output", ["rms", "absmax"], by="layer", every=50)
    """

    _watcher: Any = None
    _on_spike = 0
    _trigger: SpikeTrigger | None = None
    _undecided = False  # Whether the source may yet be an optimizer's state or an observed name.
    _name_check: NameCheck | None = None  # It is there if the source is an optimizer's state.

    def __init__(
        self,
        source: str,
        stats: str | Statistic | list[str | Statistic] | tuple[str | Statistic, ...],
        *,
        match: Match = None,
        by: By = "all",
        name: str | None = None,
        every: Every = "auto",
        at: At = None,
        on_spike: int | None = None,
    ) -> None:
        if not is_unset(on_spike):
            self._on_spike = at_least_one("on_spike", on_spike)
            every = None if every == "auto" else every
        super().__init__(every=every, at=at)
        self._source, self._name = source, source if name is None else name
        for argument, text in (("source", source), ("name", self._name)):
            if not isinstance(text, str) or not text:
                raise ValueError(f"{argument} must be some text, not {text!r}.")
        check_source(source)
        self._statistics = choose(stats)
        self._selection = Selection(match, by)
        if by == "optimizer" and not (source in PARAMETER_SOURCES or _may_be_state(source)):
            raise ValueError(
                f"by='optimizer' needs 'param', 'grad' or 'update', not {source!r}. An optimizer's "
                "state will do too."
            )
        for statistic in self._statistics:
            StatisticPlan(statistic).rehearse()
            if isinstance(statistic, UpdateRatio) and source != "update":
                raise ValueError(f"update_ratio needs the source 'update', not {source!r}.")
            if isinstance(statistic, ReplicaDrift) and source not in PARAMETER_SOURCES:
                raise ValueError(
                    f"replica_drift needs 'param', 'grad' or 'update', not {source!r}."
                )
        self._accumulator = accumulator_for(source, self._statistics, {})

    @staticmethod
    def from_specs(
        specs: str | Iterable[str], *, observed: Iterable[str] = ()
    ) -> list["TensorStats"]:
        """Make callbacks from command-line text: `[<by>-]<source>-<statistic>[:<every>]`.

        Args:
            specs: Specs, in a list or separated by commas or spaces.
            observed: The names that the model gives to `observe`, which are sources too.

        Examples:
            >>> callbacks = TensorStats.from_specs("layer-grad-l2:50, output-absmax")
        """
        sources = (*SOURCES, *observed)
        words = " ".join([specs] if isinstance(specs, str) else specs).replace(",", " ").split()
        alike: dict[tuple[str, By, str], list[str | Statistic]] = {}
        seen: dict[tuple[str, str], str] = {}
        for spec in words:
            by, source, statistic, every = _parse(spec, sources)
            if (source, statistic) in seen:
                raise ValueError(
                    f"The specs {seen[source, statistic]!r} and {spec!r} both log "
                    f"{source}/{statistic}. Keep one: the overall value comes with any grouping."
                )
            seen[source, statistic] = spec
            alike.setdefault((source, by, every), []).append(statistic)
        return [
            TensorStats(source, stats, by=by, every=every)
            for (source, by, every), stats in alike.items()
        ]

    def declare(self) -> Declaration:
        names = [statistic.name for statistic in self._statistics]
        plans = [StatisticPlan(statistic).key for statistic in self._statistics]
        accumulator = accumulator_for(self._source, self._statistics, {})  # Old pickles have none.
        when = f"{self._schedule}{f', on_spike={self._on_spike}' * bool(self._on_spike)}"
        return Declaration(
            name=f"TensorStats {self._name}/{','.join(names)}",
            settings=f"{self._source!r}, {plans}, {self._selection}, {when}",
            keys=[f"{self._name}/{name}" for name in names],
            reads=["gradients"] if self._source == "grad" else [],
            summarizes=summary_columns(self._source, accumulator),
            extends_schedule=bool(self._on_spike),
        )

    @early
    def on_run_start(self, state: State) -> None:
        if not state.progress.training:
            return
        drop_at_end(state, self, "_watcher", "_undecided", "_name_check", "_trigger")
        if self._on_spike:
            self._trigger = SpikeTrigger(state, self._on_spike)
        if _may_be_state(self._source):  # Hooks on modules would most likely be for nothing.
            self._undecided, groups = True, _UNGROUPED.groups(state.inventory, self._source)
            self._accumulator = accumulator_for(self._source, self._statistics, groups)
            accumulator = self._accumulator.to(state.device)
            self._watcher = ActivationWatcher(state, self._source, None, accumulator, hooks=False)
        else:
            self._watch(state)
            self._check_groups(state, self._accumulator.groups)

    @early
    def on_run_end(self, state: State) -> None:
        if self._name_check:
            self._name_check.on_run_end()

    @told_of("discard", "restart", "withdrawn", "optimizer_step", "report")
    def on_progress(self, state: State, event: Event) -> None:
        if event.name == "report" and self._trigger:  # It may have no rows.
            self._trigger.see()
        elif event.name == "optimizer_step" and self._name_check:
            self._name_check.before_step(event.detail)
        elif event.name == "discard" and self._source == "output_grad":
            self._watcher.discard(event.detail)
        elif event.name == "restart" and self._source not in PARAMETER_SOURCES:
            self._accumulator.values.take()
        elif event.name == "withdrawn" and self._source == "grad":
            self._watcher.withdraw(event.detail)

    @early
    def on_gradients_ready(self, state: State) -> None:
        if self._undecided:
            self._decide(state)
        if not state.graph.wants(self._schedule):
            return
        if self._source in PARAMETER_SOURCES or self._name_check:
            self._follow_parameters(state)
        self._watcher.on_gradients()

    @late
    def on_train_step_end(self, state: State) -> None:
        if self._name_check:
            self._name_check.on_step_end()
        if self._schedule.due(state.step):
            self._watcher.on_step_end()
            state.log(self._name, self._accumulator, exact=True, finish=self._watcher.finish)
            if not state.graph.armed:
                self._accumulator.drop_slices()

    @hook(priority=2, managed=False, read_only=True)  # After `SpikeGuard` has marked the rows.
    def on_before_report(self, state: State, rows: list[Row]) -> None:
        if self._trigger:
            self._trigger.see(rows)

    def _decide(self, state: State) -> None:
        """A name that any rank's model has given to `observe` by its first update wins."""
        self._undecided = False
        if not state.ranks.meet(f"the source {self._source}", self._watcher.offered)[0].highest:
            self._name_check = NameCheck(state, self._source)
        elif self._selection == _UNGROUPED and not self._watcher.needs_hooks:
            return
        self._watch(state)
        self._check_groups(state, self._accumulator.groups)
        if not self._name_check and self._schedule.due(state.step):
            self._accumulator.notes.update({"missed": 1})

    def _watch(self, state: State) -> None:
        source, selection = self._source, self._selection
        alike = "param" if self._name_check else source
        groups = selection.groups(state.inventory, alike)
        accumulator = accumulator_for(alike, self._statistics, groups).to(state.device)
        if source == "grad" and self._watcher is not None:
            accumulator.take_over(self._accumulator)
        self._accumulator = accumulator
        if self._name_check:
            self._watcher = OptimizerStateWatcher(state, source, accumulator)
        elif source in PARAMETER_SOURCES:
            self._watcher = ParameterWatcher(state, source, accumulator)
        else:
            kind = OutputGradientWatcher if source == "output_grad" else ActivationWatcher
            self._watcher = kind(state, source, selection.match, accumulator)

    def _follow_parameters(self, state: State) -> None:
        watcher, inventory = self._watcher, state.inventory
        regrouped = self._selection.by == "optimizer" and watcher.holders is not inventory.holders
        if watcher.surveyed is not inventory.shards or regrouped:
            if not watcher.has_weights:
                self._watch(state)
        elif state.inventory.unsurveyed:
            state.warn_once(
                f"By step {state.step} an optimizer has parameters that did not exist at the "
                f"start. With several ranks or CUDA graphs, the {self._name}/ keys leave them out. "
                "Make them part of the model before the run begins, with requires_grad=False until "
                "needed.",
                topic=f"new parameters for {self._name}",
            )

    def _check_groups(self, state: State, groups: Groups) -> None:
        if callable(self._selection.by):
            # Only its name has been compared so far.
            own = (f"{self._name}: by({name!r}) = {g!r}" for name, g in groups.items())
            require_agreement(state.ranks, own, f"the groups of {self._name}")
        elif self._selection.by == "layer" and (self._source in SOURCES or self._name_check):
            layers = set(filter(None, groups.values()))
            nested = [(o, i) for i in sorted(layers) for o in naming.enclosing(i) if o in layers]
            nested = [(outer, inner) for outer, inner in nested if naming.layer_of(outer) == outer]
            if nested and state.ranks.rank == 0:
                outer, inner = nested[0]
                warn(
                    f"With by='layer', {inner} is a layer of its own, so the {self._name}/ keys of "
                    f"{outer} leave it out. To include it, group by a function, such as "
                    f"by=lambda name: '.'.join(name.split('.')[:{outer.count('.') + 1}])."
                )


def _may_be_state(source: str) -> bool:
    return source.startswith(OPTIMIZER_STATE)


def _parse(spec: str, sources: tuple[str, ...]) -> tuple[By, str, str, str]:
    names, colon, every = spec.partition(":")
    first, _, rest = names.partition("-")
    by, names = (first, rest) if first in GROUPINGS else ("all", names)
    source, _, statistic = names.rpartition("-")
    try:
        if not source:
            raise ValueError("It needs a source and a statistic, joined by a hyphen.")
        if source not in sources and not _may_be_state(source):
            forms = [*sources, *(f"{by}-{each}" for by in GROUPINGS for each in sources)]
            nearest = difflib.get_close_matches(source, forms, cutoff=0.5) or sources
            raise ValueError(f"There is no source {source!r}. Try: {', '.join(nearest)}.")
        choose(statistic)
        every = str(at_least_one("The interval", every)) if colon else "1"
    except ValueError as error:
        raise ValueError(
            f"Bad spec {spec!r}. {error} A spec is [<by>-]<source>-<statistic>[:<every>]."
        ) from None
    return cast(By, by), source, statistic, every
