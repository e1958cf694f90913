"""StallGuard names the ranks at fault, from an amount of data that is flat in the ranks."""

import os
import pickle
import re
import signal
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import stepwatch as sw
from stepwatch.callbacks.stall_guard import heartbeats
from stepwatch.callbacks.stall_guard.blame import blame
from stepwatch.callbacks.stall_guard.summary import RankSet, Status, Summary
from stepwatch.distributed import mailbox
from stepwatch.integrations.loop import LoopAdapter
from tests.support.jobs import make_model
from tests.support.ranks import outcomes


class MeteredStore:
    """Keeps the size of the largest value that was read from each key, and written to it."""

    def __init__(self, store):
        self.store, self.read, self.written = store, {}, {}

    def clone(self):
        self.store = self.store.clone()
        return self

    def __getattr__(self, method):
        def call(key, *args):
            answer = getattr(self.store, method)(key, *args)
            for sizes, values in ((self.read, [answer]), (self.written, args)):
                size = sum(len(each) for each in values if isinstance(each, bytes | str))
                sizes[str(key)] = max(size, sizes.get(str(key), 0))
            return answer

        return call

    @property
    def traffic(self):
        return sum(self.read.values()), sum(self.written.values())


class Meter(sw.Callback):
    def __init__(self, path):
        super().__init__()
        self.path, self.traffic = path, {}

    @sw.hook(priority=-2, managed=False)
    def on_run_start(self, state):
        self.shared, self.store = state.ranks.store, MeteredStore(state.ranks.store)
        state.ranks.store = self.store

    def on_epoch_start(self, state):
        state.ranks.store = self.shared

    def on_exception(self, state, error):
        self.traffic["failed"] = self.store.traffic
        self.path.write_bytes(pickle.dumps((self.traffic, error)))


def break_some_ranks(rank, folder, fault, culprits):
    os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT), 2)
    meter, stalls = Meter(folder / str(rank)), fault == "stall"
    if not stalls:
        mailbox._FAILURE_PATIENCE = 0.5  # The dead will never answer.
    guard = sw.StallGuard(3 if stalls else 60, first_step_timeout=60)
    with LoopAdapter([meter, guard], model=make_model(), sinks=[]) as loop:
        for phase, seconds in loop.epoch([("healthy", 0.7), ("slow", 1.7)][: 1 + stalls], "eval"):
            dist.barrier()
            time.sleep(seconds)
            meter.traffic[phase] = meter.store.traffic
        if rank in culprits:
            time.sleep(3600) if stalls else os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()


def run_broken(folder, size, fault, culprits):
    (folder := folder / str(size)).mkdir()
    outcomes(size, break_some_ranks, folder, fault, culprits)
    survivors = [rank for rank in range(size) if fault == "stall" or rank not in culprits]
    traffic, errors = zip(
        *(pickle.loads((folder / str(rank)).read_bytes()) for rank in survivors), strict=True
    )
    most = {
        (phase, way): max(each[phase][way] for each in traffic)
        for phase in traffic[0]
        for way in range(2)
    }
    return most, errors


@pytest.mark.parametrize("fault", ["stall", "kill"])
def test_the_bytes_of_a_rank_on_2_and_on_8(tmp_path, fault):
    few, _ = run_broken(tmp_path, 2, fault, [0])
    many, errors = run_broken(tmp_path, 8, fault, [0, 6, 7])
    for key, size in many.items():
        # Three summaries against one, with a few more places in them. The peers would make it 7.
        assert 0 < size <= 5 * few[key], key
    for error in errors:
        if fault == "stall":
            assert (error.rank, error.ranks, list(error.stacks)) == (0, [0, 6, 7], [0, 6, 7])
            assert list(error.places) == list(range(8))
            assert "ranks 1, 2, 3, 4 and 5 waited" in str(error)
        else:
            named = re.findall(r"ranks? ([\d, and]+) fell silent", error.__notes__[0])
            assert sorted(re.findall(r"\d", "".join(named))) == ["0", "6", "7"]


def simulate(patch, size, dead):
    """Each rank is somewhere else, and all stand still. Return the verdict and the most bytes."""
    clock, store = SimpleNamespace(monotonic=lambda: look / 2), dist.HashStore()
    patch.setattr(heartbeats, "time", clock)
    stores = [MeteredStore(SimpleNamespace(clone=lambda: store)) for _ in range(size)]
    lines = [
        heartbeats.Heartbeats(SimpleNamespace(rank=r, size=size, store=s), Status(0, "unknown"), 5)
        for r, s in enumerate(stores)
    ]
    for look in range(40):
        for rank in range(size):
            if look < 12 or rank not in dead:
                place = "in step 1" if rank in dead else f"at {rank % 100}"
                ranks = {Status(1, place): RankSet.between(rank, rank + 1)}
                everyone = lines[rank].send(Summary(ranks, look / 2, 8 - look / 2))
                if everyone and everyone.remaining <= 0:
                    return everyone, max(each.traffic[0] for each in stores)
    raise AssertionError("no verdict")


@pytest.mark.parametrize("dead", [range(15), range(1, 150), range(3, 150, 9)], ids=str)
def test_many_dead_ranks_of_a_simulated_job_hide_no_other(monkeypatch, dead):
    everyone, most_read = simulate(monkeypatch, 150, dead)
    culprits, lines = blame(everyone)
    assert [rank for status in culprits for rank in everyone.ranks[status]] == list(dead)
    assert lines[0].endswith(f"and {len(dead) - 8} more fell silent, last seen in step 1.")
    assert sum(ranks.size for ranks in everyone.ranks.values()) == 150
    assert most_read < 8 * 1000  # There are eight levels.
