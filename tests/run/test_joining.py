"""DDP's `join()` finishes, with the weights that it gives without us."""

from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.jobs import make_batches, make_model, plain_mean, sgd, weighted
from tests.support.loops import warned
from tests.support.ranks import on_ranks


def train(rank, *, watch=True, join="each epoch", loss=plain_mean, extra=2, **options):
    """Two epochs with windows of 2, in which rank 0 has 3 batches, and rank 1 has `extra` more."""
    model, sink = DistributedDataParallel(make_model()), sw.MemorySink()
    optimizer, batches = sgd(model), make_batches([4] * (3 + extra * rank), seed=rank)
    callbacks = [sw.MicrobatchLoss(), sw.EmptyDataloaderGuard(), sw.NonFiniteGuard()]
    loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink], report_every=1)

    def joined(level):
        return model.join(**options) if join == level else nullcontext()

    with joined("the run"), loop if watch else ExitStack(), joined("all epochs"):
        for _ in range(2):
            with joined("each epoch"):
                for count, batch in enumerate(loop.epoch(batches) if watch else batches, 1):
                    sw.record(loss=(mean := loss(model, batch)))
                    mean.backward()
                    if count % 2 == 0:
                        optimizer.step()
                        optimizer.zero_grad()
            optimizer.zero_grad()
    steps = [row["step"] for row in sink.rows if "train/loss" in row]
    return steps, torch.cat([p.detach().flatten() for p in model.parameters()]), loop.state_dict()


def _plain(rank):
    for join, watched in (("each epoch", [1, 2]), ("all epochs", [1]), ("the run", [1])):
        (steps, weights, state), (warning,) = warned(train, rank, join=join)
        assert steps == watched and state["step"] == watched[-1]
        assert "a rank ran out of batches after step 1" in warning
        assert torch.equal(weights, train(rank, watch=False, join=join)[1])


def test_plain_means_finish_and_a_warning_says_what_is_not_watched():
    on_ranks(2, _plain)


def _weighted(rank):
    joined, apart = (train(rank, loss=weighted, extra=0, join=at) for at in ("each epoch", None))
    assert joined[0] == apart[0] and torch.equal(joined[1], apart[1])
    with pytest.raises(RuntimeError, match="weighted_loss cannot be exact"):
        train(rank, loss=weighted)
    with pytest.raises(RuntimeError, match="exhausted"):
        train(rank, loss=weighted, throw_on_early_termination=True)


def test_a_weighted_loss_is_exact_until_a_rank_runs_out_and_then_refused():
    on_ranks(2, _weighted)
