"""From a real run, through its log, to the command line."""

from pathlib import Path

from examples import log_a_run
from stepwatch.cli import main


def test_a_real_log_is_reported_and_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, steps in (("golden", 6), ("again", 6), ("other", 5)):
        log_a_run.main(steps)
        Path("run.jsonl").rename(f"{name}.jsonl")
    assert main(["compare", "again.jsonl", "golden.jsonl"]) == 0
    assert main(["compare", "other.jsonl", "golden.jsonl"]) == 1
    assert "First difference, at step 4" in capsys.readouterr().out
    assert main(["report", "golden.jsonl"]) == 0
    assert "blocks.1" in Path("report.html").read_text()
