"""The real engine under the other hosts, and under `sw.watch` and `stepwatch run`."""

import copy
import json
import os
import re
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import stepwatch as sw
from tests.integrations.deepspeed.engines import (
    INSTALL,
    Mode,
    Net,
    Rows,
    assert_close,
    assert_weights,
    loader,
    optimizer_for,
    reference,
    require_install,
    run_checks,
    total_and_weight,
    weights_of,
)
from tests.support.hosts import Batches
from tests.support.ranks import on_forked_ranks

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/with_deepspeed.py"
MODULE = "tests.integrations.deepspeed.test_hosts"


def test_hosts_on_two_ranks_and_the_example(tmp_path):
    """In a new process, since the hosts look for DeepSpeed when they are imported."""
    output = python(tmp_path, "-c", f"from {MODULE} import main; main()").stdout
    losses = list(map(float, re.findall(r"train/loss (\S+)", output)))
    assert losses[-1] < losses[0] / 2


def main():
    for name in "deepspeed", "lightning", "tests.support.hugging_face", "tests.support.warm":
        import_module(name)
    checks = check_watch, check_lightning, check_accelerate, check_transformers
    on_forked_ranks(2, run_checks, checks)
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def check_watch():
    for mode in Mode(0), Mode(2), Mode(3, "fp16"):
        (steps, weights), engine, rows = reference(mode, 3), mode.engine(), Rows()
        with sw.watch(engine, engine.optimizer, sinks=[rows]) as watcher:
            for batch in loader(6):
                engine.backward(sw.weighted_loss(*total_and_weight(engine, batch)))
                engine.step()
        rows.assert_steps(steps, mode)
        assert_weights(engine, weights, mode)
        assert not watcher.findings


def check_lightning():
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    from stepwatch.integrations.lightning import LightningAdapter

    class OnCpu(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment  # Its own insists on CUDA.

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return sw.weighted_loss(*total_and_weight(self.net, batch))

        validation_step = training_step

        def configure_optimizers(self):
            return optimizer_for(self.net)

    def fit(mode, batches, steps, **options):
        config = mode.settings()
        del config["gradient_accumulation_steps"]
        devices = [torch.device("cpu", rank) for rank in (0, 1)]
        ranks = {"cluster_environment": TorchElasticEnvironment(), "parallel_devices": devices}
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=OnCpu(config=config, **ranks),
            accumulate_grad_batches=mode.window,
            max_steps=steps,
            callbacks=[LightningAdapter(sinks=[rows := Rows()])],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Module(), Batches(batches), Batches(loader(2)), **options)
        return trainer, rows

    dist.broadcast_object_list(folder := [os.path.abspath("lightning")])
    for mode in Mode(1), Mode(3):
        steps, weights = reference(mode, 3)
        trainer, rows = fit(mode, loader(4), 2)
        rows.assert_steps(steps[:2], mode)
        assert any("eval/loss" in row for row in rows.rows)
        trainer.save_checkpoint(folder[0])
        trainer, rows = fit(mode, loader(6, first=4), 3, ckpt_path=folder[0])
        rows.assert_steps(steps[2:], mode)
        assert rows.steps()[0]["step"] == 3
        assert_weights(trainer.strategy.model, weights, mode)


def new_accelerator_state():
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from accelerate.utils import DistributedType

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    # It would look for GPUs, and count one process without them.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


def check_accelerate():
    from accelerate import Accelerator, DeepSpeedPlugin

    from stepwatch.integrations.accelerate import AccelerateAdapter

    for mode in Mode(0), Mode(2), Mode(3):
        new_accelerator_state()
        plugin = DeepSpeedPlugin(hf_ds_config=mode.settings(), zero3_init_flag=False)
        accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=mode.window)
        (steps, weights), model, rows = reference(mode, 3), Net(), Rows()
        engine, optimizer = accelerator.prepare(model, optimizer_for(model))
        parts = {"accelerator": accelerator, "model": engine, "optimizer": optimizer}
        with AccelerateAdapter(**parts, sinks=[rows]) as loop:
            for batch in loop.epoch(loader(6)):
                with accelerator.accumulate(engine):
                    accelerator.backward(sw.weighted_loss(*total_and_weight(engine, batch)))
                    optimizer.step()
                    optimizer.zero_grad()
        rows.assert_steps(steps, mode)
        assert_weights(engine, weights, mode)


def check_transformers():
    import transformers as hf

    from stepwatch.integrations.transformers import TransformersAdapter
    from tests.support.hugging_face import quiet_arguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 7, "num_attention_heads": 2}
    start = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes))
    tokens = torch.randint(11, (10, 9))
    labels = tokens.masked_fill(torch.arange(9) > 7 * torch.arange(10)[:, None] % 9, -100)
    model, expected = copy.deepcopy(start), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for window in torch.arange(10).split(4):  # The last is short.
        logits = model(tokens[window]).logits[:, :-1]
        loss = F.cross_entropy(logits.flatten(0, 1), labels[window, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        expected.append({"train/loss": loss.item(), "grad/l2": norm.item()})
        optimizer.step()
        optimizer.zero_grad()

    def fit(mode, callbacks=None, resume=None):
        new_accelerator_state()
        arguments = quiet_arguments(
            folder[0],
            deepspeed=mode.settings(),
            use_cpu=False,
            ddp_backend=None,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            optim="sgd",
            learning_rate=0.2,
            max_grad_norm=0.5,
            save_strategy="steps",
            save_steps=2,
        )
        data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
        trainer = hf.Trainer(copy.deepcopy(start), arguments, train_dataset=data)
        TransformersAdapter(callbacks, sinks=[rows := Rows()]).attach(trainer)
        trainer.train(resume)
        for row in rows.steps():
            assert_close(row, expected[int(row["step"]) - 1], mode)
        found = weights_of(trainer.model_wrapped)
        torch.testing.assert_close(found, dict(model.named_parameters()))
        return [row["step"] for row in rows.steps()]

    dist.broadcast_object_list(folder := [os.path.abspath("transformers")])
    assert fit(Mode(3)) == [1, 2, 3]
    assert fit(Mode(2), [sw.MicrobatchLoss(scaling="host"), sw.GradientStats()]) == [1, 2, 3]
    assert fit(Mode(2), resume=f"{folder[0]}/checkpoint-2") == [3]


UNEDITED = """
import json, runpy, sys, torch
example = runpy.run_path(sys.argv[1])
engine, steps = example["make_engine"](), []
for tokens, labels in torch.utils.data.DataLoader(example["batches"](8), batch_size=None):
    loss = torch.nn.functional.cross_entropy(engine(tokens), labels)
    engine.backward(loss)
    engine.step()
    steps.append([loss.item(), float(engine.get_global_grad_norm() or 0)])
json.dump(steps, open("steps.json", "w"))
"""


def python(folder, *arguments):
    require_install()
    paths = os.pathsep.join(map(str, [ROOT, INSTALL]))
    environment = os.environ | {"PYTHONPATH": paths, "DS_ACCELERATOR": "cpu"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_command_follows_an_unedited_script(tmp_path):
    (tmp_path / "job.py").write_text(UNEDITED)
    done = python(tmp_path, "-m", "stepwatch", "run", "--strict", "--out", "out", "job.py", EXAMPLE)
    assert "Sequential in a plain loop" in done.stderr
    steps = torch.tensor(json.loads((tmp_path / "steps.json").read_text())).view(2, 4, 2)
    rows = map(json.loads, (tmp_path / "out/rows.jsonl").read_text().splitlines())
    rows = [row for row in rows if "train/loss" in row]
    assert [row["train/loss"] for row in rows] == pytest.approx(steps[:, :, 0].mean(1).tolist())
    assert [row["grad/l2"] for row in rows] == pytest.approx(steps[:, -1, 1].tolist())
