import math

import pytest
import torch
from hypothesis import given, strategies as st

from stepwatch.metrics.router import VALUES, RouterStatistics
from tests.support.router_reference import assert_close, of_router


def values_of(scores, *rest, top_k=1):
    scores = torch.as_tensor(scores, dtype=torch.float64)
    router = RouterStatistics(scores.shape[-1], top_k)
    router.update(scores, *rest)
    return {name: value.item() for name, value in router.compute().items()}


@given(
    shapes=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 7)), min_size=1, max_size=3),
    experts=st.integers(2, 9),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    density=st.sampled_from([0.0, 0.1, 0.6]),
    data=st.data(),
)
def test_any_shapes_match_the_reference(shapes, experts, dtype, density, data):
    top_k = data.draw(st.integers(1, experts))
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    router, calls = RouterStatistics(experts, top_k), []
    for shape in shapes:
        scores, mask = torch.rand(*shape, experts, dtype=dtype), torch.rand(shape) < 0.7
        calls.append((scores, mask, torch.rand_like(scores) < density, torch.randn(experts)))
        router.update(*calls[-1])
    assert_close(router.compute(), of_router(calls, top_k))


def test_a_case_worked_by_hand():
    # P = (0.6, 0.3, 0.1), f = (1, 0, 0) and a = (0.5, 0.5, 0).
    scores = [[[0.7, 0.2, 0.1], [1.0, 0.8, 0.2]]]
    values = values_of(scores, None, torch.eye(3)[None, :2], torch.tensor([-1.0, 1.0, 0.0]))
    assert values.keys() == set(VALUES)
    expected = {
        "balance_loss": 1.8,
        "choice_imbalance": 2,
        "score_imbalance": 0.38,
        "coupling": 0.8,
        "alignment": 0.8 / math.sqrt(0.76),
        "dispatch_imbalance": 0.5,
        "dispatch_max_over_mean": 1.5,
        "inactive_fraction": 1 / 3,
        "dispatch_distance": 0.5,
        "dispatch_overlap": 0.5,
        "boundary_margin": (5 / 7 + 0.2) / 2,
        "bias_choice_correlation": -math.sqrt(3) / 2,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("score", [0.0, 0.1])
def test_equal_scores_and_a_constant_bias_have_no_direction(score):
    values = values_of(torch.full((3, 11, 7), score), None, None, torch.full((7,), 0.3))
    assert not [name for name in values if "alignment" in name or "correlation" in name]
    assert values["balance_loss"] == pytest.approx(1)
    assert values["boundary_margin"] == 0


def test_ties_in_bfloat16_fall_as_in_the_model():
    scores = (torch.rand(2, 64, 256) / 16 + 0.5).bfloat16()
    router = RouterStatistics(256, 8)
    router.update(scores, None, torch.zeros_like(scores).scatter(-1, scores.topk(8).indices, 1))
    assert router.compute()["dispatch_overlap"] == 1


@pytest.mark.parametrize("junk", [math.nan, math.inf, -1.0])
def test_padding_may_hold_anything(junk):
    scores, mask = torch.rand(3, 4, 5), torch.arange(4) < torch.tensor([[4], [0], [2]])
    spoiled = scores.masked_fill(~mask[..., None], junk)
    assert values_of(spoiled, mask, spoiled) == values_of(scores, mask, scores)


@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_a_score_that_is_not_finite_shows_in_every_value_that_depends_on_it(junk):
    scores = torch.rand(2, 4, 5)
    scores[1, 2, 3] = junk
    values = values_of(scores, None, torch.rand(2, 4, 5) < 0.5)
    unaffected = ("dispatch_imbalance", "dispatch_max_over_mean", "inactive_fraction")
    for name, value in values.items():
        assert math.isnan(value) != name.startswith(unaffected), name


def test_pooled_values_survive_cutting_the_sequences():
    scores, mask = torch.rand(2, 12, 5), torch.rand(2, 12) < 0.7
    sent = torch.eye(5)[torch.randint(5, (2, 12))]
    whole = values_of(scores, mask, sent)
    cut = values_of(scores.view(6, 4, 5), mask.view(6, 4), sent.view(6, 4, 5))
    for name in VALUES:
        if name.endswith("_pooled"):
            assert cut[name] == pytest.approx(whole[name], rel=1e-9)


def test_a_false_flag_changes_nothing_and_storage_stays():
    router = RouterStatistics(5, 2)
    addresses = [state.data_ptr() for state in router.metric_state.values()]
    call = torch.rand(2, 4, 5), torch.rand(2, 4) < 0.8, torch.rand(2, 4, 5) < 0.5, torch.randn(5)
    router.update(*call)
    router.reset()
    for junk in (math.nan, -3.0):
        router.update(call[0] * junk, *call[1:3], call[3] * junk, torch.tensor(False))
    assert not router.has_data()
    router.update(*call, torch.tensor(True))
    assert_close(router.compute(), of_router([call], 2))
    assert addresses == [state.data_ptr() for state in router.metric_state.values()]


def test_an_update_needs_no_data():
    router = RouterStatistics(5, 2).to("meta")
    with torch.device("meta"):
        router.update(torch.rand(2, 4, 5), torch.ones(2, 4), torch.ones(2, 4, 5), torch.ones(5))
    assert router.totals.is_meta
