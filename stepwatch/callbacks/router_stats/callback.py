"""The health of mixture-of-experts routers."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from stepwatch.callbacks.router_stats.routers import SCORES, RouterWatcher
from stepwatch.callbacks.tensor_stats.activations import flag_cell
from stepwatch.core.builtin import BuiltIn, Cells
from stepwatch.core.callback import Row
from stepwatch.core.progress import Pass
from stepwatch.core.schedule import At, Every, at_least_one
from stepwatch.distributed.names import layer_of
from stepwatch.metrics.router import VALUES
from stepwatch.taps.selection import Match, Selection

_LOWEST_IS_WORST = {"boundary_margin", "dispatch_overlap"}
_ZERO_IS_BEST = {"bias_mean", "bias_dispatch_correlation"}
_MAXIMA = {"balance_loss_max", "bias_absmax"}


class RouterStats(BuiltIn):
    """How evenly each router spreads its tokens, over a training step's microbatches and ranks.

    A router gives these to `observe`. Values that need a tensor that it does not give are left out.

    | Name | Tensor |
    |---|---|
    | `router/scores` | [sequences, tokens, experts], after softmax or sigmoid, before any bias. |
    | `router/dispatched` | The same shape: nonzero where a token really went to an expert. |
    | `router/bias` | [experts] |

    | Key | Value |
    |---|---|
    | `router/<value>/<layer>` | Of one layer's router. |
    | `router/<value>` | The layers' mean. For `balance_loss_max` and `bias_absmax`, their max. |
    | `router/<value>/worst` | The worst layer's. |

    `docs/routers.md` defines each value, such as `balance_loss`, `boundary_margin` and
    `inactive_fraction_pooled`.

    Args:
        top_k: How many experts each token chooses.
        match: A glob over module names, or a module class. Only `observe` calls from inside such
            modules count. By default all do.
        name: Replaces `router` in the keys.
        every: Measure at steps that this divides. By default at every step.
        at: Measure at these steps.

    Example:
        >>> import stepwatch as sw
        >>> class Router(torch.nn.Linear):
        ...     def forward(self, x, mask):
        ...         scores = super().forward(x).softmax(-1)
        ...         sw.observe("router/scores", scores, mask)
        ...         return scores.topk(2)
        >>> callback = RouterStats(top_k=2, every=50)
    """

    _watcher: RouterWatcher | None = None

    def __init__(
        self,
        top_k: int,
        *,
        match: Match = None,
        name: str | None = None,
        every: Every = "auto",
        at: At = None,
    ) -> None:
        super().__init__(every=every, at=at)
        self._top_k = at_least_one("top_k", top_k)
        self._selection = Selection(match, "layer")
        self._name = "router" if name is None else name
        if not isinstance(self._name, str) or not self._name:
            raise ValueError(f"name must be some text, not {name!r}.")

    def _identity(self) -> str:
        return f"RouterStats {self._name}"

    def _settings(self) -> str:
        return f"top_k={self._top_k}, {self._selection}, {self._schedule}"

    def _claims(self) -> Iterable[str]:
        return [f"{self._name}/{value}" for value in VALUES]

    def _start(self) -> None:
        run = self._run
        if run.setup.training:
            self._watcher = RouterWatcher(run, self._top_k, self._selection, self._schedule)
            run.cleanup.callback(delattr, self, "_watcher")

    def _on_microbatch_start(self, current: Pass) -> None:
        self._end_microbatch()

    def _on_loss(self, entry: Tensor) -> None:
        self._end_microbatch()

    def _on_gradients(self) -> None:
        self._end_microbatch()

    def _end_microbatch(self) -> None:
        """Several hooks call this, since not every microbatch has a loss, or ends a step."""
        if self._watcher is not None:
            self._watcher.end_microbatch()

    def _post_step(self) -> Cells:
        if self._watcher is None or not self._schedule.due(self._run.step + 1):
            return {}
        # This cell also has `_finish` called if no rank saw a router.
        return self._watcher.post() | {"missed": flag_cell(self._run.taps.missed_calls())}

    def _finish(self, cells: Cells, step: int) -> Row:
        assert self._watcher is not None
        if cells["missed"].values.item():
            return {}
        routers = self._watcher.finish({k: c for k, c in cells.items() if k != "missed"}, step)
        if not routers and self._run.ranks.rank == 0:
            self._run.warn_once(
                f"RouterStats saw no scores in step {step}. Call sw.observe({SCORES!r}, scores) "
                "in the router's forward pass, inside a module that match= selects.",
                topic=f"no scores for {self._name}",
            )
        labels = _labels(routers)
        row: Row = {}
        for value in VALUES:
            found = {labels[name]: own[value] for name, own in routers.items() if value in own}
            if found:
                key, layers = f"{self._name}/{value}", torch.stack(list(found.values()))
                row[key] = (layers.amax() if value in _MAXIMA else layers.mean()).item()
                row[f"{key}/worst"] = _worst(value, layers).item()
                row |= {f"{key}/{label}": own.item() for label, own in found.items() if label}
        return row

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_watcher"}


def _labels(routers: Collection[str]) -> dict[str, str]:
    """Name each router after its layer, if it has one to itself."""
    sharing = Counter(map(layer_of, routers))
    return {
        router: layer if (layer := layer_of(router)) and sharing[layer] == 1 else router
        for router in routers
    }


def _worst(value: str, layers: Tensor) -> Tensor:
    """Return the worst of the layers' values, or NaN if there is one."""
    if value in _ZERO_IS_BEST:
        return layers[layers.abs().argmax()]
    return layers.amin() if value in _LOWEST_IS_WORST else layers.amax()
