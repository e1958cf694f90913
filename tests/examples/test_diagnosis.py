"""The manual's walks from a bad run to its cause print what the pages show."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stepwatch.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (ROOT / "docs" / "diagnose" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def assert_shown(printed, shown):
    if not doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS):
        assert printed == shown


def replay(session, capsys):
    command, shown = session.split("\n", 1)
    arguments = command.removeprefix("$ stepwatch ").split()
    if arguments[0] == "run":  # It patches its process for good.
        printed = subprocess.run(
            [sys.executable, "-m", "stepwatch", *arguments],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            check=True,
        ).stderr
    else:
        main(arguments)
        printed = capsys.readouterr().out
    assert_shown(printed, shown)


def test_the_main_path_finds_the_step_and_the_layer(capsys):
    script, by_layer, *_ = blocks("index.md", "python")
    Path("train.py").write_text(script)
    run, check, report = blocks("index.md", "console")
    for session in run, check, report:
        replay(session, capsys)

    above_the_loop = script.partition("for x, y in loader")[0]
    exec(by_layer.replace("...", above_the_loop), {})
    assert_shown(capsys.readouterr().out, blocks("index.md", "text")[0])


def test_the_page_on_verdicts_shows_those_of_its_run(capsys):
    exec(blocks("verdicts.md", "python")[0], {})
    replay(blocks("verdicts.md", "console")[0], capsys)
