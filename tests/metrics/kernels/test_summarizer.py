"""Every kernel is harmless, keeps little, and works in any of torch's modes."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from stepwatch.metrics.kernels import Summarizer
from tests.metrics.kernels.support import Recording, assert_summarizes


def samples():
    return [torch.randn(300), torch.randn(9, 8)[:, ::2], torch.randn(7).half(), torch.arange(4)]


def test_changes_no_input_and_no_random_state(summarize):
    tensors = [*samples(), torch.randn(5, requires_grad=True) * 2, torch.randn(70_000)]
    before = [(tensor.detach().clone(), tensor._version) for tensor in tensors]
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    assert_summarizes(summarize(tensors), tensors)
    for tensor, (values, version) in zip(tensors, before, strict=True):
        assert torch.equal(tensor, values)
        assert tensor._version == version
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert torch.is_grad_enabled()


def test_keeps_no_input_alive(summarize):
    tensors = samples()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    summaries = summarize(tensors), summarize(tensors[:1])
    del tensors
    gc.collect()
    assert [storage() for storage in storages] == [None] * len(summaries[0])


def test_follows_reallocated_tensors(summarize):
    for tensors in [samples() for _ in range(3)]:
        assert_summarizes(summarize(tensors), tensors)


@pytest.mark.parametrize("left", [0, 396], ids=["freed", "one element short"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[50:],
        lambda x: x[1::2],
        lambda x: x.view(10, 10).t(),
        AsyncCollectiveTensor,
    ],
    ids=["whole", "offset", "gaps", "transposed", "wrapped"],
)
def test_memory_that_a_tensor_has_lost_is_an_error(summarize, view, left):
    whole = torch.ones(100)
    tensor = view(whole)
    whole.untyped_storage().resize_(left)
    for tensors in ([tensor], [torch.ones(3), tensor]):
        with pytest.raises(RuntimeError, match=r"shape \(\d.*float32.*memory has been freed"):
            summarize(tensors)


def test_what_is_left_of_a_shrunken_storage_is_read(summarize):
    whole = torch.arange(100.0)
    tensors = [whole[:10], whole[1:10:2], whole[9].expand(500), whole[50:50]]
    whole.untyped_storage().resize_(40)
    assert_summarizes(summarize(tensors), tensors)


def test_inference_mode_and_then_outside_it(summarize):
    with torch.inference_mode():
        made_inside = samples()
        summary = summarize(made_inside)
        assert_summarizes(summary, made_inside)
    assert not summary.is_inference()
    for tensors in (samples(), made_inside):
        assert_summarizes(summarize(tensors), tensors)


def test_autocast(summarize):
    tensors = [*samples(), torch.randn(70_000)]
    with torch.autocast(tensors[0].device.type, dtype=torch.bfloat16):
        summary = summarize(tensors)
    assert_summarizes(summary, tensors)


def test_another_default_device(summarize):
    tensors = samples()
    with torch.device("meta"):  # The check too, which runs under a GPU's default in this suite.
        assert_summarizes(summarize(tensors), tensors)


def test_rows_keep_their_order_over_devices(summarize):
    tensors = [torch.ones(size, device="meta") for size in (2, 3)]
    tensors.insert(1, torch.ones(4))
    summary = summarize(tensors)
    assert (summary.shape, summary.device.type) == ((3, 8), "meta")
    # These lie on two devices only under the GPU kernels.
    tensors = [torch.randn(size, device="cpu" if size % 2 else None) for size in (2, 3, 5, 4, 7)]
    for ordered in (tensors, tensors[::-1]):
        summary = summarize(ordered)
        assert summary.device == ordered[0].device
        assert_summarizes(summary, ordered)


def test_copies_start_empty(summarize):
    tensors = samples()
    summarize(tensors)
    assert pickle.dumps(summarize) == pickle.dumps(Summarizer())
    for twin in (copy.deepcopy(summarize), pickle.loads(pickle.dumps(summarize))):
        assert_summarizes(twin(tensors), tensors)


def test_a_recorded_call_replays_despite_later_calls(summarize, kernel):
    if not kernel.endswith("cpu"):
        pytest.skip("test_gpu.py uses real graphs")
    summarize([*samples(), torch.randn(70_000)])
    tensors = [*samples(), torch.randn(70_000)]
    with Recording() as graph:
        summary = summarize(tensors, torch.tensor(True))
    for _ in range(2):
        summarize([*samples()[::-1], torch.full((999,), torch.nan)])
        for tensor in tensors:
            tensor.mul_(-3)
        graph.replay()
        assert_summarizes(summary, tensors)


def test_due(summarize):
    for tensors in (samples(), [torch.randn(5000)]):
        assert summarize(tensors, torch.tensor(False)).shape == (len(tensors), 8)
        assert_summarizes(summarize(tensors, torch.tensor(True)), tensors)


def test_compiles_into_one_graph(summarize):
    tensors = [*samples(), torch.ones(0), torch.tensor([1, torch.nan])]
    compiled = torch.compile(lambda xs: summarize(xs), fullgraph=True, backend="eager")
    assert_summarizes(compiled(tensors), tensors)
