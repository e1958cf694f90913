"""Compiled code gives the rows of eager code, and is compiled once."""

import copy
import dataclasses
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.graphs.training import Net, Training, assert_same_rows, masked_batches, watchers
from tests.support import hosts
from tests.support.jobs import Job, total_and_weight, weighted
from tests.support.loops import train, warned, watch
from tests.support.ranks import on_ranks
from tests.support.versions import needs, older

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def run(host="loop", count=8, **fields):
    fields = {"model": Net(1), "callbacks": watchers(), "options": {"report_every": 3}} | fields
    return hosts.run(host, Job(masked_batches(count), **fields))


def counting(backend="aot_eager"):
    return CompileCounterWithBackend(backend)


@pytest.mark.parametrize("host", ["loop", "lightning", "tnt"])
def test_a_step_function_compiles_once(host):
    counter = counting()
    compiled = torch.compile(weighted, backend=counter, fullgraph=True)
    options = {"count": 14, "window": 2}
    assert_same_rows(run(host, loss=compiled, **options).rows, run(host, **options).rows)
    assert counter.frame_count == 1


def test_a_hundred_steps_under_inductor():
    def callbacks():
        sources = ("output", "output_grad", "hidden", "grad")
        return [sw.MicrobatchLoss(), *(sw.TensorStats(s, "l2", every=5) for s in sources)]

    counter = counting("inductor")
    compiled = torch.compile(weighted, backend=counter, fullgraph=True)
    job = run(count=100, loss=compiled, callbacks=callbacks(), model=Net(1), clip=1.0)
    eager = run(count=100, callbacks=callbacks(), model=Net(1), clip=1.0)
    assert_same_rows(job.rows, eager.rows, rel=1e-7)
    assert len(job.column("hidden/l2")) == 20
    assert counter.frame_count == 1


@needs("torch", "2.11", "Lowering an operator that has effects")
def test_taps_under_inductor_go_around_the_dispatcher():
    model, seen = nn.Sequential(nn.Linear(4, 4)), []
    forward = torch.compile(model, fullgraph=True)

    def backward(profiled):
        with torch.profiler.profile() if profiled else nullcontext() as profile:
            forward(torch.ones(2, 4)).sum().backward()
        seen.extend(event.name for event in (profile.events() if profiled else ()))

    rows = train(model, [watch("output", ["l2"], every=3)], backward, [False, True, False])
    assert ["output/l2" in row for row in rows] == [False, False, True]
    assert "aten::addmm" in seen
    assert not [name for name in seen if name.startswith("stepwatch")]


def test_an_evaluation_under_inductor():
    def rows(loss):
        return run(count=1, loss=loss, eval_loader=masked_batches(2)).rows

    compiled = torch.compile(weighted, fullgraph=True)
    found = rows(lambda *args: (weighted if torch.is_grad_enabled() else compiled)(*args))
    assert "eval/loss" in found[-1]
    assert_same_rows(found, rows(weighted), rel=1e-7)


@pytest.mark.parametrize("kind", [int, float])
def test_weights_that_are_python_numbers(kind):
    def loss(model, batch, weight):
        return sw.weighted_loss(total_and_weight(model, batch)[0], weight)

    def with_number(function):
        return lambda model, batch: function(model, batch, kind(batch["mask"].sum()))

    counter = counting()
    compiled = torch.compile(loss, backend=counter, fullgraph=True)
    job = run(loss=with_number(compiled), window=2)
    assert_same_rows(job.rows, run(loss=with_number(loss), window=2).rows)
    assert counter.frame_count <= 2  # For the first value, and then for any.


@pytest.mark.parametrize("how", ["wrapped", "in place"])
@needs("torch", "2.11", "Sharing code among watched blocks")
def test_many_compiled_blocks_share_their_code(how):
    counter, model = counting(), Net(10)
    for index, block in enumerate(model.blocks):
        if how == "wrapped":
            model.blocks[index] = torch.compile(block, backend=counter, fullgraph=True)
        else:
            block.compile(backend=counter, fullgraph=True)
    assert_same_rows(run(model=model, count=4).rows, run(model=Net(10), count=4).rows)
    assert counter.frame_count == 2  # The first block's input needs no gradient.


def test_a_watched_block_does_not_get_the_code_of_an_unwatched_one():
    def rows(model):
        stats = sw.TensorStats("output", "l2", match="blocks.2.up")
        return run(model=model, count=2, callbacks=[sw.MicrobatchLoss(), stats]).rows

    model = Net(3)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    assert_same_rows(rows(model), rows(Net(3)))


class Checkpointed(Net):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


@pytest.mark.parametrize("compiled", ["outside", "inside"])
def test_activation_checkpointing_counts_once(compiled):
    model, loss = Checkpointed(), weighted
    if compiled == "outside":
        loss = torch.compile(weighted, backend="aot_eager", fullgraph=True)
    else:
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True)
    assert_same_rows(run(model=model, loss=loss).rows, run(model=Net()).rows)


def test_outputs_that_the_next_call_overwrites():
    """As mode="reduce-overhead" does, which on a CPU changes nothing."""
    compiled, handed_out = torch.compile(Net.forward, backend="aot_eager"), []

    class Overwriting(Net):
        def forward(self, x):
            while handed_out:
                handed_out.pop().data.fill_(torch.nan)
            handed_out.append(compiled(self, x))
            return handed_out[-1]

    class Logs(sw.Callback):
        def on_microbatch_end(self, state):
            state.log(f"{state.phase}/first", state.outputs["first"])

    def loss(model, batch):
        output = model(batch["x"])
        return sw.weighted_loss(output[0, 0], 2), {"first": output[0, 0]}

    def rows(model):
        callbacks = [*watchers(), Logs()]
        return run(model=model, loss=loss, callbacks=callbacks, window=2, eval_loader=held).rows

    held = masked_batches(3)
    assert_same_rows(rows(Overwriting(1)), rows(Net(1)))


def test_runs_in_a_row_on_one_compiled_model():
    counter, eager = counting(), Net(1)
    model = torch.compile(copy.deepcopy(eager), backend=counter, fullgraph=True)
    for make in (lambda: [sw.MicrobatchLoss()], watchers, watchers):
        job = run(model=model, callbacks=make())
        assert_same_rows(job.rows, run(model=eager, callbacks=make()).rows)
    assert counter.frame_count == (3 if older("torch", "2.11") else 2)
    assert torch._dynamo.config.skip_nnmodule_hook_guards


class Observing(nn.Module):
    def forward(self, x):
        sw.observe("hidden", 2 * x)
        return x.tanh()


def _tensor_parallel_rows(rank):
    mesh, found = init_device_mesh("cpu", (2,)), []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), Observing(), nn.Linear(8, 1)).double()
        column = parallel.ColwiseParallel(use_local_output=False)
        parallel.parallelize_module(model, mesh, {"0": column, "2": parallel.RowwiseParallel()})
        sources = ("input", "output", "output_grad", "residual", "hidden")
        stats = [sw.TensorStats(source, ["l2", "mean"], match="1") for source in sources]
        optimizer, sink = torch.optim.SGD(model.parameters(), lr=0.1), sw.MemorySink()
        loss = (
            torch.compile(weighted, backend="aot_eager", fullgraph=True) if compiled else weighted
        )
        callbacks = [sw.MicrobatchLoss(), *stats]
        with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
            for batch in loop.epoch(masked_batches(2)):
                loss(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        found.append(sink.rows)
    return found


def _warnings_of_an_unused_dtensor(rank):
    model = Odd(lambda model, x: (model.first(x).to_local(), model.last(x).to_local()))
    styles = {name: parallel.ColwiseParallel(use_local_output=False) for name in ("first", "last")}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), styles)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True)

    def backward(x):  # Only rank 0's shard of the first output has a gradient other than zero.
        (forward(x)[0].sum() * (rank == 0)).backward()

    callbacks = [watch("output_grad", ["rms"])]
    return warned(train, model, callbacks, backward, [torch.ones(2, 4).double()])[1]


def _with_dtensors(rank):
    return *_tensor_parallel_rows(rank), _warnings_of_an_unused_dtensor(rank)


def test_dtensor_activations():
    for eager, compiled, (message,) in on_ranks(2, _with_dtensors):
        assert "output_grad/l2" in eager[0]
        assert_same_rows(compiled, eager)
        assert "of last was all zeros" in message


@dataclasses.dataclass
class Boxed:
    hidden: torch.Tensor


class Boxing(nn.Module):
    def forward(self, x):
        return Boxed(x.tanh())


class Odd(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.first, self.last = body, nn.Linear(4, 4), nn.Linear(4, 4)
        self.view, self.relu = nn.Unflatten(-1, (2, 2)), nn.ReLU(inplace=True)
        self.same, self.box = nn.Identity(), Boxing()
        self.double()

    def forward(self, x):
        return self.body(self, x)


def changed_through_a_view(model, x):
    hidden = model.first(x)
    model.view(hidden)[..., 0].mul_(0.5)
    return (model.last(hidden),)


def result_unused(model, x):
    hidden = model.first(x)
    model.relu(hidden)
    return (model.last(hidden),)


def identity(model, x):
    hidden = model.first(x)
    return (model.last(model.same(hidden)) + hidden,)


def second_output_unused(model, x):
    hidden = model.first(x)
    return hidden, model.last(hidden)


def zero_gradient_behind_all_outputs(model, x):
    hidden = 0 * model.first(x)
    return model.last(hidden), hidden.tanh()


BODIES = {
    body.__name__: body
    for body in (
        changed_through_a_view,
        result_unused,
        identity,
        second_output_unused,
        zero_gradient_behind_all_outputs,
    )
} | {
    "dataclass": lambda model, x: (model.last(model.box(model.first(x)).hidden),),
    "input_handed_on": lambda model, x: (model.same(x), model.last(x)),
    "input_viewed": lambda model, x: (model.last(model.view(x).flatten(-2)),),
    "input_changed": lambda model, x: (model.last(model.relu(x)),),
}


@pytest.mark.parametrize(
    ("body", "backend"),
    [*((body, "aot_eager") for body in BODIES), ("identity", "eager")]
    + [(body, "inductor") for body in ("input_handed_on", "second_output_unused")],
)
def test_output_grad_of_odd_modules_is_that_of_eager_code(body, backend):
    def trained(callbacks, backend=None):
        model = Odd(BODIES[body])
        forward = torch.compile(model, backend=backend, fullgraph=True) if backend else model
        batches = [torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]

        def backward(x):
            (forward(2 * x)[0].square().sum() + model.last.bias.sum()).backward()

        return train(model, callbacks, backward, batches), model.state_dict()

    stats = ["l2", "rms", "zero_fraction"]
    (rows, weights), messages = warned(trained, [watch("output_grad", stats)], backend)
    unused = body == "second_output_unused"
    assert ["of last was all zeros" in message for message in messages] == [True] * unused
    assert "output_grad/rms" in rows[0]
    assert_same_rows(rows, trained([watch("output_grad", stats)])[0])
    torch.testing.assert_close(weights, trained([])[1])


@pytest.mark.parametrize(("stats", "warns"), [(["l2", "absmax"], False), (["l2", "rms"], True)])
def test_real_zeros_that_may_stand_for_no_gradient_warn_where_they_would_count(stats, warns):
    model = Odd(lambda model, x: (model.first(x), model.last(x)))
    forward = torch.compile(model, backend="aot_eager", fullgraph=True)

    def backward(weight):
        sum(weight * each.sum() for each in forward(torch.ones(2, 4).double())).backward()

    rows, messages = warned(
        train, model, [watch("output_grad", stats)], backward, [1, 0, 0, 1], window=2
    )
    assert [row["output_grad/l2"] for row in rows] == [4, 4]
    assert ["of first and last was all zeros" in each for each in messages] == [True] * warns


def two_views(model, x):
    hidden = model.first(x)
    return hidden, model.view(hidden)


def view_of_the_input(model, x):
    view = model.view(x)
    return view, model.last(view.flatten(-2))


def view_of_such_a_view(model, x):
    return model.view(x).unbind()[0], model.last(x)


@pytest.mark.parametrize("body", [two_views, view_of_the_input, view_of_such_a_view])
def test_a_gradient_that_flows_around_the_graph_is_left_out(body):
    def backward(x):
        sum(each.square().sum() for each in forward(2 * x)).backward()

    model, x = Odd(body), torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="flows around"):
        (row,) = train(model, [watch("output_grad", ["l2"])], backward, [x])
    assert "output_grad/l2" not in row


@pytest.mark.parametrize("kind", ["tensor", "number"])
def test_recorded_losses_are_averaged(kind):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def two_losses(x, value):
        for loss in (value, 3 * value):
            sw.record(loss=loss)
        return model(x).sum()

    def backward(x):
        for value in (1.0, 5.0):
            two_losses(x, torch.tensor(value) if kind == "tensor" else value).backward()

    model = nn.Linear(4, 1)
    rows = train(model, [sw.MicrobatchLoss()], backward, [torch.ones(2, 4)] * 2)
    assert [row["train/loss"] for row in rows] == pytest.approx([6, 6])


def test_outputs_recorded_twice_are_refused():
    class Reads(sw.Callback):
        def on_microbatch_end(self, state):
            state.log("first", state.outputs[0])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(x):
        sw.record(outputs=x + 1)
        sw.record(outputs=x + 2)

    with pytest.raises(RuntimeError, match="called twice"):
        train(nn.Linear(4, 1), [Reads()], twice, [torch.ones(4)])


def test_a_whole_step_compiles_none_of_our_hooks():
    def trained(prepare):
        training = Training(torch.device("cpu"), model=Net(1))
        step = prepare(training.step)
        with training.loop as loop:
            for batch in loop.epoch(masked_batches(4)):
                step(batch)
                training.calls.clear()  # Or each length of this list is compiled for.
        return training.rows

    compiled = partial(torch.compile, backend="aot_eager")
    assert_same_rows(trained(compiled), trained(lambda step: step))
    seen = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert not [name for name in seen if name.startswith(sw.__path__[0])]
