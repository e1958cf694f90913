import json

from examples import skip_spikes as example
from stepwatch.cli import main


def test_only_the_run_that_skips_survives_and_its_report_names_the_layer(tmp_path, capsys):
    logs = [str(tmp_path / name) for name in ("with.jsonl", "without.jsonl")]
    short = {"steps": 70, "corrupt": (45, 46, 47)}
    kept, lost = example.train(logs[0], True, **short), example.train(logs[1], False, **short)
    assert kept < 3.3
    assert not lost < kept + 0.2  # It may be NaN.
    with open(logs[0]) as lines:
        assert [row["step"] for row in map(json.loads, lines) if "skip/step" in row] == [45, 46, 47]

    assert main(["check", logs[0]]) == 0
    assert "SkipSpikes dropped 3 steps" in capsys.readouterr().out
    assert main(["report", *logs, "-o", str(page := tmp_path / "report.html")]) == 0
    assert "At step 45 the gradient rose most in " in page.read_text()
