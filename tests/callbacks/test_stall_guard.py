import ctypes
import json
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
import time

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

import stepwatch as sw
from stepwatch.callbacks import stall_guard
from stepwatch.callbacks.stall_guard import watchdog
from stepwatch.distributed import mailbox
from stepwatch.integrations.lightning import LightningAdapter
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.run.reports import exchange
from tests.support import hosts
from tests.support.jobs import Job, make_batches, make_model, sgd, weighted
from tests.support.ranks import on_ranks, outcomes

TIMEOUT = 1.0
SLOW = 1.6  # Well over the timeout, and far under the allowances.
ALLOWANCES = {"first_step_timeout": 60, "checkpoint_timeout": 60}


def sleep_for_ever():
    time.sleep(3600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(3600)


def die():
    time.sleep(TIMEOUT / 2)
    os.kill(os.getpid(), signal.SIGKILL)


def die_unnoticed():
    """As under NCCL, where the peers get no error: a child keeps the connections open a while."""
    if not os.fork():
        time.sleep(20)
        os._exit(0)
    die()


class Loader(hosts.Batches):
    def __init__(self, count, faults):
        super().__init__(make_batches([3] * count))
        self.faults = faults

    def __iter__(self):
        for number, batch in enumerate(self.batches, 1):
            self.faults.get(number, int)()
            yield batch


def faulty_loss(faults):
    calls = iter(range(1, 1000))

    def loss(model, batch):
        faults.get(next(calls), int)()
        return weighted(model, batch)

    return loss


class KeepError(sw.Callback):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def on_exception(self, state, error):
        self.path.write_bytes(pickle.dumps(error))


def stall(rank, folder, host, fault, where, culprit=1):
    os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["GITHUB_ACTIONS"] = "true"
    sys.stdout = sys.stderr = os.fdopen(2, "w")
    if fault is not sleep_for_ever:
        mailbox._FAILURE_PATIENCE = 0.5  # The peer will never answer.
    faults = {3: fault} if rank == culprit else {}
    guard = sw.StallGuard(TIMEOUT, **ALLOWANCES)
    job = Job(
        Loader(6, faults if where == "loader" else {}),
        [sw.MicrobatchLoss(), guard, KeepError(folder / f"error{rank}")],
        loss=faulty_loss(faults if where == "step" else {}),
        options={"sinks": [sw.JsonlSink(folder / "rows")], "failure_file": folder / "failure.json"},
    )
    hosts.run(host, job)


def exit_codes(results):
    assert all(isinstance(result, ChildProcessError) for result in results), results
    return [int(str(result).split()[-1]) for result in results]


def error_of(folder, rank):
    return pickle.loads((folder / f"error{rank}").read_bytes())


def steps_in_sink(folder):
    return [json.loads(line)["step"] for line in (folder / "rows").read_text().splitlines()]


@pytest.mark.parametrize(
    ("under", "where"),
    [("loop", "step"), ("lightning", "loader"), ("lightning", "step"), ("tnt-by-hand", "loader")],
)
def test_a_rank_that_sleeps_for_ever(tmp_path, under, where):
    assert exit_codes(outcomes(2, stall, tmp_path, under, sleep_for_ever, where)) == [1, 1]
    place = "in step 3" if where == "step" else "in the train loader, before step 3"
    for rank in range(2):
        error, log = error_of(tmp_path, rank), (tmp_path / f"log{rank}").read_text()
        assert isinstance(error, sw.StallError)
        assert (error.rank, error.ranks, error.step) == (1, [1], 3)
        assert f"rank 1 stopped {place}. rank 0 waited in step 3." in log
        assert "sleep_for_ever" in error.stacks[1]
        assert "most recent call first" in log
    assert steps_in_sink(tmp_path) == [1, 2]
    failure = json.loads((tmp_path / "failure.json").read_text())
    assert (failure["error"], failure["rank"], failure["step"]) == ("StallError", 1, 3)
    assert "\n::error title=StallError at step 3 on rank 1::" in (tmp_path / "log0").read_text()


def stall_on_a_stuck_device(rank, folder):
    """Reading from a device whose stream is blocked never returns."""
    exchange.to_host = lambda parts: sleep_for_ever()
    stall_guard._WIND_DOWN_PATIENCE = 1
    stall(rank, folder, "loop", sleep_for_ever, "step", 0)


def test_a_stuck_device_does_not_keep_the_job_from_ending(tmp_path):
    assert exit_codes(outcomes(1, stall_on_a_stuck_device, tmp_path)) == [1]
    assert json.loads((tmp_path / "failure.json").read_text())["error"] == "StallError"


def test_one_process_under_a_host_that_prefetches(tmp_path):
    assert exit_codes(outcomes(1, stall, tmp_path, "tnt", sleep_for_ever, "loader", 0)) == [1]
    assert "rank 0 stopped in the train loader, before step 2" in str(error_of(tmp_path, 0))
    assert steps_in_sink(tmp_path) == [1]


def test_a_rank_that_holds_the_gil_dumps_its_stack_and_is_named(tmp_path):
    results = outcomes(2, stall, tmp_path, "loop", hold_the_gil, "step")
    assert exit_codes(results) == [1, 1]
    assert "hold_the_gil" in (tmp_path / "log1").read_text()
    assert "rank 1 fell silent" in (tmp_path / "log0").read_text()


def test_a_killed_rank_is_named(tmp_path):
    survivor, killed = outcomes(2, stall, tmp_path, "loop", die, "step")
    assert exit_codes([killed]) == [-signal.SIGKILL]
    assert isinstance(survivor, RuntimeError)
    assert "rank 1 fell silent, last seen in step 3." in survivor.__notes__[0]


def test_a_killed_rank_is_named_by_peers_that_hang(tmp_path):
    results = outcomes(3, stall, tmp_path, "loop", die_unnoticed, "step")
    assert exit_codes(results) == [1, -signal.SIGKILL, 1]
    for rank in (0, 2):
        assert error_of(tmp_path, rank).ranks == [1]
        assert "ranks 0 and 2 waited in step 3." in str(error_of(tmp_path, rank))


def lose_the_store(rank, folder):
    """With no launcher, rank 0 serves the store."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank == 0 else None
    dist.broadcast_object_list(port := [server and server.port])
    dist.barrier()
    dist.destroy_process_group()
    store = server or dist.TCPStore("127.0.0.1", port[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    stall(rank, folder, "loop", die, "step", 0)


def test_the_rank_that_serves_the_store_is_killed(tmp_path):
    killed, survivor = outcomes(2, lose_the_store, tmp_path)
    assert exit_codes([killed]) == [-signal.SIGKILL]
    assert "usually rank 0 or the launcher, was probably killed" in survivor.__notes__[0]


def fail():
    raise ValueError("a bad batch")


def test_a_rank_that_raises_keeps_its_own_error(tmp_path):
    waiting, error = outcomes(2, stall, tmp_path, "loop", fail, "step")
    assert isinstance(error, ValueError)
    assert not any("silent" in note for note in error.__notes__)
    assert waiting.__notes__[0] == "Rank 1 failed with ValueError: a bad batch"


def in_loop(body, *guards):
    model = make_model()
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = sgd(model)
    with LoopAdapter([sw.MicrobatchLoss(), *guards], model=model, optimizer=optimizer) as loop:
        for step, batch in enumerate(loop.epoch(make_batches([3] * 5)), 1):
            weighted(model, batch).backward()
            optimizer.step()
            body(loop, step)
    return step


def deadlock(rank, folder, others):
    os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT), 2)
    groups = [dist.new_group(), dist.new_group()]
    guards = sw.StallGuard(TIMEOUT), *others
    in_loop(lambda _, step: step == 2 and dist.barrier(groups[rank]), *guards)


@pytest.mark.parametrize("others", [[], [sw.UnevenDataGuard()]], ids=["alone", "with uneven"])
def test_ranks_in_different_collectives_have_no_culprit(tmp_path, others):
    assert exit_codes(outcomes(2, deadlock, tmp_path, others)) == [1, 1]
    log = (tmp_path / "log0").read_text()
    assert "wait for each other in different collectives" in log
    assert ("UnevenDataGuard may say why" in log) == (not others)


class Stream:
    """A loader with no length, of which Lightning fetches a batch ahead of any hook."""

    def __init__(self, opening=int):
        self.opening = opening

    def __iter__(self):
        self.opening()
        yield from make_batches([3] * 2)


def lightning_trainer(folder, guard, **options):
    adapter = LightningAdapter([guard], sinks=[], failure_file=folder / "failure.json")
    if dist.is_initialized() and dist.get_world_size() > 1:
        options |= {"strategy": "ddp", "devices": dist.get_world_size()}
    return pl.Trainer(callbacks=[adapter], max_epochs=2, **hosts.QUIET_TRAINER | options)


def open_a_stuck_stream(rank, folder, entry):
    def opening():
        if rank == dist.get_world_size() - 1:
            sleep_for_ever()

    guard = sw.StallGuard(3000, first_step_timeout=3 * TIMEOUT)
    trainer, module = lightning_trainer(folder, guard), hosts.Automatic(Job(None))
    if entry == "validate":
        trainer.validate(module, Stream(opening))
    elif entry == "sanity check":
        trainer.fit(module, Stream(), Stream(opening))
    else:
        trainer.fit(module, Stream(opening))


@pytest.mark.parametrize(
    ("entry", "size", "phase"),
    [("fit", 2, "train"), ("sanity check", 1, "eval"), ("validate", 1, "eval")],
)
def test_a_stream_that_hangs_before_lightning_starts_the_run(tmp_path, entry, size, phase):
    assert exit_codes(outcomes(size, open_a_stuck_stream, tmp_path, entry)) == [1] * size
    failure = json.loads((tmp_path / "failure.json").read_text())
    assert (failure["error"], failure["rank"], failure["step"]) == ("StallError", size - 1, 0)
    assert f"stopped in the {phase} loader, before the run's start." in failure["message"]


def test_an_error_before_lightning_starts_the_run_is_in_the_failure_file(tmp_path):
    trainer = lightning_trainer(tmp_path, sw.StallGuard(600))
    with pytest.raises(ValueError, match="a bad batch"):
        trainer.fit(hosts.Automatic(Job(None)), Stream(), Stream(fail))
    assert json.loads((tmp_path / "failure.json").read_text())["message"] == "a bad batch"
    assert "stepwatch-stall" not in [thread.name for thread in threading.enumerate()]


def open_slowly(rank, folder):
    delays = iter([0, SLOW])
    trainer = lightning_trainer(
        folder, sw.StallGuard(TIMEOUT, **ALLOWANCES), num_sanity_val_steps=0
    )
    trainer.fit(hosts.Automatic(Job(None)), Stream(), Stream(lambda: time.sleep(next(delays))))
    return trainer.global_step


def test_a_validation_stream_that_is_slow_to_open_raises_no_alarm(tmp_path):
    assert on_ranks(1, open_slowly, tmp_path) == [4]


class StuckRows(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        time.sleep(60 * (index == 2))
        return make_batches([3])[0]


def stall_in_a_worker(rank, pipe):
    os.open(pipe, os.O_WRONLY)
    fork = multiprocessing.get_context("fork")
    loader = torch.utils.data.DataLoader(
        StuckRows(), batch_size=None, num_workers=1, multiprocessing_context=fork
    )
    hosts.run("loop", Job(loader, [sw.StallGuard(TIMEOUT, **ALLOWANCES)]))


def test_a_stuck_worker_does_not_hold_the_jobs_output_open(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as output:
        started = time.monotonic()
        assert exit_codes(outcomes(1, stall_in_a_worker, pipe)) == [1]
        assert select.select([output], [], [], 20)[0]
        assert output.read() == b""
        assert time.monotonic() - started < 60, "the worker woke up by itself"


class SlowToSave:
    def __reduce__(self):
        time.sleep(SLOW)
        return int, ()


def slow_compiler(graph, inputs):
    time.sleep(SLOW)
    return graph.forward


def slow_but_healthy(rank, folder):
    def body(loop, step):
        if step == 1:
            time.sleep(SLOW * rank)
        elif step == 2:  # A slow first batch, and then a pass that is long on one rank only.
            for index in loop.epoch(range(1 + 16 * rank), phase="eval"):
                time.sleep(0.1 if index else SLOW)
        elif step == 3:
            loop.state_dict()
            time.sleep(SLOW * (rank == 0))
        elif step == 4 and rank == 0:
            torch.save(SlowToSave(), folder / "model.pt")
            torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1))

    return in_loop(body, sw.StallGuard(TIMEOUT, **ALLOWANCES))


def test_first_steps_evaluation_checkpoints_and_recompiling_raise_no_alarm(tmp_path):
    assert on_ranks(2, slow_but_healthy, tmp_path) == [5, 5]


class SlowToClose(sw.MemorySink):
    def close(self):
        time.sleep(SLOW)


def evaluate_first_and_close_slowly(rank):
    model, sink = make_model(), SlowToClose()
    optimizer, callbacks = sgd(model), [sw.MicrobatchLoss(), sw.StallGuard(TIMEOUT, **ALLOWANCES)]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for batch in loop.epoch(make_batches([3])):
            list(loop.epoch([batch], phase="eval"))
            time.sleep(SLOW)
            weighted(model, batch).backward()
            optimizer.step()
    return sink.rows[0]["step"]


def test_a_first_step_behind_an_evaluation_and_a_sink_that_drains_raise_no_alarm():
    assert on_ranks(1, evaluate_first_and_close_slowly) == [1]


def stuck_at_once(rank):
    in_loop(lambda *_: sleep_for_ever(), sw.StallGuard(3000, first_step_timeout=TIMEOUT))


def test_the_first_step_has_a_limit_too():
    assert exit_codes(outcomes(1, stuck_at_once)) == [1]


def test_no_thread_outlives_a_run(host):
    guard = sw.StallGuard(600)
    for faults in ({}, {2: fail}):
        job = Job(make_batches([3] * 3), [guard], loss=faulty_loss(faults))
        if faults:
            with pytest.raises(ValueError, match="a bad batch"):
                hosts.run(host, job)
        else:
            hosts.run(host, job)
        assert "stepwatch-stall" not in [thread.name for thread in threading.enumerate()]
    assert isinstance(pickle.loads(pickle.dumps(guard)), sw.StallGuard)


def linger(rank):
    watchdog.SILENCE = 0.25  # The timer is set for twice this beyond the allowance.
    in_loop(lambda *_: None, sw.StallGuard(0.5, first_step_timeout=60, checkpoint_timeout=1))
    time.sleep(2)
    return "alive"


def test_no_timer_outlives_a_run():
    assert on_ranks(1, linger) == ["alive"]


@pytest.mark.parametrize("bad", [0, -1, float("nan"), float("inf"), None, True, "soon"])
def test_a_bad_timeout_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="timeout must be a number above 0"):
        sw.StallGuard(bad)
