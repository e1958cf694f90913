"""Callbacks, sinks and layouts from a `LightningCLI` YAML file, and from the one that it saves."""

import inspect
import json
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import stepwatch as sw
from stepwatch.integrations.lightning import LightningAdapter
from tests.support.hosts import QUIET_TRAINER, Batches
from tests.support.jobs import make_batches, make_model, sgd, weighted

EXPORTED = {name: kind for name in sw.__all__ if inspect.isclass(kind := getattr(sw, name))}
CALLBACKS = [name for name, kind in EXPORTED.items() if issubclass(kind, sw.Callback)]
# What a callback needs, and arguments of each type that YAML has no plain form for.
ARGUMENTS = {
    "TensorStats": {"source": "output", "stats": ["l2", "absmax"], "match": "0", "at": [1, 2]},
    "GradientStats": {"by": "layer", "every": 2},
    "MicrobatchLoss": {"scaling": "microbatch"},
    "RouterStats": {"top_k": 2, "match": "*.gate"},
    "ExpectationGuard": {"min_steps": 2, "stays": {"grad/l2": [0, None]}, "gradients": True},
    "NonFiniteGuard": {"action": "skip", "save_batch": "batch.pt"},
    "SpikeGuard": {"keys": ["grad/l2"], "stop_on": "train/loss"},
}


def spec(name, **arguments):
    return {"class_path": name if "." in name else f"stepwatch.{name}", "init_args": arguments}


def adapter_from(**arguments):
    """Parse a configuration, save it, and build the adapter from what was saved."""
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_argument("--adapter", type=pl.Callback)
    given = {"adapter": spec("stepwatch.integrations.lightning.LightningAdapter", **arguments)}
    saved = parser.dump(parser.parse_string(yaml.safe_dump(given)), skip_unset=False)
    again = parser.parse_string(saved)
    assert parser.dump(again, skip_unset=False) == saved
    adapter = parser.instantiate(again).adapter
    assert isinstance(adapter, LightningAdapter)
    return adapter, yaml.safe_load(saved)["adapter"]["init_args"]


@pytest.mark.parametrize("name", CALLBACKS)
def test_every_callback_with_every_argument(name):
    arguments = ARGUMENTS.get(name, {})
    adapter, saved = adapter_from(callbacks=[spec(name, **arguments)])
    (callback,) = adapter._host._settings.callbacks
    assert type(callback) is EXPORTED[name]
    written = saved["callbacks"][0].get("init_args", {})
    assert written.keys() == inspect.signature(EXPORTED[name]).parameters.keys()
    assert written.items() >= arguments.items()
    assert callback._schedule == EXPORTED[name](**arguments)._schedule


def test_layouts_and_graphs():
    layouts = {
        "a": spec("Sharded", dim=-1),
        "b.*": spec("FlatShard", shape=[4, 2], start=3),
        "c": spec("Tied", to="a"),
        "d": spec("Owned"),
        "output:e": spec("Replicated"),
    }
    adapter, _ = adapter_from(layouts=layouts, graphs={"modules": ["blocks.*.ffn"]})
    assert adapter._host._settings.layouts == {
        "a": sw.Sharded(-1),
        "b.*": sw.FlatShard([4, 2], 3),
        "c": sw.Tied("a"),
        "d": sw.Owned(),
        "output:e": sw.Replicated(),
    }
    assert adapter._host._settings.graphs == sw.GraphPlan(modules=["blocks.*.ffn"])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ConsoleSink", {}),
        ("MemorySink", {}),
        ("JsonlSink", {"path": "run.jsonl"}),
        ("stepwatch.integrations.tensorboard.TensorBoardSink", {"log_dir": "logs"}),
        ("stepwatch.integrations.wandb.WandbSink", {"close_timeout": 5}),
        ("stepwatch.integrations.mlflow.MLflowSink", {"tracking_uri": "sqlite:///runs.db"}),
    ],
)
def test_every_sink(name, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter, saved = adapter_from(sinks=[spec(name, **arguments)])
    assert name.endswith(type(adapter._host.sinks[0]).__name__)
    assert saved["sinks"][0].get("init_args", {}).items() >= arguments.items()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def training_step(self, batch, _):
        return weighted(self.net, batch)

    def configure_optimizers(self):
        return sgd(self)

    def train_dataloader(self):
        return Batches(make_batches([2, 3, 4, 5]))


class Doubled(sw.Statistic):
    def reduce(self, x):
        return sw.Sum(2 * x)

    def finish(self, total):
        return total


def only_first(name):
    return "first" if name.startswith("net.0") else None


CONFIG = """
seed_everything: false
trainer:
  max_epochs: 1
  callbacks:
    - class_path: stepwatch.integrations.lightning.LightningAdapter
      init_args:
        report_every: 3
        failure_file: failure.json
        sinks:
          - class_path: stepwatch.JsonlSink
            init_args: {path: run.jsonl}
        callbacks:
          - class_path: stepwatch.MicrobatchLoss
"""
# The arguments of a GradientStats, and the steps at which it then measures.
SCHEDULES = {
    "": [1, 2, 3, 4],
    "every: 2": [2, 4],
    "every: null": [],
    "every: None": [],
    "every: ''": [],
    "at: [1, 3]": [1, 3],
    "every: 'None', at: '1,3'": [1, 3],
    "every: '2', at: ''": [2, 4],
    "at: None": [1, 2, 3, 4],
}
# The arguments of a TensorStats, and a key that it then logs.
SELECTIONS = {
    "stats: l2, by: layer, match: net.0": "l2/net.0",
    "stats: [l2], by: layer, match: torch.nn.Tanh": "l2/net.1",
    f"stats: [l2], by: {__name__}.only_first": "l2/first",
    f"stats: [l2, {{class_path: {__name__}.Doubled}}]": "doubled",
}


def entry(kind, arguments):
    return f"          - {{class_path: stepwatch.{kind}, init_args: {{{arguments}}}}}\n"


def fit(config):
    options = {"trainer_defaults": QUIET_TRAINER, "save_config_kwargs": {"overwrite": True}}
    LightningCLI(Model, args=["fit", "--config", config], **options)
    log = Path("run.jsonl")
    rows = list(map(json.loads, log.read_text().splitlines()))
    log.unlink()
    return rows


def test_a_fit_from_a_file_and_from_the_one_that_it_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    entries = [entry("GradientStats", f"name: g{i}, {text}") for i, text in enumerate(SCHEDULES)]
    for i, text in enumerate(SELECTIONS):
        entries.append(entry("TensorStats", f"source: output, name: t{i}, {text}"))
    Path("given.yaml").write_text(CONFIG + "".join(entries))

    rows = fit("given.yaml")
    for i, (text, steps) in enumerate(SCHEDULES.items()):
        assert [row["step"] for row in rows if f"g{i}/l2" in row] == steps, text
    for i, key in enumerate(SELECTIONS.values()):
        assert f"t{i}/{key}" in rows[0]
    assert fit("config.yaml") == rows
