"""The README and the manual are true: their code runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import stepwatch as sw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def complete_programs(page):
    """A block that imports stepwatch is a whole program. Any other is a fragment."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if "import stepwatch as sw" in block and "..." not in block]


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(program, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, program in enumerate(complete_programs(page))
    ],
)
def test_the_code_runs_and_its_assertions_hold(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(program, "<docs>", "exec"), {"__name__": "__main__"})


def test_the_readmes_program_logs_every_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(complete_programs(ROOT / "README.md")[0], {"__name__": "__main__"})
    assert Path("run.jsonl").read_text().count('"train/weight": 48.0') == 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference" / "index.md").read_text()
    names = [*sw.__all__, *sw.metrics.__all__, *sw.testing.__all__]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []
