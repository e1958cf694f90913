"""The command as a process."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "stepwatch"

WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1].split(",")))
from stepwatch.cli import main
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def python(tmp_path, write_log):
    write_log("a.jsonl", [{"step": 1, "größe": 1}])
    write_log("b.jsonl", [{"step": 1, "größe": 2}])

    def run(*args, stderr=subprocess.PIPE):
        return subprocess.run(
            [sys.executable, *args],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(PACKAGE.parent), "PYTHONIOENCODING": "ascii"},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    return run


def test_the_module_exits_with_the_verdict_in_any_locale(python):
    result = python("-m", "stepwatch", "compare", "a.jsonl", "b.jsonl")
    assert result.returncode == 1
    assert "gr\\xf6\\xdfe: run 1.0, golden 2.0" in result.stdout


def test_compare_needs_only_the_standard_library(python):
    result = python("-c", WITHOUT, "torch,numpy,plotly,jinja2", "compare", "a.jsonl", "b.jsonl")
    assert result.stdout.startswith("The runs differ.")


def test_report_needs_no_torch(python):
    assert python("-c", WITHOUT, "torch", "report", "a.jsonl").stdout == "Wrote report.html\n"


def test_check_needs_neither_torch_nor_an_extra(python):
    assert "No trouble" in python("-c", WITHOUT, "torch,plotly,jinja2", "check", "a.jsonl").stdout


def test_report_names_its_extra(python):
    result = python("-c", WITHOUT, "plotly", "report", "a.jsonl")
    assert result.returncode == 2
    assert "pip install 'stepwatch[report]'" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar_that_is_wiped(python):
    screen, terminal = os.openpty()
    python("-c", WITHOUT, "torch", "compare", "a.jsonl", "b.jsonl", stderr=terminal)
    os.close(terminal)
    shown = ""
    with suppress(OSError):  # Linux ends a terminal's output with an error
        while chunk := os.read(screen, 4096):
            shown += chunk.decode()
    os.close(screen)
    assert "####] 100% reading a.jsonl" in shown
    assert "comparing" in shown
    assert shown.endswith(" \r")


def test_no_command_shows_the_usage(stepwatch):
    code, _, err = stepwatch()
    assert code == 2
    assert "{run,report,check,compare}" in err


def test_a_reader_that_has_gone_changes_neither_the_verdict_nor_the_output(python, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [
        sys.executable,
        "-m",
        "stepwatch",
        "compare",
        tmp_path / "a.jsonl",
        tmp_path / "b.jsonl",
    ]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, cwd=PACKAGE.parent)
    os.close(writing)
    assert (result.returncode, result.stderr) == (1, b"")
