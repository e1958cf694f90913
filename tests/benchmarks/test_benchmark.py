"""The benchmark runs, compares like with like, and owns up to a miss."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from benchmarks import gpu, table, training
from benchmarks.__main__ import main
from benchmarks.gradients import call_by_call
from benchmarks.overhead import small_model
from benchmarks.step import TimeInside
from benchmarks.timing import Bench
from benchmarks.workloads import GPT2, fill_gradients, measuring_gradients, small_tensors
from stepwatch.integrations.loop import LoopAdapter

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
    assert printed == targets((ROOT / "docs/scale/performance.md").read_text())


def test_the_gpu_row_needs_no_host():
    loaded = python("-c", "import sys, benchmarks.__main__, benchmarks.gpu; print(*sys.modules)")
    assert not {"lightning", "torchtnt", "numba"} & set(loaded.split())


@pytest.mark.filterwarnings("ignore:.*the step runs eagerly")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gpu_rows_code_runs(device, monkeypatch):
    if device == "cpu":  # The profiler does not see the CPU's fused kernel.
        monkeypatch.setenv("STEPWATCH_KERNEL", "portable")
    figures = list(gpu.gpu(Bench(quick=True), device))
    assert [figure.at_most for figure in figures] == [1.2, 1.2, 6, 10, 2, *[None] * 8, 2, 1]
    assert all(figure.value > 0 for figure in figures[:5])


@pytest.mark.parametrize("extra", [None, "outputs", "moments", "updates"])
def test_the_hand_written_peers_give_our_numbers(extra):
    sink = sw.MemorySink()
    with training.watched(small_model(), extra, sinks=[sink]) as lap:
        lap()
        rows = list(sink.rows)  # The lap has paid for its report.
    with training.by_hand(small_model(), extra) as lap:
        theirs = lap()
    ours = []
    for row in rows:
        for layer in range(24 if extra in ("outputs", "moments") else 0):
            ours += [row[f"output/rms/{layer}"] * (4 * 16) ** 0.5, row[f"output/absmax/{layer}"]]
            if extra == "moments":
                ours += [row[f"output/std/{layer}"], row[f"output/kurtosis/{layer}"]]
        ours += [row["train/loss"], row["grad/l2"]]
        ours += [row["update/update_ratio"]] if extra == "updates" else []
    assert len(rows) == 10
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_the_time_inside_a_package_has_its_hooks_and_not_its_callers():
    clock = [0]

    def work(seconds):
        clock[0] += seconds

    class Slow(sw.Callback):
        def on_gradients_ready(self, state):  # From a hook inside the optimizer's step.
            work(1)

        def on_microbatch_end(self, state):  # From a generator.
            work(10)

    job = small_model()
    with (
        LoopAdapter([Slow()], model=job.model, optimizer=job.optimizer, sinks=[]) as loop,
        TimeInside(sw.__path__[0], lambda: clock[0]) as inside,
    ):
        job.optimizer.register_step_pre_hook(lambda *_: work(100))
        job.model[0].weight.register_hook(lambda _: work(1000))
        for _ in loop.epoch(range(3)):
            job.bare_step()
    assert (inside.seconds, clock[0]) == (33, 3333)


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
