"""What `torch.distributed.pipelining` does behind the training loop's back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from stepwatch.compat.distributed import stage_class


class Pipelining:
    """Listens to all stages, since the user gives us none of them.

    Attributes:
        divisor: What the schedule divides the gradients by, after the backward passes.
        follows_backward: Whether gradients are watched on their way through the model.
    """

    def __init__(self, cleanup: ExitStack, weighs: Callable[[], bool]) -> None:
        self._cleanup, self._weighs = cleanup, weighs
        self.divisor = 1
        self.follows_backward = self._listening = False

    def listen(self) -> None:
        if not self._listening and (stage := stage_class()):
            self._listening = True
            self._listen(stage, "scale_grads", self._on_scale)
            self._listen(stage, "backward_maybe_with_nosync", self._on_backward)

    def _listen(self, kind: type, name: str, listener: Callable[..., None]) -> None:
        original = getattr(kind, name)

        @wraps(original)
        def method(stage: Any, *args: Any, **kwargs: Any) -> Any:
            listener(*args, **kwargs)
            return original(stage, *args, **kwargs)

        setattr(kind, name, method)
        self._cleanup.callback(setattr, kind, name, original)

    def _on_scale(self, grad_scale_factor: int) -> None:
        self.divisor = grad_scale_factor
        if grad_scale_factor != 1 and self._weighs():
            raise RuntimeError(
                f"The pipeline schedule divides the gradients by its {grad_scale_factor} "
                "microbatches, which weighted_loss has already weighed. Give the schedule "
                "scale_grads=False."
            )

    def _on_backward(self, backward_type: str, *_: Any, **__: Any) -> None:
        if backward_type != "full" and (self.follows_backward or self._weighs()):
            raise RuntimeError(
                "This pipeline schedule splits the backward pass in two, which neither "
                "weighted_loss nor output_grad can follow. Use one that keeps it whole, such as "
                "Schedule1F1B or ScheduleInterleaved1F1B."
            )
