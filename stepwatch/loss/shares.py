"""The losses behind each of several optimizers' gradients, and their corrections."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.core.progress import DIVISOR
from stepwatch.distributed.gradient_source import any_nonzero, fingerprint
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.inventory import Inventory
from stepwatch.loss.call import Call

_SAMPLE = 4


@dataclass
class Share:
    """What the passes that reached one optimizer add up to, since it stepped or was zeroed.

    Attributes:
        entry: The sum of the entries of their `weighted_loss` calls, if they had any.
        kinds: "weighted" and "plain", for the passes since the gradients were last changed.
        sample: A few of its parameters, and their gradients' fingerprints after the last pass.
    """

    entry: Tensor | None = None
    last: Call | None = None
    kinds: set[str] = field(default_factory=set)
    sample: dict[Tensor, tuple[int, int]] = field(default_factory=dict)


class Shares(dict[Optimizer, Share]):
    """The share of each optimizer that a pass has reached.

    Attributes:
        call: The `weighted_loss` that the pass in progress has gone through.
        missed: The optimizers that such a pass of this turn did not reach.
        mixed: Whether an update of this step had both weighted and plain losses.
    """

    def __init__(self, optimizers: Sequence[Optimizer], inventory: Inventory) -> None:
        super().__init__()
        self._optimizers, self._inventory = optimizers, inventory
        self._factors: dict[Optimizer, Tensor | None] = {}
        self._corrected: set[int] = set()  # The ids of parameters, since the last pass.
        self.mixed = False
        self.call: Call | None = None
        self.missed: set[Optimizer] = set()

    def before_pass(self) -> None:
        """Forget what `zero_grad` has removed, with no read from the device."""
        self.call = None
        self._corrected.clear()
        for optimizer, share in list(self.items()):
            if any(fingerprint(p) == seen for p, seen in share.sample.items()):
                continue
            if not (gradients := [p.grad for p in share.sample if p.grad is not None]):
                del self[optimizer]
                continue
            share.kinds, share.last = set(), None
            share.sample = {parameter: fingerprint(parameter) for parameter in share.sample}
            if share.entry is not None:
                left = any_nonzero(gradients).to(share.entry.device)
                share.entry = share.entry.masked_fill(~left, 0.0)

    def after_pass(self, reached: Mapping[Optimizer, list[Tensor]]) -> None:
        call, self.call = self.call, None
        if call is not None:
            self.missed.update(each for each in self._optimizers if each not in reached)
        for optimizer, parameters in reached.items():
            share = self.setdefault(optimizer, Share())
            spread = parameters[:: max(1, len(parameters) // _SAMPLE)]
            share.sample = {parameter: fingerprint(parameter) for parameter in spread}
            share.kinds.add("plain" if call is None else "weighted")
            if call is not None and call is not share.last:
                earlier = share.entry
                share.entry = call.entry if earlier is None else earlier + call.entry.to(earlier)
                share.last = call

    def correct(
        self, entries: Mapping[Optimizer, Tensor | None], reference: Tensor
    ) -> Tensor | None:
        """Divide each one's gradients by its weight over all ranks. Return the last factor."""
        ranks, topology = self._inventory.ranks, self._inventory.topology
        self.mixed |= any(len(self[each].kinds) > 1 for each in entries if each in self)
        totals = reference.new_zeros(len(self._optimizers))
        weights = dict(zip(self._optimizers, totals, strict=True))
        for optimizer, entry in entries.items():
            if entry is not None:
                weights[optimizer].copy_(entry[DIVISOR])
        if ranks.size > 1:
            ranks.all_reduce_in_step(totals)
        factor = None
        for optimizer, entry in entries.items():
            self._factors[optimizer] = None
            if entry is not None or (ranks.size > 1 and optimizer not in self):
                ratio = reference / weights[optimizer] * topology.gradient_divisor * topology.copies
                self._factors[optimizer] = factor = torch.nan_to_num(ratio, 1.0, 1.0)
                self._multiply(optimizer, factor, self._corrected)
        return factor

    def undo(self, idle: list[Optimizer], updating: list[Optimizer], joint: Tensor) -> None:
        """Take back their corrections. Before any was corrected apart, all got `joint`."""
        applied = {id(p) for each in updating if each not in idle for p in held_by(each)}
        done = set(applied)
        for optimizer in idle:
            if (factor := self._factors.get(optimizer, joint)) is not None:
                self._multiply(optimizer, 1 / factor, done)
        self._corrected -= done - applied

    def are_apart(self, optimizers: Sequence[Optimizer]) -> bool:
        """Whether each has a `weighted_loss` behind it, and none has all of this turn's."""
        apart = len(optimizers) > 1 and self.missed.issuperset(optimizers)
        return apart and all(each in self and "weighted" in self[each].kinds for each in optimizers)

    def release(self, stepped: Iterable[Optimizer]) -> None:
        self.missed.clear()
        for optimizer in stepped:
            self.pop(optimizer, None)

    def _multiply(self, optimizer: Optimizer, factor: Tensor, done: set[int]) -> None:
        """Several may hold one parameter."""
        parameters = [parameter for parameter in held_by(optimizer) if id(parameter) not in done]
        done.update(map(id, parameters))
        self._inventory.source.multiply(parameters, factor)
