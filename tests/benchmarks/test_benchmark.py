"""The benchmark runs, compares like with like, and owns up to a miss."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, table
from benchmarks.__main__ import main
from benchmarks.gradients import call_by_call
from benchmarks.timing import Bench
from benchmarks.workloads import GPT2, fill_gradients, measuring_gradients, small_tensors

ROOT = Path(__file__).parents[2]


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def targets(text):
    lines = [line.split("|") for line in text.splitlines() if line.startswith("| ")]
    return [cells[5].strip() for cells in lines if len(cells) == 8 and "GPU:" not in cells[1]]


def test_a_quick_run_has_every_line_of_the_manuals_table():
    printed = targets(python("-m", "benchmarks", "--quick"))
    assert len(printed) > 10
    assert printed == targets((ROOT / "docs/performance.md").read_text())


def test_the_gpu_row_needs_no_host():
    loaded = python("-c", "import sys, benchmarks.__main__, benchmarks.gpu; print(*sys.modules)")
    assert not {"lightning", "torchtnt", "numba"} & set(loaded.split())


@pytest.mark.filterwarnings("ignore:.*the step runs eagerly")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gpu_rows_code_runs(device):
    figures = list(gpu.gpu(Bench(quick=True), device))
    assert [figure.at_most for figure in figures] == [2, 3, 2, 3, 1]
    assert (figures[1].value > 0) == (device == "cuda")


def test_the_model_is_gpt2_small():
    with torch.device("meta"):
        parameters = list(GPT2(Bench()).parameters())
    assert (len(parameters), sum(map(torch.numel, parameters))) == (148, 124_439_808)


def test_the_timed_step_gives_what_the_calls_one_by_one_give():
    model = small_tensors(20)
    gradients = fill_gradients(model)
    gradients[3].zero_()
    with measuring_gradients(model) as step:
        for number in (1, 2):
            gradients[0].add_(5)
            assert step().row == pytest.approx({"step": number} | call_by_call(gradients), rel=1e-4)


def test_contenders_take_turns_and_the_warm_up_does_not_count():
    times = iter([0, 0, 5, 8, 3, 9])
    assert Bench().race(times.__next__, times.__next__, rounds=2) == [3, 8]


@pytest.mark.parametrize(
    ("figure", "ending"),
    [
        (table.cost("work", 3, "peer", 2, at_most=1.25), "1.5x | ≤ 1.25x | **no** |"),
        (table.share("work", 1, "step", 200, at_most=1), "0.5% | ≤ 1% | yes |"),
        (table.speedup("work", 1, "peer", 6, at_least=8), "6x faster | ≥ 8x faster | **no** |"),
        (table.cost("work", 1, "peer", 2), "0.5x |  |  |"),
    ],
)
def test_verdicts(figure, ending):
    assert table.line(figure).endswith(ending)


def test_an_unknown_row_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["lrage"])
    assert "no row 'lrage'. Choose from large, small" in capsys.readouterr().err
