"""What a summary must be, from float64 torch alone, and ways to watch a kernel."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).parents[3]
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def reference_row(tensor):
    x = tensor.detach().cpu().to_dense().double()
    if not x.numel():
        return [0, 0, 0, 0, 0, 0, -math.inf, -math.inf]
    sums = [x.sum(), x.abs().sum(), (x * x).sum(), (x == 0).sum(), (~x.isfinite()).sum()]
    return [x.numel(), *(value.item() for value in [*sums, x.max(), -x.min()])]


def assert_moments(fields, tensor):
    """Each sum is right to 1e-9 of the sum of its terms' sizes, so a constant's are exactly 0."""
    x = tensor.detach().cpu().to_dense().double().flatten()
    count, mean, *powers = fields.tolist()
    assert count == len(x)
    if not count:
        assert [mean, *powers] == [0, 0, 0, 0]
    elif not x.isfinite().all():
        assert not any(map(math.isfinite, [mean, *powers]))
    else:
        gaps = x - x.median()
        assert abs(mean - (x.median() + gaps.mean())) <= 1e-13 * x.abs().mean()
        gaps -= gaps.mean()
        # A mean that is stored between merges is rounded, which moves every gap.
        slack = 1e-15 * abs(mean)
        for order, actual in enumerate(powers, 2):
            sizes = gaps.abs() ** (order - 1) * (1e-9 * gaps.abs() + order * slack)
            assert abs(actual - (gaps**order).sum()) <= sizes.sum(), (order, tensor.dtype, count)


def assert_summarizes(summary, tensors):
    """Counts and peaks are exact, and sums are as good as float64's, whatever their order."""
    if summary.shape[1] == 13:
        for fields, tensor in zip(summary[:, 8:], tensors, strict=True):
            assert_moments(fields, tensor)
        summary = summary[:, :8]
    rows = [reference_row(tensor) for tensor in tensors]
    actual, expected = summary.cpu(), torch.tensor(rows, dtype=torch.float64, device="cpu")
    assert not summary.requires_grad
    assert (actual.dtype, actual.shape) == (torch.float64, expected.shape)
    scale = expected.abs()
    scale[:, [0, 4, 5, 6, 7]] = 0
    scale[:, 1] = scale[:, 2]
    close = expected.isfinite() & ((actual - expected).abs() <= 1e-11 * scale)
    right = close | (actual == expected) | (actual.isnan() & expected.isnan())
    for row in (~right).any(1).nonzero().flatten().tolist():
        raise AssertionError(
            f"tensor {row} ({tensors[row].dtype}, {list(tensors[row].shape)}):\n"
            f"{actual[row].tolist()} is not\n{expected[row].tolist()}"
        )


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: replays the same operations on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.calls:
            if not operation.is_view:
                fresh = operation(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


def run_python(*arguments, **variables):
    """Run a new interpreter that sees no choice of kernel but those given, and return stdout."""
    unwanted = ("STEPWATCH_KERNEL", "TRITON_INTERPRET")
    inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=inherited | {"PYTHONPATH": str(ROOT)} | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
