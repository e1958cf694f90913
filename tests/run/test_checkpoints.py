"""State that a release has stored opens whole in every later one."""

from pathlib import Path

import pytest
import torch

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.conformance.test_hooks import RowCount
from tests.conformance.test_resume import StepCount
from tests.support.jobs import joined, make_batches, make_model, plain_mean, weighted
from tests.support.ranks import on_ranks

BATCHES = make_batches([2, 30, 5, 11])


def train(batches, state=None):
    """Return the rows, and the state after the last batch. The weights never change."""
    model, sink = make_model(), sw.MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    callbacks = [sw.MicrobatchLoss(), sw.EmptyDataloaderGuard(), RowCount(), StepCount()]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        if state is not None:
            loop.load_state_dict(state)
        for batch in loop.epoch(iter(batches)):
            weighted(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            state = loop.state_dict()
    return sink.rows, state


def assert_whole_epoch(row):
    assert row["train/rows"] == 48
    assert row["train/epoch_loss"] == pytest.approx(
        plain_mean(make_model(), joined(BATCHES)).item()
    )


def test_format_1():
    path = Path(__file__).parents[1] / "fixtures" / "state-format-1.pt"
    rows, _ = train(BATCHES[2:], torch.load(path, weights_only=True))
    assert [(row["step"], row["counted"]) for row in rows[:2]] == [(3, 3), (4, 4)]
    assert_whole_epoch(rows[-1])


def _train_share(rank, batches, state=None):
    return train(batches[rank::2], state)


def test_resuming_on_fewer_ranks_loses_nothing():
    (_, state), _ = on_ranks(2, _train_share, BATCHES[:2])
    assert_whole_epoch(train(BATCHES[2:], state)[0][-1])


def test_resuming_on_more_ranks_counts_nothing_twice():
    _, state = train(BATCHES[:2])
    for rows, _ in on_ranks(2, _train_share, BATCHES[2:], state):
        assert_whole_epoch(rows[-1])
