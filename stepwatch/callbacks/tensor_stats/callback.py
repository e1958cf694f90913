"""Statistics of any tensor of a model."""

import difflib
import warnings
from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor

from stepwatch.callbacks.tensor_stats.activations import ActivationWatcher, OutputGradientWatcher
from stepwatch.callbacks.tensor_stats.parameters import ParameterWatcher
from stepwatch.callbacks.tensor_stats.watcher import Watcher
from stepwatch.core.builtin import BuiltIn, Cells
from stepwatch.core.callback import Row
from stepwatch.core.schedule import At, Every, at_least_one
from stepwatch.distributed.names import (
    PARAMETER_SOURCES,
    SOURCES,
    enclosing,
    layer_of,
    misspelt_source,
)
from stepwatch.distributed.survey import require_agreement, survey
from stepwatch.metrics.catalogue import ReplicaDrift, UpdateRatio, choose
from stepwatch.metrics.plan import Recipe
from stepwatch.metrics.statistic import Statistic
from stepwatch.taps.selection import By, Match, Selection

_GROUPINGS = ("all", "layer", "tensor")


class TensorStats(BuiltIn):
    """Statistics of whole logical tensors, over a training step's microbatches and ranks.

    | Key | Value |
    |---|---|
    | `<source>/<statistic>` | Over everything that `match` selects. |
    | `<source>/<statistic>/<group>` | Over one group, unless `by="all"`. |

    Args:
        source: `"param"`, `"grad"`, `"update"`; a module's `"input"`, `"output"`, `"residual"` or
            `"output_grad"`; or a name given to `observe`.
        stats: Names of built-in statistics, or instances of `Statistic`.
        match: A glob over parameter or module names, or a module class. By default all
            parameters, or each layer and each leaf module outside the layers.
        by: `"all"`, `"layer"`, `"tensor"`, or a function from a name to its group or `None`.
        name: Replaces `<source>` in the keys.
        every: Measure at steps that this divides. By default at every step.
        at: Measure at these steps.

    Example:
        >>> callback = TensorStats("output", ["rms", "absmax"], by="layer", every=50)
    """

    _watcher: Watcher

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
    ) -> None:
        super().__init__(every=every, at=at)
        self._source, self._name = source, source if name is None else name
        for argument, text in (("source", source), ("name", self._name)):
            if not isinstance(text, str) or not text:
                raise ValueError(f"{argument} must be some text, not {text!r}.")
        if meant := misspelt_source(source):
            raise ValueError(
                f"There is no source {source!r}. Did you mean {meant!r}? A name for sw.observe "
                f"must differ more from those that are built in: {', '.join(SOURCES)}."
            )
        self._statistics = choose(stats)
        self._selection = Selection(match, by)
        self._needs_gradients = source == "grad"
        for statistic in self._statistics:
            Recipe(statistic).rehearse()
            if isinstance(statistic, UpdateRatio) and source != "update":
                raise ValueError(f"update_ratio needs the source 'update', not {source!r}.")
            if isinstance(statistic, ReplicaDrift) and source not in PARAMETER_SOURCES:
                raise ValueError(
                    f"replica_drift needs 'param', 'grad' or 'update', not {source!r}."
                )

    @staticmethod
    def from_specs(
        specs: str | Iterable[str], *, observed: Iterable[str] = ()
    ) -> list["TensorStats"]:
        """Make callbacks from command-line text: `[<by>-]<source>-<statistic>[:<every>]`.

        Args:
            specs: Specs, in a list or separated by commas or spaces.
            observed: The names that the model gives to `observe`, which are sources too.

        Example:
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

    def _identity(self) -> str:
        return f"TensorStats {self._name}/{','.join(each.name for each in self._statistics)}"

    def _settings(self) -> str:
        statistics = [Recipe(statistic).key for statistic in self._statistics]
        return f"{self._source!r}, {statistics}, {self._selection}, {self._schedule}"

    def _claims(self) -> Iterable[str]:
        return [f"{self._name}/{statistic.name}" for statistic in self._statistics]

    def _start(self) -> None:
        if self._run.setup.training:
            self._watch()
            self._run.cleanup.callback(delattr, self, "_watcher")
            self._check_groups(self._watcher.groups)

    def _check_groups(self, groups: dict[str, str | None]) -> None:
        if callable(self._selection.by):
            # Only its name has been compared so far.
            own = frozenset(f"{self._name}: by({name!r}) = {g!r}" for name, g in groups.items())
            require_agreement(self._run.ranks.gather(f"the groups of {self._name}", own))
        elif self._selection.by == "layer" and self._source in SOURCES:
            layers = set(filter(None, groups.values()))
            nested = [(o, i) for i in sorted(layers) for o in enclosing(i) if o in layers]
            nested = [(outer, inner) for outer, inner in nested if layer_of(outer) == outer]
            if nested and self._run.ranks.rank == 0:
                outer, inner = nested[0]
                warnings.warn(
                    f"With by='layer', {inner} is a layer of its own, so the {self._name}/ keys of "
                    f"{outer} leave it out. To include it, group by a function, such as "
                    f"by=lambda name: '.'.join(name.split('.')[:{outer.count('.') + 1}]).",
                    stacklevel=2,
                )

    def _watch(self) -> None:
        run, source = self._run, self._source
        self._known_parameters = len(run.gradients.parameters)
        arguments = run, source, self._statistics, self._selection, self._schedule
        if source in PARAMETER_SOURCES:
            self._watcher = ParameterWatcher(*arguments)
        elif source == "output_grad":
            self._watcher = OutputGradientWatcher(*arguments)
        else:
            self._watcher = ActivationWatcher(*arguments, observed=source not in SOURCES)

    def _on_discard(self, discarded: Tensor) -> None:
        if self._source == "output_grad" and self._run.capture.wants(self._schedule):
            cast(OutputGradientWatcher, self._watcher).discard(discarded)

    def _on_gradients(self) -> None:
        run = self._run
        if not run.capture.wants(self._schedule):
            return
        grown = len(run.gradients.parameters) > self._known_parameters
        if grown and self._source in PARAMETER_SOURCES:
            self._meet_new_parameters()
        self._watcher.on_gradients()

    def _meet_new_parameters(self) -> None:
        run = self._run
        if run.ranks.size == 1 and not run.capture.armed:
            run.inventory, _ = survey(run)
            self._watch()
            return
        # Their layout would take all ranks to work out, and perhaps not all have come here.
        self._known_parameters = len(run.gradients.parameters)
        warnings.warn(
            f"By step {run.step + 1} an optimizer has parameters that did not exist at the start. "
            f"With several ranks or CUDA graphs, the {self._name}/ keys leave them out. Make them "
            "part of the model before the run begins, with requires_grad=False until needed.",
            stacklevel=2,
        )

    def _post_step(self) -> Cells:
        return self._watcher.post() if self._schedule.due(self._run.step + 1) else {}

    def _finish(self, cells: Cells, step: int) -> Row:
        return {
            f"{self._name}/{statistic}" + ("" if group is None else f"/{group}"): value
            for statistic, values in self._watcher.finish(cells).items()
            for group, value in values.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_watcher"}


def _parse(spec: str, sources: tuple[str, ...]) -> tuple[By, str, str, str]:
    names, colon, every = spec.partition(":")
    first, _, rest = names.partition("-")
    by, names = (first, rest) if first in _GROUPINGS else ("all", names)
    source, _, statistic = names.rpartition("-")
    try:
        if not source:
            raise ValueError("It needs a source and a statistic, joined by a hyphen.")
        if source not in sources:
            forms = [
                *sources,
                *(f"{grouping}-{each}" for grouping in _GROUPINGS for each in sources),
            ]
            nearest = difflib.get_close_matches(source, forms, cutoff=0.5) or sources
            raise ValueError(f"There is no source {source!r}. Try: {', '.join(nearest)}.")
        choose(statistic)
        every = str(at_least_one("The interval", every)) if colon else "1"
    except ValueError as error:
        raise ValueError(
            f"Bad spec {spec!r}. {error} A spec is [<by>-]<source>-<statistic>[:<every>]."
        ) from None
    return cast(By, by), source, statistic, every
