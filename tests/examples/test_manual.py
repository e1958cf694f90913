"""The manual's examples that take commands, several blocks or ranks print what it shows."""

import doctest
import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from stepwatch.cli import main
from tests.support.ranks import on_ranks

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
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
    script, by_layer, *_ = blocks("diagnose/index.md", "python")
    Path("train.py").write_text(script)
    run, check, report = blocks("diagnose/index.md", "console")
    for session in run, check, report:
        replay(session, capsys)

    above_the_loop = script.partition("for x, y in loader")[0]
    exec(by_layer.replace("...", above_the_loop), {})
    assert_shown(capsys.readouterr().out, blocks("diagnose/index.md", "text")[0])


def test_the_page_on_verdicts_shows_those_of_its_run(capsys):
    exec(blocks("diagnose/verdicts.md", "python")[0], {})
    replay(blocks("diagnose/verdicts.md", "console")[0], capsys)


def printed_by(rank, program):
    with redirect_stdout(io.StringIO()) as output:
        exec(program, {})
    return output.getvalue()


def test_the_first_callback_prints_the_same_on_two_ranks():
    program, for_ranks, *_ = blocks("write/index.md", "python")
    _, in_the_group = for_ranks.split("\n", 1)
    program = program.replace("callbacks = ", f"{in_the_group}callbacks = ")
    assert on_ranks(2, printed_by, program) == [blocks("write/index.md", "text")[0], ""]
