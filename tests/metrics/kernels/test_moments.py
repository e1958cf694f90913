"""Every kernel's central moments stay accurate where sums of powers would not."""

import math
from fractions import Fraction

import pytest
import torch

from stepwatch.metrics.kernels import MOMENTS, PEAKS, SUMS, Summarizer
from tests.metrics.kernels.support import FLOATS, assert_summarizes
from tests.metrics.kernels.test_values import check_together_and_alone


@pytest.fixture
def summarize(summarize):
    return Summarizer([*SUMS, *PEAKS, MOMENTS])


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32], ids=str)
def test_dtypes(summarize, dtype):
    sizes = [0, 1, 7, 257, 4500]
    check_together_and_alone(summarize, [(torch.randn(n).exp() * 9).to(dtype) for n in sizes])


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e6), (torch.float64, 1e9)], ids=str)
def test_a_mean_that_dwarfs_the_spread(summarize, dtype, mean):
    x = torch.randn(5000, dtype=dtype).exp() + mean
    exact = [Fraction(value) for value in x.tolist()]
    centre = sum(exact) / len(exact)
    expected = [float(sum((value - centre) ** order for value in exact)) for order in (2, 3, 4)]
    tolerance = 1e-15 * mean  # as far as float64 holds the mean
    assert summarize([x])[0, 10:].tolist() == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_constant_has_no_spread(summarize, dtype):
    tensors = [torch.full((size,), 1000.1, dtype=dtype) for size in (3, 777, 9001)]
    check_together_and_alone(summarize, tensors)
    state = summarize.new_state(1, tensors[0].device)
    for tensor in tensors:
        summarize.add_to(state, [tensor], (0,))
    assert state[0, 9:].tolist() == [tensors[0][0].item(), 0, 0, 0]


@pytest.mark.parametrize("position", [0, 4096, -1])
def test_an_outlier(summarize, position):
    x = torch.randn(9000)
    x[position] = 1e9
    check_together_and_alone(summarize, [x, x[:100]])


def test_a_drift_over_several_blocks(summarize):
    x = torch.randn(2**18 + 77) + torch.linspace(0, 30, 2**18 + 77).square()
    assert_summarizes(summarize([x]), [x])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_unusual_tensors(summarize):
    tensors = [torch.tensor([1, value, 2]) for value in (math.nan, math.inf, 1e38, 1e-44)]
    tensors += [torch.tensor([0, 3.0, 0, 5]).to_sparse(), torch.randn(9, 8)[:, ::2]]
    check_together_and_alone(summarize, tensors)
    check_together_and_alone(summarize, tensors[2:])


def test_are_of_the_scaled_values(summarize):
    tensors = [torch.randn(5000).add(4).to(dtype) for dtype in FLOATS]
    assert_summarizes(summarize(tensors, scale=torch.tensor(0.3, dtype=torch.float64)), tensors)


def test_alone(summarize):
    tensors = [torch.randn(500) + 2, torch.randn(30)]
    torch.testing.assert_close(Summarizer([MOMENTS])(tensors)[:, 8:], summarize(tensors)[:, 8:])
