"""Joins what a model's routers give to `observe`, and keeps an accumulator for each router."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from stepwatch.compat.trees import local, whole
from stepwatch.core.builtin import Cells
from stepwatch.core.schedule import Schedule
from stepwatch.distributed.activations import local_part
from stepwatch.distributed.collectives import settled
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.names import layer_of
from stepwatch.metrics.grouped import Cell
from stepwatch.metrics.pieces import fit_mask
from stepwatch.metrics.reductions import maxima, sums
from stepwatch.metrics.router import RouterStatistics, Routing, check_scores, finish
from stepwatch.taps.selection import Selection, local_modules
from stepwatch.taps.site import Listener

if TYPE_CHECKING:
    from stepwatch.run.run import Run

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


class RouterWatcher:
    """The accumulators of one `RouterStats` for one run.

    Each tensor is added as soon as the scores are known, and not when the microbatch ends: a graph
    that captures a layer then holds all the work for its router.
    """

    def __init__(self, run: "Run", top_k: int, selection: Selection, schedule: Schedule) -> None:
        self._run, self._top_k, self._schedule = run, top_k, schedule
        self._router_of = _routers(run.inventory, selection)
        self._accumulators: dict[str, RouterStatistics] = {}
        self._call: _Call | None = None
        self._scored_in_entry: dict[str, int] = {}
        routers = local_modules(run.inventory, self._router_of.values())
        for source in (SCORES, DISPATCHED, BIAS):
            listener = Listener(schedule, partial(self._receive, source))
            run.taps.watch_observed(source, listener, routers)

    def end_microbatch(self) -> None:
        self._scored_in_entry.clear()
        self._end_call()

    def post(self) -> Cells:
        """Hand over the step's states, and start again."""
        cells: Cells = {}
        for router, accumulator in self._accumulators.items():
            for name in accumulator.metric_state:
                bundle = maxima(1) if name == "peak" else sums(1)
                cells[router, name] = Cell(bundle, getattr(accumulator, name)[..., None].clone())
            accumulator.reset()
        return cells

    def finish(self, cells: Cells, step: int) -> dict[str, dict[str, Tensor]]:
        """Return the values of each router that any rank has seen, in the model's order."""
        states: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for (router, name), cell in cells.items():  # type: ignore[misc]
            states[router][name] = cell.values[..., 0]  # type: ignore[has-type]
        values = {}
        for router in filter(states.__contains__, self._router_of):
            with _errors_located(router, step):
                values[router] = finish(states[router])
        return values

    def _receive(self, source: str, tensor: Tensor, mask: Tensor | None, module: str) -> None:
        if (router := self._router_of.get(module)) is None:
            return
        if self._call is None or not self._call.takes(source, router):
            self._end_call()
            self._call = _Call(router)
        call = self._call
        call.sources.add(source)
        mask = None if mask is None else local(mask)
        with _errors_located(router, self._run.step + 1):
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
        run = self._run
        check_scores(scores)
        self._require_one_router(router)
        if (part := local_part(run, scores, SCORES, router)) is None:
            return None
        if part.split_dims - {0}:
            raise ValueError(
                f"The scores' {'tokens' if 1 in part.split_dims else 'experts'} are split over "
                "ranks, and the values need whole sequences with all experts. Gather the tensors "
                "before sw.observe, and declare plain ones with "
                "layouts={'router/scores:*': sw.Replicated()}."
            )
        if router not in self._accumulators:
            if run.capture.active:
                raise ValueError("It first ran inside a graph's capture. Warm up before capturing.")
            accumulator = RouterStatistics(scores.shape[-1], self._top_k)
            self._accumulators[router] = accumulator.to(run.device)
        due = run.capture.flag(self._schedule)
        return self._accumulators[router].add_scores(part.values, mask, due)

    def _add_waiting(self, call: _Call) -> None:
        due = self._run.capture.flag(self._schedule)
        while call.waiting:
            source, tensor = call.waiting.popitem()
            if call.routing is not None:
                accumulator = self._accumulators[call.router]
                add = accumulator.add_bias if source == BIAS else accumulator.add_dispatched
                call.routing = add(call.routing, tensor, due)

    def _require_one_router(self, router: str) -> None:
        entry = self._run.taps.sites[router].entries
        if self._scored_in_entry.get(router) == entry:
            raise ValueError(
                f"{SCORES!r} was observed twice in one call of it, and two routers must not be "
                "pooled. Observe inside each router's own module, and give its class as match=."
            )
        self._scored_in_entry[router] = entry

    def _end_call(self) -> None:
        call, self._call = self._call, None
        if call is not None and SCORES not in call.sources:
            with _errors_located(call.router, self._run.step + 1):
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


@contextmanager
def _errors_located(router: str, step: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        place = router or "the model's root"
        raise ValueError(f"RouterStats, in {place} at step {step}: {error}") from None
