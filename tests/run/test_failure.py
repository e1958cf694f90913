import json
import math
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from tqdm import tqdm

import stepwatch as sw
from stepwatch.distributed import mailbox, ranks
from stepwatch.integrations.loop import LoopAdapter
from tests.support import hosts
from tests.support.jobs import Job, make_batches
from tests.support.ranks import on_ranks, outcomes


class Trip(sw.Callback):
    def __init__(self, error, rank=0):
        super().__init__(at=[3])
        self.error, self.rank = error, rank

    def on_train_step_end(self, state):
        if self.rank == (dist.get_rank() if dist.is_initialized() else 0):
            raise self.error


def failing_job(error, path=None, rank=0):
    callbacks = [sw.MicrobatchLoss(), Trip(error, rank)]
    return Job(make_batches([2] * 5), callbacks, options={"failure_file": path})


def read(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_failure_file_has_the_error_and_the_last_rows(host, tmp_path):
    path = tmp_path / "new" / "failure.json"
    details = {
        "values": (math.nan, np.float32("inf"), torch.tensor(-math.inf)),
        "by_number": {1: torch.arange(2)},
        "other": range(2),
    }
    job = failing_job(sw.GuardError("Too good.", **details), path)
    with pytest.raises(sw.GuardError):
        hosts.run(host, job)
    assert job.column("step") == [1, 2, 3]
    assert read(path) == {
        "format": 1,
        "error": "GuardError",
        "message": "Too good.",
        "step": 3,
        "rank": 0,
        "details": {
            "values": ["nan", "inf", "-inf"],
            "by_number": {"1": [0, 1]},
            "other": "range(0, 2)",
        },
        "rows": job.rows,
    }
    assert list(path.parent.iterdir()) == [path]


def test_any_error_is_written_with_the_step_in_progress(host, tmp_path):
    job = Job(make_batches([2] * 3), options={"failure_file": tmp_path / "failure.json"})
    del job.loader[2]["y"]
    with pytest.raises(KeyError):
        hosts.run(host, job)
    found = read(tmp_path / "failure.json")
    assert (found["error"], found["step"], len(found["rows"])) == ("KeyError", 3, 2)


def test_a_finding_in_the_last_rows_is_noted_on_another_error(tmp_path):
    job = failing_job(OSError("Disk full."), tmp_path / "failure.json")
    job.callbacks.append(sw.NonFiniteGuard(check="report"))
    job.loader[1]["y"][0] = math.nan
    with pytest.raises(OSError, match="also show NonFiniteError: the loss is nan at step 2"):
        hosts.run("loop", job)
    assert read(tmp_path / "failure.json")["rows"][1]["train/loss"] == "nan"


def test_a_healthy_run_says_nothing(host, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    hosts.run(host, Job(make_batches([2]), options={"failure_file": tmp_path / "failure.json"}))
    assert not list(tmp_path.iterdir()) and "::error" not in capsys.readouterr().out


def test_a_file_that_cannot_be_written_does_not_hide_the_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="ended a failed run"), pytest.raises(sw.GuardError):
        hosts.run("loop", failing_job(sw.GuardError("No."), tmp_path / "file" / "failure.json"))


def test_a_bad_failure_file_is_refused_at_once(tmp_path):
    for path, kind in (tmp_path, IsADirectoryError), (True, TypeError):
        with pytest.raises(kind, match="failure_file"):
            hosts.run("loop", failing_job(None, path))


@pytest.mark.parametrize("in_actions", [True, False])
def test_the_annotation_is_one_escaped_line(in_actions, monkeypatch, capsys):
    if in_actions:
        monkeypatch.setenv("GITHUB_ACTIONS", "true")
    kind = type("Odd:Error,", (sw.GuardError,), {})
    with pytest.raises(kind):
        hosts.run("loop", failing_job(kind("50%0A\r\n::warning::x")))
    line = "::error title=Odd%3AError%2C at step 3 on rank 0::50%250A%0D%0A::warning::x"
    assert capsys.readouterr().out.strip().splitlines() == [line] * in_actions


def _fail_on_rank_1(rank, host, error, folder):
    ranks._UNANIMITY_PATIENCE = 0.05  # Rank 0 will not trip.
    if not isinstance(error, sw.GuardError):
        mailbox._FAILURE_PATIENCE = 0.5  # Nor will it answer.
    hosts.run(host, failing_job(error, folder / f"{rank}.json", rank=1))


def test_a_guard_on_one_rank_raises_the_same_error_on_all(host, tmp_path):
    errors = outcomes(2, _fail_on_rank_1, host, sw.GuardError("Mine.", limit=4), tmp_path)
    found = [(type(e), str(e), e.step, e.rank, e.limit) for e in errors]
    assert found == [(sw.GuardError, "Mine.", 3, 1, 4)] * 2
    assert list(tmp_path.iterdir()) == [tmp_path / "0.json"]
    assert read(tmp_path / "0.json")["rank"] == 1


def test_the_file_has_the_first_cause_and_not_its_echo(tmp_path):
    errors = outcomes(2, _fail_on_rank_1, "loop", OSError("Disk full."), tmp_path)
    assert not isinstance(errors[0], OSError)
    # Rank 0 is still in a collective when rank 1 leaves, and a launcher would end it there.
    for rank in (0, 1):
        found = read(tmp_path / f"{rank}.json")
        assert (found["message"], found["step"], found["rank"]) == ("Disk full.", 3, 1)


class Killed(sw.Callback):
    """At step 3. A launcher's SIGTERM may reach the others before they miss the rank."""

    def __init__(self, victim, launcher):
        super().__init__(at=[3])
        self.victim, self.launcher = victim, launcher

    def on_train_step_end(self, state):
        if dist.get_rank() == self.victim:
            signal.raise_signal(signal.SIGKILL)
        if self.launcher:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(60)


def _lose_a_rank(rank, folder, *how):
    options = {"failure_file": folder / "failure.json"}
    hosts.run("loop", Job(make_batches([2] * 5), [Killed(*how)], options=options))


@pytest.mark.parametrize(
    ("size", "victim", "launcher", "error"),
    [(2, 1, False, "RankLostError"), (3, 0, False, "RankLostError"), (2, 1, True, "SystemExit")],
)
def test_a_killed_rank_is_blamed_and_not_the_one_that_noticed(
    size, victim, launcher, error, tmp_path
):
    outcomes(size, _lose_a_rank, tmp_path, victim, launcher)
    found = read(tmp_path / "failure.json")
    assert (found["error"], found["rank"]) == (error, victim)
    assert f"Rank {victim} " in found["message"] and "gloo" not in found["message"]


def _arrive_late(rank):
    """The job's own group waits for two minutes, and torch's default is now far less."""
    dist.distributed_c10d.default_pg_timeout = timedelta(seconds=0.2)
    with LoopAdapter([sw.EmptyDataloaderGuard()], model=torch.nn.Linear(1, 1)) as loop:
        time.sleep(0.6 * rank)
        return list(loop.epoch([7], phase="eval"))


def test_ranks_wait_for_each_other_as_long_as_the_jobs_own_timeout_allows():
    assert on_ranks(2, _arrive_late) == [[7], [7]]


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (DataLoader(range(3), batch_size=4, drop_last=True), "3 rows, with batch_size=4"),
        ((batch for batch in ()), "can be read only once"),
    ],
    ids=["drop_last", "generator"],
)
def test_an_empty_loader_is_explained_behind_a_progress_bar(loader, cause):
    loop = LoopAdapter([sw.EmptyDataloaderGuard()], model=torch.nn.Linear(1, 1))
    with pytest.raises(sw.EmptyDataloaderError, match=cause), loop:
        list(loop.epoch(tqdm(loader, disable=True), phase="eval"))


# The ranks share their imports, and each ends as an interpreter does on an uncaught error.
SCRIPT = """
import os, signal, sys
import torch, torch._dynamo
import torch.distributed as dist
import stepwatch as sw, stepwatch._public
from stepwatch.integrations.loop import LoopAdapter

folder = sys.argv[1]
for rank in range(2):
    if not os.fork():
        break
else:
    print(*(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)), flush=True)
    os._exit(0)
signal.alarm(180)
log = os.open(f"{folder}/log{rank}", os.O_WRONLY | os.O_CREAT)
os.dup2(log, 1)
os.dup2(log, 2)
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters())
options = {"model": model, "optimizer": optimizer, "failure_file": f"{folder}/failure.json"}
with LoopAdapter([sw.MicrobatchLoss(), sw.NonFiniteGuard()], **options) as loop:
    for value in loop.epoch([1.0, float("nan") if rank else 1.0, 1.0]):
        sw.weighted_loss(model(torch.tensor([value])).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_every_rank_exits_with_an_error_code_and_one_annotates(tmp_path):
    codes = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GITHUB_ACTIONS": "true", "STEPWATCH_KERNEL": "portable"},
        text=True,
    )
    outputs = [(tmp_path / f"log{rank}").read_text() for rank in range(2)]
    assert codes.split() == ["1", "1"]
    assert all("NonFiniteError: the loss is nan at step 2" in output for output in outputs)
    title = "\n::error title=NonFiniteError at step 2 on rank 1::"
    assert [output.count(title) for output in outputs] == [1, 0]
    assert read(tmp_path / "failure.json")["details"]["loss"] == "nan"
