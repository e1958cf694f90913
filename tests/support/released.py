"""A user's code behind the fixtures of releases. Their files name this module and its classes."""

import math

import pytest
import torch
import transformers
from torch import nn
from torchmetrics import CatMetric, MeanMetric

import stepwatch as sw
from stepwatch.metrics import GradientStatistics, RatioOfSums, TensorStatistics, UnderflowFraction
from tests.conformance.test_resume import Resumable
from tests.support.jobs import Job, make_batches, make_model

# Each callback of 0.1.0, and the arguments that it needs.
BUILT_INS = {
    sw.MicrobatchLoss: (),
    sw.GradientStats: (),
    sw.TensorStats: ("output", "rms"),
    sw.RouterStats: (2,),
    sw.DeviceMemory: (),
    sw.Throughput: (),
    sw.EmptyDataloaderGuard: (),
    sw.NonFiniteGuard: (),
    sw.SpikeGuard: (),
    sw.ExpectationGuard: (),
    sw.UnevenDataGuard: (),
    sw.StallGuard: (),
}
HOSTS = ["loop", "tnt", "lightning", "transformers"]
SAVED_STEP = 12


def assert_same_rows(rows, expected):
    """Times and sizes differ from run to run, so only their keys are compared."""

    def steady(row):
        return {k: 0 if k.startswith(("throughput/", "memory/")) else v for k, v in row.items()}

    assert rows
    for row, other in zip(rows, expected, strict=True):
        assert steady(row) == pytest.approx(steady(other), nan_ok=True)


class Router(nn.Module):
    def forward(self, x):
        sw.observe("router/scores", x.softmax(-1)[None])
        return x.tanh()


def make_routed_model():
    model = make_model()
    model[1] = Router()
    return model


class Perplexity(RatioOfSums):
    def compute(self):
        return super().compute().exp()


class Spread(sw.Statistic):
    def reduce(self, x):
        return sw.Max(x), sw.Min(x), sw.Sum(x), sw.Count(x), sw.Moments(x), sw.Sample(x)

    def finish(self, highest, lowest, *_):
        return highest - lowest


class Counts(sw.Callback):
    """Gives a built-in some state, which a checkpoint keeps under the built-in's name."""

    steps = 0

    def on_train_step_end(self, state):
        self.steps += 1
        state.log(f"steps/{type(self).__name__}", self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state_dict):
        self.steps = state_dict["steps"]


class CountedGradients(Counts, sw.GradientStats):
    pass


class CountedRouters(Counts, sw.RouterStats):
    pass


class CountedOutputs(Counts, sw.TensorStats):
    pass


class Targets(sw.Callback):
    """Holds metrics of every kind, and one that is never reset, in either phase."""

    def __init__(self, key):
        super().__init__()
        self.key, self.seen = key, RatioOfSums()
        self.metrics = {
            "mean": MeanMetric(),
            "ratio": RatioOfSums(),
            "gradients": GradientStatistics(),
            "tensor": TensorStatistics(["l2", "std", "median", "mean_column_l2", Spread()]),
        }
        self.firsts = CatMetric()

    def on_microbatch_end(self, state):
        values = state.batch[self.key].nan_to_num().reshape(len(state.batch["y"]), -1)
        for metric in self.metrics.values():
            metric.update(values)
        self.firsts.update(values[0, 0])
        self.seen.update(len(values), 0)

    def on_epoch_end(self, state):
        prefix = f"{state.phase}/{self.key}"
        for name, metric in self.metrics.items():
            state.log(f"{prefix}/{name}", metric)
        state.log(f"{prefix}/seen", self.seen.total)
        state.log(f"{prefix}/firsts", self.firsts.compute())


def make_job(**options):
    """Two epochs of 7 steps, in which each guard has something to remember by `SAVED_STEP`."""
    batches = make_batches([2, 9, 5, 3, 7, 1, 4] * 2)
    batches[2]["y"][0] = math.nan
    callbacks = [
        sw.MicrobatchLoss(),
        CountedGradients(),
        CountedOutputs("output", ["rms", "std"]),
        sw.TensorStats("update", "l2", at=1),
        CountedRouters(2, every=SAVED_STEP + 1),
        sw.DeviceMemory(),
        sw.Throughput(at=SAVED_STEP + 2),
        sw.EmptyDataloaderGuard(),
        sw.NonFiniteGuard(action="skip"),
        sw.SpikeGuard(window=10, sigmas=0.1, tolerance=100),
        sw.ExpectationGuard(14, ends={"update/l2": (0, None)}, gradients=True),
        sw.UnevenDataGuard(),
        sw.StallGuard(),
        Targets("x"),
        Targets("y"),
    ]
    loader = Resumable(batches, 2 * SAVED_STEP % len(batches))
    options |= {"window": 2, "epochs": 2, "eval_loader": make_batches([3, 4], seed=3)}
    return Job(loader, callbacks, make_routed_model(), **options)


def make_metrics():
    names = ["l2", "rms", "mean", "absmean", "min", "max", "absmax", "std", "kurtosis", "median"]
    names += ["zero_fraction", "nonfinite", "mean_row_l2", "mean_column_l2", "entropy"]
    return {
        "ratio": RatioOfSums(),
        "perplexity": Perplexity(),
        "gradients": GradientStatistics(),
        "tensor": TensorStatistics([*names, UnderflowFraction(0.5), Spread()]),
        "single": Spread().as_metric(),
    }


class Measured(nn.Module):
    """A model with metrics of its own."""

    def __init__(self):
        super().__init__()
        self.net, self.metrics = make_routed_model(), nn.ModuleDict(make_metrics())

    def forward(self, x):
        for metric in self.metrics.values():
            metric.update(x)
        return self.net(x)

    def values(self):
        values = {}
        for key, metric in self.metrics.items():
            result = metric.compute()
            named = result if isinstance(result, dict) else {"value": result}
            values |= {f"{key}/{name}": value.item() for name, value in named.items()}
        return values


class Words(transformers.PreTrainedModel):
    """A stock model's pickle would name far more of transformers, which changes too."""

    def __init__(self):
        super().__init__(transformers.PreTrainedConfig())
        torch.manual_seed(1)
        self.table = nn.Embedding(24, 24)

    def forward(self, input_ids, labels, **kwargs):
        logits = self.table(input_ids)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}
