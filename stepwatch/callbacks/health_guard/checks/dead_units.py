"""Layers in which nearly all units have stopped passing on a signal or a gradient."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.callbacks.health_guard.calls import Calls
from stepwatch.callbacks.health_guard.check import EARLY_STEPS, Check, Verdict
from stepwatch.callbacks.health_guard.dead_layers import NEARLY_ALL, Seen, causes
from stepwatch.callbacks.health_guard.evidence import Facts
from stepwatch.callbacks.health_guard.parameters import gradient_of
from stepwatch.callbacks.health_guard.units import (
    ROWS,
    Layer,
    Look,
    mark_live_rows,
    plain_layers,
    sample,
    shares,
)
from stepwatch.core.errors import listed
from stepwatch.core.progress import TOTAL
from stepwatch.distributed.shard import Shard

_STAY = 10  # Probes in a row. Layers that begin at zero come alive within a few.
_YOUNG, _YOUNG_EVERY = 48, 4  # A run's first steps are probed more often, for short jobs.
_LOOKS = 7, 14  # The run's steps, from 0, in which activations are sampled too.
_SAID = {
    "dead": "Nearly all units of {} have had no gradient since step {} at the latest, as when a "
    "ReLU gives only zeros. Lower the learning rate or warm it up, check the initialization for "
    "zeros or a large negative bias, or use GELU or LeakyReLU.",
    "saturated": "Nearly all outputs of {} have been so large, since step {} at the latest, that "
    "the sigmoid or tanh after them passes on no gradient. Normalize the inputs, use smaller "
    "initial weights, or lower the learning rate.",
    "underflow": "The gradients of {} have been zeros since step {} at the latest, in float16 with "
    "no loss scaling. Use a GradScaler, or bfloat16.",
}


class DeadUnits(Check):
    """A dead unit shows as a row of its weight's gradient that stays zero."""

    name = "dead_units"

    def start(self) -> None:
        self._calls, self._layers = Calls(self.state), list[Layer]()
        self._surveyed: Any = None
        self._rows: dict[int, tuple[int, int]] = {}  # Each layer's rows and biases in this step.
        self._samples: tuple[dict[nn.Module, Tensor], ...] = {}, {}  # Inputs and outputs.
        self._looks: dict[str, list[Look]] = {}
        self._steps: list[int] = []  # The latest that were probed.
        self._until, self._in_half = 0, False

    def probes(self, step: int) -> bool:
        is_young = step < self.first_step + _YOUNG and step % _YOUNG_EVERY == 0
        return is_young or step <= self._until or super().probes(step)

    def on_microbatch_start(self) -> None:
        state, step = self.state, self.state.step
        if state.phase != "train" or not self.probes(step):
            return
        if self._surveyed is not state.inventory.shards:
            self._surveyed, self._layers = state.inventory.shards, plain_layers(state)
            shape = len(self._layers), ROWS + 1
            self._live = torch.ones(shape, dtype=torch.bool, device=state.main_device)
            self._ages = torch.zeros(shape, dtype=torch.int32, device=state.main_device)
            if not self._layers and state.ranks.size == 1:
                self.switch_off("It needs a Linear or a Conv layer.")
        is_late = step >= self.first_step + _YOUNG and step % self._every == 0
        if step - self.first_step in _LOOKS or is_late or self._until - step in (0, _STAY // 2):
            modules = [each.module for each in self._layers if each.weight.parameter.requires_grad]
            self._calls.listen(modules, *(partial(self._keep, kept) for kept in self._samples))

    def on_gradients_ready(self) -> None:
        state = self.state
        if not self.probes(state.step):
            return
        self._calls.stop()
        # Zeros are the same under a loss scale, which it would take a copy to remove.
        parts: Any = None if state.inventory.source.carried_scale() != 1 else state.gradients

        def values_of(shard: Shard) -> Tensor | None:
            return gradient_of(state, shard) if parts is None else parts.of([shard])[0]

        for place, (_, _, weight, bias, *_) in enumerate(self._layers):
            if weight.counts and state.inventory.trained(weight):
                values, offsets = values_of(weight), values_of(bias) if bias else None
                rows = None if values is None else weight.whole_rows(values)
                if rows is not None and len(rows) and rows.device == self._live.device:
                    count = mark_live_rows(rows, offsets, self._live[place])
                    self._rows[place] = count, offsets is not None

    def on_train_step_end(self) -> None:
        if not self.probes(self.state.step):
            return
        self._calls.stop()
        self.note("loss", self.state.losses.window[TOTAL].abs())
        if self._rows:
            self._note_rows()
        inputs, outputs = self._samples
        if looked := [each for each in self._layers if each.module in inputs.keys() & outputs]:
            found = shares(*([kept[each.module] for each in looked] for kept in self._samples))
            self.note("looks", nn.functional.pad(found, (0, 1), value=1), [e.name for e in looked])
        inputs.clear()
        outputs.clear()

    def judge(self, facts: Facts, step: int) -> Iterator[Verdict]:
        for name, (*sums, ranks) in facts.get("looks", {}).items():
            look = Look(*(each / ranks for each in sums))
            self._looks[name] = [*self._looks.get(name, ())[-1:], look]
        if "rows" not in facts:
            return
        self._steps = [*self._steps[1 - _STAY :], step]
        layers, is_dying = {}, False
        for (place, name, *form), row in facts["rows"].items():
            (fresh, stayed, zero_biases), (count, biases) = row, facts["counts"][name]
            if count:
                is_dying |= fresh >= NEARLY_ALL * count > stayed
                share, bias, looks = stayed / count, zero_biases < biases, self._looks.get(name, [])
                layers[place] = Seen(name, share, bias, looks, *form)
        if is_dying and step >= max(self.first_step + EARLY_STEPS, self._until + 1):
            self._until = self.state.progress.steps + _STAY
        if len(self._steps) < _STAY:
            return
        self.unchecked, (loss,) = None, facts["loss"][None]
        for cause, named in causes(layers, has_loss=loss != 0, in_half="half" in facts).items():
            names = listed([layer.name for layer in named], 4)
            yield Verdict("units", _SAID[cause].format(names, self._steps[0]))

    def _keep(self, kept: dict[nn.Module, Tensor], module: nn.Module, values: Any) -> None:
        is_new = module not in kept and torch.is_grad_enabled()
        if is_new and (found := sample(values[0])) is not None:
            kept[module] = found.to(self.state.main_device)
            self._in_half |= values[0].dtype is torch.float16

    def _note_rows(self) -> None:
        """A layer with no gradient in this step, as a seldom used expert's, counts as alive."""
        state, rows, self._rows = self.state, self._rows, {}
        ages = self._ages.add_(1).masked_fill_(self._live, 0)
        counts = (ages[:, :ROWS] > 0).sum(1), (ages[:, :ROWS] >= _STAY).sum(1), ages[:, ROWS] > 0
        labels = [(at, e.name, *e.shape, e.is_rectified) for at, e in enumerate(self._layers)]
        sizes = [rows.get(place, (0, 0)) for place in range(len(labels))]
        self.note("rows", torch.stack(counts, dim=1), labels)
        self.note("counts", sizes, [layer.name for layer in self._layers])
        if self._in_half and not state.losses.may_overflow:
            self.note("half", 1)
        self._live.fill_(True)
