"""A row of sums for each of an update's gradients, and whose gradient each row is."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from stepwatch.distributed.shard import Shard
from stepwatch.metrics.kernels import PEAKS, SUMS, Summarizer

Groups = Mapping[Any, int]  # By shard.

_MOST_MAPPINGS = 64


def check_columns(columns: Collection[str], where: str) -> None:
    if isinstance(columns, str) or not set(columns) <= {*SUMS, *PEAKS}:
        raise ValueError(f"{where} takes names out of {', '.join(SUMS + PEAKS)}, not {columns!r}.")


class Owners:
    """The shards behind the rows. It lasts from step to step, and so does what follows from it."""

    def __init__(self, shards: tuple[Shard | None, ...], counted: Callable[[], Groups]) -> None:
        self.shards, self.counted = shards, counted
        self._groups: dict[int, tuple[Groups, tuple[int, ...]]] = {}

    def groups(self, mapping: Groups) -> tuple[int, ...]:
        if id(mapping) not in self._groups:
            if len(self._groups) == _MOST_MAPPINGS:
                self._groups.clear()
            self._groups[id(mapping)] = mapping, tuple(mapping.get(s, -1) for s in self.shards)
        return self._groups[id(mapping)][1]


class GradientSummary(NamedTuple):
    """What `state.summarize_gradients` returns. Others may share it, so leave it unchanged.

    Attributes:
        rows: Float64, on `state.device`: the columns `SUMS` and `PEAKS` for each of `shards`.
        columns: Those that were asked for. The others may hold anything.
    """

    rows: Tensor
    columns: frozenset[str]
    owners: Owners
    kernel: Summarizer
    blank: Tensor  # An empty state of one row, to work in.

    @property
    def shards(self) -> tuple[Shard | None, ...]:
        """Those with a gradient, also spare copies. `None` is a parameter that is in no shard."""
        return self.owners.shards

    def column(self, name: str) -> Tensor:
        """Return one value for each of `shards`."""
        return self.rows[:, self._position(name)]

    def total(self, name: str, among: Groups | None = None) -> Tensor:
        """Merge a column over what `state.gradients` has, or over the shards that map to 0."""
        position = self._position(name)
        groups = self.groups(self.owners.counted() if among is None else among)
        self.kernel.merge_into(self.blank, self.rows, groups)
        return self.kernel.take(self.blank)[0, position]

    def groups(self, mapping: Groups) -> tuple[int, ...]:
        """Look up each of `shards`, with -1 for any that is missing. Never change the mapping."""
        return self.owners.groups(mapping)

    def _position(self, name: str) -> int:
        if name not in self.columns:
            raise ValueError(f"Pass {name!r} to state.summarize_gradients() to read that column.")
        return (SUMS + PEAKS).index(name)
