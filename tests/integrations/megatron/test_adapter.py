"""What happens around Megatron Core's steps, on two ranks. All cases share the processes."""

import dataclasses
import math
import warnings
from functools import partial
from unittest import mock

import pytest
import torch

import stepwatch as sw
from examples import with_megatron
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.integrations.megatron import MegatronAdapter
from tests.integrations.megatron.engine import Job, Training, forward_step, install
from tests.support.ranks import on_ranks
from tests.support.reads import Reads

PIPELINE = Job(pipeline=2)
SHARDED = Job(sharded=True, dtype=torch.bfloat16)
CHUNKS = Job(pipeline=2, chunks=2, config={"num_layers": 4})


def start(job, callbacks=None, **options):
    torch.manual_seed(0)
    training, sink = Training(job), sw.MemorySink()
    engine = {"model": training.chunks, "optimizer": training.optimizer}
    return training, MegatronAdapter(callbacks, **engine, sinks=[sink], **options), sink.rows


def train(job, callbacks=None, steps=(1, 2, 3), **options):
    training, adapter, rows = start(job, callbacks, **options)
    with adapter:
        for step in steps:
            training.step(adapter.forward_step(forward_step), step)
    return training, rows


def weights(training):
    return torch.cat([weight.detach().flatten() for _, weight, _ in training.parts])


def column(rows, key):
    return [row[key] for row in rows if key in row]


def with_nan_on_rank_1(batches, model):
    losses, loss_function = forward_step(batches, model)
    return losses * (math.nan if torch.distributed.get_rank() else 1), loss_function


def check_a_nan_ends_every_rank_alike():
    for job in PIPELINE, SHARDED:
        training, adapter, rows = start(job, [sw.MicrobatchLoss(), sw.NonFiniteGuard()])
        with pytest.raises(sw.NonFiniteError) as caught, adapter:
            training.step(adapter.forward_step(forward_step), 1)
            before = weights(training)
            training.step(adapter.forward_step(with_nan_on_rank_1), 2)
        messages = [None, None]
        torch.distributed.all_gather_object(messages, str(caught.value))
        assert messages[0] == messages[1]
        assert caught.value.step == 2 and 1 in caught.value.ranks
        assert "decoder.layers.1.mlp.linear_fc2.weight" in caught.value.parameters
        assert torch.equal(weights(training), before) and rows[0]["step"] == 1


def with_a_spike_on_rank_1(batches, model):
    losses, loss_function = forward_step(batches, model)
    return losses * (1000 if torch.distributed.get_rank() else 1), loss_function


def check_a_spike_is_dropped_on_every_rank():
    for job in PIPELINE, SHARDED:
        callbacks = [sw.MicrobatchLoss(), sw.SkipSpikes(sigmas=20, window=5)]
        training, adapter, rows = start(job, callbacks)
        with adapter:
            for step in range(1, 8):
                function = with_a_spike_on_rank_1 if step == 6 else forward_step
                training.step(adapter.forward_step(function), step)
        assert column(rows, "skip/count") == [0] * 5 + [1, 1]
        assert torch.equal(weights(training), weights(train(job, steps=(1, 2, 3, 4, 5, 7))[0]))


def check_a_skipped_step_changes_nothing():
    for job in CHUNKS, SHARDED:
        expected = weights(train(job, steps=(1, 3))[0])
        guard = sw.NonFiniteGuard(action="skip")
        training, adapter, rows = start(
            job, [sw.MicrobatchLoss(), sw.OptimizerStats(every=1), guard]
        )
        with warnings.catch_warnings(action="ignore"), adapter:
            functions = forward_step, with_nan_on_rank_1, forward_step
            results = [
                training.step(adapter.forward_step(f), n) for n, f in enumerate(functions, 1)
            ]
        assert [stepped for stepped, _ in results] == [True, False, True]
        assert torch.equal(weights(training), expected)
        assert column(rows, "nonfinite/skipped_steps") == [0, 1, 1]
        assert len(column(rows, "optimizer/lr")) == 2


def check_a_healthy_run_raises_no_alarm():
    for job in CHUNKS, SHARDED:
        others = sw.UnevenDataGuard(), sw.StallGuard(), sw.ExpectationGuard(16, gradients=True)
        _, rows = train(job, [*sw.recommended(), *others], range(1, 17), report_every=4)
        assert len(column(rows, "optimizer/grad_l2")) and len(column(rows, "train/loss")) == 16


def check_health_guard_finds_buffers_that_are_not_zeroed():
    training, adapter, _ = start(PIPELINE, [sw.HealthGuard("raise")], report_every=2)
    with pytest.raises(sw.HealthError, match="are not cleared"), adapter:
        for step in range(1, 13):
            training.run_schedule(adapter.forward_step(forward_step), step)
            training.optimizer.step()
            training.optimizer.zero_grad()


def check_evaluation_is_apart_from_training():
    def callbacks():
        return [sw.MicrobatchLoss(), sw.TensorStats("output", "l2", every=1)]

    for job in Job(), CHUNKS:
        _, expected = train(job, callbacks(), steps=(1, 2))
        training, adapter, rows = start(job, callbacks())
        function = adapter.forward_step(forward_step)
        with adapter:
            with torch.no_grad(), adapter.evaluation("held-out"):
                training.run_schedule(function, 1, forward_only=True)
            training.step(function, 1)
            for chunk in training.chunks:
                chunk.eval()
            with torch.no_grad(), pytest.warns(match="outside `with adapter.evaluation"):
                training.run_schedule(function, 1, forward_only=True)
            for chunk in training.chunks:
                chunk.train()
            training.step(function, 2)
        assert column(rows, "eval/loss/held-out") == pytest.approx([expected[0]["train/loss"]])
        for key in "train/loss", "output/l2":
            assert column(rows, key) == column(expected, key)


def check_a_resumed_run_goes_on_as_one():
    whole, expected = train(PIPELINE)
    training, adapter, rows = start(PIPELINE)
    with adapter:
        for step in 1, 2:
            training.step(adapter.forward_step(forward_step), step)
        saved = adapter.state_dict()
    sink = sw.MemorySink()
    adapter = MegatronAdapter(model=training.chunks, optimizer=training.optimizer, sinks=[sink])
    adapter.load_state_dict(saved)
    with adapter:
        training.step(adapter.forward_step(forward_step), 3)
    assert sink.rows == expected[2:] and rows[:2] == expected[:2]
    assert torch.equal(weights(training), weights(whole))


def check_a_step_that_is_given_up_leaves_no_trace():
    for job in Job(), PIPELINE:
        expected = train(job, steps=(1, 2))[1]
        training, adapter, rows = start(job)
        finalize = training.config.finalize_model_grads_func
        training.config.finalize_model_grads_func = None  # The script calls it.
        with adapter:
            for step in 1, 7, 2:
                training.zero_grad()
                training.run_schedule(adapter.forward_step(forward_step), step)
                if step != 7:
                    finalize(training.chunks)
                    training.optimizer.step()
        assert rows == expected


def check_a_mean_loss_keeps_its_gradients():
    def mean_loss(mask, losses):
        return losses.mean(), {}

    function = partial(forward_step, loss_function=mean_loss)
    unwatched, *_ = start(PIPELINE)
    _, norm = unwatched.step(function, 1)
    training, adapter, rows = start(PIPELINE)
    with adapter:
        training.step(adapter.forward_step(function), 1)
    assert (rows[0]["grad/l2"], rows[0]["train/weight"]) == (pytest.approx(float(norm)), 2)


def check_a_total_that_is_a_view_is_logged():
    def viewed(mask, losses):
        return (losses * mask).sum().view(1), mask.sum().int(), {}

    expected = train(Job(), steps=[1])[1][0]["train/loss"]
    training, adapter, rows = start(Job(), [sw.MicrobatchLoss("host")])
    with adapter:
        training.step(adapter.forward_step(partial(forward_step, loss_function=viewed)), 1)
    assert rows[0]["train/loss"] == pytest.approx(expected)


def check_a_checkpoint_lasts_until_the_next_step_begins():
    class Events(sw.Callback):
        def on_checkpoint(self, state):
            seen.append("checkpoint")

        def on_microbatch_start(self, state):
            seen.append("microbatch")

    seen = []
    training, adapter, _ = start(PIPELINE, [Events()])
    with adapter:
        training.step(adapter.forward_step(forward_step), 1)
        adapter.state_dict()
        seen.append("written")
        training.step(adapter.forward_step(forward_step), 2)
    assert seen == ["microbatch", "checkpoint", "written", "microbatch"]


def check_unmarked_parameters_are_split_all_the_same():
    settings = {"softmax_type": "learnable", "perform_initialization": False}
    stats = sw.TensorStats("param", "l2", by="tensor", every=1)
    training, adapter, rows = start(Job(tensor=2, config=settings), [stats])
    for _, parameter, _ in training.parts:
        parameter.data.fill_(0.01)
    with adapter:
        training.step(adapter.forward_step(forward_step), 1)
    for name, size in {
        "embedding.word_embeddings.weight": 32 * 16,
        "decoder.layers.0.self_attention.core_attention.softmax_offset": 4,
        "decoder.layers.0.mlp.linear_fc1.weight": 24 * 16,
        "decoder.layers.0.mlp.linear_fc2.weight": 16 * 24,
        "decoder.layers.0.mlp.linear_fc2.bias": 16,
    }.items():
        assert rows[0][f"param/l2/{name}"] == pytest.approx(0.01 * size**0.5)


def check_a_mean_over_a_split_context_keeps_its_gradients():
    """Attention over a split context needs Transformer Engine, so this model has none."""
    from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel, transformer

    def mean_loss(output):
        total = output.square().sum()
        torch.distributed.all_reduce(total.data)
        return total / len(inputs), {}

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    torch.manual_seed(0)
    inputs, layer = torch.randn(8, 4), torch.nn.Linear(4, 1)
    loss = layer(inputs).square().mean()
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(layer.parameters())))
    layer.config = config = transformer.TransformerConfig(
        num_layers=1, hidden_size=4, num_attention_heads=1, context_parallel_size=2
    )
    config.finalize_model_grads_func = distributed.finalize_model_grads
    layer.model_type, layer.set_input_tensor = None, lambda _: None
    model = distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(), layer
    )
    adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=0.01), [model])
    own = inputs.chunk(2)[torch.distributed.get_rank()]
    with MegatronAdapter(model=model, optimizer=adam, sinks=[sink := sw.MemorySink()]) as adapter:
        pipeline_parallel.get_forward_backward_func()(
            forward_step_func=adapter.forward_step(lambda _, model: (model(own), mean_loss)),
            data_iterator=None,
            model=model,
            num_microbatches=2,
            seq_length=8,
            micro_batch_size=1,
        )
        adam.step()
    parallel_state.destroy_model_parallel()
    found = sink.rows[0]["train/loss"], sink.rows[0]["grad/l2"]
    assert found == pytest.approx((loss.item(), norm.item()))


def check_callbacks_get_the_buffers_themselves():
    class Looks(sw.Callback):
        def on_gradients_ready(self, state):
            storages = {each.untyped_storage().data_ptr() for each in state.gradients.values()}
            (buffer,) = state.wrapped_model[0].buffers
            assert storages == {buffer.grad_data.untyped_storage().data_ptr()}
            seen.append(sum(each.numel() for each in state.gradients.values()))

    seen, counts = [], [None, None]
    training, _ = train(SHARDED, [sw.MicrobatchLoss(), Looks()], steps=[1])
    torch.distributed.all_gather_object(counts, seen[0])
    assert all(counts) and sum(counts) == len(weights(training))


def check_the_only_reads_between_reports_are_megatrons():
    def reads(training, function):
        training.step(function, 1)
        with Reads() as counted:
            training.step(function, 2)
        return counted.count

    for job in SHARDED, PIPELINE, Job(config={"calculate_per_token_loss": True}):
        theirs = reads(start(job)[0], forward_step)
        training, adapter, _ = start(job)
        with adapter:
            assert reads(training, adapter.forward_step(forward_step)) == theirs


def check_the_example_learns():
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    with_megatron.train([sink := sw.MemorySink()])
    losses = column(sink.rows, "train/loss")
    assert len(losses) == 10 and losses[-1] < losses[0] / 1.5
    assert sink.rows[4]["grad/l2/decoder.layers.1"] > 0


def check_the_graph_plan_is_the_configs():
    class Armed(sw.Callback):
        def on_train_step_end(self, state):
            state.log("armed", float(state.graph.armed))

    expected = train(Job(), steps=[1])[1][0]
    training, *_ = start(Job())
    training.config.cuda_graph_impl, sink = "transformer_engine", sw.MemorySink()
    engine = {"model": training.chunks, "optimizer": training.optimizer}
    with MegatronAdapter(
        [sw.MicrobatchLoss(), sw.GradientStats(), Armed()], **engine, sinks=[sink]
    ) as adapter:
        training.config.cuda_graph_impl = "none"  # There is no GPU to capture on.
        training.step(adapter.forward_step(forward_step), 1)
    assert sink.rows[0] == expected | {"armed": 1}
    training.config.cuda_graph_impl, training.config.cuda_graph_scope = "local", "full_iteration"
    with pytest.raises(RuntimeError, match="a full_iteration CUDA graph"):
        MegatronAdapter(**engine)


def check_refusals_name_their_cause():
    training, *_ = start(Job(pipeline=2, sharded=True))
    (chunk,), optimizer = training.chunks, training.optimizer

    def refuses(error, message, callbacks=None, *, model=chunk, optimizer=optimizer):
        with (
            pytest.raises(error, match=message),
            MegatronAdapter(callbacks, model=model, optimizer=optimizer),
        ):
            optimizer.step()

    refuses(TypeError, "not a GPTModel", model=chunk.module)
    refuses(TypeError, "is a SGD", optimizer=torch.optim.SGD(chunk.parameters()))
    refuses(RuntimeError, "no forward step was seen")
    plain = LoopAdapter(model=chunk, optimizer=optimizer.optimizer)
    with pytest.raises(RuntimeError, match="trained by Megatron Core"), plain:
        pass
    for config, changes, message in (
        (chunk.config, {"fp16": True}, "fp16=True"),
        (chunk.config, {"mtp_num_layers": 1}, "mtp_num_layers=1"),
        (chunk.ddp_config, {"fp8_param_gather": True}, "fp8_param_gather=True"),
        (optimizer.config, {"optimizer_cpu_offload": True}, "optimizer_cpu_offload=True"),
        (
            chunk.config,
            {"num_moe_experts": 2, "moe_z_loss_coeff": 0.1},
            "routers' losses under pipe",
        ),
    ):
        assert changes.keys() <= {field.name for field in dataclasses.fields(config)}
        with mock.patch.multiple(config, **changes):
            refuses(RuntimeError, message)
    with mock.patch.object(chunk.config, "calculate_per_token_loss", True):
        refuses(ValueError, "calculate_per_token_loss", [sw.MicrobatchLoss("microbatch")])
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(type(optimizer.chained_optimizers[0]), "_get_model_param_range_map")
        refuses(RuntimeError, "lacks DistributedOptimizer._get_model_param_range_map")


def check_misuse_is_an_error():
    def weighted(mask, losses):
        return sw.weighted_loss(losses.sum(), mask.sum()), {}

    training, adapter, _ = start(Job())
    with pytest.raises(RuntimeError, match="weighted_loss in a loss_func"), adapter:
        training.step(adapter.forward_step(partial(forward_step, loss_function=weighted)), 1)
    with pytest.raises(RuntimeError, match="after the gradients of step 1 were final"), adapter:
        for _ in range(2):
            training.run_schedule(adapter.forward_step(forward_step), 1)
    assert not {"step", "prepare_grads"} & vars(training.optimizer).keys()


def run_checks(rank, version, names):
    install(version)
    warnings.filterwarnings("error", append=True)
    for name in names:
        globals()[name]()


CHECKS = [name for name in globals() if name.startswith("check_")]
OF_THE_ENGINE = [
    name for name in CHECKS if any(w in name for w in ("skipped", "refusals", "plan", "unmarked"))
]


@pytest.mark.parametrize(("version", "names"), [("0.16.1", OF_THE_ENGINE), ("0.19.2", CHECKS)])
def test_on_two_ranks(version, names):
    on_ranks(2, run_checks, version, names)
