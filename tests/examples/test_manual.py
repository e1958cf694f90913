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
from tests.support.versions import needs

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


def test_the_first_script_of_the_manual_is_watched_as_shown(capsys):
    Path("train.py").write_text(blocks("watch/index.md", "python")[0])
    for session in blocks("watch/index.md", "console")[0].split("$ ")[1:]:
        replay(f"$ {session}", capsys)


def print_each(rank, programs):
    printed = []
    for program in programs:
        with redirect_stdout(io.StringIO()) as output:
            # The ranks have their group already.
            exec(re.sub(r"\S+_process_group\(.*\)", "pass", program), {})
        printed.append(output.getvalue())
    return printed


@needs("torch", "2.11", "Averaging FSDP2's gradients on gloo")
def test_two_ranks_print_what_the_pages_show():
    accuracy, for_ranks, *_ = blocks("write/index.md", "python")
    programs = [
        accuracy.replace("callbacks = ", f"{for_ranks}callbacks = "),
        blocks("scale/index.md", "python")[0],
        "from examples.sharded_experts import main; main()",
    ]
    first, second = on_ranks(2, print_each, programs)
    assert first == [
        blocks("write/index.md", "text")[0],
        blocks("scale/index.md", "text")[0],
        blocks("scale/sharding.md", "console")[0].split("\n", 1)[1],
    ]
    assert second == ["", "", ""]
