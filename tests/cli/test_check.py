"""`stepwatch check` on whole runs: real ones, their attempts, and the files beside their logs."""

import csv
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepwatch as sw
from tests.callbacks.test_spike_guard import REAL_CURVE


def falling(first, last):
    return [{"step": step, "train/loss": 1 + 5 / step} for step in range(first, last + 1)]


def failure(**fields):
    return json.dumps({"format": 1, "error": "Boom", "message": "It broke.", **fields}).encode()


def train(steps=200, size=2000, depth=2, activation=nn.ReLU, rate=lambda step: 0.01):
    torch.manual_seed(0)
    centres, labels = torch.randn(4, 16), torch.randint(4, (size + 200,))
    inputs = 0.5 * centres[labels] + torch.randn(size + 200, 16)
    hidden = [part for _ in range(depth) for part in (nn.Linear(16, 16), activation())]
    model = nn.Sequential(*hidden, nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters())
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(by="layer")]
    with sw.watch(model, optimizer, callbacks, sinks=[sw.JsonlSink("run.jsonl")]):
        for step in range(1, steps + 1):
            optimizer.param_groups[0]["lr"] = rate(step)
            if step % 10 == 0:
                held_out = F.cross_entropy(model(inputs[size:]), labels[size:])
                sw.log("val_loss", held_out.detach())
            batch = torch.randint(size, (32,))
            F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "No trouble"),
        ({"rate": lambda step: 0.01 if step < 100 else 3}, "FAULT: train/loss diverges"),
        ({"rate": lambda step: 0}, "FAULT: train/loss never falls"),
        ({"size": 60}, "FAULT: val_loss rises while train/loss falls"),
        ({"steps": 5, "depth": 12, "activation": nn.Sigmoid}, "FAULT: Gradients vanish in"),
    ],
)
def test_a_real_run(stepwatch, options, said):
    train(**options)
    code, out, _ = stepwatch("check", "run.jsonl")
    assert said in out
    assert code == int("FAULT" in said)


@pytest.mark.skipif(not REAL_CURVE.exists(), reason="needs a CSV of nanoGPT's loss")
def test_a_healthy_gpt_has_only_its_three_spikes(stepwatch, write_log):
    with REAL_CURVE.open() as file:
        rows = [{key: float(text) for key, text in row.items()} for row in csv.DictReader(file)]
    code, out, _ = stepwatch("check", write_log("run.jsonl", rows))
    assert code == 0
    assert "No trouble" in out
    assert "At steps 3194, 5335 and 6127." in out


def test_an_all_clear_says_what_was_checked(stepwatch, write_log):
    code, out, _ = stepwatch("check", write_log("run.jsonl", falling(1, 50)))
    assert code == 0
    assert "Checked: NaN and infinity, divergence, a loss that never falls, spikes." in out
    assert "  overfitting: no evaluation loss." in out


@pytest.mark.parametrize("content", [b"", b"nonsense\n", b'{"step": 1}\n'])
def test_unusable_input(stepwatch, write_log, content):
    code, out, err = stepwatch("check", write_log("run.jsonl", content))
    assert (code, out) == (2, "")
    assert "run.jsonl" in err


@pytest.mark.parametrize("again_from", [1, 21, 41])
def test_only_the_latest_attempt_counts(stepwatch, write_log, again_from):
    bad = {"step": 41, "train/loss": "nan", "health/schedule": 1, "spike/train/loss": 1}
    write_log("run.jsonl", [*falling(1, 40), bad, *falling(again_from, max(30, again_from))])
    write_log("failure.json", failure(step=41, rows=[bad]))
    code, out, _ = stepwatch("check", "run.jsonl", "--failure", "failure.json")
    assert code == 0
    assert f"from step 41 to step {again_from}" in out
    assert "The failure file is of an earlier attempt" in out
    assert "spike in" not in out


def sparse(first, last, loss=1.0, steps_per_count=1):
    """As Lightning logs: the rate at each epoch's start, and the loss at every fiftieth step."""
    for step in range(first, last):
        if step % 10 == 0:
            yield {"step": step // steps_per_count, "lr-Adam": 0.01}
        if step % 50 == 49:
            yield {"step": step, "train_loss": loss}


@pytest.mark.parametrize("last", [140, 200])
def test_the_learning_rate_tells_of_a_resume_before_the_next_loss(stepwatch, write_log, last):
    rows = [*sparse(0, 120), *sparse(120, 200, "nan"), *sparse(100, last)]
    code, out, _ = stepwatch("check", write_log("run.jsonl", rows))
    assert code == 0
    assert "It goes from step 199 to step 100." in out


@pytest.mark.parametrize(
    "after",
    [[*sparse(100, 140, steps_per_count=10)], [{"step": 0, "val_loss": 1.0}]],
    ids=["a rate by epoch", "an evaluation"],
)
def test_other_counts_of_steps_erase_nothing(stepwatch, write_log, after):
    rows = [*sparse(0, 200, "nan", 10), {"step": 0, "val_loss": 1.0}, *after]
    code, out, _ = stepwatch("check", write_log("run.jsonl", rows))
    assert code == 1
    assert "goes back" not in out


def test_what_came_before_the_checkpoint_stays(stepwatch, write_log):
    rows = [*falling(1, 10), {"step": 10, "health/schedule": 1}, *falling(11, 40), *falling(21, 50)]
    code, out, _ = stepwatch("check", write_log("run.jsonl", rows))
    assert code == 1
    assert "FAULT: schedule at step 10" in out


@pytest.mark.parametrize(
    "rows", [falling(1, 50)[::-1], [row for row in falling(1, 50) for _ in range(3)]]
)
def test_rows_in_another_order_or_repeated_are_one_attempt(stepwatch, write_log, rows):
    assert "goes back" not in stepwatch("check", write_log("run.jsonl", rows)).out


def test_a_failure_of_the_latest_attempt_is_a_fault(stepwatch, write_log):
    write_log("run.jsonl", falling(1, 40) + falling(21, 40))
    write_log("failure.json", failure(step=41, rank=1, rows=falling(35, 40)))
    code, out, _ = stepwatch("check", "run.jsonl", "--failure", "failure.json")
    assert code == 1
    assert "FAULT: Boom at step 41 on rank 1\n  It broke." in out


def test_a_run_can_fail_before_it_has_a_log(stepwatch, write_log):
    code, out, _ = stepwatch("check", "run.jsonl", "--failure", write_log("f.json", failure()))
    assert code == 1
    assert "FAULT: Boom" in out
    assert "There is no log at run.jsonl" in out


def test_a_folder_gives_each_log_its_findings_once(stepwatch, write_log):
    finding = {"check": "schedule", "step": 9, "message": "Never stepped.", "rows": "rows-2.jsonl"}
    turns = {"not_learning": "The loss need not fall. Optimizers take turns."}
    trainings = [{"rows": "rows.jsonl", "unchecked": turns}]
    record = {"format": 1, "findings": [finding], "trainings": trainings}
    write_log("out/findings.json", json.dumps(record).encode())
    write_log("out/rows.jsonl", [{"step": step, "train/loss": 2} for step in range(1, 300)])
    write_log("out/rows-2.jsonl", [*falling(1, 9), {"step": 9, "health/schedule": 1}])
    code, out, _ = stepwatch("check", "out")
    first, second = out.split("rows-2.jsonl")
    assert code == 1
    assert "No trouble" in first
    assert "HealthGuard's not_learning: The loss need not fall." in first
    assert second.count("FAULT") == 1
    assert "FAULT: schedule at step 9\n  Never stepped." in second


@pytest.mark.parametrize(
    ("late", "message", "title"),
    [
        (900, "The loss blew up.", "train/loss diverges from step 51"),
        ("nan", "The loss has been NaN.", "NaN or infinity first at step 51"),
        (0.1, "The loss blew up.", "not_learning at step 70"),
    ],
)
def test_a_loss_that_went_wrong_is_one_fault(late, message, title, stepwatch, write_log):
    finding = {"check": "not_learning", "step": 70, "message": message}
    write_log("out/findings.json", json.dumps({"format": 1, "findings": [finding]}).encode())
    rows = [{"step": s, "train/loss": 2 - s / 100 if s <= 50 else late} for s in range(1, 200)]
    write_log("out/rows.jsonl", rows)
    out = stepwatch("check", "out").out
    assert [line for line in out.splitlines() if "FAULT" in line] == [f"FAULT: {title}"]
    assert "not_learning at step 70" in out
    assert message in out


def test_a_key_cannot_drive_the_terminal_or_begin_a_line(stepwatch, write_log):
    key = "val_loss/\x1b[2J\nFAULT"
    rows = [
        {**row, key: row["step"], f"spike/{key}": 1, f"x{key}": math.nan} for row in falling(1, 9)
    ]
    out = stepwatch("check", write_log("run.jsonl", rows)).out
    assert "\x1b" not in out
    assert "\nFAULT rises" not in out
    assert "val_loss/\\x1b[2J\\nFAULT rises" in out
