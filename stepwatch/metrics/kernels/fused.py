"""What a fused kernel offers."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from stepwatch.metrics.kernels.memory import Span, Spans


class FusedKernel(Protocol):
    """`Summarizer`'s methods for one device, on arguments that have been checked.

    All tensors are on that device, and states and rows are contiguous and of one width. There is at
    least one span or row, a group may be -1, and `since` has the counts and formats of `spans`.
    """

    def summarize(
        self,
        spans: Spans,
        due: Tensor | None = None,
        *,
        joined: bool = False,
        scale: Tensor | None = None,
        moments: bool = False,
    ) -> Tensor: ...

    def add_to(
        self,
        state: Tensor,
        spans: Spans,
        groups: tuple[int, ...],
        due: Tensor | None = None,
        *,
        since: Spans | None = None,
    ) -> None: ...

    def slot(self, state: Tensor, group: int) -> Callable[[Span, Tensor | None], None]:
        """Return `add(span, due)`, which is `add_to` for one span and this row."""

    def merge_into(
        self, state: Tensor, rows: Tensor, groups: tuple[int, ...], due: Tensor | None = None
    ) -> None: ...

    def take(self, state: Tensor) -> Tensor: ...
