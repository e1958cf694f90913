"""The run's own group and store: restarts, slow ranks, and jobs with other backends."""

import json
import os
from datetime import timedelta

import pytest
import torch.distributed as dist

import stepwatch as sw
from stepwatch.distributed import ranks
from stepwatch.integrations.loop import LoopAdapter
from tests.support import hosts
from tests.support.jobs import Job, make_batches, make_model, weighted
from tests.support.loops import train
from tests.support.ranks import on_ranks, outcomes


class Trips(sw.Callback):
    def on_train_step_end(self, state):
        if state.step == 2:
            raise sw.GuardError(f"The weight was {state.losses.window[2]:.0f}.")


def _attempt(rank, folder, size):
    dist.destroy_process_group()
    store = dist.FileStore(str(folder / "store"), -1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    options = {"failure_file": folder / "why.json"}
    job = Job(make_batches([size] * 3), [sw.MicrobatchLoss(), Trips()], options=options)
    with pytest.raises(sw.GuardError):
        hosts.run("loop", job)
    return job.column("train/weight")


def test_nothing_of_an_earlier_attempt_reaches_the_next(tmp_path):
    for size in (8, 4):
        assert on_ranks(2, _attempt, tmp_path, size)[0] == [2 * size] * 2
        message = json.loads((tmp_path / "why.json").read_text())["message"]
        assert message == f"The weight was {size}."
        # torch itself could read a dead address for the job's group. Ours are left in place.
        store = dist.FileStore(str(tmp_path / "store"), -1)
        for key in [key for key in store.list_keys() if "/0//cpu/" in f"/{key}"]:
            store.delete_key(key)


def _late_for_the_checkpoint(rank):
    ranks._WARN_AFTER = timedelta(seconds=0.05)
    store = dist.distributed_c10d._get_default_store()
    with LoopAdapter([], model=make_model()) as loop:
        if rank:
            store.wait(["warned"])
            return loop.state_dict()["step"]
        said = []
        ranks.warn = lambda message: (said.append(message), store.set("warned", "1"))
        return loop.state_dict()["step"], said[0]


def test_a_slow_rank_is_waited_for_after_a_warning():
    (step, warning), _ = on_ranks(2, _late_for_the_checkpoint)
    assert step == 0 and "Call state_dict() on every rank" in warning


def _without_the_interface(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "none0"
    LoopAdapter([], model=make_model()).__enter__()


def test_a_group_that_cannot_be_opened_is_an_error_with_the_mend():
    assert all("set GLOO_SOCKET_IFNAME" in str(e) for e in outcomes(2, _without_the_interface))


def _with_no_backend_for_the_cpu(rank, folder):
    dist.destroy_process_group()
    dist.init_process_group("cuda:gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, batches = make_model(), make_batches([3 + 4 * rank])
    callbacks = [sw.MicrobatchLoss(), sw.NonFiniteGuard()]
    return train(model, callbacks, lambda batch: weighted(model, batch).backward(), batches)


def test_the_jobs_group_need_not_serve_the_models_device(tmp_path):
    ((row,), _) = on_ranks(2, _with_no_backend_for_the_cpu, tmp_path)
    assert row["train/weight"] == 10
