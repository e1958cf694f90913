"""The sources `optimizer.<name>`, against the state of a plain optimizer on one process."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.integrations.loop import LoopAdapter
from tests.graphs.training import Training, assert_same_rows, masked_batches
from tests.support import turns
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches, plain_mean
from tests.support.loops import train, warned, watch
from tests.support.ranks import on_ranks
from tests.support.statistics import STATISTICS, assert_row, expected_row

BATCHES = make_batches([5, 3])
adam = partial(torch.optim.Adam, lr=0.01)
momentum = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def make_model():
    """The last bias leaves a rank with nothing, and flat shards begin inside rows."""
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5), nn.Linear(5, 1)).double()


def states_of(model, optimizers, name):
    return {
        key: torch.as_tensor(each.state[p][name]).clone()
        for key, p in model.named_parameters()
        for each in optimizers
        if name in each.state.get(p, ())
    }


def reference(kind, names, model=None, stats=STATISTICS):
    model, rows = model or make_model(), []
    optimizer = kind(model.parameters())
    for batch in BATCHES:
        optimizer.zero_grad()
        plain_mean(model, batch).backward()
        optimizer.step()
        found = {f"optimizer.{name}": states_of(model, [optimizer], name) for name in names}
        rows.append({k: v for e in found.items() for k, v in expected_row(*e, stats).items()})
    return rows


def measured(model, optimizer, callbacks):
    def backward(batch):
        plain_mean(model, batch).backward()

    return train(model, callbacks, backward, BATCHES, optimizer=optimizer)


def check(model, kind, names, *, wrap=None, whole=None, rank=0):
    optimizer = (wrap or kind)(model.parameters())
    rows = measured(model, optimizer, [watch(f"optimizer.{name}") for name in names])
    for row, expected in zip(rows, reference(kind, names, whole), strict=True):
        if rank == 0:
            assert_row(row, expected)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (adam, ["exp_avg", "exp_avg_sq", "step"]),
        (momentum, ["momentum_buffer"]),
        (torch.optim.Adafactor, ["row_var", "col_var", "variance"]),
    ],
)
def test_each_state_after_the_step(kind, names):
    model = make_model()
    model[0].bias.requires_grad_(False)
    check(model, kind, names, whole=copy.deepcopy(model))


def test_under_every_host(host):
    callback = sw.TensorStats("optimizer.exp_avg_sq", "l2", every=2)
    job = Job(BATCHES, [callback], make_model(), plain_mean, lambda m: adam(m.parameters()))
    wanted = reference(adam, ["exp_avg_sq"])[1]["optimizer.exp_avg_sq/l2"]
    assert run(host, job).column("optimizer.exp_avg_sq/l2") == pytest.approx([wanted], rel=1e-9)


class KeepsItsOwn(torch.optim.SGD):
    """As a distributed Muon does, each rank keeps the state of some parameters."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"][torch.distributed.get_rank() :: 2]:
            del self.state[parameter]


def _sharded(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    mesh, cpu = init_device_mesh("cpu", (2,)), torch.device("cpu")
    split = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    names = ["exp_avg_sq", "step"]
    for model in (
        DistributedDataParallel(make_model()),
        fully_shard(make_model(), mesh=mesh),
        FullyShardedDataParallel(make_model(), device_id=cpu),
        FullyShardedDataParallel(make_model(), device_id=cpu, use_orig_params=True),
        parallelize_module(make_model(), mesh, split),
    ):
        check(model, adam, names, rank=rank)
    zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, lr=0.01)
    check(DistributedDataParallel(make_model()), adam, names, wrap=zero, rank=rank)

    model = fully_shard(make_model(), mesh=mesh)
    optimizer = adam(model.parameters())
    optimizer.register_step_post_hook(lambda *_: _add_factors(optimizer))
    rows = measured(model, optimizer, [watch("optimizer.rows", ["l2"])])
    whole = make_model()
    factors = {name: torch.ones(len(p)) for name, p in whole.named_parameters() if p.ndim > 1}
    if rank == 0:
        assert_row(rows[1], expected_row("optimizer.rows", factors, ["l2"]))
    with pytest.raises(ValueError, match=r"local of 0.weight has the shape \(2,\)"):
        measured(model, optimizer, [watch("optimizer.local", ["l2"])])

    model = DistributedDataParallel(make_model())
    with pytest.raises(ValueError, match="no optimizer has a state named 'exp_avg_s'"):
        measured(model, zero(model.parameters()), [watch("optimizer.exp_avg_s")])
    optimizer = KeepsItsOwn(model.parameters(), momentum=0.5)
    rows, (message,) = warned(measured, model, optimizer, [watch("optimizer.momentum_buffer")])
    assert "some have optimizer.momentum_buffer and the first does not" in message
    assert "optimizer.momentum_buffer/l2" not in rows[0]


def _add_factors(optimizer):
    for parameter, state in optimizer.state.items():
        if parameter.ndim > 1:
            state["rows"] = torch.ones_like(parameter).mean(1, keepdim=True)
            state["local"] = torch.ones(2)


def test_it_is_exact_under_sharding():
    on_ranks(2, _sharded)


def test_several_optimizers_and_one_that_begins_later():
    gan, sink = turns.Gan(), sw.MemorySink()
    nets = list(gan.nets.values())
    gan.optimizers[:] = momentum(nets[0].parameters()), adam(nets[1].parameters())
    callbacks = sw.TensorStats.from_specs("optimizer-optimizer.exp_avg-l2")
    options = {"model": gan.nets, "optimizer": gan.optimizers, "report_every": 1}
    with LoopAdapter(callbacks, sinks=[sink], **options) as loop:
        for index, item in enumerate(loop.epoch(turns.make_items()[:2])):
            turns.train_critic(gan, item)
            if index:
                turns.train_generator(gan, item)
    wanted = expected_row("", states_of(gan.nets, gan.optimizers, "exp_avg"), ["l2"])["/l2"]
    keys = "optimizer.exp_avg/l2", "optimizer.exp_avg/l2/1"
    assert sink.rows == [{"step": 2, **dict.fromkeys(keys, pytest.approx(wanted))}]


class SkipsFirst(sw.Callback):
    def on_gradients_ready(self, state):
        state.skip_step(state.step == 1)


def test_state_that_is_not_there_yet_has_no_key():
    model = make_model()
    rows = measured(model, adam(model.parameters()), [watch("optimizer.step"), SkipsFirst()])
    assert rows[0] == {}
    assert rows[1]["optimizer.step/max"] == 1


@pytest.mark.parametrize(
    ("kind", "there_are"),
    [
        (adam, "'optimizer.exp_avg', 'optimizer.exp_avg_sq' and 'optimizer.step'"),
        (torch.optim.SGD, "no state at all"),
    ],
)
def test_an_unknown_name_is_an_error_before_it_is_due(kind, there_are):
    model = make_model()
    with pytest.raises(ValueError, match=f"no optimizer has a state named 'v'.*{there_are}"):
        measured(model, kind(model.parameters()), [watch("optimizer.v", every=1000)])


def test_a_name_that_could_not_be_judged_is_warned_of_at_the_end():
    model = make_model()
    optimizers = [adam(model[:1].parameters()), adam(model[1:].requires_grad_(False).parameters())]
    adapter = LoopAdapter([watch("optimizer.v")], model=model, optimizer=optimizers, sinks=[])
    with pytest.warns(UserWarning, match="no optimizer has a state named 'v'"), adapter as loop:
        for batch in loop.epoch(BATCHES):
            plain_mean(model, batch).backward()
            for optimizer in optimizers:
                optimizer.step()


@pytest.mark.parametrize("by", ["all", "layer"])
def test_a_name_that_the_model_observes_wins(by):
    model = make_model()
    model[1].forward = lambda x: sw.observe("optimizer.exp_avg", torch.full((2,), 7.0)) or x
    with warnings.catch_warnings(action="error"):
        callback = sw.TensorStats("optimizer.exp_avg", "max", by=by)
        rows = measured(model, adam(model.parameters()), [callback])
    row = {"optimizer.exp_avg/max": 7.0}
    assert rows == ([row, row] if by == "all" else [{}, row | {"optimizer.exp_avg/max/1": 7.0}])


def test_it_puts_no_hook_on_a_module():
    model, hooks = make_model(), []
    model.register_forward_hook(lambda *_: hooks.extend(len(m._forward_hooks) for m in model))
    measured(model, adam(model.parameters()), [watch("optimizer.exp_avg", by="layer")])
    assert hooks and not any(hooks)


def test_a_captured_step(monkeypatch):
    monkeypatch.setattr("stepwatch.integrations.loop.graph_for", lambda _: RecordedGraph())

    def rows(graphed):
        callback = sw.TensorStats("optimizer.momentum_buffer", "l2", by="layer", every=2)
        training = Training(torch.device("cpu"), [callback])
        with training.loop as loop:
            step = loop.graphed(training.step) if graphed else training.step
            for batch in loop.epoch(masked_batches(8)):
                step(batch)
        assert (training.python_calls < 8) == graphed
        return training.rows

    assert len(rows(False)) == 4
    assert_same_rows(rows(True), rows(False))
