"""Follows samples of an optimizer's weights through its updates."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.callbacks.health_guard.parameters import gradient_of, samples, shards_of
from stepwatch.core.state import State
from stepwatch.distributed.stand_in import has_overflowed, real_optimizer


class Counts(NamedTuple):
    """Of one parameter's sampled elements, over the updates so far.

    Attributes:
        pushed: How many have had a gradient.
        stepped: How many of those the optimizer has changed.
        moved: How many have differed between the starts of two updates.
        varied: Whether they have more than two magnitudes, unlike values held at a bound.
    """

    pushed: float
    stepped: float
    moved: float
    varied: float


class Label(NamedTuple):
    name: str
    group: tuple[int, int]  # The places of the optimizer, and of the group in it.
    dtype: str
    is_stock: bool  # Any other optimizer may keep finer weights, or round at random.


class Movement:
    """Keeps a few elements of each weight, and what has happened to each of them.

    Attributes:
        updates: How many have been looked at.
        labels: Each shard's `Label`.
    """

    def __init__(self, state: State, optimizer: Optimizer) -> None:
        self._state, self._optimizer = state, optimizer
        self.shards = shards_of(state, optimizer)
        self.updates, place = 0, state.optimizers.index(optimizer)
        groups = {(place, n): group for n, group in enumerate(optimizer.param_groups)}
        places = {id(p): at for at, group in groups.items() for p in group["params"]}
        is_stock = type(real_optimizer(optimizer)).__module__.startswith("torch.optim")
        self.labels = [
            Label(s.name, places[id(s.parameter)], str(s.weights().dtype)[6:], is_stock)
            for s in self.shards
        ]
        self._first: Tensor | None = None
        self._before: Tensor | None = None

    def look(self) -> None:
        """Compare the weights with those at the earlier looks. Call it between updates."""
        self._before = weights = self._weights()
        if self._first is None or self.updates == 1:  # An overwrite need not be with the start's.
            self._first = weights
            self._pushed, self._stepped, self._moved = torch.zeros(
                3, *weights.shape, dtype=torch.bool, device=weights.device
            )
        self._moved |= weights != self._first

    def before_update(self) -> None:
        """After a `look`."""
        state = self._state
        gradients = [gradient_of(state, shard) for shard in self.shards]
        pushed = samples(gradients, state.main_device) != 0
        # A scaler calls a fused optimizer even on an overflow, and leaves it this flag.
        if (overflow := getattr(self._optimizer, "found_inf", None)) is not None:
            pushed &= torch.as_tensor(overflow == 0).to(pushed.device)
        self._pushed_earlier, self._pushed = self._pushed, self._pushed | pushed
        self.updates += 1

    def after_update(self) -> None:
        before, self._before = self._before, None
        if before is not None and has_overflowed(self._optimizer):
            self._pushed, self.updates = self._pushed_earlier, self.updates - 1
        elif before is not None:
            self._stepped |= self._weights() != before

    def counts(self) -> Tensor:
        """Return a row of `Counts` for each shard."""
        assert self._first is not None
        sizes = self._first.abs()
        low = sizes.masked_fill(sizes == 0, torch.inf).amin(1, keepdim=True)
        varied = (sizes > low) & (sizes < sizes.amax(1, keepdim=True))
        flags = self._pushed, self._stepped & self._pushed, self._moved, varied
        return torch.stack(flags, 1).sum(2)

    def _weights(self) -> Tensor:
        return samples([shard.weights() for shard in self.shards], self._state.main_device)
