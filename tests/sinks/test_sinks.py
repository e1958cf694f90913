import io
import json
import math
import os
import sys
from pathlib import Path

import pytest
from tqdm import tqdm

import stepwatch as sw
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches

ROW = {"step": 2, "loss": 1.5}
LINE = b'{"step": 2, "loss": 1.5}\n'


def test_lines_are_strict_json_and_on_disk_at_each_report(tmp_path):
    path = tmp_path / "new" / "run.jsonl"
    sw.JsonlSink(path).write([{"step": 1, "a": math.nan, "b": math.inf, "c": -math.inf}, ROW])
    lines = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    assert lines == [{"step": 1, "a": "nan", "b": "inf", "c": "-inf"}, ROW]


@pytest.mark.parametrize(
    ("before", "kept"),
    [
        (b"", b""),
        (LINE, LINE),
        (LINE + b'{"step": 3, "lo', LINE),
        (LINE + b'{"st', LINE),
        (b'{"step": 3, "' + b"k" * 200_000, b""),
        (LINE.strip(), LINE),
        (b"somebody's notes", b"somebody's notes\n"),
    ],
    ids=range(7),
)
def test_appending_removes_only_a_torn_row(tmp_path, before, kept):
    (path := tmp_path / "run.jsonl").write_bytes(before)
    sw.JsonlSink(path).write([ROW])
    assert path.read_bytes() == kept + LINE


def test_rows_that_could_not_be_written_come_later(tmp_path):
    (obstacle := tmp_path / "folder").touch()
    sink = sw.JsonlSink(obstacle / "run.jsonl")
    with pytest.raises(FileExistsError):
        sink.write([ROW])
    obstacle.unlink()
    sink.close()
    assert sink.path.read_bytes() == LINE


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_warns_once_and_the_training_goes_on():
    job = Job(
        make_batches([2] * 5), options={"sinks": [sw.JsonlSink("/dev/full")], "report_every": 1}
    )
    with pytest.warns(UserWarning, match="JsonlSink failed.*No space left") as caught:
        run("loop", job)
    assert len(caught) == 1
    assert len(job.column("train/loss")) == 5


def test_the_console_shows_one_line_a_report(capsys):
    groups = {f"grad/l2/{layer}": 1.0 for layer in range(20)}
    sw.ConsoleSink().write(
        [{"step": 1, **groups, "train/loss": 9.0}, {"step": 2, "train/loss": math.nan}]
    )
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("step 2  train/loss nan  grad/l2/0 1  ")
    assert line.endswith("(and 9 more)")


def test_the_console_leaves_a_progress_bar_whole(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    with tqdm(total=9, file=screen, bar_format="BAR"):
        sw.ConsoleSink().write([ROW])
        lines = [line.rpartition("\r")[2] for line in screen.getvalue().split("\n")]
    assert lines == ["step 2  loss 1.5", "BAR"]


def test_the_stored_log_format_is_still_what_we_write(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "log-format-1.jsonl"
    rows = [json.loads(line) for line in stored.read_text().splitlines()]
    rows = [{k: float(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]
    sw.JsonlSink(tmp_path / "run.jsonl").write(rows)
    assert (tmp_path / "run.jsonl").read_bytes() == stored.read_bytes()
