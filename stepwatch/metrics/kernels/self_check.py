"""Comparing a fused kernel with the portable one.

Every variant of every method runs, which also leaves none to compile during a capture.
"""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from stepwatch.metrics.kernels.columns import COLUMNS, PEAKS, SUMS, empty_rows, row_width
from stepwatch.metrics.kernels.fused import FusedKernel
from stepwatch.metrics.kernels.memory import FORMATS, Spans, find_spans
from stepwatch.metrics.kernels.merging import merge_rows
from stepwatch.metrics.kernels.portable import PortableKernel
from stepwatch.metrics.kernels.scaling import multiply

_CPU = torch.device("cpu")
_GROUPS = (1, 0, 1, -1, 0, 2, 3, 4)


def check_kernel(load: Callable[[Collection[str]], FusedKernel], device: torch.device) -> None:
    """Raise if a kernel, which `load` makes for the wanted columns, gives a wrong result."""
    kernel, portable = load(SUMS + PEAKS), PortableKernel(_CPU)
    ramp = (torch.arange(9_000, dtype=torch.float64, device=_CPU) % 97 / 16).square() - 3
    samples = [ramp.to(dtype) for dtype in FORMATS]
    for values in ([], [1e20, -1e-25, 0], [1, math.nan], [-2, math.inf]):
        samples.append(torch.tensor(values, dtype=torch.float32, device=_CPU))
    dues = None, torch.ones((), dtype=torch.bool, device=device)
    for moments in (False, True):
        for count, joined in ((len(samples), False), (1, False), (len(FORMATS), True)):
            _check_summarize(kernel, portable, samples[:count], joined, moments, dues, device)
        for count in (len(samples), 1):
            _check_states(kernel, portable, samples[:count], moments, dues, device)
    # A kernel may have a loop of its own for fewer columns.
    wanted = [name for name in SUMS + PEAKS if name != "abs_sum"]
    columns, moved = list(map((SUMS + PEAKS).index, wanted)), _copies(samples, device)
    rows = load(wanted).summarize(_spans(moved)).cpu()
    _compare(rows[:, columns], portable.summarize(samples, False, False)[:, columns])


def _check_summarize(
    kernel: FusedKernel,
    portable: PortableKernel,
    samples: list[Tensor],
    joined: bool,
    moments: bool,
    dues: Sequence[Tensor | None],
    device: torch.device,
) -> None:
    for scale in (None, torch.tensor(1 / 3, dtype=torch.float64, device=device)):
        products = _copies(samples, _CPU)
        if scale is not None:
            multiply(products, scale)
        expected = portable.summarize(products, joined, moments)
        for due in dues:
            moved = _copies(samples, device)
            rows = kernel.summarize(_spans(moved), due, joined=joined, scale=scale, moments=moments)
            _compare_rows(rows, expected)
            _compare(torch.cat(moved), torch.cat(products), tolerance=0)


def _check_states(
    kernel: FusedKernel,
    portable: PortableKernel,
    samples: list[Tensor],
    moments: bool,
    dues: Sequence[Tensor | None],
    device: torch.device,
) -> None:
    groups, earlier = _GROUPS[: len(samples)], [sample / 3 for sample in samples]
    rows = portable.summarize(samples, False, moments)
    empty = empty_rows(max(groups) + 1, row_width(moments), _CPU)
    expected = empty.clone()
    for each in (rows, rows, portable.summarize_changes(samples, earlier, moments)):
        merge_rows(expected, each, groups, None)
    state, moved, since = (
        empty.to(device, copy=True),
        *(_copies(x, device) for x in (samples, earlier)),
    )
    for due in dues:
        kernel.merge_into(state, rows.to(device), groups, due)
        kernel.add_to(state, _spans(moved), groups, due)
        kernel.add_to(state, _spans(moved), groups, due, since=_spans(since))
        _compare_rows(kernel.take(state), expected)
    not_due = torch.zeros((), dtype=torch.bool, device=device)
    kernel.merge_into(state, rows.to(device), groups, not_due)
    kernel.add_to(state, _spans(moved), groups, not_due)
    _compare(state, empty)


def _copies(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    return [tensor.to(device, copy=True) for tensor in tensors]


def _spans(tensors: list[Tensor]) -> Spans:
    return find_spans(tensors)[0]


def _compare_rows(actual: Tensor, expected: Tensor) -> None:
    # The moments of values that are not finite may be NaN or inf, by the order of the sums.
    actual, expected = (rows.to(_CPU, copy=True) for rows in (actual, expected))
    for rows in (actual, expected):
        rows[:, COLUMNS:].nan_to_num_(math.inf, math.inf, math.inf)
    _compare(actual, expected)


def _compare(actual: Tensor, expected: Tensor, tolerance: float = 1e-9) -> None:
    if not torch.allclose(actual.cpu(), expected, rtol=tolerance, atol=0, equal_nan=True):
        raise ArithmeticError("its results differ from the portable kernel's")
