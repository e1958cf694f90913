"""A watched module is measured, or the run fails. One that is just not called is no error."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepwatch as sw
from stepwatch.graphs.recorded import RecordedGraph
from tests.graphs.training import Net, Training, assert_same, masked_batches
from tests.support.jobs import weighted

CPU = torch.device("cpu")


def train(training, loss=weighted, before=lambda index: None):
    with training.loop as loop:
        before(None)
        for index, batch in enumerate(loop.epoch(masked_batches(6, training.device))):
            before(index)
            loss(training.model, batch).backward()
            training.update()
            for held_out in loop.epoch([batch], "eval"):
                with torch.no_grad():
                    loss(training.model, held_out)
    return training


def watching(match, *sources, **options):
    stats = (sw.TensorStats(s, "l2", match=match, by="tensor", **options) for s in sources)
    return [sw.MicrobatchLoss(), *stats]


def compile_model(model):
    return torch.compile(model, backend="eager"), weighted


def compile_function(model):
    return model, torch.compile(weighted, backend="eager")


def compile_blocks(model):
    for block in model.blocks:
        block.compile(backend="eager")
    return model, weighted


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("match", ["*", "*.up", "blocks.1.down"])
@pytest.mark.parametrize("compile_", [compile_model, compile_function, compile_blocks])
def test_code_compiled_before_the_run(compile_, match):
    model, loss = compile_(Net())
    loss(model, masked_batches(1)[0])
    training = Training(CPU, watching(match, "output", at=5), model=model)
    with pytest.raises(RuntimeError, match=r"Watching blocks.* torch.compiler.reset\(\)"):
        train(training, loss)
    assert not training.rows


class NotAllCalled(Net):
    def __init__(self):
        super().__init__(1)
        self.unrouted, self.unused = nn.Linear(4, 4).double(), nn.ReLU()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return F.linear(x, self.head.weight, self.head.bias)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("other_code", [False, True])
@pytest.mark.parametrize("compile_", [compile_model, compile_function])
def test_modules_that_are_not_called_raise_no_alarm(compile_, other_code):
    if other_code:
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    model, loss = compile_(NotAllCalled())
    eager = NotAllCalled()
    for _ in range(2):
        expected = train(Training(CPU, watching("*", "output"), model=eager)).rows
        rows = train(Training(CPU, watching("*", "output"), model=model), loss).rows
        assert rows == [pytest.approx(row) for row in expected]


def make_graphed_callables(module, sample):
    """Torch's own on a GPU, and the same steps with recorded graphs on a CPU."""
    if sample.is_cuda:
        return torch.cuda.make_graphed_callables(module, (sample,))
    inputs = sample, *module.parameters()
    forward, backward = RecordedGraph(), RecordedGraph()
    for capturing in (False, True):
        with forward.capture() if capturing else nullcontext():
            output = module.forward(sample)
        incoming = torch.ones_like(output)
        with backward.capture() if capturing else nullcontext():
            gradients = torch.autograd.grad(output, inputs, incoming)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *parameters):
            sample.data.copy_(x)
            forward.replay()
            return output.detach()

        @staticmethod
        def backward(ctx, gradient):
            incoming.copy_(gradient)
            backward.replay()
            return tuple(each.detach() for each in gradients)

    module.forward = lambda x: Graphed.apply(x, *inputs[1:])
    return module


def graph_blocks(training):
    for block in training.model.blocks:
        sample = torch.ones(6, 4, dtype=torch.float64, device=training.device)
        make_graphed_callables(block, sample.requires_grad_())


def test_graphed_callables_themselves_can_be_watched(device):
    eager, graphed = (Training(device, watching(None, "output", "output_grad")) for _ in range(2))
    graph_blocks(graphed)
    assert_same(train(graphed), train(eager))


@pytest.mark.parametrize("every", [1, 2])
def test_a_plan_lets_their_graphs_measure_inside(device, every):
    def make(**options):
        inside = watching("*.up", "input", "output", "output_grad", every=every)
        return Training(device, [*inside, sw.TensorStats("hidden", "mean", every=3)], **options)

    graphed = make(graphs=sw.GraphPlan(modules=["blocks.*"]))
    train(graphed, before=lambda index: index is None and graph_blocks(graphed))
    assert_same(graphed, train(make()))


@pytest.mark.parametrize(("source", "named"), [("output", "blocks.0.up"), ("hidden", "sw.observe")])
def test_graphed_callables_made_before_the_run(device, source, named):
    stats = sw.TensorStats(source, "l2", match="*" if source == "output" else None)
    training = Training(device, [sw.MicrobatchLoss(), stats])
    graph_blocks(training)
    with pytest.raises(RuntimeError, match=f"Watching {named}.*GraphPlan"):
        train(training)


@pytest.mark.parametrize("plan", [None, sw.GraphPlan(modules=["head"])])
def test_graphed_callables_that_no_plan_covers(device, plan):
    training = Training(device, watching("*.up", "output"), graphs=plan)
    with pytest.raises(RuntimeError, match=r"blocks\.0\.up is watched"):
        train(training, before=lambda index: graph_blocks(training))


def test_a_module_that_falls_silent_under_a_hosts_replays():
    training = Training(CPU, watching("*", "output"), graphs=sw.GraphPlan())
    block = training.model.blocks[1]

    def bypass_hooks(index):
        if index == 3:
            block.forward = lambda x: x + block.down.forward(block.up.forward(x).tanh())

    with pytest.raises(RuntimeError, match=r"Watching blocks\.1\.up and blocks\.1\.down "):
        train(training, before=bypass_hooks)
    assert len(training.column("output/l2")) == 3


def test_a_plan_changes_nothing_for_what_runs_eagerly():
    class Steps(sw.Callback):
        def on_gradients_ready(self, state):
            self.steps = [*getattr(self, "steps", ()), state.step]

    def make(**options):
        callbacks = [*watching("*", "output", every=2), Steps(every=3)]
        return train(Training(CPU, callbacks, model=NotAllCalled(), **options))

    planned = make(graphs=sw.GraphPlan())
    assert_same(planned, make())
    assert planned.callbacks[-1].steps == [3, 6]


def test_a_whole_graph_from_before_the_run():
    training, graph = Training(CPU, watching(None, "output")), RecordedGraph()
    (batch,) = masked_batches(1)
    with graph.capture():
        training.backward(batch)
    with pytest.raises(RuntimeError, match="replays no hooks"), training.loop as loop:
        for _ in loop.epoch([batch]):
            graph.replay()
            training.optimizer.step()
