"""What users install works outside the checkout. `make packaging` runs these: they need pip."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CONSTRAINTS = ROOT / "constraints.txt"
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]


def example(name):
    return (ROOT / "examples" / f"{name}.py").read_text()


def plain_loop_with(sinks, before="", after=""):
    loop = example("plain_loop").replace("=optimizer)", f"=optimizer, sinks={sinks})")
    assert "sinks=" in loop
    return "\n".join([before, loop, after])


# Each program fails unless its extra really did the work.
PROGRAMS = {
    "lightning": example("with_lightning"),
    "tnt": example("with_tnt"),
    "accelerate": example("with_accelerate"),
    "deepspeed": example("with_deepspeed"),
    "transformers": """
import transformers as hf
from stepwatch.integrations.transformers import TransformersAdapter
model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
trainer = hf.Trainer(model, hf.TrainingArguments("out", report_to="none"), train_dataset=rows)
TransformersAdapter().attach(trainer)
trainer.train()
assert any("grad/l2" in entry for entry in trainer.state.log_history)
""",
    "fast": "import os; os.environ['STEPWATCH_KERNEL'] = 'numba'\n" + example("plain_loop"),
    "tensorboard": plain_loop_with(
        "[TensorBoardSink('board')]",
        "import pathlib; from stepwatch.integrations.tensorboard import TensorBoardSink",
        "assert b'grad/l2' in next(pathlib.Path('board').iterdir()).read_bytes()",
    ),
    "wandb": plain_loop_with(
        "[WandbSink()]",
        "import wandb; from stepwatch.integrations.wandb import WandbSink\n"
        "run = wandb.init(mode='offline')",
        "assert run.summary['grad/l2'] > 0; run.finish()",
    ),
    "mlflow": plain_loop_with(
        "[MLflowSink()]",
        "import os; os.environ['MLFLOW_ALLOW_FILE_STORE'] = 'true'\n"
        "import mlflow; from stepwatch.integrations.mlflow import MLflowSink\n"
        "mlflow.set_tracking_uri('file:' + os.path.abspath('store')); run = mlflow.start_run()",
        "assert mlflow.get_run(run.info.run_id).data.metrics['grad/l2'] > 0",
    ),
    "report": plain_loop_with(
        "[sw.JsonlSink('run.jsonl')]",
        "import pathlib, subprocess, sys",
        "command = pathlib.Path(sys.executable).with_name('stepwatch')\n"
        "subprocess.run([command, 'report', 'run.jsonl', '-o', 'run.html'], check=True)\n"
        "assert 'grad/l2' in pathlib.Path('run.html').read_text()",
    ),
}


def call(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


def install(environment, requirement):
    pip = [environment / "bin" / "python", "-m", "pip", "install", "--quiet"]
    call(*pip, "--constraint", CONSTRAINTS, requirement)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # Through the sdist.
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def with_only_torch(tmp_path_factory):
    environment = tmp_path_factory.mktemp("torch")
    call(sys.executable, "-m", "venv", environment)
    pins = CONSTRAINTS.read_text().splitlines()
    install(environment, next(pin for pin in pins if pin.startswith("torch==")))
    return environment


@pytest.fixture
def run_with(with_only_torch, tmp_path):
    def run(requirement, program):
        environment = tmp_path / "environment"
        call("cp", "-al", with_only_torch, environment)  # Hard links: pip replaces, never edits.
        install(environment, requirement)
        (tmp_path / "program.py").write_text(program)
        return call(environment / "bin" / "python", "program.py", cwd=tmp_path)

    yield run
    shutil.rmtree(tmp_path / "environment")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_plain_loop_needs_only_the_required_dependencies(source, wheel, run_with):
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    output = run_with(requirement, example("plain_loop"))
    assert "step 30  train/loss" in output
    assert "Warning" not in output


def test_pytest_finds_the_plugin(wheel, with_only_torch, tmp_path):
    environment = tmp_path / "environment"
    call("cp", "-al", with_only_torch, environment)
    install(environment, wheel)
    install(environment, "pytest")
    (folder := tmp_path / "project").mkdir()
    for file in (ROOT / "examples").glob("test_training.*"):
        shutil.copy(file, folder)
    # pytest rewrites the package of a plugin, which adds names to its modules.
    (folder / "test_names.py").write_text(
        "import stepwatch\ndef test(): assert all(map(str.isidentifier, stepwatch.__all__))"
    )
    assert "3 passed" in call(environment / "bin" / "python", "-m", "pytest", cwd=folder)
    shutil.rmtree(environment)


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev"}))
def test_each_extra_works_on_its_own(extra, wheel, run_with):
    output = run_with(f"{wheel}[{extra}]", PROGRAMS[extra])
    assert "Sink failed" not in output
