"""Every statistic, for every pair of placements on a 2x2 mesh, against the full tensor."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import stepwatch as sw
from tests.support.loops import train, watch
from tests.support.ranks import on_ranks
from tests.support.statistics import assert_row, expected_row

# Uneven in each dimension; with empty shards; with a middle dimension; a vector.
SHAPES = [(5, 7), (1, 2), (3, 2, 3), (3,)]


def placement_pairs(ndim):
    single = [Replicate(), Partial(), *map(Shard, range(ndim))]
    strided = [(_StridedShard(dim, split_factor=2), Shard(dim)) for dim in range(ndim)]
    return [*itertools.product(single, single), *strided]


def values_of(shape):
    """Multiples of 2^-12, so that partial sums add up exactly. Some are zero, and some tiny."""
    scales = torch.tensor([0, 2**-12, 2**-3, 2**-3])[torch.randint(4, shape)]
    return torch.randint(-7, 8, shape).double() * scales


def spread(full, mesh, placements):
    """Terms that cancel make any statistic of an unreduced `Partial` wrong."""
    settled = [Replicate() if each.is_partial() else each for each in placements]
    part = distribute_tensor(full, mesh, settled, src_data_rank=None).to_local()
    for index, placement in zip(mesh.get_coordinate(), placements, strict=True):
        if placement.is_partial():
            part = part + 3 if index else torch.full_like(part, -3)
    return DTensor.from_local(part, mesh, placements, shape=full.shape, stride=full.stride())


def cases(shapes):
    for shape in shapes:
        for number, placements in enumerate(placement_pairs(len(shape))):
            yield f"{'x'.join(map(str, shape))}_{number}", values_of(shape), placements


def module_of(parameters):
    model = nn.Module()
    for name, tensor in parameters.items():
        model.register_parameter(name, nn.Parameter(tensor.clone()))
    return model


class NoStep(torch.optim.SGD):
    def step(self):
        pass


def _parameters_and_gradients(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    chosen = list(cases(SHAPES))
    model = module_of({name: spread(full, mesh, pair) for name, full, pair in chosen})
    gradients = {name: values_of(full.shape) for name, full, _ in chosen}

    def backward(_):
        for number, (name, _, pair) in enumerate(chosen):
            # Every other gradient is still to be reduced, or is laid out unlike its parameter.
            pair = (
                (Partial(), pair[0]) if number % 2 and type(pair[0]) is not _StridedShard else pair
            )
            model.get_parameter(name).grad = spread(gradients[name], mesh, pair)

    callbacks = [watch("param"), watch("grad"), sw.TensorStats("param", "replica_drift")]
    (row,) = train(model, callbacks, backward, optimizer=NoStep(model.parameters()))
    expected = expected_row("param", {name: full for name, full, _ in chosen})
    assert_row(row, expected | expected_row("grad", gradients) | {"param/replica_drift": 0.0})


class Observer(nn.Module):
    def forward(self, tensor, mask):
        sw.observe("whole", tensor)
        sw.observe("masked", tensor, mask)


def _activations(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    chosen = list(cases(SHAPES[:3]))
    model = nn.ModuleDict({name: Observer() for name, _, _ in chosen})
    model.weight = nn.Parameter(spread(torch.ones(2), mesh, [Replicate()] * 2))
    masks = {name: torch.arange(len(full)) != 1 for name, full, _ in chosen}

    def forward(_):
        for name, full, pair in chosen:
            model[name](spread(full, mesh, pair), masks[name])

    (row,) = train(model, [watch("whole"), watch("masked")], forward)
    assert_row(row, expected_row("whole", {name: full for name, full, _ in chosen}))
    assert_row(row, expected_row("masked", {name: full[masks[name]] for name, full, _ in chosen}))


def _all_sources(rank):
    _parameters_and_gradients(rank)
    _activations(rank)


def test_parameters_gradients_and_activations_with_and_without_a_mask():
    on_ranks(4, _all_sources)


def _medians(rank, tensors):
    """With more values than the sample holds, each one's position decides whether it is in."""
    if rank is not None:
        mesh = init_device_mesh("cpu", (2, 2))
        pairs = itertools.cycle(placement_pairs(2))
        tensors = {name: spread(full, mesh, next(pairs)) for name, full in tensors.items()}
    model = module_of(tensors)
    return train(model, [watch("param", ["median"])], lambda _: None)[0]


def test_a_sampled_median_does_not_depend_on_the_placements():
    tensors = {f"p{n}": torch.randint(2**20, (131, 77)).double() for n in range(18)}
    alone = _medians(None, tensors)
    assert on_ranks(4, _medians, tensors) == [alone] * 4
    assert alone["param/median"] == pytest.approx(2**19, rel=0.05)


def _declared_splits(rank, splits):
    torch.manual_seed(0)
    whole, own, layouts = {}, {}, {}
    for number, (shape, dim, cuts) in enumerate(splits):
        name = f"p{number}"
        full = whole[name] = values_of(shape)
        size = math.prod(shape) if dim is None else shape[dim % len(shape)]
        start, stop = [0, *sorted(round(cut * size) for cut in cuts), size][rank : rank + 2]
        if dim is None:
            padding = torch.full((3 * (stop == size),), math.nan)
            own[name] = torch.cat([full.flatten()[start:stop], padding])
            layouts[name] = sw.FlatShard(shape, start)
        else:
            own[name] = full.narrow(dim % len(shape), start, stop - start).clone()
            layouts[name] = sw.Sharded(dim % len(shape))
    (row,) = train(module_of(own), [watch("param")], lambda _: None, layouts=layouts)
    assert_row(row, expected_row("param", whole))


SPLITS = st.tuples(
    st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple),
    st.none() | st.integers(0, 2),
    st.tuples(st.floats(0, 1), st.floats(0, 1)),
)


@settings(max_examples=2)
@given(st.lists(SPLITS, min_size=25, max_size=25))
def test_any_declared_split_of_any_shape(splits):
    on_ranks(3, _declared_splits, splits)
