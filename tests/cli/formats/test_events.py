"""Event files from the real writers."""

import gzip
import math
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

ROWS = [{"step": step, "loss": 1 / 2**step} for step in range(1, 4)]


def write(folder, rows=ROWS):
    with SummaryWriter(folder) as writer:
        for row in rows:
            writer.add_scalar("loss", row["loss"], row["step"])
    return max(Path(writer.log_dir).glob("events.*"), key=lambda file: file.stat().st_mtime_ns)


def test_scalars_of_each_kind_are_read_and_nothing_else(assert_holds):
    with SummaryWriter("board") as writer:
        writer.add_scalar("old", math.nan, 0)
        writer.add_scalar("new", 0.1, 2**40, new_style=True, double_precision=True)
        writer.add_scalars("Loss/all", {"train": 1.5, "val": 2.5}, 3)
        writer.add_histogram("weights", torch.arange(9.0), 1)
        writer.add_text("note", "words", 1)
        writer.add_tensor("tensor", torch.ones(()), 1)
        writer.add_hparams({"lr": 1}, {"another/run": 1})
    (other := Writer("board")).add_scalar("tensorboard's", -math.inf, 4)
    other.close()
    rows = [
        {"step": 0, "old": "nan"},
        {"step": 2**40, "new": 0.1},
        {"step": 3, "Loss/all/train": 1.5, "Loss/all/val": 2.5},
        {"step": 4, "tensorboard's": "-inf"},
    ]
    assert assert_holds("board", rows) == ""


def test_a_resumed_writers_file_follows_the_first(assert_holds, stepwatch):
    write("board")
    write("board", again := [{"step": 2, "loss": 0.375}])
    assert_holds("board", ROWS + again)
    assert "board: steps 1 to 2" in stepwatch("check", "board").out


def test_the_latest_dated_run_is_read_and_named_runs_are_listed(assert_holds, refusal):
    write("runs/Dec31_23-59-59_host", [{"step": 1, "loss": 9}])
    write("runs/Jan01_00-00-00_host")
    assert "Jan01" in assert_holds("runs", ROWS)
    write("sweep/low")
    write("sweep/high")
    assert "several logs: sweep/high and sweep/low" in refusal("sweep")


def test_a_renamed_file_torn_at_any_byte_of_its_last_record_keeps_the_rest(assert_holds, write_log):
    whole, start = write("a").read_bytes(), len(write("b", ROWS[:-1]).read_bytes())
    for cut in range(start + 1, len(whole)):
        said = assert_holds(write_log("golden", whole[:cut]), ROWS[:-1])
        assert said == "golden: left out the torn last record.\n"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-6] + b"?" + data[-5:], "checksum is wrong"),
        (lambda data: data + bytes(99), "checksum is wrong"),
        (lambda data: data + (2**24 + 1).to_bytes(8, "little"), "limit of 16,777,216 bytes"),
        (gzip.compress, "Unpack it"),
    ],
)
def test_a_spoiled_file_is_refused(spoil, cause, refusal):
    file = write("board")
    file.write_bytes(spoil(file.read_bytes()))
    assert cause in refusal(file)
    assert cause in refusal("board")


def test_the_extra_is_named(refusal, monkeypatch):
    write("board")
    monkeypatch.delitem(sys.modules, "stepwatch.cli.formats.events", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert "pip install 'stepwatch[tensorboard]'" in refusal("board")
