"""What a graph needs of the optimizers that step inside it, and of the parameters' gradients."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepwatch.compat.modules import skips_overflow_on_device
from stepwatch.compat.tensors import foreach_zero_, group_by_device_and_dtype
from stepwatch.core.errors import CaptureError
from stepwatch.graphs.attributes import same_value


def refuse_uncapturable(optimizer: Optimizer, *, scaled: bool) -> None:
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        # A CPU has no capturable=True, and its fused optimizers stand in for that.
        stands_in = group.get("fused") and all(p.is_cpu for p in group["params"])
        if not group.get("capturable", True) and not stands_in:
            raise CaptureError(
                f"{name} counts its steps on the host, so a graph cannot hold it. Make it with "
                "capturable=True, or step it outside the graph."
            )
    if scaled and not skips_overflow_on_device(optimizer):
        raise CaptureError(
            f"GradScaler.step() asks the host whether to skip {name}, so a graph cannot hold it. "
            "Make the optimizer with fused=True, or step it outside the graph."
        )


@contextmanager
def refusing_scheduler_steps(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """An optimizer does not know its schedulers, so listen for any that counts a step."""
    stepped: list[LRScheduler] = []

    def set_attribute(scheduler: LRScheduler, name: str, value: Any) -> None:
        if name == "last_epoch" and getattr(scheduler, "optimizer", None) in optimizers:
            stepped.append(scheduler)
        object.__setattr__(scheduler, name, value)

    with patch.object(LRScheduler, "__setattr__", set_attribute):
        yield
    if stepped:
        raise CaptureError(
            f"{type(stepped[0]).__name__} steps inside the graph, where replays would not move "
            "it. Step it outside, and give the optimizer a tensor as its lr."
        )


class FrozenSettings:
    """The settings that a captured optimizer step holds as constants, or by their address."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._state = optimizer.state
        self._groups = [dict(group) for group in optimizer.param_groups]

    def check(self) -> None:
        optimizer, name = self._optimizer, type(self._optimizer).__name__
        if optimizer.state is not self._state or len(optimizer.param_groups) != len(self._groups):
            raise CaptureError(
                f"{name} was given new state or parameters after the capture, and replays go on "
                "with the old ones. Load it before the first step, or call loop.graphed() again."
            )
        for old, new in zip(self._groups, optimizer.param_groups, strict=True):
            for key, value in old.items():
                if not same_value(value, new.get(key)):
                    raise CaptureError(
                        f"{name}'s {key} has changed from {value} to {new.get(key)}, but the graph "
                        "holds the old value. Give it a tensor and change that in place, as "
                        "schedulers do with lr=torch.tensor(1e-3, device=device). Or step the "
                        "optimizer outside the graph."
                    )


class StaticGradients:
    """Shows a graph the gradients at the addresses that it knows, whatever happened to `.grad`."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._starts_anew: dict[Tensor, bool] = {}  # Of those that the region gives a gradient.
        self._adds: set[Tensor] = set()  # Those that any warm-up added to.
        self._overwritten: list[Tensor] = []
        self._before: dict[Tensor, Tensor | None] = {}
        self._after: dict[Tensor, Tensor | None] = {}
        self._trained: list[bool] = []

    @contextmanager
    def warmup(self) -> Iterator[None]:
        def note(parameter: Tensor, had_one: bool, gradient: Tensor | None) -> None:
            if gradient is not None and parameter not in self._starts_anew:
                self._starts_anew[parameter] = had_one and parameter.grad is None
                # A sparse gradient has no fixed size, so it is added to a dense one.
                if gradient.is_sparse or (had_one and parameter.grad is not None):
                    self._adds.add(parameter)

        self._starts_anew = {}
        with ExitStack() as hooks:
            for p in self._parameters:
                if p.requires_grad and not torch.nn.parameter.is_lazy(p):
                    hooks.enter_context(p.register_hook(partial(note, p, p.grad is not None)))
            yield

    def allocate(self) -> None:
        """Make the graph add to the gradients that have accumulated, and overwrite the others."""
        for parameter, starts_anew in self._starts_anew.items():
            if starts_anew:
                parameter.grad = None
            elif parameter.grad is None and parameter in self._adds:
                parameter.grad = torch.zeros_like(parameter)
        self._overwritten = [
            p for p, starts_anew in self._starts_anew.items() if p.grad is None and not starts_anew
        ]

    def would_overwrite(self) -> bool:
        """Whether a replay would lose a gradient to which an eager call would add."""
        return any(parameter.grad is not None for parameter in self._overwritten)

    @contextmanager
    def capture(self) -> Iterator[None]:
        self._before = {p: p.grad for p in self._parameters}
        self._trained = [p.requires_grad for p in self._parameters]
        try:
            yield
            self._after = {
                p: p.grad
                for p, before in self._before.items()
                if p in self._starts_anew or p.grad is not before
            }
        finally:
            for parameter, gradient in self._before.items():
                parameter.grad = gradient

    def held(self) -> list[tuple[str, Any]]:
        """Return the gradients that a capture will add to, and those that it has left."""
        used = [*(p.grad for p in self._starts_anew), *self._after.values()]
        return [("a parameter's .grad", gradient) for gradient in used]

    def before_replay(self, *, accumulated: bool, steps: bool) -> None:
        """`accumulated` says that the step has had a backward pass, `steps` that this ends it."""
        if self._trained != [p.requires_grad for p in self._parameters]:
            raise CaptureError(
                "A parameter was frozen or unfrozen after the capture, and replays train the same "
                "ones as before. Call loop.graphed() again after such a change."
            )
        missing = []
        for parameter, static in self._before.items():
            gradient, used = parameter.grad, steps or parameter in self._starts_anew
            if not used or (gradient is static):
                continue
            if static is not None and gradient is None:
                missing.append(static)
            elif static is not None and gradient is not None:
                static.copy_(gradient)
            elif accumulated:
                raise CaptureError(
                    "The graph was captured while a .grad was None, so its replay would drop what "
                    "this step has accumulated. Call zero_grad(set_to_none=False) before the "
                    "capture, and no zero_grad() before the backward pass inside it."
                )
        if missing:  # With several dtypes it would take a launch for each tensor.
            for (alike,), _ in group_by_device_and_dtype([missing], False).values():
                foreach_zero_(alike)

    def after_replay(self) -> None:
        for parameter, gradient in self._after.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient
