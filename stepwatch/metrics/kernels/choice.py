"""Choosing a device's fused kernel, and checking it before it is trusted."""

import math
import os
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from stepwatch.compat.tensors import no_dispatch_modes, no_torch_function
from stepwatch.metrics.kernels.memory import FORMATS, Spans, find_spans
from stepwatch.metrics.kernels.plans import is_capturing, no_warm_up_error
from stepwatch.metrics.kernels.portable import PortableKernel

_VARIABLE = "STEPWATCH_KERNEL"
_INSTALL = {"numba": "pip install 'stepwatch[fast]'", "triton": "pip install triton"}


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

    def merge_into(
        self, state: Tensor, rows: Tensor, groups: tuple[int, ...], due: Tensor | None = None
    ) -> None: ...

    def take(self, state: Tensor) -> Tensor: ...


def fused_kernel_name(device: torch.device) -> str | None:
    """Name the fused kernel that is installed, allowed and made for `device`, if there is one."""
    forced = os.environ.get(_VARIABLE)
    name = {"cpu": "numba", "cuda": "triton"}.get(device.type)
    if not forced:
        return name if name and find_spec(name) else None
    if forced == "portable":
        return None
    if forced not in _INSTALL:
        raise ValueError(
            f"{_VARIABLE}={forced!r} names no kernel. Set it to portable, numba or triton, "
            "or unset it to let stepwatch choose."
        )
    if not find_spec(forced):
        raise ModuleNotFoundError(
            f"{_VARIABLE}={forced} needs {forced}, which is not installed. "
            f"Unset the variable, or run: {_INSTALL[forced]}",
            name=forced,
        )
    if forced == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return forced
    return forced if forced == name else None


def load_fused_kernel(name: str, device: torch.device) -> FusedKernel | None:
    """Return a new kernel, or warn and return None if it does not work on `device`."""
    return _load(name, device) if _works(name, device) else None


def _load(name: str, device: torch.device) -> FusedKernel:
    if name == "numba":
        from stepwatch.metrics.kernels.numba_kernel import NumbaKernel

        return NumbaKernel()
    from stepwatch.metrics.kernels.triton_kernel import TritonKernel

    return TritonKernel(device)


@cache
def _works(name: str, device: torch.device) -> bool:
    if is_capturing(device):
        raise no_warm_up_error()
    try:
        # The check is no part of the user's computation, so their modes must not see it.
        with no_dispatch_modes(), no_torch_function():
            _compare_with_portable(_load(name, device), device)
    except Exception as error:
        warnings.warn(
            f"stepwatch's {name} kernel failed its self-check on {device}, so statistics come "
            f"from the portable kernel, which is as exact but slower. Set {_VARIABLE}=portable "
            f"to choose that one without this warning. The cause: {error!r}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _compare_with_portable(kernel: FusedKernel, device: torch.device) -> None:
    """Run every variant of the kernel, which also leaves none to compile during a capture."""
    cpu = torch.device("cpu")
    ramp = torch.arange(9_000, dtype=torch.float64, device=cpu) % 97 / 8 - 3
    samples = [ramp.to(dtype) for dtype in FORMATS]
    for values in ([], [1e20, -1e-25], [1, math.nan], [-2, math.inf]):
        samples.append(torch.tensor(values, dtype=torch.float32, device=cpu))
    portable, moved = PortableKernel(cpu), [sample.to(device) for sample in samples]
    for count, joined in ((len(samples), False), (1, False), (len(FORMATS), True)):
        expected = portable.summarize(samples[:count], joined, False)
        for due in (None, torch.ones((), dtype=torch.bool, device=device)):
            summarize = getattr(kernel, "summarize", kernel)
            actual = summarize(find_spans(moved[:count])[0], due, joined=joined).cpu()
            if not torch.allclose(actual, expected, rtol=1e-9, atol=0, equal_nan=True):
                raise ArithmeticError("its results differ from the portable kernel's")
