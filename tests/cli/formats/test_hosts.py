"""The logs and folders of real trainers, against what the models themselves saw."""

import gzip
import json
import os
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer

from tests.support.hugging_face import quiet_arguments

STEPS = 60
FALLING = [2 / (1 + step / 8) for step in range(STEPS)]
BLOWN_UP = [*FALLING[:30], *(2.0**power for power in range(1, 31))]


def as_float32(values):
    return torch.tensor(values).tolist()


class Scripted(L.LightningModule):
    """Its losses are given, and its gradient is 1."""

    def __init__(self, losses):
        super().__init__()
        self.save_hyperparameters({"size": 1})
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.losses = iter(losses)

    def forward(self, x):
        return {"loss": self.weight - self.weight.detach() + next(self.losses)}

    def training_step(self, batch):
        self.log("train_loss", loss := self(batch)["loss"])
        return loss

    def validation_step(self, batch):
        self.log("val_loss", 0.75, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(logger, losses):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu", logger=logger, max_epochs=1, log_every_n_steps=1, **quiet
    )
    trainer.fit(Scripted(losses), DataLoader(range(STEPS)), DataLoader([0]))


def train(folder, losses, **options):
    options |= {"logging_strategy": "steps", "logging_steps": 1, "max_grad_norm": 9.0}
    arguments = quiet_arguments(folder, max_steps=len(losses), **options)
    trainer = Trainer(Scripted(losses), arguments, train_dataset=[{"x": 0}] * 8)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    for losses in (FALLING, BLOWN_UP):
        fit([CSVLogger(root / "csv"), TensorBoardLogger(root / "board")], losses)
    train(root / "healthy", FALLING).save_state()
    train(root / "again", FALLING).save_state()
    train(root / "out", BLOWN_UP, save_strategy="steps", save_steps=9, report_to="tensorboard")
    return root


@pytest.mark.parametrize("name", ["csv", "board"])
def test_lightnings_latest_version_is_read_with_its_own_steps(name, logs, assert_holds):
    def rows(losses):
        steps = enumerate(as_float32(losses))
        trained = [{"step": step, "epoch": 0, "train_loss": loss} for step, loss in steps]
        return [*trained, {"step": STEPS - 1, "val_loss": 0.75}]

    assert "version_1" in assert_holds(logs / name, rows(BLOWN_UP))
    assert_holds(logs / name / "lightning_logs" / "version_0", rows(FALLING))


@pytest.mark.parametrize(("place", "prefix"), [("out", ""), ("out/runs", "train/")])
def test_the_trainers_last_checkpoint_and_its_events_are_read(place, prefix, logs, assert_holds):
    loss, norm = f"{prefix}loss", f"{prefix}grad_norm"
    rows = [{"step": step, loss: value, norm: 1} for step, value in enumerate(BLOWN_UP, 1)]
    # Older Trainers round the loss to four places.
    others = ["*epoch", "*learning_rate", "*train_*", "*total_flos"]
    assert_holds(logs / place, rows, "--atol=1e-4", *(f"--ignore={each}" for each in others))


@pytest.mark.parametrize(
    ("healthy", "broken"),
    [
        ("csv/lightning_logs/version_0", "csv"),
        ("board/lightning_logs/version_0", "board"),
        ("healthy", "out"),
        ("healthy/trainer_state.json", "out/runs"),
    ],
)
def test_check_and_report_know_the_hosts_names(healthy, broken, logs, stepwatch):
    assert stepwatch("check", logs / healthy).code == 0
    code, out, _ = stepwatch("check", logs / broken)
    assert code == 1
    assert "diverge" in out.partition("FAULT: ")[2].splitlines()[0].lower()
    assert stepwatch("report", logs / healthy, logs / broken).code == 0


def test_a_hosts_timings_are_compared_only_on_request_or_in_json_lines(logs, stepwatch, write_log):
    assert stepwatch("compare", logs / "again", logs / "healthy").code == 0
    assert stepwatch("compare", logs / "again", logs / "healthy", "--include=*").code == 1
    a, b = (write_log(f"{n}.jsonl", [{"step": 1, "a": 1, "train_runtime": n}]) for n in (1, 2))
    assert stepwatch("compare", a, b).code == 1


def test_a_folder_is_not_compared_with_its_own_log(logs, stepwatch):
    code, _, err = stepwatch("compare", logs / "healthy", logs / "healthy/trainer_state.json")
    assert code == 2
    assert "the golden file itself" in err


def test_an_early_checkpoint_says_that_it_is_one(logs, stepwatch):
    assert "saved at step 9 of 60" in stepwatch("check", logs / "out/checkpoint-9").err


def test_checkpoints_of_two_runs_are_named_but_a_copys_times_do_no_harm(logs, stepwatch, refusal):
    shutil.copytree(logs / "out", "out")
    os.utime("out/checkpoint-60/trainer_state.json", (0, 0))
    assert stepwatch("check", "out").err == "out: reading out/checkpoint-60/trainer_state.json\n"
    train("out", [5.0] * 3, save_strategy="steps", save_steps=3)
    assert "checkpoint-3/trainer_state.json and out/checkpoint-60/" in refusal("out")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_state_is_known_by_its_content(indent, logs, stepwatch, write_log):
    state = json.loads((logs / "healthy/trainer_state.json").read_text())
    state["log_history"][3] |= {"eval_confusion": [[1, 0]], "eval_text": "a", "none": None}
    write_log("golden.gz", gzip.compress(json.dumps(state, indent=indent).encode("utf-16")))
    code, _, err = stepwatch("compare", "golden.gz", logs / "healthy", "--include=*")
    assert code == 0
    assert "eval_confusion, eval_text and none that are not numbers" in err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('\n{\n"log_history": [', "line 3"),
        ('{\n"step": 1\n}', 'no list "log_history"'),
        ('{"log_history": [{"loss": 1}]}', 'entry 1 of "log_history": it has no "step"'),
        ('{"log_history": [{"step": -1}]}', "from 0 to 2**53"),
        ('{"log_history": ' + "[" * 200_000, "nested too deeply"),
        ('{"log_history": []}', "has no rows"),
    ],
    ids=lambda text: text[:30],
)
def test_a_broken_state_is_refused(text, cause, refusal):
    Path("state.json").write_text(text)
    assert cause in refusal("state.json")
