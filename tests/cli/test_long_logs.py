"""Logs with more values of a key than memory holds at a time, with that bound lowered."""

import re
import tracemalloc

import numpy as np
import pytest

from stepwatch.cli import series
from tests.cli.pages import Page

MOST = 1000
STEPS = np.arange(1, 6001)
NOISE = np.exp(0.02 * np.random.default_rng(0).normal(size=(2, len(STEPS))))
LOSS, NORM = (2 + 8 / np.sqrt(STEPS)) * NOISE[0], NOISE[1]


def during(first, last, values, otherwise):
    return np.where((first <= STEPS) & (last >= STEPS), values, otherwise)


def rows_of(curves):
    columns = {"step": STEPS, "train/loss": LOSS} | curves
    cells = zip(*(each.tolist() for each in columns.values()), strict=True)
    return [dict(zip(columns, each, strict=True)) for each in cells]


@pytest.fixture
def lowered(monkeypatch):
    monkeypatch.setattr(series, "MOST_VALUES", MOST)


# Most of them begin, end or lie at the border of two pieces.
EXACT = {
    "1 spike in train/loss\n  At step 3001. The value is 40.": {
        "train/loss": during(3001, 3001, 40, LOSS)
    },
    "In x, at step 4000. Later values are finite": {"x": during(4000, 4000, np.nan, NORM)},
    "and param/l2, at steps 1501, 1502, 1503, 1504, 1505, 1506 and 4,494 more. Never": {
        "train/loss": during(1501, 6000, np.nan, LOSS),
        "param/l2": during(1501, 6000, np.inf, NORM),
    },
    "Gradients overflow at 1,500 steps\n": {"grad/l2": np.where(STEPS % 4 == 1, np.inf, NORM)},
    "In grad/l2, at step 2000. Later": {
        "grad/l2": during(2000, 2000, np.inf, NORM),
        "train/loss": during(2001, 2001, np.nan, LOSS),
    },
    "Counted at steps 901, 902, 903, 904, 905, 906 and 1,194 more": {
        "nonfinite/skipped_steps": np.clip(STEPS - 900, 0, 1200),
        "train/loss": during(901, 2100, np.nan, LOSS),
    },
    "from step 1995 to step 2006": {"grad/l2": during(1995, 2006, 0, NORM)},
    "from step 2777 to the end, at step 6000": {"grad/l2/a": during(2777, 6000, 1e4, NORM)},
    "train/loss diverges from step 3333": {"train/loss": during(3333, 6000, 9, LOSS)},
    "halfway down at step 4003": {"mfu": during(4003, 6000, 0.2, 0.5) * NORM},
    "schedule at step 2345": {"health/schedule": during(2345, 2345, 1, 0)},
}


@pytest.mark.parametrize("words", EXACT)
def test_steps_and_counts_are_exact(words, lowered, stepwatch, write_log):
    assert words in stepwatch("check", write_log("run.jsonl", rows_of(EXACT[words]))).out


def test_levels_lean_neither_to_extremes_nor_to_a_phase(lowered, stepwatch, write_log):
    rate = np.array([1, 10, 10, 10, 10, 100])[(STEPS - 1) % 6] * during(3001, 6000, 0.05, 1)
    out = stepwatch("check", write_log("run.jsonl", rows_of({"mfu": rate}))).out
    assert re.search(r"mfu is around 10 up to step \d+, and around 0.5 from", out)
    assert "Thinned: Levels of train/loss and mfu come from an even sample of" in out


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_the_page_has_the_logs_own_values_and_all_near_a_finding(
    is_shuffled, lowered, stepwatch, write_log
):
    curves = {"train/loss": during(3001, 3001, 40, LOSS), "x": during(4990, 4990, np.nan, NORM)}
    rows = rows_of(curves)
    if is_shuffled:
        np.random.default_rng(0).shuffle(rows)
    assert stepwatch("report", write_log("run.jsonl", rows)).code == 0
    page = Page()
    for key, logged in curves.items():
        shown = page.values(key)
        assert len(shown) < 1.1 * MOST
        assert page.line(key)["stride"] > 1
        assert page.line(key)["radius"] == 50
        assert {1, 6000, *range(2951, 3052), *range(4940, 5041)} <= shown.keys()
        np.testing.assert_array_equal(list(shown.values()), logged[np.array(list(shown)) - 1])
    assert "Thinned Levels of train/loss and x" in page.text("findings")


def test_only_the_latest_attempt_counts(lowered, stepwatch, write_log):
    lost = rows_of({"train/loss": during(2500, 6000, np.nan, LOSS), "old": NORM})
    rows = lost + rows_of({})[2000:5000]
    code, out, _ = stepwatch("check", write_log("run.jsonl", rows))
    assert code == 0
    assert "steps 1 to 5000\nNo trouble" in out
    assert "It goes from step 6000 to step 2001." in out


@pytest.mark.parametrize("command", ["check", "report"])
def test_memory_does_not_grow_with_the_rows(command, lowered, stepwatch, write_log, monkeypatch):
    # Its megabytes would hide the rest.
    monkeypatch.setattr("stepwatch.cli.report.page.get_plotlyjs", str)

    def peak(count):
        rows = ({"step": s, "x": s % 7, "y": s if s < 9 else "nan"} for s in range(count))
        log = write_log("run.jsonl", rows)
        tracemalloc.start()
        try:
            assert not stepwatch(command, log).err
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # Imports.
    assert peak(24_000) - peak(4000) < 4 * 20_000  # Half of one number for each further row.
