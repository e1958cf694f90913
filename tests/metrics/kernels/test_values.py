"""Every kernel gives float64 torch's numbers."""

import math
import random

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from stepwatch.metrics.kernels import PEAKS, SUMS, Summarizer
from tests.metrics.kernels.support import FLOATS, assert_summarizes

OTHERS = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
OTHERS += [torch.float8_e4m3fn, torch.float8_e5m2]


def check_apart_and_joined(summarize, tensors):
    assert_summarizes(summarize(tensors), tensors)
    whole = torch.cat([tensor.to_dense().double().flatten() for tensor in tensors])
    assert_summarizes(summarize(tensors, joined=True), [whole])


def check_together_and_alone(summarize, tensors):
    check_apart_and_joined(summarize, tensors)
    for tensor in tensors:
        assert_summarizes(summarize([tensor]), [tensor])


def test_columns(summarize):
    summary = summarize([torch.tensor([3.0, -4.0, 0.0, -0.0])])
    assert dict(zip(SUMS + PEAKS, summary[0].tolist(), strict=True)) == {
        "count": 4,
        "sum": -1,
        "abs_sum": 7,
        "square_sum": 25,
        "zeros": 2,
        "nonfinite": 0,
        "max": 3,
        "negated_min": 4,
    }


def test_no_tensors(summarize):
    summary = summarize([])
    assert (summary.shape, summary.dtype) == ((0, 8), torch.float64)


def test_empty_tensors(summarize):
    check_together_and_alone(summarize, [torch.ones(0), torch.ones(3, 0, dtype=torch.int32)])


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_dtypes(summarize, dtype):
    shapes = [(), (0, 3), (255,), (256,), (257,), (3, 41, 35)]
    check_together_and_alone(summarize, [(torch.randn(s) * 9).to(dtype) for s in shapes])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32], ids=str)
def test_tensors_of_several_blocks(summarize, dtype):
    large = torch.randn(2**18 + 77).mul(9).to(dtype)
    large[-1] = 99
    tensors = [torch.ones(3), large, large[:5]]
    check_apart_and_joined(summarize, tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(summarize, dtype, kernel):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    tensors = list(values.split(2048 if kernel == "triton-cpu" else 32))
    check_apart_and_joined(summarize, tensors)


def test_a_list_that_changes_between_calls(summarize):
    draw = random.Random(0)
    for _ in range(8):
        tensors = []
        for _ in range(draw.randint(1, 12)):
            shape = [draw.randint(0, 24) for _ in range(draw.randint(0, 3))]
            values = torch.randn(shape).mul(10 ** draw.uniform(-2, 2)).add(draw.choice([-9, 0, 9]))
            tensor = values.to(draw.choice(FLOATS * 2 + OTHERS))
            tensors.append(tensor.permute(draw.sample(range(len(shape)), len(shape))))
        check_apart_and_joined(summarize, tensors)


def test_many_small_tensors(summarize, kernel):
    sizes = [4000] * 70 if kernel == "triton-cpu" else [1] * 1100 + list(range(1, 4096, 7))
    tensors = [torch.randn(size) for size in sizes]
    check_apart_and_joined(summarize, tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides_and_offsets(summarize, dtype):
    x = torch.randn(4, 6, 10, 20).to(dtype)
    views = [
        x.permute(2, 0, 3, 1),
        x.contiguous(memory_format=torch.channels_last),
        x.flatten()[1:],
        x[1:, :, ::3],
        x[..., 5],
        x[0, 0, 0, 0].expand(50, 7),
        x[0, 0].expand(3, 10, 20),
        x.flatten().unfold(0, 8, 3),
    ]
    check_together_and_alone(summarize, views)


def test_large_tensors_with_gaps(summarize):
    x = torch.randn(2, 600, 1000)
    check_together_and_alone(summarize, [x[:, :, :500], x.view(-1)[::3], x[0, 0].expand(300, -1)])


def test_values_that_are_not_in_memory(summarize):
    negated = torch.tensor([1 + 2j]).conj().imag
    zeros = torch._efficientzerotensor(5, device=negated.device)
    check_together_and_alone(summarize, [negated, zeros, torch.ones(2)])


def test_a_slice_of_a_tensor_that_wraps_another(summarize):
    whole = torch.randn(4, 4)
    wrapped = AsyncCollectiveTensor(whole)[1:]
    assert wrapped.storage_offset()
    expected = summarize([whole[1:], whole])
    torch.testing.assert_close(summarize([wrapped, whole]), expected, rtol=1e-12, atol=0)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors(summarize):
    repeated = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 5.0], (4,))
    negative = torch.tensor([[-1.0, 0], [0, -math.inf]])
    tensors = [repeated, negative.to_sparse_csr(), torch.zeros(3).to_sparse(), torch.ones(3)]
    check_together_and_alone(summarize, [*tensors, torch.ones(2).to_sparse()])


@pytest.mark.parametrize("column", SUMS + PEAKS)
def test_one_wanted_column(summarize, column):
    tensors = [torch.tensor([0, -2, 5.0]), torch.tensor([-math.inf, -3]), torch.randn(300).half()]
    one, index = Summarizer([column]), (SUMS + PEAKS).index(column)
    for joined in (False, True):
        rows = one(tensors, joined=joined)[:, [0, index]]
        assert torch.equal(rows, summarize(tensors, joined=joined)[:, [0, index]])


def test_padding_is_no_value(summarize):
    for value in (math.nan, 2.0, -2.0):  # the NaNs stay behind in scratch memory
        tensors = [torch.full((size,), value) for size in (512, 300, 1)]
        check_apart_and_joined(summarize, tensors)
        assert_summarizes(summarize(tensors[::-1]), tensors[::-1])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nonfinite_values(summarize, dtype):
    inf, nan = math.inf, math.nan
    tensors = [torch.tensor(v, dtype=dtype) for v in ([nan], [inf], [-inf], [inf, -inf], [0, -nan])]
    for value in (nan, inf, -inf):
        for position in (0, 2222, -1):
            tensors.append(torch.randn(4500).to(dtype))
            tensors[-1][position] = value
    tensors.append(torch.randn(9).to(dtype))
    check_apart_and_joined(summarize, tensors)


@pytest.mark.parametrize("position", [0, -1])
def test_nan_survives_merging_blocks(summarize, position):
    x = torch.randn(2**19 + 5000)
    x[position] = math.nan
    assert_summarizes(summarize([x]), [x])


def test_range(summarize):
    scales = [1e20, 1e-25, 3e38, 1e-42]
    tensors = [torch.rand(700) * scale for scale in scales]
    tensors += [torch.rand(700).bfloat16() * scale for scale in scales[:3]]
    tensors += [torch.rand(700, dtype=torch.float64) * scale for scale in (1e150, 1e-150, 1e300)]
    tensors += [torch.full((700,), 65504, dtype=torch.float16), torch.tensor([2**53 - 1, 1])]
    tensors += [torch.full((4,), 1e308, dtype=torch.float64), torch.tensor([1e20, 1e-25, -1e20])]
    check_together_and_alone(summarize, tensors)


def test_counts_past_float32(summarize, kernel):
    if kernel == "triton-cpu":
        pytest.skip("too large for the interpreter")
    count = 2**24 + 3
    for value, column in [(0, "zeros"), (math.inf, "nonfinite"), (1, "sum")]:
        row = summarize([torch.full((count,), value, dtype=torch.bfloat16)])[0].tolist()
        assert row[0] == row[SUMS.index(column)] == count


def test_complex_tensors_are_refused(summarize):
    with pytest.raises(TypeError, match=r"complex64.*view_as_real"):
        summarize([torch.ones(2), torch.ones(2, dtype=torch.complex64)])
