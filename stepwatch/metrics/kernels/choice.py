"""Choosing a device's fused kernel, and checking it before it is trusted."""

import os
import warnings
from collections.abc import Callable, Collection
from functools import cache, partial
from importlib.util import find_spec

import torch

from stepwatch.compat.tensors import no_dispatch_modes, no_torch_function
from stepwatch.metrics.kernels.fused import FusedKernel
from stepwatch.metrics.kernels.plans import is_capturing, no_warm_up_error
from stepwatch.metrics.kernels.self_check import check_kernel

_VARIABLE = "STEPWATCH_KERNEL"
_INSTALL = {"numba": "pip install 'stepwatch[fast]'", "triton": "pip install triton"}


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


def load_fused_kernel(
    name: str, device: torch.device, wanted: Collection[str]
) -> FusedKernel | None:
    """Return a new kernel, or warn and return None if it does not work on `device`."""
    return _load(name, device, wanted) if _works(name, device) else None


def _load(name: str, device: torch.device, wanted: Collection[str]) -> FusedKernel:
    if name == "numba":
        from stepwatch.metrics.kernels.numba_kernel import NumbaKernel

        return NumbaKernel(wanted)
    from stepwatch.metrics.kernels.triton_kernel import TritonKernel

    return TritonKernel(device)


@cache
def _works(name: str, device: torch.device) -> bool:
    return passes_self_check(
        name, device, lambda: check_kernel(partial(_load, name, device), device)
    )


def passes_self_check(name: str, device: torch.device, check: Callable[[], None]) -> bool:
    """Return whether `check` raises nothing, and warn if it does."""
    if is_capturing(device):
        raise no_warm_up_error()
    try:
        # The check is no part of the user's computation, so their modes must not see it.
        with no_dispatch_modes(), no_torch_function(), torch.inference_mode(False):
            check()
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
