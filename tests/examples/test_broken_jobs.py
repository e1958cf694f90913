import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXPECTED = {
    "empty": ("EmptyDataloaderError", "gave no batch", "[1]"),
    "nan": ("NonFiniteError", "step 3", "rank 1", "[1, 1]"),
    "divergence": ("DivergenceError", "train/loss", "[1]"),
    "short": ("ExpectationError", "5", "80", "[1]"),
    "unused": ("ExpectationError", "spare", "[1]"),
    "uneven": ("UnevenDataError", "rank 1 ran out of data", "[1, 1]"),
    "stall": ("StallError", "rank 1 stopped in step 3", "[1, 1]"),
    "killed": ("rank 1 fell silent, last seen in step 3", "[1, -9]"),
}


def test_each_broken_job_fails_with_its_own_message(tmp_path):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "broken_jobs.py"],
        # Each of the eleven ranks would load the fused kernel anew.
        env=os.environ | {"PYTHONPATH": str(ROOT), "STEPWATCH_KERNEL": "portable"},
        cwd=tmp_path,
        stderr=subprocess.STDOUT,
        text=True,
    )
    sections = dict(section.split(":", 1) for section in output.split("\n=== ")[1:])
    assert list(sections) == list(EXPECTED)
    for fault, (*phrases, codes) in EXPECTED.items():
        _, said = sections[fault].split("\n", 1)
        assert all(phrase in said for phrase in phrases), said
        assert f"exit codes: {codes}" in said
