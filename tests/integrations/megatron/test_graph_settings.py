"""Graph plans, and Megatron's settings for them.

The `check_*` functions need a real Megatron. They run in a process for each version.
"""

import copy
import dataclasses
import enum
import itertools
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from stepwatch.integrations.megatron import apply_graph_plan, graph_plan
from stepwatch.taps.graph_plan import GraphPlan
from tests.support.ranks import on_ranks

OLDEST, OLD, NEW = "0.14.0", "0.16.1", "0.19.2"
LOCAL = {"cuda_graph_impl": "local"}
ENGINE = {"cuda_graph_impl": "transformer_engine"}
ENABLE = {"enable_cuda_graph": True}
EXTERNAL = {"external_cuda_graph": True}

OFF = GraphPlan(False, False, ())
LAYERS = GraphPlan(True, False, ())
FULL = GraphPlan(True, True, ())
ATTN = GraphPlan(True, False, ("attn",))
ATTN_MLP = GraphPlan(True, False, ("attn", "mlp"))
ATTN_LAYERS = GraphPlan(True, False, ("attn",), whole_layers=True)
ROUTER = GraphPlan(True, False, ("moe_router",))
ROUTING = GraphPlan(True, False, ("moe_router", "moe_preprocess"))

SINCE_OLDEST = [
    ({"enable_cuda_graph": False}, OFF),
    ({"cuda_graph_scope": "attn"}, OFF),
    (ENABLE, LAYERS),
    (EXTERNAL | {"cuda_graph_scope": "full"}, LAYERS),
    (EXTERNAL | {"cuda_graph_scope": "attn"}, ATTN),
    (ENABLE | {"cuda_graph_scope": "attn"}, ATTN_LAYERS),
    (ENABLE | {"cuda_graph_scope": "full_iteration"}, FULL),
]
SINCE_OLD = [
    (LOCAL | {"cuda_graph_scope": None}, LAYERS),
    (ENGINE | {"cuda_graph_scope": []}, LAYERS),
    (ENGINE | {"cuda_graph_scope": "mlp,attn"}, ATTN_MLP),
    (ENGINE | {"cuda_graph_scope": ["moe_router"]}, ROUTER),
    (LOCAL | {"cuda_graph_scope": ["moe_preprocess"]}, ROUTING),
    (LOCAL | {"cuda_graph_scope": ["full_iteration"]}, FULL),
]
SINCE_NEW = [
    ({"cuda_graph_impl": "full_iteration"}, FULL),
    ({"cuda_graph_modules": "full_iteration"}, FULL),
    ({"cuda_graph_modules": "attn"}, OFF),
    (LOCAL | {"cuda_graph_modules": ""}, LAYERS),
    (ENGINE | {"cuda_graph_modules": "attn,mlp"}, ATTN_MLP),
    (ENGINE | {"cuda_graph_modules": "full", "cuda_graph_scope": "attn"}, ATTN),
    (LOCAL | {"cuda_graph_modules": "full_iteration_inference"}, OFF),
    (LOCAL | {"inference_cuda_graph_scope": "block"}, OFF),
    (LOCAL | {"cuda_graph_modules": "attn,full_iteration_inference"}, ATTN_LAYERS),
]
CASES = {
    OLDEST: SINCE_OLDEST,
    OLD: SINCE_OLDEST + SINCE_OLD,
    NEW: SINCE_OLDEST + SINCE_OLD + SINCE_NEW,
}
CONTRADICTIONS = [
    (ENABLE | EXTERNAL, "two implementations"),
    (ENABLE | ENGINE, "two implementations"),
    (EXTERNAL | {"cuda_graph_scope": "full_iteration"}, "layers only"),
    (ENGINE | {"cuda_graph_modules": "full_iteration_inference"}, "layers only"),
    ({"cuda_graph_impl": "full_iteration", "cuda_graph_modules": "attn"}, "no other scope"),
    (LOCAL | {"cuda_graph_scope": "full_iteration,attn"}, "no other scope"),
    (LOCAL | {"cuda_graph_scope": "full_iteration,full_iteration_inference"}, "no other scope"),
    (LOCAL | {"cuda_graph_scope": "full,attn"}, "Give it alone"),
    (LOCAL | {"cuda_graph_scope": "attn", "cuda_graph_modules": "mlp"}, "replaces"),
    (ENGINE | {"cuda_graph_scope": "moe,moe_router"}, "already holds"),
    (ENGINE | {"cuda_graph_scope": "moe_preprocess"}, "needs moe_router"),
    (LOCAL | {"cuda_graph_scope": "atn"}, "unknown value 'atn'"),
    (LOCAL | {"cuda_graph_modules": [2]}, "unknown value '2'"),
    ({"cuda_graph_impl": "te"}, "unknown value 'te'"),
]


@pytest.mark.parametrize(("settings", "plan"), CASES[NEW])
def test_reads_mappings_and_objects(settings, plan):
    assert graph_plan(settings) == plan
    assert graph_plan(SimpleNamespace(**{"enable_cuda_graph": False} | settings)) == plan


@pytest.mark.parametrize("members", ["full_iteration attn mlp", "attn mlp moe"])
def test_matches_enum_members_by_name(members):
    scope = enum.Enum("Scope", members)
    assert graph_plan(ENGINE | {"cuda_graph_scope": scope.attn}) == ATTN
    assert graph_plan(ENGINE | {"cuda_graph_scope": (scope.mlp, "attn")}) == ATTN_MLP


@pytest.mark.parametrize(("settings", "message"), CONTRADICTIONS)
def test_refuses_contradictions(settings, message):
    with pytest.raises(ValueError, match=message):
        graph_plan(settings)


def test_refuses_text_for_a_flag():
    with pytest.raises(ValueError, match="enable_cuda_graph must be True or False"):
        graph_plan({"enable_cuda_graph": "false"})


@pytest.mark.parametrize(
    "config", [None, "config.yaml", SimpleNamespace(config=LOCAL), {}, {"model": {"num_layers": 2}}]
)
def test_refuses_what_is_no_config(config):
    with pytest.raises(TypeError, match="Pass the TransformerConfig"):
        graph_plan(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": LOCAL}, r"Pass config\['model'\]"),
        ({"cuda-graph-impl": "local"}, "mean 'cuda_graph_impl'"),
        ({"--enable-cuda-graph": True}, "mean 'enable_cuda_graph'"),
        (LOCAL | {"cuda_graph_scopes": "attn"}, "mean 'cuda_graph_scope'"),
        (
            SimpleNamespace(enable_cuda_graph=False, cudagraph_impl="local"),
            "mean 'cuda_graph_impl'",
        ),
    ],
)
def test_refuses_settings_that_would_be_overlooked(config, message):
    with pytest.raises(ValueError, match=message):
        graph_plan(config)
    with pytest.raises(ValueError, match=message):
        apply_graph_plan(FULL, config)


@pytest.mark.parametrize(
    ("config", "plan", "written"),
    [
        ({}, OFF, {"cuda_graph_impl": "none", "cuda_graph_scope": []}),
        ({}, FULL, LOCAL | {"cuda_graph_scope": ["full_iteration"]}),
        (ENGINE | {"cuda_graph_scope": "attn"}, LAYERS, ENGINE | {"cuda_graph_scope": []}),
        ({"cuda_graph_modules": []}, ATTN, ENGINE | {"cuda_graph_modules": ["attn"]}),
        (ENABLE, ATTN, EXTERNAL | {"enable_cuda_graph": False, "cuda_graph_scope": "attn"}),
        (LOCAL | {"inference_cuda_graph_scope": "block"}, OFF, {}),
    ],
)
def test_writes_in_the_spelling_of_the_config(config, plan, written):
    changed = dict(config)
    apply_graph_plan(plan, changed)
    assert changed == config | written


@pytest.mark.parametrize(
    ("config", "plan", "message"),
    [
        (ENABLE, ATTN_MLP, "only region is attn"),
        (LOCAL, GraphPlan(modules=["blocks.*"]), "not module names"),
        (LOCAL, GraphPlan(modules=["moe", "moe_router"]), "already holds"),
        (LOCAL, GraphPlan(modules=["moe_router"], whole_layers=True), "No Megatron setting"),
    ],
)
def test_a_plan_that_cannot_be_written_changes_nothing(config, plan, message):
    changed = dict(config)
    with pytest.raises(ValueError, match=message):
        apply_graph_plan(plan, changed)
    assert changed == config


LAYER = "decoder.layers.3"
QKV = f"{LAYER}.self_attention.linear_qkv"
DENSE = f"{LAYER}.mlp.linear_fc1"
GATE = f"{LAYER}.mlp.router"
EXPERT = f"{LAYER}.mlp.experts.linear_fc1"
SHARED = f"{LAYER}.mlp.shared_experts.linear_fc1"
MIXER = f"{LAYER}.mixer.in_proj"
IN_DOUBT = {LAYER, f"{LAYER}.custom_norm", "mtp.layers.0.mtp_model_layer.mlp.router"}
INSIDE = {QKV, DENSE, GATE, EXPERT, SHARED, MIXER} | IN_DOUBT
OUTSIDE = {"embedding.word_embeddings", "decoder.final_layernorm", "output_layer"}


@pytest.mark.parametrize("prefix", ["", "module.module."])
@pytest.mark.parametrize(
    ("plan", "covered"),
    [
        (OFF, set()),
        (FULL, INSIDE | OUTSIDE),
        (LAYERS, INSIDE),
        (ATTN_LAYERS, INSIDE),
        (ATTN, {QKV} | IN_DOUBT),
        (ROUTER, {GATE, SHARED} | IN_DOUBT),
        (GraphPlan(modules=["moe"]), {GATE, SHARED, EXPERT} | IN_DOUBT),
        (GraphPlan(modules=["mamba", "output_layer"]), {MIXER, "output_layer"} | IN_DOUBT),
        (GraphPlan(modules=["layers.*.linear_fc1"]), {DENSE, EXPERT, SHARED}),
        (GraphPlan(modules="self_attention"), {QKV}),
        (GraphPlan(modules=["*"]), INSIDE | OUTSIDE),
    ],
)
def test_covers(plan, covered, prefix):
    assert {name for name in INSIDE | OUTSIDE if plan.covers(prefix + name)} == covered


def test_own_names_match_whole_components():
    plan = GraphPlan(modules=["blocks.1", "heads.[cls]"])
    names = ["blocks", "blocks.1", "blocks.1.up", "blocks.10", "heads.[cls].out"]
    assert [plan.covers(name) for name in names] == [False, True, True, False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"enabled": ["attn"]}, "True or False"),
        ({"modules": [object()]}, "must be names"),
        ({"enabled": False, "full_iteration": True}, "captures nothing"),
        ({"full_iteration": True, "modules": ["attn"]}, "either"),
        ({"whole_layers": True}, "Leave it out"),
    ],
)
def test_refuses_an_impossible_plan(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GraphPlan(**arguments)


@pytest.mark.parametrize("version", CASES)
def test_real_transformer_config(version):
    install = Path(sys.prefix, "megatron", version)
    if not (install / "megatron").is_dir():
        pytest.fail(f"megatron-core {version} is not in {install}. Run `make test` to install it.")
    on_ranks(1, check_version, version, install)


def build(settings):
    from megatron.core.transformer import TransformerConfig

    model = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2}
    dense_and_moe = {"num_moe_experts": 2, "moe_layer_freq": [0, 1], "add_bias_linear": False}
    return TransformerConfig(**model, **dense_and_moe, **copy.deepcopy(settings))


def graph_fields(config):
    names = (field.name for field in dataclasses.fields(config))
    return {name: getattr(config, name) for name in names if "cuda_graph" in name}


def check_reading(version):
    assert graph_plan(build({})) == graph_plan(vars(build({}))) == OFF
    for settings, plan in CASES[version]:
        config = build(settings)
        assert graph_plan(config) == graph_plan(vars(config)) == plan, settings
    lone_scope = build({"cuda_graph_scope": "full_iteration"})
    assert graph_plan(lone_scope) == (FULL if version == NEW else OFF)


def check_writing(version):
    plans = {plan for _, plan in CASES[version]}
    for (start, before), plan in itertools.product(CASES[version], plans):
        config, mapping = build(start), dict(start)
        apply_graph_plan(plan, config)
        assert graph_plan(config) == plan, (start, plan)
        if plan != before:
            # Megatron's own validation accepts what was written, and has nothing to convert.
            written = graph_fields(config)
            assert graph_fields(build(written)) == written, (start, plan)
        if version == NEW and plan in (OFF, LAYERS, FULL, ATTN):
            apply_graph_plan(plan, mapping)
            assert graph_plan(build(mapping)) == plan, (start, plan)


def check_new_megatron_refuses_the_same():
    for settings, _ in CONTRADICTIONS:
        with pytest.raises((AssertionError, KeyError)):
            build(settings)


def check_version(rank, version, install):
    assert "megatron" not in sys.modules
    sys.path.insert(0, str(install))
    warnings.simplefilter("ignore")
    from megatron.core import __version__

    assert __version__.startswith(version), __version__
    check_reading(version)
    check_writing(version)
    if version == NEW:
        check_new_megatron_refuses_the_same()
