"""The pass over the gradients that the correction and the callbacks share."""

import math
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import clip_grad_norm_
from torch.profiler import profile

import stepwatch as sw
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.integrations.host import GradientSource, Host
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.metrics.kernels import Summarizer
from stepwatch.testing import assert_capture_safe
from tests.graphs.training import Training, masked_batches
from tests.support.jobs import make_batches, make_model, plain_mean, sgd, weighted
from tests.support.ranks import on_ranks

SIZE = 1237  # Of each parameter, and of no other tensor.


class Norms(sw.Callback):
    def __init__(self, **schedule):
        super().__init__(**schedule)

    def declare(self):
        return sw.Declaration(summarizes=["square_sum"])

    @sw.hook(read_only=True)
    def on_gradients_ready(self, state):
        state.log("norm", state.summarize_gradients("square_sum").total("square_sum").sqrt())


def changing(change, **options):
    hook = lambda self, state: change(state)  # noqa: E731
    return type("Changes", (sw.Callback,), {"on_gradients_ready": sw.hook(**options)(hook)})()


def norm_of(model):
    gradients = [p.grad.to_dense().flatten() for p in model.parameters() if p.grad is not None]
    return math.hypot(*(g.abs().double().norm().item() for g in gradients))


def column(sink, key):
    return [row[key] for row in sink.rows if key in row]


def vectors(count=3, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.ParameterList(torch.randn(SIZE).to(dtype) for _ in range(count))


def squares(model):
    return sum(vector.float().square().sum() for vector in model)


@contextmanager
def passes():
    """List the kernels' calls, and torch's operations on tensors of a gradient's size."""
    found, entry = [], Summarizer.__call__

    def summarize(self, tensors, *args, scale=None, **kwargs):
        found.append("read" if scale is None else "scale and read")
        return entry(self, tensors, *args, scale=scale, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Summarizer, "__call__", summarize))
        stack.enter_context(
            patch.object(Summarizer, "add_to", lambda *_, **__: found.append("add"))
        )
        profiled = stack.enter_context(profile(record_shapes=True))
        yield found
    operations = {}
    for event in (each for each in profiled.events() if [SIZE] in each.input_shapes):
        while event.cpu_parent is not None and event.cpu_parent.name.startswith("aten::"):
            event = event.cpu_parent
        operations[event.id] = event.name
    found += operations.values()


class Idle(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        pass


def passes_of_an_update(callbacks, loss=sw.weighted_loss, before=lambda model: None, steps=1):
    model = vectors()
    optimizer = Idle(model.parameters())
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[]) as loop:
        for step in loop.epoch(range(1, steps + 1)):
            loss(squares(model), 9 + step).backward()  # A power of two would need no scaling.
            with passes() if step == steps else ExitStack() as found:
                before(model)
                optimizer.step()
            optimizer.zero_grad()
    return found


@pytest.fixture
def fused(monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setenv("STEPWATCH_KERNEL", "numba")
    Summarizer()([torch.ones(1)])  # The kernel's check of itself is no pass.


def many_readers():
    more = sw.GradientStats("tensor", name="each"), sw.GradientStats(match="1", name="second")
    return [*sw.recommended(), *more, Norms()]


@pytest.mark.filterwarnings("ignore:SpikeGuard has no train/loss")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["scale and read"]),
        ({"loss": torch.div}, ["read"]),
        # The script has had its turn, so `OptimizerStats` looks at what is applied.
        ({"before": lambda model: sw.gradients_ready()}, ["scale and read", "read"]),
    ],
)
def test_the_recommended_callbacks_and_more_share_one_pass(fused, options, expected):
    # A step in which `HealthGuard` takes none of its samples.
    assert passes_of_an_update(many_readers(), steps=71, **options) == expected


@pytest.mark.parametrize(
    ("loss", "expected"), [(sw.weighted_loss, ["aten::_foreach_mul_"]), (torch.div, [])]
)
def test_nothing_is_read_when_nobody_is_due(fused, loss, expected):
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(every=2), sw.OptimizerStats(every=2)]
    assert passes_of_an_update(callbacks, loss, steps=3) == expected


@pytest.mark.parametrize(
    ("loss", "expected"), [(sw.weighted_loss, ["scale and read"]), (torch.div, ["read"])]
)
def test_skip_spikes_adds_no_pass(fused, loss, expected):
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), sw.SkipSpikes()]
    assert passes_of_an_update(callbacks, loss, steps=2) == expected


def test_a_factor_of_one_leaves_the_gradients_alone(fused):
    steady = lambda total, _: sw.weighted_loss(total, 8)  # noqa: E731
    assert passes_of_an_update([sw.MicrobatchLoss()], steady, steps=2) == []


def test_a_hook_that_may_change_gradients_costs_a_pass_only_when_it_runs(fused):
    class Rare(sw.Callback):
        def on_gradients_ready(self, state):
            pass

    for steps, expected in (2, ["scale and read", "read"]), (3, ["scale and read"]):
        callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), Rare(every=2), sw.NonFiniteGuard()]
        assert passes_of_an_update([*callbacks, sw.OptimizerStats()], steps=steps) == expected


@pytest.mark.parametrize("reads_tensors", [False, True])
def test_clipping_first_copies_the_gradients_only_for_who_reads_them(fused, reads_tensors):
    callbacks = [sw.GradientStats(), sw.NonFiniteGuard(), Norms()]
    callbacks += [changing(lambda state: None)] * reads_tensors
    found = passes_of_an_update(callbacks, torch.div, lambda m: clip_grad_norm_(m.parameters(), 1))
    assert found.count("aten::clone") == 3 * reads_tensors
    assert found.count("read") == 1 + reads_tensors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_correction_is_rounded_once_with_any_kernel_and_with_no_reader(dtype, monkeypatch):
    def keep_factor(state):
        factors.append(state.losses.correction.float())

    def corrected(kernel, readers):
        monkeypatch.setenv("STEPWATCH_KERNEL", kernel)
        model, sink = vectors(dtype=dtype), sw.MemorySink()
        optimizer, callbacks = (
            Idle(model.parameters()),
            [sw.MicrobatchLoss(), *readers, changing(keep_factor)],
        )
        with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
            for weight in loop.epoch([3, 4]):
                sw.weighted_loss(squares(model), weight).backward()
                if weight == 4:
                    before = torch.cat([p.grad for p in model])
                    optimizer.step()
        after = torch.cat([p.grad for p in model])
        assert column(sink, "grad/l2") == [pytest.approx(norm_of(model), rel=1e-12)] * len(readers)
        return before, after

    pytest.importorskip("numba")
    factors = []
    before, expected = corrected("portable", [])
    assert math.frexp(factors[0])[0] != 0.5  # A power of two would round nothing.
    assert torch.equal(expected, (before.float() * factors[0]).to(dtype))
    for kernel in "portable", "numba":
        assert torch.equal(corrected(kernel, [sw.GradientStats()])[1], expected)


def train(callbacks, loss=weighted, before=lambda model: None, model=None):
    model, sink, applied = model or make_model(), sw.MemorySink(), []
    optimizer = sgd(model)
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for batch in loop.epoch(make_batches([3, 5])):
            loss(model, batch).backward()
            before(model)
            optimizer.step()
            applied.append(norm_of(model))
            optimizer.zero_grad()
    return sink, applied


def halve(state):
    for parameter in state.model.parameters():
        parameter.grad.data.mul_(0.5)


@pytest.mark.parametrize("managed", [True, False])
def test_readers_after_a_hook_see_what_it_did_through_data(managed):
    change = changing(halve, priority=-0.5, managed=managed)
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), change, Norms(), sw.OptimizerStats()]
    sink, applied = train(callbacks)
    assert column(sink, "grad/l2") == pytest.approx([2 * norm for norm in applied])
    assert column(sink, "norm") == pytest.approx(applied)
    assert column(sink, "optimizer/grad_l2") == pytest.approx(applied)
    assert column(sink, "optimizer/clipped") == [1, 1]


def test_a_hook_sees_its_own_change():
    def twice(state):
        for key in "before", "after":
            state.log(key, state.summarize_gradients("max").total("max"))
            halve(state)

    sink, _ = train([sw.MicrobatchLoss(), sw.GradientStats(), changing(twice)])
    assert column(sink, "before") == [2 * peak for peak in column(sink, "after")] != [0, 0]


def test_the_guard_finds_what_a_hook_has_spoiled_through_data():
    spoil = changing(lambda state: state.model[2].bias.grad.data.fill_(math.nan))
    with pytest.raises(sw.NonFiniteError) as caught:
        train([sw.MicrobatchLoss(), sw.GradientStats(), spoil, sw.NonFiniteGuard()])
    assert (caught.value.step, caught.value.parameters) == (1, ["2.bias"])


def test_a_skip_leaves_nothing_to_summarize():
    def look(state):
        state.log("left", state.summarize_gradients("count").total("count"))

    skip = changing(lambda state: state.skip_step(state.step == 1), read_only=True)
    after = changing(look, priority=1, managed=False, read_only=True)
    sink, _ = train([sw.MicrobatchLoss(), sw.GradientStats(), skip, after])
    assert column(sink, "left") == [0, 49]


def test_a_gradient_that_is_removed_after_clipping_is_left_out():
    expected = []

    def clip_and_freeze(model):
        expected.append(norm_of(model[0]))
        clip_grad_norm_(model.parameters(), 0.01)
        model[2].zero_grad()

    sink, applied = train([sw.GradientStats(), sw.OptimizerStats()], plain_mean, clip_and_freeze)
    assert column(sink, "grad/l2") == pytest.approx(expected)
    assert column(sink, "optimizer/grad_l2") == pytest.approx(applied)


def test_the_guard_names_the_gradient_from_which_clipping_spread_a_nan():
    def spoil_and_clip(model):
        model[0].bias.grad.data[0] = math.nan
        clip_grad_norm_(model.parameters(), 1)

    with pytest.raises(sw.NonFiniteError) as caught:
        train([sw.GradientStats(), sw.NonFiniteGuard()], plain_mean, spoil_and_clip)
    assert caught.value.parameters == ["0.bias"]


def _clipped_on_a_rank(rank):
    def joint_norm(state):
        squares = state.summarize_gradients("square_sum").total("square_sum")
        state.ranks.all_reduce_in_step(squares)
        state.log("norm", squares.sqrt())

    found = []
    for wrap in nn.parallel.DistributedDataParallel, fully_shard:
        model, sink = wrap(make_model()), sw.MemorySink()
        optimizer, own = sgd(model), changing(joint_norm, read_only=True)
        own.declare = Norms().declare
        callbacks = [sw.GradientStats(), sw.OptimizerStats(), own]
        with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
            for batch in loop.epoch(make_batches([3, 5])[rank::2]):
                plain_mean(model, batch).backward()
                clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
        found += [column(sink, key) for key in ("grad/l2", "norm", "optimizer/grad_l2")]
    return found


def test_ranks_count_each_element_once_as_it_was_before_clipping():
    model = make_model()
    sum(plain_mean(model, batch) / 2 for batch in make_batches([3, 5])).backward()
    expected = [[pytest.approx(norm_of(model))]] * 2 + [[pytest.approx(0.01, rel=1e-4)]]
    assert on_ranks(2, _clipped_on_a_rank)[0] == expected * 2


@pytest.mark.parametrize(
    ("steps", "expected"), [(2, ["add", "add", "aten::_foreach_mul"]), (3, [])]
)
def test_an_update_takes_one_copy_of_the_weights_when_it_is_due(fused, steps, expected):
    model, callbacks = vectors(), [sw.TensorStats("update", "update_ratio", every=2)]
    optimizer = Idle(model.parameters())
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[]) as loop:
        batches = loop.epoch(range(steps + 1))
        next(batches)
        for step in range(1, steps + 1):
            squares(model).backward()
            with passes() if step == steps else ExitStack() as found:
                optimizer.step()
                next(batches)
    assert found == expected


class Unusual(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.table = kind, nn.Embedding(5, 3, sparse=kind == "sparse")
        dtype = torch.complex64 if kind == "complex" else torch.float32
        self.terms = nn.ParameterList(torch.randn(3, dtype=dtype) for _ in range(2))
        if kind == "overlapping":
            self.terms[0].grad = self.terms[1].grad = torch.zeros(3)
        self.unused = nn.Linear(1, 1)

    def forward(self):
        rows = self.table(torch.tensor([1, 1, 4])).square().sum()
        return rows + sum(term.abs().square().sum() for term in self.terms)


@pytest.mark.parametrize("kind", ["dense", "sparse", "complex", "overlapping"])
def test_unusual_gradients_are_scaled_once_and_summarized(kind):
    model, reference, sink = Unusual(kind), Unusual(kind), sw.MemorySink()
    (reference() * 2 / 7).backward()
    optimizer = Idle(model.parameters())
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), Norms(), sw.NonFiniteGuard()]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for weight in loop.epoch([3, 4]):
            sw.weighted_loss(model(), weight).backward()
            if weight == 4:
                optimizer.step()
    for key in "grad/l2", "norm":
        assert column(sink, key) == [pytest.approx(norm_of(reference))]
    assert norm_of(model) == pytest.approx(norm_of(reference))


@pytest.mark.parametrize("multiplies", [False, True])
def test_gradients_in_a_flat_buffer(fused, multiplies):
    model, sink, flat = vectors(), sw.MemorySink(), torch.zeros(3 * SIZE)
    views = dict(zip(model, flat.split(SIZE), strict=True))
    methods = {"read": lambda self, parameter: views[parameter]}
    if multiplies:
        methods["multiply"] = lambda self, parameters, factor: flat.mul_(factor) is flat
    host = Host([sw.MicrobatchLoss(), sw.GradientStats(), sw.NonFiniteGuard()], sinks=[sink])
    host.start(
        model, [Idle(model.parameters())], gradients=type("Flat", (GradientSource,), methods)()
    )
    for weight in host.batches([3, 4]):
        sw.weighted_loss(squares(model), weight).backward()
        flat += torch.cat([parameter.grad for parameter in model])
        model.zero_grad()
        if weight == 4:
            with passes() as found:
                host.gradients_ready()
    host.finish()
    expected = torch.cat(list(model)).detach() * 4 / 7
    torch.testing.assert_close(flat, expected)
    assert column(sink, "grad/l2") == [pytest.approx(expected.norm().item())]
    assert found == ["read" if multiplies else "scale and read"]


@pytest.mark.parametrize("schedule", [{}, {"every": 2}])
def test_a_reader_can_be_captured(schedule):
    assert_capture_safe(Norms(**schedule))


def test_readers_on_different_schedules_share_a_captured_pass(monkeypatch):
    def rows(*, graphed):
        readers = [sw.GradientStats(every=2), sw.GradientStats(every=3, name="third")]
        readers += [sw.OptimizerStats(every=5), Norms(every=7)]
        training = Training(torch.device("cpu"), [sw.MicrobatchLoss(), *readers])
        with training.loop as loop:
            step = loop.graphed(training.step) if graphed else training.step
            for batch in loop.epoch(masked_batches(11)):
                step(batch)
        assert (training.python_calls < 11) == graphed
        return training.rows

    monkeypatch.setattr("stepwatch.integrations.loop.graph_for", lambda _: RecordedGraph())
    assert rows(graphed=True) == [pytest.approx(row) for row in rows(graphed=False)]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda state: state.summarize_gradients("l2"), "takes names out of count, sum"),
        (lambda state: state.summarize_gradients("sum").total("max"), "Pass 'max' to"),
    ],
)
def test_a_wrong_column_is_an_error(ask, message):
    with pytest.raises(ValueError, match=message):
        train([sw.MicrobatchLoss(), sw.GradientStats(), changing(ask, read_only=True)])
