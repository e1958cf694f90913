"""The check `no_gradient`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stepwatch.callbacks.health_guard import idle_parts
from stepwatch.callbacks.health_guard.calls import Calls, ignore
from stepwatch.callbacks.health_guard.check import Check, Verdict
from stepwatch.callbacks.health_guard.evidence import Facts
from stepwatch.callbacks.health_guard.parameters import (
    ENOUGH,
    gradient_of,
    magnitudes,
    shards_of,
    some,
)
from stepwatch.core.progress import TOTAL, Event
from stepwatch.distributed.shard import Shard

_SOON = 18  # Updates after which zeros are named, unless the loss is 0 too. `dead_units` is first.
_LONG = 1000  # Rewards that are sparse, or equal in a group, give only zeros for a while.
_MESSAGES = {
    "none": "No gradient has reached {} since step {}, although an optimizer holds them. Look for "
    "a detach(), no_grad(), .data, .item() or new tensor between them and the loss, a module that "
    "is never called, or a zero_grad() between backward() and step(). If they are not meant to "
    "train, call requires_grad_(False) on them.",
    "zeros": "The gradients of {} have been all zeros since step {}. Look for labels that are all "
    "ignored or masked, rewards that are all equal, a factor that stays 0, two factors that both "
    "start at 0, or an operation with no slope, such as round() or a ReLU that gives only zeros.",
}


class NoGradient(Check):
    """Names a cut graph early. A part that may yet come into use waits for the run's end."""

    name = "no_gradient"

    def start(self) -> None:
        self._live: set[str] = set()  # Those that have had a gradient other than zeros.
        self._excused: set[str] = set()
        self._zeros: set[str] = set()
        self._watched: dict[str, Any] = {}  # Those that have had enough updates to tell.
        self._weights: dict[str, float] = {}
        self._waiting: dict[Optimizer, list[Shard]] = {}
        self._looks: Counter[Optimizer] = Counter()
        self._calls = Calls(self.state)
        self._heard: set[str] = set()  # Modules that ran on this rank with autograd on.
        self._tracked: set[str] = set()  # The same, of any rank.
        self._notes_loss = False

    def state_dict(self) -> dict[str, Any]:
        return {"live": sorted(self._live)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._live = set(state_dict["live"])

    def on_microbatch_start(self) -> None:
        due = (own for key, own in self._waiting.items() if self._looks[key] == ENOUGH - 1)
        if self.state.phase != "train" or not (owners := {_owner(s.name) for o in due for s in o}):
            return
        names = {e.module: e.name for e in self.state.inventory.modules if e.name in owners}

        def hear(module: nn.Module, _: Any) -> None:
            if torch.is_grad_enabled():
                self._heard.add(names[module])

        self._calls.listen(names, hear, ignore)

    def on_gradients_ready(self) -> None:
        self._calls.stop()

    def on_progress(self, event: Event) -> None:
        state, optimizer = self.state, event.detail
        if event.name != "optimizer_step" or state.progress.dropped:
            return
        if optimizer not in self._waiting:
            own = shards_of(state, optimizer)
            self._waiting[optimizer] = [shard for shard in own if shard.name not in self._live]
            self.note("looked", 1)
        if not (shards := self._waiting[optimizer]):
            return
        # With a rate of 0, a layer that starts at zero rightly keeps gradients from those before.
        rates = (group.get("lr") for group in optimizer.param_groups)
        if not all(isinstance(rate, int | float) and rate == 0 for rate in rates):
            self._looks[optimizer] += 1
            if self._looks[optimizer] in (1, ENOUGH):
                self._note_excuses(shards)
            if self._looks[optimizer] == ENOUGH:
                self.note("enough", [1] * len(shards), [shard.name for shard in shards])
                self.note("tracked", [1] * len(self._heard), sorted(self._heard))
            elif self._looks[optimizer] == _SOON:
                self._notes_loss = True
            elif self._looks[optimizer] == _LONG:
                self.note("long", 1)
        self._note_gradients(shards)

    def on_train_step_end(self) -> None:
        if self._notes_loss:
            self._notes_loss = False
            self.note("loss", self.state.losses.window[TOTAL].abs())

    def on_train_end(self) -> None:
        if shards := [shard for each in self._waiting.values() for shard in each]:
            self._note_excuses(list(dict.fromkeys(shards)))

    def judge(self, facts: Facts, step: int) -> Iterator[Verdict]:
        for name, (size,) in facts.get("gradient", {}).items():
            (self._live if size != 0 else self._zeros).add(name)
        for name, (size,) in facts.get("weight", {}).items():
            if self._weights.setdefault(name, size) != size and name not in self._zeros:
                self._excused.add(name)  # The script moves it by hand, as an average.
        self._excused.update(facts.get("excused", ()))
        self._watched |= facts.get("enough", {})
        self._tracked.update(facts.get("tracked", ()))
        is_long = "long" in facts or any(size > 0 for (size,) in facts.get("loss", {}).values())
        if "enough" in facts or is_long:
            yield from self._verdicts(is_long=is_long)
        done = self._live | self._excused
        for shards in self._waiting.values():
            shards[:] = [shard for shard in shards if shard.name not in done]
        if self._watched or (self._weights.keys() <= done and self._live):
            self.unchecked = None

    def conclude(self) -> Iterator[Verdict]:
        return self._verdicts(at_end=True)

    def _idle(self) -> list[str]:
        return [name for name in self._watched if not (name in self._live or name in self._excused)]

    def _verdicts(self, *, is_long: bool = False, at_end: bool = False) -> Iterator[Verdict]:
        self._excused |= idle_parts.explained(self.state, self._idle(), self._live)
        idle, inventory = self._idle(), self.state.inventory
        # Beside a bias that has a gradient, zeros only show that the layer's input is all zeros.
        unfed = {f"{name.removesuffix('bias')}weight" for name in self._live}
        zeros = [name for name in idle if name in self._zeros and name not in unfed]
        unreached = [name for name in idle if name not in self._zeros]
        # A cut takes the gradients of all that comes before it, and so of the first layer.
        known, containers = {*idle, *self._live}, {_owner(n) for n in inventory.classes if n}
        first = next(
            (n for n in inventory.aliases if n in known and _owner(n) not in containers), ""
        )
        # One that runs under no_grad() may be held still for a while, as in fine-tuning wav2vec2.
        is_cut = first in unreached and _owner(first) in self._tracked
        if unreached and (at_end or is_cut or not (self._live or zeros)):
            yield Verdict("none", _MESSAGES["none"].format(some(unreached), self.first_step))
        if zeros and (at_end or (is_long and (first in zeros or not self._live))):
            message = _MESSAGES["zeros"].format(some(zeros), self.first_step)
            yield Verdict("zeros", message, unless="dead_units")

    def _note_gradients(self, shards: list[Shard]) -> None:
        """At first all are in doubt, and share the others' pass. The few that stay so do not."""
        state = self.state
        if not self._live:
            summary = state.summarize_gradients("square_sum", as_stored=True)
            if set(summary.shards) <= set(shards):
                names = [shard.name for shard in summary.shards]
                self.note("gradient", summary.column("square_sum"), names)
                return
        if found := {s.name: g for s in shards if (g := gradient_of(state, s)) is not None}:
            self.note("gradient", magnitudes([*found.values()], state.main_device), [*found])

    def _note_excuses(self, shards: list[Shard]) -> None:
        state = self.state
        names = [shard.name for shard in shards]
        self.note(
            "weight", magnitudes([*map(Shard.weights, shards)], state.main_device), names, "max"
        )
        excused = idle_parts.excused(state, shards)
        self.note("excused", [1] * len(excused), excused)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
