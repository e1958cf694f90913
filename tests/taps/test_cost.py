"""What a watched tensor costs, and what must hold although most of the way is cut short."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef

import stepwatch as sw
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.integrations.loop import LoopAdapter
from tests.support.launches import counting_launches, in_interpreter
from tests.support.loops import train, warned

ONES = torch.ones(2, 4)
FUSED = ["rms", "absmax", "std", "kurtosis"]


def linears(count):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


class Receiving(sw.Callback):
    def __init__(self, source):
        super().__init__()
        self.source, self.tracked = source, []

    def on_run_start(self, state):
        state.watch(self.source, lambda _, tensor: self.tracked.append(tensor.requires_grad))


@pytest.mark.parametrize(
    ("source", "hooks"), [("output", 0), ("output_grad", 0), ("input", 1), ("residual", 1)]
)
def test_a_module_has_a_hook_before_it_only_for_its_input(source, hooks):
    model, own = linears(1), Receiving(source)

    def backward(_):
        assert len(model[0]._forward_pre_hooks) == hooks
        model(ONES).sum().backward()

    train(model, [sw.TensorStats("output", "l2"), own], backward)
    assert own.tracked == [False]


@pytest.mark.parametrize("source", ["input", "output", "residual", "output_grad"])
@pytest.mark.parametrize("kernel", ["portable", "numba"])
def test_the_kernels_keep_no_activation(source, kernel, monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", kernel)
    model, tensors, storages = linears(3), [], []

    def note(tensor):
        tensors.append(weakref.ref(tensor))
        storages.append(StorageWeakRef(tensor.untyped_storage()))

    def note_output(module, args, output):
        note(output)
        output.register_hook(note)

    def backward(_):
        model(ONES).square().sum().backward()
        assert not any(reference() is not None for reference in tensors)
        assert all(storage.expired() for storage in storages)

    for layer in model:
        layer.register_forward_hook(note_output)
    callbacks = [sw.TensorStats(source, FUSED)]
    train(model, callbacks, lambda _: model(ONES).sum().backward())  # Loading a kernel has cycles.
    gc.collect()
    gc.disable()
    try:
        rows = train(model, callbacks, backward, range(2))
    finally:
        gc.enable()
    assert len(tensors) == 18
    assert all(f"{source}/kurtosis" in row for row in rows)


class Freeing(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        output.untyped_storage().resize_(0)
        return output


@pytest.mark.parametrize("source", ["output", "residual"])
@pytest.mark.parametrize("stats", ["rms", "median", None])
def test_freed_memory_is_an_error_that_names_the_module(source, stats):
    model = nn.Sequential(nn.Linear(4, 4), Freeing(4, 4))
    callback = sw.TensorStats(source, stats) if stats else Receiving(source)
    freed = "output" if source == "residual" else source
    with pytest.raises(RuntimeError, match=f"The '{freed}' of 1 .* memory has been freed"):
        train(model, [callback], lambda _: model(ONES).shape)
    assert torch.is_grad_enabled()


def test_a_residual_of_unlike_dtypes_and_strides():
    class Narrowing(nn.Linear):
        def forward(self, x):
            return super().forward(x).bfloat16().T.contiguous().T

    model, x = nn.Sequential(Narrowing(4, 4)), torch.randn(3, 4)
    expected = (model(x).double() - x.double()).std(correction=0).item()
    (row,) = train(model, [sw.TensorStats("residual", "std")], lambda _: model(x).sum().backward())
    assert row["residual/std"] == pytest.approx(expected, rel=1e-12)


def test_an_output_with_a_forward_gradient(monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", "portable")
    model = linears(1)
    expected = model(ONES).double().std(correction=0).item()

    def backward(_):
        with forward_ad.dual_level():
            model(forward_ad.make_dual(ONES, ONES)).sum().backward()

    (row,) = train(model, [sw.TensorStats("output", FUSED)], backward)
    assert row["output/std"] == pytest.approx(expected)


def test_a_capture_is_refused_in_a_step_that_is_not_due():
    model = linears(1)

    def backward(captured):
        with RecordedGraph().capture() if captured else nullcontext():
            model(ONES).sum().backward()

    with pytest.raises(RuntimeError, match="would not hear of"):
        train(model, [sw.TensorStats("output", "l2", every=100)], backward, [False, False, True])


def test_a_due_step_inside_an_item_that_was_not_due_is_left_out():
    model = linears(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def backward(twice):
        if twice:
            model(ONES).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        model(ONES).sum().backward()

    sink, stats = sw.MemorySink(), sw.TensorStats("output", "l2", every=3)

    def run():
        with LoopAdapter([stats], model=model, optimizer=optimizer, sinks=[sink]) as loop:
            for twice in loop.epoch([False, True, False, False, False]):
                backward(twice)
                optimizer.step()
                optimizer.zero_grad()

    (message,) = warned(run)[1]
    assert "In step 3" in message
    assert [row["step"] for row in sink.rows if "output/l2" in row] == [6]


def launches_of_a_step(source, graphed, watched):
    model, sink = linears(4), sw.MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    stats = sw.TensorStats(source, FUSED, match=watched, by="tensor", every=2)
    with LoopAdapter([stats], model=model, optimizer=optimizer, sinks=[sink]) as loop:
        run = loop.graphed(step) if graphed else step
        for batch in loop.epoch([ONES] * 6):
            with counting_launches() as launches:
                run(batch)
    return launches, sink.rows[-1]


def launches_by_case():
    cases = [(source, graphed) for source in ("output", "output_grad") for graphed in (False, True)]
    return {case: [launches_of_a_step(*case, match) for match in ("1", "[123]")] for case in cases}


def test_an_activation_takes_two_launches_at_most():
    pytest.importorskip("triton")
    for (source, _), ((one, _), (three, row)) in in_interpreter(launches_by_case).items():
        assert 0 < len(three) - len(one) <= 2 * 2, (one, three)
        assert row[f"{source}/kurtosis/3"] > 0
