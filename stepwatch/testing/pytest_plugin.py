"""The `stepwatch_golden` fixture. pytest loads this at every start, so it imports little."""

import hashlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

_LONGEST_NAME = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("stepwatch").addoption(
        "--stepwatch-update",
        action="store_true",
        help="write the golden files of stepwatch_golden, instead of comparing with them",
    )


@pytest.fixture
def stepwatch_golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Compare rows, or a log, with a golden file beside the test, as `stepwatch compare` does.

    Call it as `stepwatch_golden(rows_or_path, **tolerances)`, with any of `rtol`, `atol`,
    `tolerance`, `only`, `include`, `ignore` and `steps`. `--stepwatch-update` writes the file.
    """
    from stepwatch.testing.golden import find_problem

    calls = itertools.count(1)

    def compare(rows_or_path: Any, **tolerances: Any) -> None:
        __tracebackhide__ = True
        golden = _golden_path(request.node, next(calls))
        update = request.config.getoption("stepwatch_update")
        if problem := find_problem(rows_or_path, golden, tolerances, update):
            pytest.fail(problem)

    return compare


def _golden_path(test: pytest.Item, call: int) -> Path:
    """`test_file.TestClass.test_name[id].golden.jsonl`. No two tests or calls share a file."""
    # Not from the node's id, to which xdist may add the name of a group.
    classes = [each.name for each in test.listchain() if isinstance(each, pytest.Class)]
    name = ".".join([test.path.stem, *classes, test.name])
    plain = re.sub(r"[^\w.\[\]=+-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    if plain != name or test.name != test.name.lower():  # Some file systems ignore case.
        plain += f"-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    return test.path.with_name(f"{plain}{'' if call == 1 else f'.{call}'}.golden.jsonl")
