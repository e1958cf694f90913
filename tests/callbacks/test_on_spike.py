"""`TensorStats(on_spike=)`, and `state.extend_schedule` behind it."""

from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.integrations.loop import LoopAdapter
from tests.conformance.test_resume import Resumable
from tests.graphs.training import Training, assert_same_rows, masked_batches
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches, make_model, weighted
from tests.support.launches import counting_launches
from tests.support.loops import train
from tests.support.noise import standing
from tests.support.ranks import on_ranks

SOURCES = ["param", "grad", "update", "output", "output_grad", "optimizer.momentum_buffer"]


def spiking(count, *spikes):
    """Equal batches but for a little noise, and for the steps of `spikes`."""
    (batch,) = make_batches([6])
    factors = [100 if step in spikes else 1 + step % 3 / 1000 for step in range(1, count + 1)]
    return [batch | {"y": factor * batch["y"]} for factor in factors]


def steps_with(key, rows):
    return [row["step"] for row in rows if key in row]


def rows_of(callbacks, batches, *, model=None, fused=False, **options):
    model = model or make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9, momentum=0.5, fused=fused)
    rows = train(
        model,
        callbacks,
        lambda b: weighted(model, b).backward(),
        batches,
        optimizer=optimizer,
        **options,
    )
    return [{"step": step, **row} for step, row in enumerate(rows, 1)]


class Skips(sw.Callback):
    def on_gradients_ready(self, state):
        state.skip_step()


@pytest.mark.parametrize(("report_every", "steps"), [(1, [13, 14, 15]), (5, [16, 17, 18])])
def test_the_steps_after_the_report_of_a_spike(host, report_every, steps):
    callbacks = [sw.TensorStats("output", "rms", on_spike=3), sw.MicrobatchLoss()]
    callbacks += [sw.SpikeGuard(window=10)]
    job = Job(spiking(20, 12), callbacks, optimizer=standing)
    job.options["report_every"] = report_every
    assert steps_with("output/rms", run(host, job).rows) == steps


@pytest.mark.parametrize("source", SOURCES)
def test_their_values_are_those_of_a_schedule_that_had_them_all_along(source):
    def rows(**when):
        callbacks = [sw.MicrobatchLoss(), Skips(at=2), sw.TensorStats(source, "l2", **when)]
        return rows_of(callbacks, make_batches([3, 5] * 9), window=2, report_every=3)

    found = rows(every=8, on_spike=2)
    assert steps_with(f"{source}/l2", found) == [4, 5, 8]
    assert found == rows(at=[4, 5, 8])


def test_a_further_skip_prolongs_them_also_in_a_run_with_no_other_key():
    callbacks = [Skips(at=[2, 4, 9]), sw.TensorStats("param", "l2", on_spike=3)]
    rows = rows_of(callbacks, spiking(11), report_every=1)
    assert steps_with("param/l2", rows) == [3, 4, 5, 6, 7, 10, 11]
    again = rows_of(callbacks, spiking(3), report_every=1)
    assert steps_with("param/l2", again) == [3]


def _after_skip_spikes(rank, fused):
    model = make_model() if rank is None else DistributedDataParallel(make_model())
    callbacks = [sw.MicrobatchLoss(), sw.SkipSpikes(window=5), sw.GradientStats(on_spike=2)]
    batches = spiking(12) if rank == 0 else spiking(12, 7)
    rows = rows_of(callbacks, batches, model=model, fused=fused, report_every=4)
    return steps_with("skip/step", rows), steps_with("grad/l2", rows)


@pytest.mark.parametrize("fused", [False, True])
def test_after_a_step_that_skip_spikes_drops(fused):
    assert _after_skip_spikes(None, fused) == ([7], [9, 10])


def test_all_ranks_measure_after_a_spike_on_one():
    assert on_ranks(2, _after_skip_spikes, True)[0] == ([7], [9, 10])


def test_a_step_that_has_begun_is_not_measured_in_part():
    callbacks = [sw.MicrobatchLoss(), Skips(at=1), sw.TensorStats("output", "l2", on_spike=1)]
    batches = make_batches([3] * 8)
    job = Job(batches, callbacks, window=2, eval_loader=batches[:1], eval_every=3)
    assert steps_with("output/l2", run("loop", job).rows) == [3]


def test_they_go_on_after_a_resume(host, tmp_path):
    def steps(**options):
        callbacks = [sw.MicrobatchLoss(), Skips(at=1), sw.GradientStats(on_spike=3)]
        job = Job(Resumable(make_batches([3] * 6), 2), callbacks, **options)
        job.options["report_every"] = 1
        return steps_with("grad/l2", run(host, job).rows)

    assert steps(save=(tmp_path, 2)) == [2, 3, 4]
    assert steps(resume=tmp_path) == [3, 4]


def test_replays_measure_them(monkeypatch):
    monkeypatch.setattr("stepwatch.integrations.loop.graph_for", lambda _: RecordedGraph())

    def rows(graphed):
        batches, fused = masked_batches(14), partial(torch.optim.SGD, lr=1e-3, fused=True)
        batches[9]["y"] *= 100
        callbacks = [sw.MicrobatchLoss(), sw.SkipSpikes(20, window=6)]
        callbacks += [sw.TensorStats(source, "l2", on_spike=2) for source in SOURCES[:5]]
        training = Training(torch.device("cpu"), callbacks, fused, report_every=2)
        with training.loop as loop:
            step = loop.graphed(training.step) if graphed else training.step
            for batch in loop.epoch(batches):
                step(batch)
        return training.rows

    eager = rows(False)
    assert steps_with("output/l2", eager) == [11, 12]
    assert_same_rows(rows(True), eager)


def test_it_does_no_tensor_work_before():
    def launches(*callbacks):
        model = make_model()
        optimizer, beside = standing(model), [sw.MicrobatchLoss(), sw.SpikeGuard()]
        with LoopAdapter([*beside, *callbacks], model=model, optimizer=optimizer, sinks=[]) as loop:
            batches = loop.epoch(spiking(12))
            with counting_launches() as found:
                for batch in batches:
                    weighted(model, batch).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        return found

    launches()  # The kernels check themselves once.
    waiting = [sw.TensorStats(source, "l2", on_spike=2) for source in SOURCES[:5]]
    assert launches(*waiting) == launches()


def test_a_run_in_which_nothing_finds_a_spike_is_refused():
    callbacks = [sw.MicrobatchLoss(), sw.NonFiniteGuard(), sw.GradientStats(every=9, on_spike=1)]
    with pytest.raises(ValueError, match=r"no callback of this run finds either. Add sw.SpikeG"):
        rows_of(callbacks, [])


@pytest.mark.parametrize("count", [0, True, 1.5])
def test_a_bad_count(count):
    with pytest.raises((TypeError, ValueError), match="on_spike must be a whole number"):
        sw.TensorStats("grad", "l2", on_spike=count)


class AfterAHighLoss(sw.Callback):
    declares = True

    def declare(self):
        return sw.Declaration(extends_schedule=self.declares)

    def on_report(self, state, rows):
        if any(row.get("train/loss", 0) > 100 for row in rows):
            state.extend_schedule(2)

    def on_microbatch_end(self, state):
        state.log("mine", 1)


def test_a_callback_of_ones_own_extends_its_schedule_and_no_other():
    callbacks = [sw.MicrobatchLoss(), AfterAHighLoss(every=7), sw.GradientStats(every=7)]
    rows = rows_of(callbacks, spiking(8, 2), report_every=1)
    assert (steps_with("mine", rows), steps_with("grad/l2", rows)) == ([3, 4, 7], [7])


def test_it_has_to_declare_that():
    callback = AfterAHighLoss()
    callback.declares = False
    with pytest.raises(RuntimeError, match=r"Declaration\(extends_schedule=True\)"):
        rows_of([sw.MicrobatchLoss(), callback], spiking(2, 2))
