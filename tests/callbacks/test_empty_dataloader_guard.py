"""No host exits 0, or spins, on an empty loader."""

import pickle

import pytest
from torch.utils.data import DataLoader, IterableDataset

import stepwatch as sw
from stepwatch.integrations.host import Host
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches, make_model, make_rows, plain_mean, sgd
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:EmptyDataloaderGuard", "ignore:.*length.* is zero")


class Stream(IterableDataset):
    """Gives as many batches in each epoch as `counts` says, and then none."""

    def __init__(self, *counts):
        self.counts = list(counts)

    def __iter__(self):
        yield from make_batches([2] * (self.counts.pop(0) if self.counts else 0))


def stream(*counts):
    return DataLoader(Stream(*counts), batch_size=None)


EMPTY = {
    "no rows": (lambda: DataLoader([]), "0 rows"),
    "drop_last": (
        lambda: DataLoader(make_rows(3), batch_size=4, drop_last=True),
        "3 rows, with batch_size=4 and drop_last=True. Lower batch_size",
    ),
    "iterable": (stream, "yielded nothing"),
}


@pytest.mark.parametrize("limit", [{"epochs": 1}, {"epochs": None, "max_steps": 5}], ids=str)
@pytest.mark.parametrize("kind", EMPTY)
def test_an_empty_train_loader(host, kind, limit):
    loader, cause = EMPTY[kind]
    with pytest.raises(sw.EmptyDataloaderError, match=r"(?s)train.*epoch.*" + cause) as caught:
        run(host, Job(loader(), **limit))
    assert pickle.loads(pickle.dumps(caught.value)).phase == "train"


def test_a_generator_that_is_used_again(host):
    job = Job((batch for batch in make_batches([2, 2])), epochs=None, max_steps=9)
    with (
        pytest.warns(UserWarning, match="no batch in epoch 2"),
        pytest.raises(sw.EmptyDataloaderError, match=r"(?s)epochs 2 and 3.*used up"),
    ):
        run(host, job)
    assert len(job.column("train/loss")) == 2


def test_an_epoch_with_data_resets_the_count(host):
    with pytest.warns(UserWarning, match="no batch in epoch") as caught:
        job = run(host, Job(stream(1, 0, 1, 0, 1), epochs=5))
    assert sum("no batch" in str(warning.message) for warning in caught) == 2
    assert len(job.column("train/loss")) == 3


@pytest.mark.parametrize(("threshold", "epoch"), [(1, 2), (3, 4)])
def test_the_threshold(host, threshold, epoch):
    with pytest.raises(sw.EmptyDataloaderError) as caught:
        run(host, Job(stream(1), [sw.EmptyDataloaderGuard(threshold)], epochs=9))
    assert (caught.value.epoch, caught.value.step) == (epoch, 1)


@pytest.mark.parametrize("kind", EMPTY)
def test_an_empty_evaluation_loader_fails_at_once(host, kind):
    loader, cause = EMPTY[kind]
    job = Job(make_batches([2, 2]), eval_loader=loader(), epochs=3)
    with pytest.raises(sw.EmptyDataloaderError, match=r"(?s)eval loader.*epoch 1.*" + cause):
        run(host, job)
    assert len(job.column("train/loss")) == 2


def _one_rank_is_empty(rank, host):
    with pytest.raises(sw.EmptyDataloaderError) as caught:
        run(host, Job(stream(0 if rank else 3)))
    return str(caught.value), caught.value.rank


def test_a_rank_with_no_batch_fails_every_rank(host):
    first, second = on_ranks(2, _one_rank_is_empty, host)
    assert first == second
    assert "rank 1, while other ranks have data" in first[0]
    assert first[1] == 1


def train_with_no_loader(steps_by_epoch):
    model, host = make_model(), Host([sw.EmptyDataloaderGuard(threshold=1)], sinks=[])
    state = host.start(model, [optimizer := sgd(model)])
    for steps in steps_by_epoch:
        host.begin_pass("train")
        for batch in make_batches([2] * steps):
            host.begin_microbatch(None)
            plain_mean(model, batch).backward()
            optimizer.step()
            host.end_microbatch()
        host.end_pass("train")
        host.begin_pass("eval")
        host.end_pass("eval")
    host.finish()
    return state.step


@pytest.mark.filterwarnings("error:EmptyDataloaderGuard")
def test_a_host_that_shows_no_loader_only_has_to_take_a_step():
    assert train_with_no_loader([0, 2, 0, 0]) == 2
    with pytest.raises(sw.EmptyDataloaderError, match=r"without a single train step.*No batch was"):
        train_with_no_loader([0, 0])
