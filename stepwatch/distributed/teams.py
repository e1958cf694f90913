"""A rank's place in a mesh or a group, as a rule that is the same on all ranks.

Each rank fits the rule to its own place, so it is always right for that rank. On a regular mesh all
ranks arrive at one rule, and a hash of it is all that they need to exchange.
"""

from typing import Any, NamedTuple

import numpy as np


class Axis(NamedTuple):
    """One dimension of a mesh."""

    parts: int
    stride: int
    shift: int

    def coordinate(self, rank: int) -> int:
        return (rank // self.stride + self.shift) % self.parts


class Team(NamedTuple):
    """The mesh or the group around a rank.

    Attributes:
        rest: What the axes leave unexplained of the way to the lowest member.
        listed: The members of a group whose ranks do not rise evenly.
    """

    axes: tuple[Axis, ...]
    rest: int = 0
    listed: tuple[int, ...] = ()

    @classmethod
    def of(cls, members: Any, rank: int) -> "Team":
        """`members` has the ranks, in the shape of their mesh."""
        mesh = np.asarray(members)
        axes = []
        for dim, index in enumerate(np.argwhere(mesh == rank)[0].tolist()):
            line = np.moveaxis(mesh, dim, 0).reshape(mesh.shape[dim], -1)[:2, 0].tolist()
            parts, stride = mesh.shape[dim], max(1, line[-1] - line[0])
            axes.append(Axis(parts, stride, (index - rank // stride) % parts))
        team = cls(tuple(axes))
        team = team._replace(rest=team.lowest(rank) - int(mesh.min()))
        if mesh.ndim == 1 and list(team.members(rank)) != mesh.tolist():
            return team._replace(listed=tuple(mesh.tolist()))
        return team

    def lowest(self, rank: int) -> int:
        return rank - self.rest - sum(axis.coordinate(rank) * axis.stride for axis in self.axes)

    def members(self, rank: int) -> range | tuple[int, ...]:
        """Of a group, in its order."""
        ((parts, stride, _),), lowest = self.axes, self.lowest(rank)
        return self.listed or range(lowest, lowest + parts * stride, stride)
