"""Replicas count once, declarations settle what cannot be inferred, and the rest is an error."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import stepwatch as sw
from tests.distributed.test_placements import module_of
from tests.support.loops import train, watch
from tests.support.ranks import on_ranks, outcomes
from tests.support.statistics import assert_row, expected_row


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def sharded(full, mesh, *placements):
    return distribute_tensor(full, mesh, placements, src_data_rank=None)


def step(tensors, layouts=None, callbacks=None, without=()):
    """Take a real step in which each parameter is its own gradient."""
    model = module_of(tensors)

    def backward(_):
        for name, parameter in model.named_parameters():
            if name not in without:
                parameter.backward(parameter.detach().clone())

    return train(model, callbacks or [watch("grad")], backward, layouts=layouts)[0]


def _empty_shards_replicas_and_experts(rank):
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    assert step({"w": sharded(vector(3, 4), line, Shard(0))})["grad/l2"] == 5
    assert step({"w": sharded(vector(3, 4), square, Replicate(), Shard(0))})["grad/l2"] == 5

    tensors = {"dense": vector(12), "expert": vector([3, 4, 7, 7][rank])}
    row = step(tensors, {"expert": sw.Owned()}, without=["expert"] * (rank > 1))
    assert (row["grad/l2"], row["grad/l2/expert"]) == (13, 5)


def _meshes_and_owners(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    outer, inner, line = mesh["outer"], mesh["inner"], init_device_mesh("cpu", (4,))
    a, b, c, d, e = torch.randn(5, 5, 3, dtype=torch.float64)
    tensors = {
        "plain": a,
        "across": sharded(b, outer, Shard(0)),
        "along": sharded(c, inner, Shard(1)),
        "wide": sharded(d, line, Shard(0)),
    }
    assert_row(step(tensors), expected_row("grad", dict(zip(tensors, (a, b, c, d), strict=True))))

    on_mesh = sharded([a, b][rank // 2], inner, Shard(1))
    for tensor, layout, whole in [
        (on_mesh, sw.Owned(), [a, b]),
        (sharded(a, inner, Shard(1)), sw.Owned(outer.get_group()), [a]),
        (sharded(a, inner, Shard(1)), sw.Owned(dist.group.WORLD), [a]),
        ([a, b][rank % 2], sw.Owned(outer.get_group()), [a, b]),
        (e.split([4, 1])[rank % 2], sw.Sharded(0, inner.get_group()), [e]),
        (e.split([1, 2], 1)[rank // 2], sw.Sharded(-1, outer.get_group()), [e]),
    ]:
        assert_row(step({"w": tensor}, {"w": layout}), expected_row("grad", {"w": whole}))


def _tied_across_stages(rank):
    table, body = torch.randn(2, 4, 3, dtype=torch.float64)
    tensors = {"head": table, "body": body} if rank else {"embedding": table}
    layouts = {"head": sw.Tied("embedding")}
    expected = expected_row("grad", {"embedding": table, "body": body})
    assert_row(step(tensors, layouts), expected)

    tensors = {"head": vector(1, 2.5)} if rank else {"embedding": vector(1, 2)}
    row = step(tensors, layouts, [sw.TensorStats("param", "replica_drift")])
    assert row == {"param/replica_drift": 0.5}


def test_a_weight_tied_across_stages():
    on_ranks(2, _tied_across_stages)


def _drift(rank):
    tensors = {
        "same": vector(1, 2),
        "apart": vector(1, [2, 5, -1][rank]),
        "broken": vector(math.nan if rank == 2 else 0),
        "own": vector(rank),
    }
    callbacks = [watch(source, ["replica_drift"]) for source in ("param", "grad", "update")]
    row = step(tensors, {"own": sw.Owned()}, callbacks)
    for source, gap in {"param": 6, "grad": 6, "update": 0.6}.items():
        values = {"": math.inf, "/same": 0, "/apart": gap, "/broken": math.inf}
        assert_row(row, {f"{source}/replica_drift{k}": value for k, value in values.items()})


def test_replica_drift():
    on_ranks(3, _drift)


def _gradient_missing_on_some_copies(rank):
    tensors, callbacks = {"a": vector(3), "b": vector(4)}, [watch("grad", ["l2"])]
    assert step(tensors, None, callbacks, without=["b"]) == {"grad/l2": 3, "grad/l2/a": 3}
    assert step(tensors, None, callbacks, without=["b"] * (rank == 1))["grad/l2"] == 5
    for absent in ([0], [0, 1]):
        with pytest.warns(UserWarning, match=r"copies of b differ.*'b': sw.Owned"):
            row = step(tensors, None, callbacks, without=["b"] * (rank in absent))
        assert row == {"grad/l2/a": 3}


def test_a_gradient_that_only_the_first_copy_lacks_is_never_silently_dropped():
    on_ranks(3, _gradient_missing_on_some_copies)


class Observing(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.inner = nn.ModuleDict({"tap": Tap()})

    def forward(self, x):
        self.inner["tap"](x)


class Tap(nn.Module):
    def forward(self, x):
        sw.observe("seen", x)


def observed(tensor, mesh, layouts=None, by="all"):
    """The weight on `mesh` says that all its ranks see one batch."""
    model = nn.Sequential(Observing(sharded(torch.ones(4), mesh, Shard(0))))
    return train(model, [watch("seen", by=by)], lambda _: model(tensor), layouts=layouts)[0]


def _declared_activations(rank):
    line, full = init_device_mesh("cpu", (4,)), torch.randn(5, 6, dtype=torch.float64)
    pair = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))["b"]
    expected = expected_row("seen", {"": full}, by_tensor=False)
    for tensor, layout in [
        (full, sw.Replicated()),
        (full.split([2, 0, 1, 2])[rank], sw.Sharded(0)),
        (full.split([1, 3, 0, 2], 1)[rank], sw.Sharded(-1)),
        (full.split([2, 1, 1, 1])[rank], sw.Owned()),
        (sharded(full, pair, Shard(1)), sw.Replicated()),
    ]:
        assert_row(observed(tensor, line, {"seen:0": layout}), expected)
    row = observed(full, line, {"seen:0": sw.Replicated()}, by="tensor")
    assert_row(row, expected_row("seen", {"0.inner.tap": full}))


def _on_four(rank):
    _empty_shards_replicas_and_experts(rank)
    _meshes_and_owners(rank)
    _declared_activations(rank)


def test_empty_shards_experts_several_meshes_and_declarations():
    on_ranks(4, _on_four)


def line():
    return init_device_mesh("cpu", (2,))


def alone():
    return init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))["b"]


MISTAKES = {
    r"layout of w is unknown: it has shape \(1,\) on rank 0, \(2,\) on rank 1.*'w': sw.Sharded": (
        lambda rank: step({"w": torch.ones(rank + 1)})
    ),
    r"the ranks hold 4 elements, and its shape is \(2, 3\)": lambda rank: step(
        {"w": torch.ones(2)}, {"w": sw.FlatShard((2, 3), 2 * rank)}
    ),
    "w is already sharded by DTensor": lambda _: step(
        {"w": sharded(torch.ones(2), line(), Shard(0))}, {"*": sw.Sharded(0)}
    ),
    r"plain tensor on 2 ranks.*layouts=\{'seen:0.inner.tap': sw.Replicated\(\)\}": (
        lambda _: observed(torch.ones(2), line())
    ),
    "is on a mesh of 1 of the 2 ranks": lambda _: observed(
        sharded(torch.ones(2), alone(), Replicate()), line()
    ),
    "needs the group of the 2 ranks": lambda _: observed(
        torch.ones(2), line(), {"seen:*": sw.Sharded(0, alone().get_group())}
    ),
    "has 1 dimensions, so no dim=2": lambda _: observed(
        torch.ones(2), line(), {"seen:*": sw.Sharded(2)}
    ),
}


def _mistakes(rank):
    model = nn.Sequential(parallelize_module(nn.Linear(2, 2), line(), RowwiseParallel()))
    with pytest.raises(ValueError, match="only one of its input and output is a DTensor"):
        train(model, [watch("residual")], lambda _: model(torch.ones(3, 1)))
    for message, mistake in MISTAKES.items():
        with pytest.raises(ValueError, match=message):
            mistake(rank)


def test_an_unknown_layout_is_an_error_on_every_rank():
    on_ranks(2, _mistakes)


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ({"0.wieght": sw.Owned()}, "matches no parameter. The nearest names are: 0.weight"),
        ({"output:1": sw.Replicated()}, "'output:1' matches no module. The nearest names are: 0"),
        ({"ouput:0": sw.Replicated()}, "names no source. Did you mean 'output'"),
        ({"output:0": sw.Tied("0.bias")}, "is an activation, and Tied is for parameters"),
        ({"0.bias": sw.Tied("embedding")}, "is tied to 'embedding', which no rank has"),
        ({"0.bias": sw.Sharded(1)}, r"0.bias has shape \(2,\), and no dim=1"),
    ],
)
def test_a_declaration_that_cannot_apply_fails_at_the_start(layouts, message):
    with pytest.raises(ValueError, match=message):
        train(nn.Sequential(nn.Linear(2, 2)), [], pytest.fail, layouts=layouts)


def _disagree(rank):
    group = partial(str.removeprefix, "x")  # Its repr differs between ranks, and its meaning not.
    same = sw.TensorStats("param", "l2", by=group)
    step({"w": vector(1)}, None, [same, sw.TensorStats("grad", "l2", every=1 + rank)])


def test_ranks_that_watch_different_things_are_told_the_difference():
    for error in outcomes(2, _disagree):
        assert isinstance(error, sw.RankMismatchError)
        assert "only on rank 1" in str(error) and "every=2" in str(error)
        assert "param" not in str(error)
