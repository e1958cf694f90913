"""Which log a folder stands for."""

import json
from pathlib import Path

import pytest


@pytest.fixture
def check_folder(stepwatch):
    def check(*names):
        for name in names:
            (path := Path("top", name)).parent.mkdir(parents=True, exist_ok=True)
            key = "text" if "data" in name else "step"
            path.write_text(
                f"{key},loss\n1,2\n" if ".csv" in name else json.dumps({key: 1, "a": 2})
            )
        return stepwatch("check", "top")

    return check


@pytest.mark.parametrize(
    "names",
    [
        ["run.jsonl", "data.jsonl", "data.csv", "._run.jsonl", "old/run.jsonl"],
        ["logs/version_10/metrics.csv", "logs/version_9/metrics.csv", "logs/version_11/data.csv"],
        ["a/loss.csv", ".venv/metrics.csv"],
        ["stepwatch-out/rows.jsonl", "stepwatch-out/earlier/1/rows.jsonl"],
    ],
)
def test_the_first_of_these_is_read(names, check_folder):
    code, out, _ = check_folder(*names)
    assert (code, out.partition(":")[0]) == (0, f"top/{names[0]}")


@pytest.mark.parametrize(
    "names", [["a.jsonl", "b.csv"], ["a/metrics.csv", "b/logs/version_0/metrics.csv"]]
)
def test_equal_candidates_are_named(names, check_folder):
    code, _, err = check_folder(*names)
    assert code == 2
    assert f"top holds several logs: top/{names[0]} and top/{names[1]}." in err


def test_a_failure_is_not_missed_from_the_folder_above(check_folder, write_log):
    Path("top").mkdir()
    write_log("top/out/failure.json", b'{"format": 1, "error": "KeyError", "message": ""}')
    code, out, _ = check_folder("out/rows.jsonl")
    assert code == 1
    assert "FAULT: KeyError" in out


def test_compare_takes_one_training_of_a_run(stepwatch, write_log):
    golden = write_log("golden.jsonl", [{"step": 1, "a": 1}])
    write_log("out/rows.jsonl", [{"step": 1, "a": 1}])
    assert stepwatch("compare", "out", golden).code == 0
    write_log("out/rows-2.jsonl", [{"step": 1, "a": 1}])
    assert "several logs: out/rows.jsonl and out/rows-2" in stepwatch("compare", "out", golden).err
