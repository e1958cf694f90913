"""Megatron Core on four ranks, against the whole model in one process."""

import warnings

import pytest
import torch

import stepwatch as sw
from stepwatch.integrations.megatron import MegatronAdapter
from tests.integrations.megatron import reference
from tests.integrations.megatron.engine import CLIP, Job, Training, forward_step, install
from tests.support.ranks import on_ranks

RANKS, STEPS = 4, (1, 2)
PER_TOKEN = {"calculate_per_token_loss": True}
GATED = {"gated_linear_unit": True, "qk_layernorm": True, "num_query_groups": 2}
EXPERTS = {"num_moe_experts": 4, "add_bias_linear": False}
EXPERTS |= {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 500}
FREEING = {"deallocate_pipeline_outputs": True}

JOBS = {
    "bf16": Job(dtype=torch.bfloat16, tied=False, wrapper={"grad_reduce_in_fp32": True}),
    "bf16 gradients": Job(dtype=torch.bfloat16, sharded=True, config=PER_TOKEN),
    "tensor": Job(tensor=2, sharded=True, config=GATED),
    "tensor and pipeline": Job(tensor=2, pipeline=2, positions="rope", config=PER_TOKEN | FREEING),
    "chunks": Job(pipeline=2, chunks=2, sharded=True, microbatches=4, config={"num_layers": 4}),
}
# Without Transformer Engine, the routers of 0.16.1 raise a NameError.
FURTHER_JOBS = {
    "data": Job(),
    "overlap": Job(sharded=True, wrapper=OVERLAP),
    "mean of means": Job(pipeline=2),
    "sequence": Job(tensor=2, sequence=True),
    "experts": Job(expert=2, sharded=True, config=EXPERTS),
    "split experts": Job(
        tensor=2, sequence=True, expert=2, config=EXPERTS | {"moe_z_loss_coeff": None}
    ),
    "experts, per token": Job(expert=2, pipeline=2, config=EXPERTS | PER_TOKEN),
}
# Where all kinds of module are watched. Elsewhere it is the layers, and the leaves outside them.
INSIDE_LAYERS = "tensor", "sequence", "experts"


def references(rank, version, jobs):
    install(version)
    return {
        name: reference.train(
            job, RANKS // job.tensor // job.pipeline, STEPS, by_token=name != "mean of means"
        )
        for name, job in jobs.items()
    }


def callbacks(name):
    match, last = "*" if name in INSIDE_LAYERS else None, {"by": "tensor", "at": STEPS[-1:]}
    return [
        sw.MicrobatchLoss("host" if name == "mean of means" else "weight"),
        sw.GradientStats(),
        sw.EmptyDataloaderGuard(),
        sw.OptimizerStats(every=1),
        sw.TensorStats("param", reference.STATISTICS, **last),
        sw.TensorStats("grad", reference.STATISTICS, name="gradient", **last),
        sw.TensorStats("optimizer.exp_avg", reference.STATISTICS, name="moment", **last),
        *(
            sw.TensorStats(source, ["l2", "mean_row_l2"], match=match, **last)
            for source in ("input", "output", "output_grad")
        ),
    ]


def train(name, job, first, last):
    training, sink = Training(job, first), sw.MemorySink()
    options = {"model": training.chunks, "optimizer": training.optimizer, "sinks": [sink]}
    with (
        warnings.catch_warnings(record=True) as caught,
        MegatronAdapter(callbacks(name), **options) as adapter,
    ):
        function = adapter.forward_step(forward_step)
        norms = [float(training.step(function, step)[1]) for step in STEPS]
    return sink.rows, norms, training.errors(last), [str(each.message) for each in caught]


def sampled_medians(**split):
    """The tensors are larger than the sample, whose elements are chosen by their positions."""
    torch.manual_seed(0)
    config = {"num_layers": 1, "hidden_size": 64, "ffn_hidden_size": 1100}
    training, sink = Training(Job(**split, config=config | GATED)), sw.MemorySink()
    stats = sw.TensorStats("param", "median", match="*linear_fc?.weight", by="tensor", every=1)
    options = {"model": training.chunks, "optimizer": training.optimizer, "sinks": [sink]}
    with MegatronAdapter([stats], **options) as adapter:
        training.step(adapter.forward_step(forward_step), 1)
    assert len(sink.rows[0]) == 4
    return sink.rows[0]


def train_all(rank, version, jobs, weights):
    install(version)
    if version == "0.19.2":
        assert sampled_medians() == sampled_medians(tensor=2, sharded=True)
    return {name: train(name, job, *weights[name]) for name, job in jobs.items()}


def check(name, job, expected, rows, norms, errors, warned):
    narrow = job.dtype == torch.bfloat16
    assert not warned
    assert max(errors.values()) < (1e-3 if narrow else 1e-6), errors
    close = {"rel": 0.05 if narrow else 1e-4, "abs": 1e-7}
    for row, wanted, norm in zip(rows, expected, norms, strict=False):
        assert row["train/weight"] == wanted["train/weight"]
        assert row["train/loss"] == pytest.approx(wanted["train/loss"], 1e-3 if narrow else 1e-6)
        assert row["grad/l2"] == pytest.approx(wanted["gradient/l2"], 1e-2 if narrow else 1e-5)
        assert row["grad/l2"] == pytest.approx(norm, 1e-6)
        assert row["optimizer/grad_l2"] == pytest.approx(CLIP, 1e-5)
        assert (row["optimizer/clipped"], row["optimizer/lr"]) == (1, 0.01)
    found = {key: value for key, value in rows[len(STEPS) - 1].items() if key.count("/") == 2}
    assert found == pytest.approx({key: expected[-1][key] for key in found}, **close)
    wanted = [key for key in expected[-1] if key.count("/") == 2 and is_watched(name, key)]
    assert sorted(set(wanted) - found.keys()) == []


def is_watched(name, key):
    source, statistic, module = key.split("/")
    if source in ("param", "gradient", "moment"):
        return True
    outer = module.rpartition(".")[0] == "decoder.layers" or module == "output_layer"
    return statistic == "l2" and (outer or (module and name in INSIDE_LAYERS))


@pytest.mark.parametrize("version", ["0.16.1", "0.19.2"])
def test_every_split_trains_and_measures_as_the_whole_model(version):
    jobs = JOBS | (FURTHER_JOBS if version == "0.19.2" else {})
    (expected,) = on_ranks(1, references, version, jobs)
    weights = {name: each[1:] for name, each in expected.items()}
    for results in on_ranks(RANKS, train_all, version, jobs, weights):
        for name, job in jobs.items():
            check(name, job, expected[name][0], *results[name])
