"""Runs the methods of a `Statistic` on blocks of a tensor."""

import math
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwatch.metrics.reductions import Bundle, Count, Positions, Reduction
from stepwatch.metrics.statistic import Statistic


class StatisticPlan:
    """A statistic, and the shape of the states that it asks for, which a dry run finds out.

    Every state ends in a count, which tells whether anything went into it.

    Attributes:
        dim: -1 if the statistic has a first stage over rows, 0 over columns, or else `None`.
        sliced: The state of one row or column.
        reduced: The state of one group of tensors.
        key: Names the statistic and its settings.
    """

    def __init__(self, statistic: Statistic) -> None:
        self.statistic = statistic
        plain = int | float | str
        settings = sorted(item for item in vars(statistic).items() if isinstance(item[1], plain))
        self.key = statistic.name + (f"_{zlib.crc32(repr(settings).encode())}" if settings else "")

        probe = _probe()
        first_stage = statistic.slices(probe)
        self.dim: int | None = None
        self.sliced = Bundle(())
        inputs = [probe]
        if first_stage is not None:
            self.dim = getattr(_as_tuple(first_stage)[0], "dim", None)
            if self.dim is None:
                raise TypeError(f"{self._method('slices')} must return, say, Sum(x, dim=-1).")
            self.sliced = _bundle(self._checked("slices", first_stage, probe.shape, self.dim))
            probe = self.slice_block(probe, None)
            inputs = self.sliced.results(probe)[:-1]
            probe = probe[:, -1]
        asked = self._checked("reduce", statistic.reduce(*inputs), probe.shape, None)
        self.reduced = _bundle(asked)

    def rehearse(self) -> None:
        """Try the statistic on a small tensor, to find its faults before any report."""
        statistic, probe = self.statistic, _probe()
        if self.dim is None:
            self._require_elementwise("reduce", [probe])
        else:
            self._require_elementwise("slices", [probe])
            results = self.sliced.results(self.slice_block(probe, None))[:-1]
            if all(isinstance(result, Tensor) for result in results):
                self._require_elementwise("reduce", results)
        value, doubled = self._value_of(probe), self._value_of(2 * probe)
        if statistic.degree is not None and value and doubled and math.isfinite(value):
            expected = value * 2**statistic.degree
            if not math.isclose(doubled, expected, rel_tol=1e-9):
                raise ValueError(
                    f"{type(statistic).__name__} has degree={statistic.degree}, but doubling a "
                    f"tensor multiplies it by {doubled / value:.4g}. Correct degree, or remove it."
                )

    def _value_of(self, tensor: Tensor) -> float | None:
        if self.dim is None:
            return self.finish(self.reduce_block(tensor, None, tensor.long))
        return self.finish(self.reduce_slices(self.slice_block(tensor, None)))

    def _require_elementwise(self, method: str, inputs: list[Tensor]) -> None:
        ask = getattr(self.statistic, method)
        for part in (slice(-1, None), slice(0, 2)):
            corner = (part,) * inputs[0].ndim
            alone = _as_tuple(ask(*(tensor[corner] for tensor in inputs)))
            for whole, piece in zip(_as_tuple(ask(*inputs)), alone, strict=True):
                expected = whole.values[corner].double()
                if not expected.allclose(piece.values.double(), equal_nan=True):
                    raise TypeError(
                        f"{self._method(method)} is not elementwise: it sees only a part of the "
                        "tensor, so x.mean(), x.std() and the like depend on the split. Ask for "
                        "Sum, Moments or Sample, and use the result in finish()."
                    )

    def slice_block(self, block: Tensor, mask: Tensor | None) -> Tensor:
        """Return the state of each row or column of `block`."""
        asked = self._checked("slices", self.statistic.slices(block), block.shape, self.dim)
        return _partials(asked, mask, lambda: block)

    def reduce_block(self, block: Tensor, mask: Tensor | None, positions: Positions) -> Tensor:
        asked = self._checked("reduce", self.statistic.reduce(block), block.shape, None)
        return _partials(asked, mask, positions)

    def reduce_slices(self, states: Tensor, first_position: Tensor | int = 0) -> Tensor:
        """Reduce rows or columns that are complete. Those that were all padding are left out."""
        *results, counts = self.sliced.results(states)
        asked = self._checked("reduce", self.statistic.reduce(*results), counts.shape, None)
        indices = partial(torch.arange, len(counts), device=counts.device)
        return _partials(asked, counts > 0, lambda: indices() + first_position)

    def finish(self, state: Tensor) -> float | None:
        *results, count = self.reduced.results(state)
        value = self.statistic.finish(*results) if count > 0 else None
        if isinstance(value, Tensor) and value.numel() != 1:
            raise TypeError(
                f"{self._method('finish')} must return one number, not {value.numel()}."
            )
        return None if value is None else float(value)

    def _checked(self, method: str, asked: Any, shape: torch.Size, dim: int | None) -> list[Any]:
        asked = _as_tuple(asked)
        for reduction in asked:
            if not isinstance(reduction, Reduction):
                raise TypeError(
                    f"{self._method(method)} must return Sum, Count, Max, Min, Moments or Sample, "
                    f"or a tuple of them, not a {type(reduction).__name__}."
                )
            if reduction.dim != dim:
                raise TypeError(
                    f"{self._method(method)} must use dim={dim} in all its reductions. Only "
                    "slices() takes a dim, and it covers either rows or columns."
                )
            if getattr(reduction.values, "shape", None) != shape:
                raise TypeError(
                    f"{self._method(method)} changed the shape of its input before "
                    f"{type(reduction).__name__}(). It sees only a part of the tensor, so its own "
                    "work must be elementwise. Reduce rows or columns in slices()."
                )
        return [*asked, Count(asked[0].values, dim)]

    def _method(self, method: str) -> str:
        return f"{type(self.statistic).__name__}.{method}()"


def _probe() -> Tensor:
    """Values of both signs and many sizes, with a zero first and an outlier last."""
    values = torch.arange(24, dtype=torch.float64, device="cpu").sin() * 3
    values[-1] = 50
    return values.view(4, 6)


def _as_tuple(asked: Any) -> Sequence[Any]:
    return asked if isinstance(asked, tuple | list) and asked else (asked,)


def _bundle(asked: list[Reduction]) -> Bundle:
    return Bundle(tuple(type(reduction) for reduction in asked))


def _partials(asked: list[Reduction], mask: Tensor | None, positions: Positions) -> Tensor:
    return torch.cat([reduction.partial(mask, positions) for reduction in asked], -1)
