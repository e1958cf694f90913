import copy
import gc
import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support import hosts, routers as models
from tests.support.jobs import Job
from tests.support.router_reference import assert_close, row_of
from tests.support.routers import (
    TOP_K,
    Block,
    Model,
    Router,
    calls_of,
    expected_row,
    make_batch,
    split,
    train,
)


def test_every_host_gives_the_joined_batch_values(host):
    batches = [make_batch(seed=seed) for seed in range(2)]
    job = Job(
        [part for batch in batches for part in split(batch, [3, 5])],
        [sw.MicrobatchLoss(), sw.RouterStats(TOP_K)],
        Model(),
        models.loss,
        models.frozen,
        window=2,
        eval_loader=[make_batch(seed=9)],
        eval_every=2,
    )
    rows = [row for row in hosts.run(host, job).rows if "router/balance_loss" in row]
    for row, batch in zip(models.router_rows(rows), batches, strict=True):
        # The LightningModule holds the model as `net`.
        row = {key.replace("/net.", "/"): value for key, value in row.items()}
        assert_close(row, expected_row(Model(), batch))


@pytest.mark.parametrize("sizes", [[8], [1] * 8, [4, 2, 2]])
def test_the_microbatch_split_changes_nothing(sizes):
    (row,) = train(Model(), [split(make_batch(), sizes)], sw.RouterStats(TOP_K))
    assert_close(row, expected_row(Model(), make_batch()))


@pytest.mark.parametrize(
    "gives",
    [
        *itertools.permutations(models.EVERYTHING),
        ("scores",),
        ("scores", "dispatched"),
        ("bias", "scores"),
    ],
    ids="-".join,
)
def test_any_inputs_in_any_order(gives):
    (row,) = train(Model(gives), [split(make_batch(), 4)], sw.RouterStats(TOP_K))
    assert_close(row, expected_row(Model(gives), make_batch()))


def test_only_due_steps_with_real_tokens_have_a_row():
    steps = [[make_batch(seed=0)], [make_batch(seed=1)], [make_batch((0, 0))]]
    (row,) = train(Model(), steps, sw.RouterStats(TOP_K, at=[2, 3]))
    assert row["step"] == 2
    assert_close(row, expected_row(Model(), make_batch(seed=1)))


def keep_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": keep_products},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_recomputation_is_not_counted(options):
    # Only one microbatch is recomputed, since counting all of them twice would change no mean.
    def call(block, x, mask):
        return (
            checkpoint(block, x.requires_grad_(), mask, **options)
            if len(x) == 3
            else block(x, mask)
        )

    (row,) = train(Model(call=call), [split(make_batch(), [3, 5])], sw.RouterStats(TOP_K))
    assert_close(row, expected_row(Model(), make_batch()))


def test_a_layer_that_is_called_twice_counts_twice():
    model = Model(call=lambda block, x, mask: block(block(x, mask), mask))
    (row,) = train(model, [[make_batch()]], sw.RouterStats(TOP_K))
    assert_close(row, expected_row(model, make_batch()))


def test_match_and_name_keep_two_callbacks_apart():
    first = sw.RouterStats(TOP_K, match="layers.0", name="first")
    rest = sw.RouterStats(1, match="layers.[12].router")
    unrelated = sw.TensorStats("router/scores", "max", by="tensor", name="scores")
    (row,) = train(Model(), [[make_batch()]], first, rest, unrelated)
    calls = {k.removesuffix(".router"): v for k, v in calls_of(Model(), make_batch()).items()}
    expected = row_of({"layers.0": calls.pop("layers.0")}, TOP_K, "first") | row_of(calls, 1)
    assert_close({k: v for k, v in row.items() if not k.startswith("scores/")}, expected)


class TwoRouters(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Router(), Router()

    def forward(self, x, mask):
        return x + (self.attention(x, mask) + self.mlp(x, mask)).sum(-1, keepdim=True)


def test_two_routers_in_a_layer_are_never_pooled():
    model = Model()
    model.layers["1"] = TwoRouters().double()
    with pytest.raises(ValueError, match=r"layers\.1 at step 1.*twice.*match="):
        train(model, [[make_batch()]], sw.RouterStats(TOP_K))
    (row,) = train(model, [[make_batch()]], sw.RouterStats(TOP_K, match=Router))
    assert "router/coupling/layers.1.mlp" in row
    assert_close(row, expected_row(model, make_batch()))


@pytest.mark.parametrize("kind", [Router, TwoRouters])
def test_routers_outside_any_layer(kind):
    model = kind().double()
    (row,) = train(model, [split(make_batch(), 4)], sw.RouterStats(TOP_K))
    assert_close(row, expected_row(model, make_batch()))


class DispatchingBlock(Block):
    def forward(self, x, mask):
        weights = self.router(x, mask)
        sw.observe("router/dispatched", weights, mask)
        return x + self.mix(weights)


def test_the_map_may_come_from_the_module_around_the_router():
    model = DispatchingBlock(gives=("scores", "bias")).double()
    (row,) = train(model, [[make_batch()]], sw.RouterStats(TOP_K))
    model.router.gives = models.EVERYTHING
    assert_close(row, expected_row(model, make_batch()))


def test_a_layer_with_nan_is_the_worst():
    model = Model()
    model.layers["2"].router.gate.bias.data[0] = model.layers["2"].router.bias[0] = math.nan
    (row,) = train(model, [[make_batch()]], sw.RouterStats(TOP_K))
    for value in ("balance_loss", "boundary_margin", "bias_mean"):
        assert math.isnan(row[f"router/{value}/worst"])
        assert math.isfinite(row[f"router/{value}/layers.1"])


def test_watching_changes_no_weight():
    watched, unwatched = Model(), Model()
    steps = [[make_batch(seed=seed)] for seed in range(3)]
    assert len(train(watched, steps, sw.RouterStats(TOP_K), lr=0.1)) == 3
    train(unwatched, steps, sw.EmptyDataloaderGuard(), lr=0.1)
    assert all(map(torch.equal, watched.parameters(), unwatched.parameters()))


def test_nothing_of_a_microbatch_is_kept():
    model, tokens = Model(), 13
    optimizer, callback = models.frozen(model), sw.RouterStats(TOP_K)
    batch = torch.randn(2, tokens, models.WIDTH).double(), torch.ones(2, tokens, dtype=torch.bool)
    with LoopAdapter([callback], model=model, optimizer=optimizer, sinks=[]) as loop:
        for _ in loop.epoch([0]):
            model(*batch).sum().backward()
            sw.gradients_ready()
            gc.collect()
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            assert [
                t for t in tensors if t.shape[:2] == (2, tokens) and t.shape[2:] in [(1,), (5,)]
            ] == []
            optimizer.step()


def test_a_callback_serves_a_second_run_and_can_be_copied():
    callback = sw.RouterStats(TOP_K)
    first = train(Model(), [[make_batch()]], callback)
    assert train(Model(), [[make_batch()]], callback) == first
    assert train(Model(), [[make_batch()]], copy.deepcopy(callback)) == first


class Observing(nn.Linear):
    def __init__(self, observations):
        super().__init__(1, 1)
        self.observations = observations

    def forward(self, x):
        for name, *tensors in self.observations:
            sw.observe(f"router/{name}", *tensors)
        return super().forward(x)


def observing(*observations):
    model = nn.Sequential(Observing(observations))
    return train(model, [[(torch.ones(1),)]], sw.RouterStats(TOP_K))


SCORES = torch.linspace(0, 1, 24).view(2, 3, 4)


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        ([("scores", SCORES - 0.1)], "negative, as logits are"),
        ([("scores", SCORES.flatten(0, 1))], r"\[sequences, tokens, experts\].*\(6, 4\)"),
        ([("scores", SCORES.long())], "float tensor"),
        ([("scores", SCORES[..., :1])], "top_k is 2, and the scores have 1 experts"),
        ([("scores", SCORES, torch.ones(3, 2))], r"mask has shape \(3, 2\).*\(2, 3\)"),
        ([("scores", SCORES, torch.ones(2, 3, 4))], r"mask has shape \(2, 3, 4\)"),
        ([("scores", SCORES), ("dispatched", SCORES.topk(2).indices)], "indices"),
        ([("scores", SCORES), ("bias", torch.ones(3))], "one value for each expert"),
        ([("dispatched", SCORES)], "no 'router/scores'"),
        ([("scores", SCORES), ("bias", torch.ones(4)), ("bias", torch.ones(4))], "once a call"),
    ],
)
def test_bad_input_is_an_error_that_says_where(observations, message):
    with pytest.raises(ValueError, match=f"RouterStats, in 0 at step 1: .*{message}"):
        observing(*observations)


def test_a_model_that_observes_nothing_gets_a_warning():
    with pytest.warns(UserWarning, match="saw no scores"):
        assert observing() == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(sw.RouterStats, 0), "top_k"),
        (partial(sw.RouterStats, 1.5), "top_k"),
        (partial(sw.RouterStats, 2, name=""), "name"),
        (partial(sw.RouterStats, 2, match=3), "match"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
