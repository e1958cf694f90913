"""One suite for all kernels. Triton's interpreter must be chosen before Triton is imported, so
`test_triton.py` runs its share of the suite in a process of its own."""

import os
import warnings
from contextlib import nullcontext

import pytest
import torch

from stepwatch.metrics.kernels import Summarizer
from tests.metrics.kernels.support import GPU
from tests.support.launches import hasten_interpreter

if os.environ.get("TRITON_INTERPRET") == "1":
    KERNELS = ["triton-cpu"]
    hasten_interpreter()
else:
    KERNELS = ["portable-cpu", "numba-cpu"]
    KERNELS += [pytest.param(name, marks=GPU) for name in ("portable-cuda", "triton-cuda")]


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


@pytest.fixture
def summarize(kernel, monkeypatch):
    """A summarizer that uses the kernel, with new tensors made on the kernel's device."""
    name, device = kernel.split("-")
    if name != "portable":
        pytest.importorskip(name)
    monkeypatch.setenv("STEPWATCH_KERNEL", name)
    torch.manual_seed(0)
    with warnings.catch_warnings(), nullcontext() if device == "cpu" else torch.device(device):
        # A kernel that fell back would pass on the portable one's merits.
        warnings.filterwarnings("error", message=".*failed its self-check")
        yield Summarizer()
