"""Every exported callback can be captured, on one rank and on two."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stepwatch as sw
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.graphs.step import GraphedStep
from stepwatch.metrics.catalogue import CATALOGUE
from stepwatch.testing import assert_capture_safe, sample
from tests.graphs.training import Net, Training, assert_same_rows, masked_batches
from tests.support.ranks import on_ranks

CALLBACKS = [
    name
    for name in sw.__all__
    if isinstance(kind := getattr(sw, name), type)
    and issubclass(kind, sw.Callback)
    and kind not in (sw.Callback, sw.GradientNoise)
]
# Those that need arguments, or that do more with some.
ARGUMENTS = {
    "ExpectationGuard": {"min_steps": 1, "gradients": True},
    "NonFiniteGuard": {"check": "report"},
    "RouterStats": {"top_k": 2, "every": 2},
    "TensorStats": {"source": "output", "stats": "rms", "by": "layer", "every": 2},
}


class Router(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        scores = logits.softmax(-1).view(2, 4, 3)
        sw.observe("router/scores", scores, scores[..., 0] > 0.2)
        sw.observe("router/dispatched", scores > 0.3)
        sw.observe("router/bias", self.bias)
        return logits


def check(callback):
    model = nn.Sequential(nn.Linear(4, 4), Router(4, 3))
    assert_capture_safe(callback, model=model, batches=sample.batches(7), loss=sample.loss, steps=7)


@pytest.mark.parametrize("name", CALLBACKS)
def test_every_callback(name):
    check(getattr(sw, name)(**ARGUMENTS.get(name, {})))


@pytest.mark.parametrize("source", ["grad", "output", "output_grad", "router/scores"])
def test_every_statistic(source):
    names = [name for name in CATALOGUE if name not in ("update_ratio", "replica_drift")]
    check(sw.TensorStats(source, names, every=3))


def test_a_guard_that_reads_at_every_step_is_refused():
    with pytest.raises(AssertionError, match=r"Use NonFiniteGuard\(check='report'\)"):
        check(sw.NonFiniteGuard())


def test_a_callback_that_hooks_the_backward_pass_is_refused():
    with pytest.raises(AssertionError, match="GradientNoise does not support a CUDA graph"):
        check(sw.GradientNoise())


@pytest.mark.parametrize("locate", [False, True])
def test_a_bad_replay_is_named_as_in_an_eager_run(device, locate):
    messages, batches = [], masked_batches(8, device)
    batches[5]["x"][0, 0] = torch.nan
    for graphed in (False, True):
        guard = sw.NonFiniteGuard(check="report", locate=locate)
        training = Training(device, [sw.MicrobatchLoss(), guard])
        with pytest.raises(sw.GuardError, match="tep 6") as caught, training.loop as loop:
            step = loop.graphed(training.step) if graphed else training.step
            for batch in loop.epoch(batches):
                step(batch)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_replays_are_timed(device):
    training = Training(device, [sw.MicrobatchLoss(), sw.Throughput()])
    with training.loop as loop:
        step = loop.graphed(training.step)
        for batch in loop.epoch(masked_batches(7, device)):
            step(batch)
    assert any(key.startswith("throughput/") for key in training.rows[2])
    assert training.rows[6].keys() == training.rows[2].keys()


def _rows_with_and_without_a_graph(rank, window):
    found = []
    for graphed in (False, True):
        model = nn.parallel.DistributedDataParallel(Net())
        training = Training(torch.device("cpu"), model=model, report_every=3)
        with training.loop as loop:
            step = training.step if window == 1 else training.backward
            if graphed:
                step = GraphedStep(loop._host._running(), step, 3, RecordedGraph())
            batches = masked_batches(8 + rank, seed=rank)[rank:]
            for count, batch in enumerate(loop.epoch(batches), 1):
                with model.no_sync() if count % window else nullcontext():
                    step(batch)
                if count % window == 0 and window > 1:
                    training.update()
        found.append((training.rows, training.python_calls))
        dist.barrier()
    return found


def _whole_steps_and_no_sync(rank):
    for window, expected_calls in ((1, 4), (2, 6)):  # Calls under no_sync() run eagerly.
        (eager, _), (replayed, calls) = _rows_with_and_without_a_graph(rank, window)
        assert calls == expected_calls
        assert_same_rows(replayed, eager)


def test_two_ranks_under_ddp():
    on_ranks(2, _whole_steps_and_no_sync)
