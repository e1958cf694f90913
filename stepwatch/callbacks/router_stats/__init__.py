"""The health of mixture-of-experts routers."""

from functools import partial

from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.callbacks.router_stats.layers import Layers
from stepwatch.callbacks.router_stats.routers import SCORES, RouterWatcher
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.hooks import early, late, told_of
from stepwatch.core.progress import Event
from stepwatch.core.schedule import At, Every, at_least_one
from stepwatch.core.state import Row, State
from stepwatch.metrics.router import VALUES
from stepwatch.taps.selection import Match, Selection


class RouterStats(Callback):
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

    The manual's page on routers defines each value, such as `balance_loss`, `boundary_margin` and
    `inactive_fraction_pooled`.

    Args:
        top_k: How many experts each token chooses.
        match: A glob over module names, or a module class. Only `observe` calls from inside such
            modules count. By default all do.
        name: Replaces `router` in the keys.
        every: Measure at steps that this divides. By default at every step.
        at: Measure at these steps.

    Examples:
        >>> import torch
        >>> import stepwatch as sw
        >>> class Router(torch.nn.Linear):
        ...     def forward(self, x, mask):
        ...         scores = super().forward(x).softmax(-1)
        ...         sw.observe("router/scores", scores, mask)
        ...         return scores.topk(2)
        >>> callback = RouterStats(top_k=2, every=50)
    """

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

    def declare(self) -> Declaration:
        return Declaration(
            name=f"RouterStats {self._name}",
            settings=f"top_k={self._top_k}, {self._selection}, {self._schedule}",
            keys=[f"{self._name}/{value}" for value in VALUES],
        )

    @early
    def on_run_start(self, state: State) -> None:
        if state.progress.training:
            self._watcher = RouterWatcher(state, self._top_k, self._selection)
            drop_at_end(state, self, "_watcher")

    @early
    def on_microbatch_end(self, state: State) -> None:
        if state.progress.training:
            self._watcher.end_microbatch()

    @early
    def on_microbatch_start(self, state: State) -> None:
        if state.progress.training:  # The one before may have been cut short.
            self._watcher.end_microbatch()

    @told_of("restart")
    def on_progress(self, state: State, event: Event) -> None:
        self._watcher.restart_step()

    @late
    def on_train_step_end(self, state: State) -> None:
        if state.schedule.due(state.step):
            layers = self._watcher.end_step()
            state.log(self._name, layers, exact=True, finish=partial(self._finish, state))

    def _finish(self, state: State, merged: Layers, step: int) -> Row:
        if merged.notes.compute()["missed"]:
            return {}
        if not merged.routers and state.ranks.rank == 0:
            state.warn_once(
                f"RouterStats saw no scores in step {step}. Call sw.observe({SCORES!r}, scores) "
                "in the router's forward pass, inside a module that match= selects.",
                topic=f"no scores for {self._name}",
            )
        return merged.compute(step)
