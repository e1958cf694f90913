"""Gathers the site's pages in a folder: the manual, and a page for each file that it may link to.

In the repository, a link leaves docs/ to reach an example or the changelog. A site has nothing
outside it, so those files become pages under project/, and the links follow them.
"""

import ast
import os
import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
OUTSIDE = ["README.md", "CHANGELOG.md", "LICENSE", "examples/**/*.py"]
CODE_OR_LINK = re.compile(r"^```.*?^```|(?<=\]\()(?P<path>[\w./-]+)(?=[#)])", re.DOTALL | re.M)


def place_of(path: Path) -> Path:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS)
    name = Path(os.path.relpath(path, ROOT))
    if path.name == "README.md":  # Under that name it would be its folder's first page.
        return Path("project/overview.md")
    return Path("project", name if name.suffix == ".md" else f"{name}.md")


def page_of(path: Path) -> str:
    def follow(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        return os.path.relpath(place_of((path.parent / match[0]).resolve()), place_of(path).parent)

    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return CODE_OR_LINK.sub(follow, text)
    title = path.relative_to(ROOT).as_posix().replace("_", r"\_")
    language = "python" if path.suffix == ".py" else "text"
    return f"---\nsearch:\n  exclude: true\n---\n# {title}\n\n````{language}\n{text}````\n"


def list_of_examples() -> str:
    page = "# Examples\n\nThese files are in the repository's `examples/` folder.\n\n"
    for path in sorted(ROOT.glob("examples/**/[!_]*.py")):
        summary, *_ = (ast.get_docstring(ast.parse(path.read_bytes())) or "").split("\n\n")
        name = path.relative_to(ROOT / "examples").as_posix()
        page += f"- [`{name}`](examples/{name}.md): {summary}\n"
    return page


def gather(folder: Path) -> None:
    shutil.copytree(DOCS, folder, ignore=shutil.ignore_patterns("*.md", "*.py"))
    for path in [*DOCS.rglob("*.md"), *(each for glob in OUTSIDE for each in ROOT.glob(glob))]:
        page = folder / place_of(path)
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(page_of(path), encoding="utf-8")
    (folder / place_of(ROOT / "examples")).write_text(list_of_examples(), encoding="utf-8")


if __name__ == "__main__":
    gather(Path(sys.argv[1]))
