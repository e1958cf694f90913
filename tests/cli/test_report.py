"""What the page says and plots, read from its HTML."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
from plotly.offline import get_plotlyjs

import stepwatch as sw
from stepwatch.cli.report import page as rendering
from stepwatch.integrations.loop import LoopAdapter
from tests.cli.pages import Page

FAILURE = {
    "format": 1,
    "error": "NonFiniteError",
    "message": "The loss is NaN.",
    "step": 3,
    "rank": 0,
    "details": {"parameters": ["head.weight", "head.bias"], "module": None},
    "rows": [{"step": 3, "train/loss": "nan"}, {"step": 3, "eval/loss": 1.25}],
}


@pytest.fixture
def report(stepwatch, write_log):
    def build(*runs, options=()):
        logs = [write_log(f"run{index}.jsonl", rows) for index, rows in enumerate(runs)]
        assert stepwatch("report", *logs, *options) == (0, "Wrote report.html\n", "")
        return Page()

    return build


def run(count=5, **changes):
    steps = range(1, count + 1)
    return [{"step": s, "train/loss": 1 / s} | changes.get(f"at{s}", {}) for s in steps]


def test_the_page_says_all_that_check_does(report, stepwatch):
    troubled = run(
        at1={"spike/train/loss": 1, "memory/retries": 4},
        at2={"nonfinite/skipped_steps": 1},
        at4={"grad/l2": "inf", "train/loss": "nan"},
        at5={"train/loss": "nan", "grad/l2": 1},
    )
    for rows, first in (troubled, "fault NaN"), (run(), "clear No trouble"):
        findings = report(rows).findings
        assert findings.startswith(first)
        for line in stepwatch("check", "run0.jsonl").out.splitlines()[1:]:
            assert line.split(": ", 1)[-1].strip(" .:") in findings


def test_a_resumed_run_shows_its_latest_attempt(report):
    earlier = run(5, at3={"spike/train/loss": 1}, at5={"train/loss": "nan"})
    page = report(earlier + run(4, at2={"train/loss": 0.7})[1:])
    assert page.values("train/loss") == {1: 1, 2: 0.7, 3: 1 / 3, 4: 1 / 4}
    assert page.line("train/loss")["spikes"] == []
    assert page.findings.startswith("clear No trouble")
    assert "from step 5 to step 2" in page.findings
    assert page.text("summary").endswith("1 to 4 0.25")


def train(inputs):
    """As docs/guard/failures.md has it."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    callbacks = [sw.MicrobatchLoss(), sw.NonFiniteGuard()]
    files = {"sinks": [sw.JsonlSink("out/rows.jsonl")], "failure_file": "out/failure.json"}
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, **files) as loop:
        for value in loop.epoch(inputs):
            sw.weighted_loss(model(torch.tensor([float(value)])).square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()


def test_a_job_that_fails_twice_and_is_mended_in_one_folder(stepwatch):
    def page():
        assert stepwatch("report", "out/rows.jsonl", "--failure", "out/failure.json").code == 0
        return Page()

    with pytest.raises(ValueError, match="oops"):
        train(["oops"])
    assert not Path("out/rows.jsonl").exists()
    assert page().findings.startswith("failed ValueError at step 1")

    with pytest.raises(sw.NonFiniteError):
        train([1, 1, math.nan])
    assert page().findings.startswith("failed NonFiniteError at step 3")

    train([1] * 5)
    mended = page()
    assert mended.findings.startswith("clear No trouble")
    rows = map(json.loads, Path("out/rows.jsonl").read_text().splitlines())
    losses = {row["step"]: row["train/loss"] for row in rows if "train/loss" in row}
    assert mended.values("train/loss") == losses
    assert mended.runs[0]["failedAt"] == []


def test_the_summary_has_last_and_largest_values(report):
    later = {"grad/l2": 1, "eval/loss/wiki": 2.5, "eval/loss/code": 1.5}
    page = report(run(at2={"grad/l2": 9.5, "memory/peak": 3 * 2**29}, at3=later))
    assert page.text("summary") == (
        "run steps last train/loss last eval/loss/code last eval/loss/wiki largest grad/l2 "
        "largest memory/peak run0 1 to 5 0.2 1.5 2.5 9.5 1.5 GiB"
    )


def test_layers_and_then_lesser_curves_give_way_to_the_size_limit(report, monkeypatch):
    monkeypatch.setattr(rendering, "PAGE_SIZE", len(get_plotlyjs().encode()) + 130_000)
    rng, keys = random.Random(0), ["train/loss", "other", "grad/l2/h.0", "grad/l2/h.1"]
    rows = [{"step": s} | {key: rng.uniform(1, 2) for key in keys} for s in range(20_000)]
    for row in rows:
        row["tokens"] = 2**40 + row["step"]
    for row in rows[3000:3061]:
        row["grad/l2/h.1"] = 0
    rows[15_555]["spike/train/loss"] = 1
    rows[1234]["other"], rows[7001]["other"] = 90.0, 0.01
    page = report(rows)

    assert sum(len(line["text"]) for each in page.charts for line in each["lines"]) < 130_000
    assert [page.line(key)["stride"] > 1 for key in keys] == [False, True, True, True]
    assert page.values("tokens") == {row["step"]: row["tokens"] for row in rows}
    for key in keys:
        held = page.values(key)
        assert held == pytest.approx({step: rows[step][key] for step in held}, rel=1e-7)
        assert {0, *range(15_505, 15_606), 19_999} <= held.keys()
    assert len(page.values("train/loss")) == 20_000
    assert {1234, 7001} <= page.values("other").keys()
    assert {*range(3000, 3061)} <= page.values("grad/l2/h.1").keys()


def test_an_all_zero_statistic_is_only_listed(report):
    page = report([{"step": 1, "grad/nonfinite/h.0": 0, "grad/l2/h.0": 0, "grad/l2/h.1": 1}])
    assert page.text("section-1") == "Layers grad/l2 Never changed: grad/nonfinite/* = 0"


@pytest.mark.parametrize(
    ("logged", "shown"), [("stem h.2 h.10 head",) * 2, ("h.10 h.2 head stem", "h.2 h.10 head stem")]
)
def test_layers_keep_the_logs_order_unless_that_is_the_alphabets(report, logged, shown):
    (chart,) = report([{"step": 1} | {f"grad/l2/{name}": 1 for name in logged.split()}]).charts
    assert [line["key"] for line in chart["lines"]] == [f"grad/l2/{n}" for n in shown.split()]


def test_every_key_finds_its_place(report):
    keys = "lr val/acc/top5 memory/peak throughput/mfu router/gap router/gap/worst router/gap/moe"
    keys += " grad/l2/h.0 grad/l2 eval/loss/2024 train/loss"
    page = report(
        [{"step": s, "memory/total": 2**30} | dict.fromkeys(keys.split(), s) for s in (1, 2)]
    )
    assert page.titles == [
        *("train/loss", "grad/l2", "eval/loss/2024"),
        *("grad/l2", "router/gap"),
        *("throughput/mfu", "memory/peak"),
        *("lr", "router/gap", "router/gap/worst", "val/acc/top5"),
    ]
    assert "Never changed: memory/total = 1 GiB" in page.text("section-4")


def test_the_hosts_names_for_the_loss_share_a_chart(report):
    theirs = [{"step": s, "loss": 2 / s, "grad_2.0_norm/fc.weight": s} for s in (1, 2)]
    assert report(run(), theirs).titles == ["train/loss, loss", "grad_2.0_norm"]


def test_ten_runs_have_ten_colours_and_further_ones_dashes(report):
    runs = report(*[run()] * 12).runs
    assert len({each["color"] for each in runs[:10]}) == 10
    assert len({(each["color"], each["dash"]) for each in runs}) == 12


def test_logs_of_one_name_are_told_apart_by_folder(stepwatch, write_log):
    logs = write_log("a/log.jsonl", run()), write_log("b/log.jsonl", run())
    stepwatch("report", *logs, "-o", "new/page.html")
    assert [each["name"] for each in Page("new/page.html").runs] == ["a/log", "b/log"]


@pytest.mark.parametrize("rows", [run(2), []], ids=["with rows", "before the first row"])
def test_a_failure_comes_first(report, write_log, rows):
    page = report(rows, options=["--failure", write_log("failure.json", [FAILURE])])
    assert page.findings.startswith("failed NonFiniteError at step 3 on rank 0 ")
    assert page.findings.partition("The loss is NaN. ")[2].startswith(
        "Details and last rows "
        "parameters head.weight, head.bias step 3 eval/loss 1.25 train/loss nan"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value"),
        (run(), "Extra data"),
        ([[]], 'no "format"'),
        ([FAILURE | {"format": 2}], "has format 2"),
        ([FAILURE | {"step": "3"}], '"step" is missing or of the wrong type'),
        ([FAILURE | {"rows": [1]}], 'no "step"'),
        (b"[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_failure_file_is_refused(stepwatch, write_log, content, cause):
    log, failure = write_log("run.jsonl", run()), write_log("failure.json", content)
    code, _, err = stepwatch("report", log, "--failure", failure)
    assert code == 2
    assert "failure.json is not a failure file" in err
    assert cause in err


def test_a_log_is_never_overwritten(stepwatch, write_log):
    logs = write_log("a.jsonl", run()), write_log("b.jsonl", run())
    assert stepwatch("report", "-o", *logs).code == 2
    assert stepwatch("compare", *logs).code == 0


def test_an_unwritable_page_is_named(stepwatch, write_log):
    code, _, err = stepwatch("report", write_log("a.jsonl", run()), "-o", "a.jsonl/page.html")
    assert code == 2
    assert "can't write a.jsonl/page.html" in err
