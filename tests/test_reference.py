"""The reference has every public name, extra and logged key."""

import inspect
import math
import re
import tomllib
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest
import torch

import stepwatch as sw
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches
from tests.support.released import make_routed_model

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
LISTED = [
    name
    for page in sorted(REFERENCE.glob("*.md"))
    for name in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)
]
KEY_ROWS = re.findall(r"^\| `.*", (REFERENCE / "keys.md").read_text(), re.MULTILINE)
CALLBACKS = [
    kind
    for name in sw.__all__
    if inspect.isclass(kind := getattr(sw, name)) and issubclass(kind, sw.Callback)
]


def resolve(name):
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


def public_names():
    for module in (sw, sw.metrics, sw.testing):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    for found in iter_modules(sw.integrations.__path__, "stepwatch.integrations."):
        if found.name.endswith((".adapter", ".deepspeed_engine", ".watching")):  # Shared parts.
            continue
        for name, value in vars(module := import_module(found.name)).items():
            is_own = getattr(value, "__module__", None) == found.name
            is_offered = name in getattr(module, "__all__", ())
            if is_offered or (is_own and re.fullmatch(r"[A-Z]\w+(Adapter|Sink)", name)):
                yield f"{found.name}.{name}"


def test_every_public_name_is_listed():
    listed = list(map(resolve, LISTED))
    assert [name for name in public_names() if resolve(name) not in listed] == []


@pytest.mark.parametrize("name", LISTED)
def test_a_docstring_has_what_the_site_shows(name):
    listed = resolve(name)
    assert "Example:" not in listed.__doc__, "Only an Examples: section is shown as code."
    if inspect.isfunction(listed) or listed in CALLBACKS:
        arguments = inspect.signature(listed).parameters
        assert [each for each in arguments if not re.search(rf"\b{each}: ", listed.__doc__)] == []


def test_every_extra_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = re.findall(r"^\| `(\w+)` \|", (REFERENCE / "index.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(project["optional-dependencies"])


def key_rows_of(callback):
    """The rows of a docstring's table of keys, as the reference's one table has them."""
    name = callback.__name__
    (page,) = [p.name for p in REFERENCE.glob("*.md") if f"::: stepwatch.{name}\n" in p.read_text()]
    table = inspect.getdoc(callback).partition("| Key | Value |\n|---|---|\n")[2].split("\n\n")[0]
    return [f"{row} [`{name}`]({page}#stepwatch.{name}) |" for row in table.splitlines()]


def test_the_table_of_keys_is_that_of_the_docstrings():
    assert set(KEY_ROWS) == {row for callback in CALLBACKS for row in key_rows_of(callback)}


class BreaksAStep(sw.Callback):
    def on_gradients_ready(self, state):
        next(state.model.parameters()).grad.fill_(math.nan)


def two_rates(model):
    first, *others = model.parameters()
    return torch.optim.SGD([{"params": [first], "lr": 0.01}, {"params": others}], lr=0.1)


@pytest.mark.filterwarnings("ignore:.*Guard")
def test_the_keys_that_a_run_logs_are_in_the_table():
    arguments = {
        sw.GradientStats: {"by": "tensor"},
        sw.NonFiniteGuard: {"action": "skip"},
        sw.RouterStats: {"top_k": 2},
        sw.SpikeGuard: {"keys": "grad/l2", "stop_on": []},
        sw.TensorStats: {"source": "output", "stats": ["rms", "std"], "by": "tensor"},
        sw.Throughput: {"flops_per_step": 1, "peak_flops": 1},
    }
    callbacks = [BreaksAStep(at=3), *(kind(**arguments.get(kind, {})) for kind in CALLBACKS)]
    job = Job(make_batches([2, 5] * 6), callbacks, make_routed_model(), optimizer=two_rates)
    job.window, job.eval_loader = 2, make_batches([3])
    logged = {key for row in run("loop", job).rows for key in row} - {"step"}

    cells = " ".join(row.split(" | ")[0] for row in KEY_ROWS).replace("<source>", "output")
    patterns = [re.sub(r"<\w+>", ".+", key) for key in re.findall(r"`(.*?)`", cells)]
    assert {"eval/loss", "nonfinite/skipped_steps", "optimizer/lr/1", "throughput/mfu"} < logged
    assert [key for key in logged if not re.fullmatch("|".join(patterns), key)] == []
