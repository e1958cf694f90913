"""Declarations of how a plain tensor is spread over ranks, for where that cannot be inferred."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch.distributed import ProcessGroup


class Layout:
    """What an adapter's `layouts=` maps a glob over names to."""


@dataclass(frozen=True)
class Replicated(Layout):
    """Ranks that see the same batch hold equal copies of this activation.

    Examples:
        >>> layouts = {"output:layers.*.down": Replicated()}
    """


@dataclass(frozen=True)
class Sharded(Layout):
    """The ranks of `group` hold consecutive parts along `dim`, in the order of their ranks.

    Parts may be uneven or empty. Without a `group`, all ranks that hold the parameter take part,
    or, for an activation, all ranks that see the same batch.

    Args:
        dim: The dimension that is split.
        group: The process group that splits it.

    Examples:
        >>> layouts = {"layers.*.up.weight": Sharded(0), "output:layers.*.up": Sharded(-1)}
    """

    dim: int
    group: ProcessGroup | None = None


@dataclass(frozen=True)
class FlatShard(Layout):
    """This rank holds a run of the flattened tensor of `shape`, beginning at element `start`.

    Elements past the end of the tensor are padding, and are ignored.

    Args:
        shape: The whole tensor's.
        start: The index of this rank's first element in the flattened tensor.

    Examples:
        >>> layouts = {"embedding.weight": FlatShard(shape=(1000, 64), start=32_000)}
    """

    shape: Sequence[int]
    start: int

    def __post_init__(self) -> None:
        if self.start < 0 or math.prod(self.shape) < 0:
            raise ValueError(f"FlatShard needs a shape and a start of 0 or more, not {self}.")


@dataclass(frozen=True)
class Owned(Layout):
    """Each rank has a tensor of its own under this name, as with experts.

    Args:
        copies: The ranks that hold a copy of this rank's tensor, if there are any.

    Examples:
        >>> layouts = {"layers.*.experts.*": Owned()}
    """

    copies: ProcessGroup | None = None


@dataclass(frozen=True)
class Tied(Layout):
    """This parameter is a copy of the one called `to` on another pipeline stage.

    Args:
        to: The name of the original, which is the one that counts.

    Examples:
        >>> layouts = {"head.weight": Tied("embedding.weight")}
    """

    to: str
