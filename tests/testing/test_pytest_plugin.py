"""The `stepwatch_golden` fixture, in a project of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[2]
PROJECT = """
import os, sys
import pytest

def rows(value):
    return [{"step": 1, "loss": value + float(os.environ["SHIFT"]), "memory/peak": os.getpid()}]

@pytest.mark.xdist_group("one")
@pytest.mark.parametrize("name", ["a/b", "a_b", "a:b", "a", "A", "ü", "x" * 300, "x" * 301])
def test_names(name, stepwatch_golden):
    stepwatch_golden(rows(sum(name.encode())))

class TestOne:
    def test_twice(self, stepwatch_golden):
        stepwatch_golden(rows(1))
        stepwatch_golden(rows(2))

class TestTwo:
    def test_twice(self, stepwatch_golden):
        stepwatch_golden(rows(3), atol=1)
        assert "torch" not in sys.modules
"""


def test_a_project_writes_its_golden_files_under_xdist_and_is_held_to_them(tmp_path):
    pytest.importorskip("xdist")
    (tmp_path / "test_it.py").write_text(PROJECT, encoding="utf-8")

    def run(*options, shift=0):
        plugins = ["-p", "stepwatch.testing.pytest_plugin", "-p", "xdist.plugin"]
        variables = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(
            [sys.executable, "-m", "pytest", *plugins, *options],
            cwd=tmp_path,
            env=os.environ | variables | {"SHIFT": str(shift)},
            capture_output=True,
            text=True,
        ).stdout

    missing = run()
    assert " 10 failed in " in missing
    assert "There is no golden file" in missing
    assert not list(tmp_path.glob("*.jsonl"))

    assert " 10 passed in " in run("--stepwatch-update", "-n2", "--dist=loadgroup")
    assert len({file.name.lower() for file in tmp_path.glob("*.golden.jsonl")}) == 11
    second = tmp_path / "test_it.TestOne.test_twice.2.golden.jsonl"
    assert second.read_text() == '{"step": 1, "loss": 2.0}\n'
    assert " 10 passed in " in run()

    changed = run(shift=0.5)
    assert " 9 failed, 1 passed in " in changed
    assert "- loss: run 1.5, golden 1.0 (off by 0.5, allowed 1e-06)" in changed


GOLDEN = [{"step": 1, "loss": 2.0, "grad/l2": "nan"}, {"step": 2, "loss": 1.0, "grad/l2": 4.0}]
DRIFTED = [GOLDEN[0], GOLDEN[1] | {"grad/l2": 4.1, "train_runtime": 9.0}]


@pytest.fixture
def golden(tmp_path, monkeypatch):
    """Moves the test's golden file out of the checkout."""
    path = tmp_path / "golden.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in GOLDEN))
    monkeypatch.setattr("stepwatch.testing.pytest_plugin._golden_path", lambda *_: path)
    return path


@pytest.fixture
def update(request, monkeypatch):
    def turn(on):
        monkeypatch.setattr(request.config.option, "stepwatch_update", on)

    turn(False)
    return turn


@pytest.mark.parametrize(
    "options",
    [
        {"rtol": 0.03},
        {"atol": 0.2},
        {"tolerance": {"grad/*": 0.03}},
        {"tolerance": {"grad/*": (0, 0.2)}},
        {"only": "loss"},
        {"ignore": ["grad/*"]},
        {"steps": (None, 1)},
    ],
    ids=str,
)
def test_each_option_of_compare_has_its_effect(options, stepwatch_golden, golden, update):
    with pytest.raises(pytest.fail.Exception, match=r"grad/l2: run 4\.1, golden 4\.0"):
        stepwatch_golden(DRIFTED)
    stepwatch_golden(DRIFTED, **options)


def test_it_takes_scalars_a_log_and_its_folder(stepwatch_golden, golden, update, tmp_path):
    first = {"step": np.int64(1), "loss": torch.tensor(2.0), "grad/l2": np.float32("nan")}
    stepwatch_golden(iter([first, GOLDEN[1]]))
    (folder := tmp_path / "version_0").mkdir()
    (folder / "metrics.csv").write_text("grad/l2,loss,step\nnan,2,1\n4,1,2\n")
    stepwatch_golden(folder)
    stepwatch_golden(str(folder / "metrics.csv"))
    with pytest.raises(pytest.fail.Exception, match="Missing from the run: step 2"):
        stepwatch_golden([first])
    with pytest.raises(pytest.fail.Exception, match="the golden file itself"):
        stepwatch_golden(golden)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([], {}, "has no rows"),
        (object(), {}, "Give a path, or rows"),
        ([1.5], {}, "row 1: it is not a dict"),
        ([{"loss": 1}], {}, 'row 1: the row has no "step"'),
        ([{"step": 1, "loss": torch.ones(2)}], {}, '"loss" is a list'),
        ([{"step": 1, "memory/peak": 1}], {"steps": (5, 6)}, "nothing to compare"),
        (GOLDEN, {"rtoll": 1}, "no argument 'rtoll'"),
        (GOLDEN, {"rtol": -1}, "not a finite number of 0 or more"),
        (GOLDEN, {"only": "los"}, "matches no key"),
    ],
)
def test_bad_input_fails_and_spares_the_file(
    rows, options, cause, stepwatch_golden, golden, update
):
    before = golden.read_text()
    for on in (False, True):
        update(on)
        with pytest.raises(pytest.fail.Exception, match=cause):
            stepwatch_golden(rows, **options)
    assert golden.read_text() == before
