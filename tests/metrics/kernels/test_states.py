"""Every kernel adds tensors and rows to a state, and takes it."""

import math

import pytest
import torch

from stepwatch.metrics.kernels import MOMENTS, PEAKS, SUMS, Summarizer
from tests.metrics.kernels.support import FLOATS, Recording, assert_summarizes


@pytest.fixture(params=[(), (MOMENTS,)], ids=["plain", "moments"])
def summarize(summarize, request):
    return Summarizer(SUMS + PEAKS + request.param)


def new_state(summarize, groups):
    return summarize.new_state(groups, torch.get_default_device())


def by_group(tensors, groups, size):
    flat = [tensor.to_dense().double().flatten() for tensor in tensors]
    members = [[x for x, own in zip(flat, groups, strict=True) if own == g] for g in range(size)]
    return [torch.cat([flat[0][:0], *each]) for each in members]


def samples():
    sizes = (300, 5000, 7, 1)
    return [(torch.randn(n) + 3).to(dtype) for n, dtype in zip(sizes, FLOATS, strict=True)]


@pytest.mark.parametrize("groups", [(2, 0, 2, -1, 3), (1,) * 5, (-1,) * 5], ids=str)
@pytest.mark.parametrize("last", [lambda: torch.ones(0), lambda: torch.arange(9)[::2]])
def test_tensors_and_rows_are_merged_by_group(summarize, groups, last):
    tensors = [*samples(), last()]
    added, merged, singly = (new_state(summarize, 4) for _ in range(3))
    for laps in (1, 2):
        summarize.add_to(added, tensors, groups)
        summarize.merge_into(merged, summarize(tensors), groups)
        for tensor, group in zip(tensors, groups, strict=True):
            summarize.add_to(singly, [tensor], (group,))
        for state in (added, merged, singly):
            assert_summarizes(state, by_group(tensors * laps, groups * laps, 4))


def test_a_nonfinite_value_stays_in_its_group(summarize):
    values = ([1.0, 2], [math.nan], [math.inf, 1], [math.nan], [5.0], [7.0], [8.0])
    tensors, groups = [torch.tensor(each) for each in values], (0, 1, 2, -1, 0, 1, 2)
    added, merged = new_state(summarize, 3), new_state(summarize, 3)
    summarize.add_to(added, tensors, groups)
    summarize.merge_into(merged, summarize(tensors), groups)
    for state in (added, merged):
        assert_summarizes(state, by_group(tensors, groups, 3))


def test_a_state_changes_only_when_due(summarize):
    tensors, groups, state = samples(), (0, 1, 1, 0), new_state(summarize, 2)
    for due, laps in ((False, 0), (True, 2), (False, 2)):
        summarize.add_to(state, tensors, groups, torch.tensor(due))
        summarize.merge_into(state, summarize(tensors), groups, torch.tensor(due))
        assert_summarizes(state, by_group(tensors * 2, (groups * laps) or (-1,) * 8, 2))


def test_take_empties_the_same_memory(summarize):
    tensors, state = samples(), new_state(summarize, 4)
    address = state.data_ptr()
    for _ in range(2):
        summarize.add_to(state, tensors, (0, 1, 2, 3))
        taken = summarize.take(state)
        assert_summarizes(state, [torch.ones(0)] * 4)
        assert_summarizes(taken, tensors)
    assert state.data_ptr() == address


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_changes_are_taken_in_float64(summarize, dtype):
    shapes = [(), (0,), (33, 5), (4500,)]
    tensors, since = ([torch.randn(s).mul(k).to(dtype) for s in shapes] for k in (1e3, 1e-3))
    tensors += [torch.tensor([6e4, 1, math.inf], dtype=dtype), torch.tensor([6e4, 1], dtype=dtype)]
    since += [torch.tensor([1, 1, math.inf], dtype=dtype), torch.tensor([-6e4, 1], dtype=dtype)]
    check_changes(summarize, tensors, since)
    check_changes(summarize, tensors[3:4], since[3:4])


def check_changes(summarize, tensors, since):
    state = new_state(summarize, len(tensors))
    summarize.add_to(state, tensors, tuple(range(len(tensors))), since=since)
    changes = [new.double() - old.double() for new, old in zip(tensors, since, strict=True)]
    assert_summarizes(state, changes)


def test_changes_between_tensors_that_lie_differently(summarize):
    x, y = torch.randn(2, 20, 20)
    for new, old in [(x.T, y), (x, y.T), (x.T, y.T), (x, y.half()), (x[::2], y[:10])]:
        check_changes(summarize, [new], [old])


def test_changes_over_several_blocks(summarize, kernel):
    x, y = torch.randn(2, 520, 520)
    check_changes(summarize, [x], [y])
    check_changes(summarize, [x.T], [y])


def test_a_state_without_moments_takes_rows_that_have_them(summarize):
    tensors, state = samples(), new_state(Summarizer(), 4)
    summarize.merge_into(state, summarize(tensors), (0, 1, 2, 3))
    assert_summarizes(state, tensors)


def test_bad_arguments_are_refused(summarize):
    x, state = torch.ones(3), new_state(summarize, 2)
    for groups in [(2,), (-2,), (0, 1), ()]:
        with pytest.raises(ValueError, match="1 groups from -1 to 1"):
            summarize.add_to(state, [x], groups)
    for bad in (state.float(), state[:, :7], new_state(summarize, 4)[::2]):
        with pytest.raises(ValueError, match="contiguous float64"):
            summarize.take(bad)
    with pytest.raises(ValueError, match="same shape"):
        summarize.add_to(state, [x], (0,), since=[x[:2]])
    with pytest.raises(ValueError, match="rows of 6"):
        summarize.merge_into(state, state[:, :6], (0, 1))
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    for tensor, since in ((freed, None), (freed, [x]), (x, [freed])):
        with pytest.raises(RuntimeError, match="memory has been freed"):
            summarize.add_to(state, [tensor], (0,), since=since)


def test_inference_mode_and_then_outside_it(summarize):
    tensors, groups, state = samples(), (0, 1, 1, 0), new_state(summarize, 2)
    for inside in (True, False):
        with torch.inference_mode(inside):
            summarize.merge_into(state, summarize(tensors), groups)
            summarize.add_to(state, tensors, groups)
            assert_summarizes(summarize.take(state), by_group(tensors * 2, groups * 2, 2))


def test_a_recorded_update_replays(summarize, kernel):
    if not kernel.endswith("cpu"):
        pytest.skip("test_gpu.py uses real graphs")
    tensors, groups, due = samples(), (0, 1, 1, 0), torch.tensor(False)
    state = new_state(summarize, 2)
    summarize.add_to(state, tensors, groups, due)
    with Recording() as graph:
        summarize.add_to(state, tensors, groups, due)
    for value in (True, False, True):
        due.fill_(value)
        graph.replay()
    assert_summarizes(state, by_group(tensors * 2, groups * 2, 2))


def test_compiles_into_one_graph(summarize):
    def update(state, tensors, since, scale):
        summarize.merge_into(state, summarize(tensors, scale=scale), (0, 1))
        summarize.add_to(state, tensors, (2, 2), since=since)
        return summarize.take(state)

    tensors, state = samples()[:2], new_state(summarize, 3)
    since, scale = [tensor.clone() for tensor in tensors], torch.tensor(2.0, dtype=torch.float64)
    taken = torch.compile(update, fullgraph=True, backend="eager")(state, tensors, since, scale)
    assert_summarizes(taken, [2 * since[0], 2 * since[1], *by_group(since, (0, 0), 1)])
    assert_summarizes(state, [torch.ones(0)] * 3)
