"""Every kernel multiplies in place to the same bits, and summarizes what it stored."""

import math

import pytest
import torch

from tests.metrics.kernels.support import FLOATS, assert_summarizes

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_scales(summarize, tensors, factor, due=None):
    expected = []
    for tensor in tensors:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        narrowed = torch.tensor(factor, dtype=torch.float64).to(wide)
        expected.append((tensor.detach().to(wide) * narrowed).to(tensor.dtype))
    summary = summarize(tensors, due, scale=torch.tensor(factor, dtype=torch.float64))
    for tensor, product in zip(tensors, expected, strict=True):
        bits = BITS[tensor.itemsize]
        same = tensor.detach().view(bits) == product.view(bits)
        assert (same | (tensor.isnan() & product.isnan())).all()
    if due is None or due:
        assert_summarizes(summary, expected)


@pytest.mark.parametrize("factor", [1 / 3, 1.5, -1e-5, 0.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(summarize, dtype, factor):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check_scales(summarize, list(values.split(8191)), factor)


@pytest.mark.parametrize("factor", [0.1, 1 + 1e-12, 1e-40, 1e39, math.nan])
def test_mixed_dtypes(summarize, factor):
    edges = torch.tensor([0, -0.0, 1e-44, 3e38, -math.inf, math.nan])
    tensors = [x.to(dtype, copy=True) for x in (torch.randn(4099), edges) for dtype in FLOATS]
    check_scales(summarize, tensors, factor)


def test_no_neighbour_is_touched(summarize):
    for dtype in FLOATS:
        whole = torch.ones(60, dtype=dtype)
        check_scales(summarize, [whole[1:20], whole[21:21], whole[30:50:2], whole[55]], 3.0)
        assert whole.sum() == 60 + 2 * (19 + 10 + 1)


@pytest.mark.parametrize("due", [True, False])
def test_scales_whether_due_or_not(summarize, due):
    for tensors in ([torch.randn(50)], [torch.randn(5000), torch.randn(9).half()]):
        check_scales(summarize, tensors, 0.7, torch.tensor(due))


def test_autograd_sees_the_change(summarize):
    x = torch.randn(5, requires_grad=True)
    loss = x.square().sum()
    check_scales(summarize, [x], 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_scale_of_one_writes_nothing(summarize, kernel):
    if kernel == "portable-cuda":
        pytest.skip("cannot know the scale without waiting for it")
    signalling = torch.full((50,), 0x7F800001, dtype=torch.int32)  # A product would be a quiet NaN.
    check_scales(summarize, [signalling.view(torch.float32), torch.randn(9)], 1.0)
    assert signalling.eq(0x7F800001).all()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors(summarize):
    tensors = [torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 5.0], (4,)), torch.ones(2)]
    summary = summarize(tensors, scale=torch.tensor(2.0, dtype=torch.float64))
    assert [tensor.to_dense().tolist() for tensor in tensors] == [[6, 0, 10, 0], [2, 2]]
    assert_summarizes(summary, tensors)
