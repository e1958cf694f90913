"""To destroy a CUDA graph breaks any capture in progress, so that never happens by chance."""

import gc
import weakref
from contextlib import nullcontext

import pytest

import stepwatch as sw
from tests.graphs.test_refusals import train
from tests.graphs.training import Training, new_graph


@pytest.mark.parametrize("fails", [False, True])
def test_a_graph_is_freed_when_its_run_ends(device, fails, monkeypatch):
    graph = new_graph(device)  # Still referred to after the run, as by a traceback.
    monkeypatch.setattr("stepwatch.integrations.loop.graph_for", lambda _: graph)
    training, made = Training(device, [sw.MicrobatchLoss()]), []

    def step(batch):
        loss = training.step(batch)
        made.append(weakref.ref(loss.untyped_storage()))

    def after(count):
        if count == 6:
            assert device.type == "cuda" or made[-1]() is not None
            if fails:
                raise KeyError("mine")

    with pytest.raises(KeyError) if fails else nullcontext():
        train(training, step, after)
    if device.type == "cuda":
        with pytest.raises(RuntimeError, match="without a preceding successful capture"):
            graph.replay()
    else:
        del training
        gc.collect()
        assert made[-1]() is None


@pytest.mark.parametrize(("enabled", "fails"), [(True, False), (True, True), (False, False)])
def test_the_garbage_collector_is_kept_out_of_the_capture_alone(device, enabled, fails, request):
    training, seen = Training(device, [sw.MicrobatchLoss()]), []

    def step(batch):
        training.step(batch)
        seen.append(gc.isenabled())
        if fails and len(seen) == 4:
            raise KeyError("mine")

    request.addfinalizer(gc.enable)
    if not enabled:
        gc.disable()
    with pytest.raises(KeyError) if fails else nullcontext():
        train(training, step)
    assert seen == [enabled] * 3 + [False]
    assert gc.isenabled() == enabled
