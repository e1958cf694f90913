"""However a run is interrupted, its finished steps have the rows and weights of an unbroken one."""

import copy
import signal
import warnings
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torchmetrics import CatMetric, SumMetric

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    joined,
    make_batches,
    make_model,
    plain_mean,
    sgd,
    weighted,
)

STEPS, WINDOW = 4, 2
BATCHES = make_batches([2, 30, 5, 11, 7, 1, 3, 9])
EVALUATION = make_batches([4, 13, 1], seed=3)
IN_A_PASS = ["forward", "backward"]
PLACES = ["top", *IN_A_PASS, "accumulated", "ready", "stepped", "evaluating"]


class Rows(sw.Callback):
    """Counts in each of the ways that a user would."""

    def __init__(self):
        super().__init__()
        self.total, self.sizes = SumMetric(), CatMetric()

    def on_microbatch_end(self, state):
        size = len(state.batch["x"])
        self.total.update(size)
        self.sizes.update(size)
        state.log(f"{state.phase}/mean_rows", torch.tensor(size))

    def on_epoch_end(self, state):
        state.log(f"{state.phase}/rows", self.total)
        state.log(f"{state.phase}/batches", len(self.sizes.value))
        self.sizes.reset()


class Remaining:
    """The batches from one on. A step is tried again by setting `next` back."""

    def __init__(self, first):
        self.next, self.given = first, 0

    def __len__(self):
        return self.given + len(BATCHES) - self.next

    def __iter__(self):
        while self.next < len(BATCHES):
            self.next, self.given = self.next + 1, self.given + 1
            yield BATCHES[self.next - 1]


class KilledError(BaseException):
    pass


class Training:
    """An epoch and an evaluation. An interruption is a kind, a place, and which visit to it."""

    def __init__(self, interruptions=()):
        self.interruptions, self.visits = list(interruptions), Counter()
        self.job, self.saved = Job(BATCHES, window=WINDOW), None
        self.position = {"step": 0, "trained": False, "evaluated": 0}
        self.rows = {}

    def run(self):
        with handling(signal.SIGUSR1, lambda *_: self.save()), warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            warnings.filterwarnings("ignore", "This state was taken")
            while not self.attempt():
                if self.saved is None:  # It ended by an error, and is saved as it stands.
                    self.save()
        self.job.rows = [self.rows[step] for step in sorted(self.rows)]
        return self.job

    def attempt(self):
        model, sink = make_model(), sw.MemorySink()
        self.job.model, optimizer = model, sgd(model)
        callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), sw.EmptyDataloaderGuard(), Rows()]
        self.loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink])
        if self.saved is not None:
            weights, state, self.position = self.saved
            model.load_state_dict(weights)
            self.loop.load_state_dict(state)
        self.saved = None
        model[0].register_forward_hook(self.hook)
        try:
            with self.loop:
                self.train(model, optimizer)
                self.evaluate(model)
        except KilledError:
            return False
        finally:
            for row in sink.rows:
                self.rows[row["step"]] = self.rows.get(row["step"], {}) | row
        return True

    def train(self, model, optimizer):
        if self.position["trained"]:
            return
        remaining = Remaining(self.position["step"] * WINDOW)
        for batch in self.loop.epoch(remaining):
            self.reach("top")
            try:
                weighted(model, batch).backward()
            except torch.OutOfMemoryError:
                optimizer.zero_grad()
                remaining.next = self.position["step"] * WINDOW
                continue
            self.reach("accumulated")
            if remaining.next % WINDOW == 0:
                sw.gradients_ready()
                self.reach("ready")
                optimizer.step()
                self.position["step"] += 1
                self.reach("stepped")
                optimizer.zero_grad()
        self.position["trained"] = True

    @torch.no_grad()
    def evaluate(self, model):
        for batch in self.loop.epoch(EVALUATION[self.position["evaluated"] :], phase="eval"):
            self.reach("evaluating")
            weighted(model, batch)
            self.position["evaluated"] += 1
            self.reach("evaluated")

    def hook(self, module, inputs, output):
        if output.requires_grad:
            self.reach("forward")
            output.register_hook(lambda _: self.reach("backward"))

    def reach(self, place):
        self.visits[place] += 1
        for kind, *at in self.interruptions:
            if at == [place, self.visits[place]]:
                if kind == "signal":
                    signal.raise_signal(signal.SIGUSR1)
                elif kind == "checkpoint":
                    self.save()
                raise torch.OutOfMemoryError if kind == "caught" else KilledError

    def save(self):
        weights = copy.deepcopy(self.job.model.state_dict())
        self.saved = weights, self.loop.state_dict(), dict(self.position)


@contextmanager
def handling(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


interruption = st.one_of(
    st.tuples(st.just("caught"), st.just("backward"), st.integers(1, 8)),
    st.tuples(st.sampled_from(["error", "signal"]), st.sampled_from(PLACES), st.integers(1, 8)),
    st.tuples(
        st.just("checkpoint"),
        st.sampled_from([place for place in [*PLACES, "evaluated"] if place not in IN_A_PASS]),
        st.integers(1, 8),
    ),
)


@settings(max_examples=60)
@given(st.lists(interruption, min_size=1, max_size=4))
def test_the_rows_and_weights_are_those_of_an_unbroken_run(interruptions):
    reference = rows, model = big_batch_run(Job(BATCHES, window=WINDOW))
    job = Training(interruptions).run()
    assert_matches(job, reference)
    weights = [row["train/weight"] for row in rows]
    total = sum(row["train/loss"] * row["train/weight"] for row in rows)
    expected = {
        "train/epoch_loss": total / sum(weights),
        "train/rows": sum(weights),
        "train/batches": len(BATCHES),
        "eval/loss": plain_mean(model, joined(EVALUATION)).item(),
        "eval/rows": 18,
        "eval/mean_rows": 6,
        "eval/batches": len(EVALUATION),
    }
    assert {key: job.rows[-1][key] for key in expected} == pytest.approx(expected)
    assert job.column("train/mean_rows") == [weight / WINDOW for weight in weights]
