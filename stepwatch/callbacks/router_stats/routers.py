"""Joins what a model's routers give to `observe`, and keeps an accumulator for each router."""

from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from stepwatch.callbacks.router_stats.layers import Layers, errors_located
from stepwatch.compat.trees import local, whole
from stepwatch.core.state import RunScoped, State
from stepwatch.distributed.activations import ActivationLayout
from stepwatch.distributed.collectives import settled
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.names import layer_of
from stepwatch.metrics.pieces import fit_mask
from stepwatch.metrics.router import RouterStatistics, Routing, check_scores
from stepwatch.taps.selection import Selection

SCORES, DISPATCHED, BIAS = "router/scores", "router/dispatched", "router/bias"


@dataclass
class _Call:
    """One call of a router, whose tensors may be observed in any order.

    Attributes:
        router: Where its scores came from, or until then its first tensor.
        routing: Stays `None` on a rank that leaves the counting to another.
        waiting: Copies of the tensors that came before the scores.
    """

    router: str
    sources: set[str] = field(default_factory=set)
    routing: Routing | None = None
    waiting: dict[str, Tensor] = field(default_factory=dict)

    def takes(self, source: str, router: str) -> bool:
        related = _is_within(router, self.router) or _is_within(self.router, router)
        return related and source not in self.sources


class RouterWatcher(RunScoped):
    """The accumulators of one `RouterStats` for one run.

    Each tensor is added as soon as the scores are known, and not when the microbatch ends: a graph
    that captures a layer then holds all the work for its router.
    """

    def __init__(self, state: State, top_k: int, selection: Selection) -> None:
        self._state, self._schedule = state, state.schedule
        self._router_of = _routers(state.inventory, selection)
        self._layers = Layers(list(self._router_of), top_k)
        self._accumulators = self._layers.routers
        self._call: _Call | None = None
        self._scored_in_entry: dict[str, int] = {}
        routers = list(self._router_of.values())
        self._layouts = {name: ActivationLayout(state.inventory, SCORES, name) for name in routers}
        self._watches = {
            source: state.watch(source, partial(self._receive, source), modules=routers)
            for source in (SCORES, DISPATCHED, BIAS)
        }

    def end_microbatch(self) -> None:
        self._scored_in_entry.clear()
        self._end_call()

    def restart_step(self) -> None:
        self._call = None
        self._layers.take()

    def end_step(self) -> Layers:
        self._layers.update(missed=self._watches[SCORES].missed)
        return self._layers

    def _receive(self, source: str, module: str, tensor: Tensor) -> None:
        mask = self._watches[source].mask
        if (router := self._router_of.get(module)) is None:
            return
        if self._call is None or not self._call.takes(source, router):
            self._end_call()
            self._call = _Call(router)
        call = self._call
        call.sources.add(source)
        mask = None if mask is None else local(mask)
        with errors_located(router, self._state.progress.steps + 1):
            if source == SCORES:
                call.router = router
                call.routing = self._add_scores(router, tensor, mask)
            elif source == BIAS:
                call.waiting[source] = settled(whole(tensor)).clone()
            else:
                sent = settled(local(tensor)) != 0
                call.waiting[source] = sent if mask is None else sent & fit_mask(mask, sent.shape)
            if SCORES in call.sources:
                self._add_waiting(call)

    def _add_scores(self, router: str, scores: Tensor, mask: Tensor | None) -> Routing | None:
        check_scores(scores)
        self._require_one_router(router)
        if (part := self._layouts[router].part(scores)) is None:
            return None
        if part.split_dims - {0}:
            raise ValueError(
                f"The scores' {'tokens' if 1 in part.split_dims else 'experts'} are split over "
                "ranks, and the values need whole sequences with all experts. Gather the tensors "
                "before sw.observe, and declare plain ones with "
                "layouts={'router/scores:*': sw.Replicated()}."
            )
        if router not in self._accumulators:
            if self._state.graph.active:
                raise ValueError("It first ran inside a graph's capture. Warm up before capturing.")
            accumulator = RouterStatistics(scores.shape[-1], self._layers.top_k)
            self._accumulators[router] = accumulator.to(self._state.device)
        due = self._state.graph.flag(self._schedule)
        return self._accumulators[router].add_scores(part.values, mask, due)

    def _add_waiting(self, call: _Call) -> None:
        due = self._state.graph.flag(self._schedule)
        while call.waiting:
            source, tensor = call.waiting.popitem()
            if call.routing is not None:
                accumulator = self._accumulators[call.router]
                add = accumulator.add_bias if source == BIAS else accumulator.add_dispatched
                call.routing = add(call.routing, tensor, due)

    def _require_one_router(self, router: str) -> None:
        entry = self._watches[SCORES].calls(router)
        if self._scored_in_entry.get(router) == entry:
            raise ValueError(
                f"{SCORES!r} was observed twice in one call of it, and two routers must not be "
                "pooled. Observe inside each router's own module, and give its class as match=."
            )
        self._scored_in_entry[router] = entry

    def _end_call(self) -> None:
        call, self._call = self._call, None
        if call is not None and SCORES not in call.sources:
            with errors_located(call.router, self._state.progress.steps + 1):
                raise ValueError(
                    f"{min(call.sources)!r} was observed with no {SCORES!r} to go with it. Observe "
                    "each once a call, inside one layer, or one module that match= selects."
                )


def _routers(inventory: Inventory, selection: Selection) -> dict[str, str]:
    """Map each selected module to the outermost selected one around it in its layer."""
    selected = selection.observers(inventory)

    def outermost(name: str) -> str:
        layer, parts = layer_of(name), name.split(".")
        if layer is None and selection.match is None:
            return name
        around = (".".join(parts[:size]) for size in range(1, len(parts) + 1))
        return next(each for each in around if each in selected and layer_of(each) == layer)

    return {name: outermost(name) for name in selected}


def _is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")
