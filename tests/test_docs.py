"""The README and the manual are true: their programs run. `make docs` checks their links."""

import doctest
import re
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def complete_programs(page):
    """Yields each whole program of a page, and its output where the next block gives that.

    A block that imports stepwatch and leaves nothing out is a program. Any other is a fragment.
    """
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    for (language, code), (next_language, text) in pairwise([*blocks, ("", "")]):
        if language == "python" and "import stepwatch as sw" in code and "..." not in code:
            yield code, text if next_language == "text" else None


@pytest.mark.parametrize(
    ("program", "output"),
    [
        pytest.param(program, output, id=f"{name_of(page)}-{index}")
        for page in PAGES
        for index, (program, output) in enumerate(complete_programs(page))
    ],
)
def test_a_program_runs_and_prints_what_the_page_says(
    program, output, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    exec(compile(program, "<docs>", "exec"), {"__name__": "__main__"})
    if output is not None:
        printed = re.sub(r" +$", "", capsys.readouterr().out, flags=re.MULTILINE)
        if not doctest.OutputChecker().check_output(output, printed, doctest.ELLIPSIS):
            assert printed == output
