import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepwatch as sw
from tests.support.wrapped_loops import own_accelerate_state

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PRINTED = 1e-3  # The console shows four digits.


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_in(output):
    rows = {}
    for line in output.splitlines():
        if line.startswith("step "):
            (_, step), *pairs = (pair.split() for pair in line.split("  "))
            rows.setdefault(int(step), {}).update((key, float(value)) for key, value in pairs)
    return rows


def assert_prints_the_joined_batches(output):
    torch.manual_seed(0)
    windows = torch.cat([torch.randint(16, (n,)) for n in [2, 30, 5, 11] * 10]).split(48)
    model = nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    expected = {}
    for step, tokens in enumerate(windows * 3, 1):
        loss = F.cross_entropy(model(tokens), (tokens + 1) % 16)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        expected[step] = {"train/loss": loss.item(), "train/weight": 48, "grad/l2": norm.item()}
        optimizer.step()
        optimizer.zero_grad()

    rows = rows_in(output)
    assert list(rows) == [10, 20, 30]
    for step, row in rows.items():
        assert {key: row[key] for key in expected[step]} == pytest.approx(expected[step], PRINTED)


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["with_lightning", "with_tnt", "with_accelerate"])
def test_a_host_prints_the_values_of_the_joined_batches(name, capsys):
    with own_accelerate_state():
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert_prints_the_joined_batches(capsys.readouterr().out)


WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "torchtnt", "numba"]))
import stepwatch as sw, stepwatch.cli
assert "torch" not in sys.modules
import torch
halve = torch.compile(lambda x: sw.weighted_loss(x, 2), backend="eager", fullgraph=True)
assert halve(torch.tensor(3.0)) == 1.5
runpy.run_path(sys.argv[1])
"""


def test_stepwatch_loads_late_even_in_compiled_code_and_the_plain_loop_needs_no_extra():
    assert_prints_the_joined_batches(python("-c", WITHOUT_EXTRAS, EXAMPLES / "plain_loop.py"))


def test_two_ranks_print_the_values_of_the_joined_batches_once():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    output = python("-m", "torch.distributed.run", *options, EXAMPLES / "torchrun_job.py")
    assert_prints_the_joined_batches(output)
    assert output.count("train/loss") == 3


def test_the_custom_callback_logs_each_phase(capsys):
    names = runpy.run_path(str(EXAMPLES / "custom_callback.py"), run_name="__main__")
    rows = rows_in(capsys.readouterr().out)
    tokens, targets = map(torch.cat, zip(*names["eval_loader"], strict=True))
    accuracy = (names["model"](tokens).argmax(1) == targets).float().mean().item()
    assert rows[24]["eval/accuracy"] == pytest.approx(accuracy, PRINTED)
    assert rows[8]["train/accuracy"] < rows[24]["train/accuracy"]


def run_demo(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo", "--steps", "2"])
    runpy.run_module("examples.demo", run_name="__main__")


def test_the_demo_shows_equal_rows_exact_gradients_the_guard_and_a_mistake(monkeypatch, capsys):
    run_demo(monkeypatch)
    output = capsys.readouterr().out
    table = [line.split()[2:] for line in re.findall(r"^ +\d+ +\d+ .*", output, re.MULTILINE)]
    assert [(len(row), len(set(row))) for row in table] == [(6, 2), (6, 2)]
    errors = re.findall(r"% +([\d.]+)% +(\S+)$", output, re.MULTILINE)
    assert [(float(own) > 1, float(ours) < 1e-12) for own, ours in errors] == [(True, True)] * 3
    assert output.count("With stepwatch: stopped.") == 3
    assert "Lower batch_size or set drop_last=False." in " ".join(output.split())
    assert "stepwatch" not in (EXAMPLES / "silent_mistake.py").read_text()
    assert "1 finding: stepwatch: wrong_mode at step 53" in " ".join(output.split())


def test_the_demo_fails_if_one_host_trains_differently(monkeypatch):
    from examples.demo.hosts import HOSTS, in_plain_loop

    def a_little_faster(trainee, loader, sink=None):
        trainee.optimizer.param_groups[0]["lr"] *= 1.0001
        in_plain_loop(trainee, loader, sink)

    monkeypatch.setitem(HOSTS, "plain loop", a_little_faster)
    with pytest.raises(SystemExit, match="rows differ"):
        run_demo(monkeypatch)


def test_the_demo_fails_if_all_hosts_agree_on_a_wrong_gradient(monkeypatch):
    weighted_loss = sw.weighted_loss
    monkeypatch.setattr(sw, "weighted_loss", lambda total, tokens: weighted_loss(total / tokens))
    with pytest.raises(SystemExit, match="not that of the joined batch"):
        run_demo(monkeypatch)
