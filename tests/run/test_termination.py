"""SIGTERM, and ranks that exit: the rows so far arrive, and the job ends as it would without us."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support import hosts
from tests.support.jobs import Job, big_batch_run, joined, make_batches, make_model, sgd, weighted
from tests.support.ranks import on_ranks, outcomes

SIZES = [2, 30, 5, 11, 7, 1]
BY_THE_SIGNAL = f"ended with code {-signal.SIGTERM}"


def terminate():
    signal.raise_signal(signal.SIGTERM)


def logged(folder, key="train/loss"):
    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


def first_losses(count, ranks=1):
    shares = zip(*(make_batches(SIZES, seed=rank) for rank in range(ranks)), strict=True)
    rows, _ = big_batch_run(Job([joined(each) for each in shares]))
    return pytest.approx([row["train/loss"] for row in rows[:count]])


def job_with(action, rank, folder):
    """It acts in the forward pass of step 4."""
    calls = iter(range(1, 100))

    def loss(model, batch):
        result = weighted(model, batch)
        if next(calls) == 4:
            action()
        return result

    options = {"sinks": [sw.JsonlSink(folder / "rows.jsonl")], "failure_file": folder / "why.json"}
    return Job(make_batches(SIZES, seed=rank), loss=loss, options=options)


def _run(rank, host, folder, *actions):
    hosts.run(host, job_with(actions[rank], rank, folder))


@pytest.mark.parametrize("host", ["loop", "tnt", "transformers"])
def test_the_rows_arrive_and_the_process_ends_by_the_signal(host, tmp_path):
    (outcome,) = outcomes(1, _run, host, tmp_path, terminate)
    assert BY_THE_SIGNAL in str(outcome)
    assert logged(tmp_path) == first_losses(3)
    assert "SIGTERM" in json.loads((tmp_path / "why.json").read_text())["message"]


def terminate_in_a_collective():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
    dist.recv(torch.ones(1), 1 - dist.get_rank())  # Nobody sends.


def test_also_when_all_ranks_are_blocked(tmp_path):
    found = outcomes(2, _run, "loop", tmp_path, *[terminate_in_a_collective] * 2)
    assert all(BY_THE_SIGNAL in str(outcome) for outcome in found)
    assert logged(tmp_path) == first_losses(3, ranks=2)


def _with_a_handler(rank, host, folder, when):
    heard = []

    def install():
        earlier = signal.getsignal(signal.SIGTERM)
        assert earlier == signal.SIG_DFL  # People call it if they can, and else end the process.

        def once(*_):
            heard.append(True)
            signal.signal(signal.SIGTERM, earlier)

        signal.signal(signal.SIGTERM, once)

    def act():
        if when == "during":
            install()
        terminate()

    if when == "before":
        install()
    _run(rank, host, folder, act)
    return heard, signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_handler_of_the_users_decides(when, tmp_path):
    assert on_ranks(1, _with_a_handler, "loop", tmp_path, when) == [([True], signal.SIG_DFL)]
    assert logged(tmp_path) == first_losses(6)


def _exiting_at_once(rank, folder):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    _run(rank, "loop", folder, terminate)


def test_a_handler_that_exits_at_once_comes_after_the_rows(tmp_path):
    assert "ended with code 7" in str(outcomes(1, _exiting_at_once, tmp_path)[0])
    assert logged(tmp_path) == first_losses(3)


class SignalsInTheReport(sw.Callback):
    def on_before_report(self, state, rows):
        terminate()


def _exiting_in_a_report(rank, folder):
    job = job_with(lambda: signal.signal(signal.SIGTERM, lambda *_: os._exit(7)), rank, folder)
    job.callbacks = [sw.MicrobatchLoss(), SignalsInTheReport()]
    hosts.run("loop", job)


def test_a_handler_that_was_set_later_waits_for_the_end_of_a_report(tmp_path):
    assert "ended with code 7" in str(outcomes(1, _exiting_in_a_report, tmp_path)[0])
    assert logged(tmp_path) == first_losses(6)


def test_lightning_stops_after_the_step_as_it_does_without_us(tmp_path):
    (outcome,) = outcomes(1, _run, "lightning", tmp_path, terminate)
    assert type(outcome).__name__ == "SIGTERMException"
    assert logged(tmp_path) == first_losses(4)


def end_a_worker():
    for age in 0, 0.1:
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        worker.start()
        time.sleep(age)
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM


def test_a_forked_worker_ends_alone(tmp_path):
    on_ranks(1, _run, "loop", tmp_path, end_a_worker)
    assert logged(tmp_path) == first_losses(6)


def exit_with_0():
    sys.exit(0)


def nothing():
    pass


def test_one_rank_that_exits_with_0_ends_the_job(tmp_path):
    stranded, exited = outcomes(2, _run, "loop", tmp_path, nothing, exit_with_0)
    assert (type(stranded), type(exited)) == (RuntimeError, SystemExit)
    assert logged(tmp_path) == first_losses(3, ranks=2)


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize("end", [terminate, run_out_of_memory])
def test_a_blocked_rank_hands_over_its_rows_when_rank_0_ends_alone(end, tmp_path):
    _, stranded = outcomes(2, _run, "loop", tmp_path, end, nothing)
    assert isinstance(stranded, RuntimeError)
    assert logged(tmp_path) == first_losses(3, ranks=2)


class Ends(sw.Callback):
    def on_train_end(self, state):
        state.log("ended", 1)


def _exit_at_the_end(rank, exiting, late):
    model, sink = DistributedDataParallel(make_model()), sw.MemorySink()
    optimizer, callbacks = sgd(model), [sw.MicrobatchLoss(), Ends()]
    loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink])
    exited = dist.distributed_c10d._get_default_store()
    with suppress(SystemExit), loop:
        for batch in loop.epoch(make_batches(SIZES, seed=rank)):
            weighted(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        if rank in exiting:
            sys.exit(0)
        if late:
            exited.wait(["exited"])
    exited.set("exited", "1")
    return [sum(key in row for row in sink.rows) for key in ("train/loss", "ended")]


@pytest.mark.parametrize("exiting", [(0, 1), (1,)])
def test_ranks_that_all_end_finish_the_run(exiting):
    assert on_ranks(2, _exit_at_the_end, exiting, late=False)[0] == [6, 1]


def _late(rank):
    with nullcontext() if rank else pytest.warns(UserWarning, match="Another rank has exited"):
        return _exit_at_the_end(rank, (1,), late=True)


def test_a_rank_that_finishes_after_another_has_exited_does_not_fail():
    assert on_ranks(2, _late)[0] == [6, 0]
