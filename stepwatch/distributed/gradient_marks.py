"""Which gradients have changed since some moment, with no read of their values."""

from collections.abc import Iterator, Sequence
from itertools import compress, islice, repeat
from operator import attrgetter, ne

from torch import Tensor

from stepwatch.compat.autograd import versions_of
from stepwatch.distributed.gradient_source import fingerprint

_grad_of = attrgetter("grad")
_ABSENT = id(None)


class GradientMarks:
    """The identity and version of each parameter's gradient. No Python runs for each of them."""

    def __init__(self, parameters: Sequence[Tensor] = ()) -> None:
        self._parameters = parameters
        gradients = list(map(_grad_of, parameters))
        self._ids = list(map(id, gradients))
        self.any_present = self._ids.count(_ABSENT) < len(gradients)
        self._versions = versions_of(gradients) if self.any_present else []

    def present(self, limit: int | None = None) -> list[Tensor]:
        """Return the first so many of the parameters that had a gradient."""
        if not self.any_present:
            return []
        return list(islice(compress(self._parameters, map(ne, self._ids, repeat(_ABSENT))), limit))

    def differ(self) -> bool:
        now = GradientMarks(self._parameters)
        return (now._ids, now._versions) != (self._ids, self._versions)

    def changed(self) -> list[Tensor]:
        """Return the parameters whose gradient has since been changed or replaced."""
        if not (self.any_present and self.differ()):
            return []
        return [p for p, same in self._compared(None) if not same and p.grad is not None]

    def none_is_left(self, limit: int | None) -> bool:
        """Whether the first so many gradients have all been changed, replaced or removed."""
        return not any(same for _, same in self._compared(limit))

    def _compared(self, limit: int | None) -> Iterator[tuple[Tensor, bool]]:
        marks = zip(self._parameters, self._ids, self._versions, strict=False)
        for parameter, *mark in islice((each for each in marks if each[1] != _ABSENT), limit):
            yield parameter, fingerprint(parameter) == tuple(mark)
