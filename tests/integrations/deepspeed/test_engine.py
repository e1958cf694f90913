"""The real engine in a plain loop, against one process that uses nothing of stepwatch."""

import math
import tempfile
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from stepwatch.integrations.deepspeed import DeepSpeedAdapter
from stepwatch.integrations.loop import LoopAdapter
from tests.integrations.deepspeed.engines import (
    FLOAT32_SUMS,
    RATES,
    Mode,
    Net,
    Rows,
    assert_close,
    assert_weights,
    in_engines,
    loader,
    microbatch,
    optimizer_for,
    reference,
    total_and_weight,
    train,
    weights_of,
)
from tests.support import noise
from tests.support.jobs import plain_mean, weighted
from tests.support.reads import Reads
from tests.support.statistics import expected_row, statistics_of, traced

STAGES = [Mode(stage) for stage in range(4)]
HALVES = [
    *(Mode(stage, "bf16") for stage in range(4)),
    *(Mode(stage, "bf16", config=FLOAT32_SUMS) for stage in (1, 2, 3)),
    *(Mode(stage, "fp16") for stage in (1, 2, 3)),
]
VARIANTS = [
    Mode(1, window=1, clip=0.0, zero={"contiguous_gradients": False}),
    Mode(1, zero={"parameter_alignment": True}),
    Mode(2, window=3, zero={"round_robin_gradients": True, "reduce_scatter": False}),
    Mode(2, zero={"overlap_comm": True}),
    Mode(3, window=3, clip=0.0, zero={"sub_group_size": 20}),
    Mode(2, "autocast", config={"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    Mode(0, config={"prescale_gradients": True, "gradient_predivide_factor": 2.0}),
]
GRADIENT_KEYS = ["l2", "mean", "absmax", "zero_fraction", "nonfinite"]
SHAPED = ["std", "mean_row_l2", "mean_column_l2", "median"]


def test_one_rank():
    in_engines(1, check_stages, check_refusals, check_misuse, check_cost, check_reads)


def test_three_ranks():
    in_engines(3, check_stages, check_halves, check_variants, check_activations, check_noise)


def test_guards_and_checkpoints_on_two_ranks():
    guards = check_skips, check_spikes, check_errors, check_overflow, check_health, check_edits
    in_engines(2, *guards, check_checkpoints, check_other_loops, check_unreached, check_order)


def check_mode(mode):
    steps, weights = reference(mode, 3)
    callbacks = [
        sw.MicrobatchLoss(),
        sw.GradientStats(by="tensor"),
        sw.TensorStats("grad", "l2", by="layer", name="layer"),
        sw.TensorStats("grad", SHAPED, by="tensor", name="shaped", at=[2]),
        sw.TensorStats("param", ["l2", "mean_row_l2"], by="tensor"),
        sw.TensorStats("update", "l2", by="tensor"),
        sw.TensorStats("optimizer.momentum_buffer", ["l2", "mean_row_l2"], by="tensor", name="m"),
        sw.OptimizerStats(),
    ]
    rows = train(engine := mode.engine(), loader(3 * mode.window), callbacks)
    rows.assert_steps(steps, mode)
    assert_weights(engine, weights, mode)
    for row, step in zip(rows.steps(), steps, strict=True):
        expected = expected_row("grad", step.gradients, GRADIENT_KEYS)
        expected |= expected_row("param", step.weights, ["l2", "mean_row_l2"])
        expected |= expected_row("update", step.updates, ["l2"])
        expected |= expected_row("m", step.momenta, ["l2", "mean_row_l2"])
        if row["step"] == 2:
            expected |= expected_row("shaped", step.gradients, SHAPED)
        for layer in "layers.0", "layers.1":
            inside = [g for name, g in step.gradients.items() if name.startswith(layer)]
            expected[f"layer/l2/{layer}"] = statistics_of(inside)["l2"]
        sources = "grad/", "param/", "update/", "m/", "shaped/", "layer/l2/layers"
        assert {key for key in row if key.startswith(sources)} == expected.keys()
        expected["optimizer/clipped"] = float(step.applied < 0.999 * expected["grad/l2"])
        expected |= {"optimizer/grad_l2": step.applied, "optimizer/lr/1": RATES[1]}
        assert_close(row, expected | {"train/weight": step.weight}, mode)


def check_stages():
    for mode in STAGES:
        check_mode(mode)


def check_halves():
    for mode in HALVES:
        check_mode(mode)


def check_variants():
    for mode in VARIANTS:
        check_mode(mode)


def check_order():
    """With more parameters in a group than ranks, round robin moves them in the buffer."""
    for stage in 1, 2:
        check_mode(Mode(stage, zero={"round_robin_gradients": True}))


def check_activations():
    """With a model that `zero.Init` has made, and whose layers are recomputed."""
    import deepspeed

    parts = [microbatch(number, rank) for number in range(2) for rank in range(3)]
    batch, names = list(map(torch.cat, zip(*parts, strict=True))), ["layers.0", "layers.1"]
    _, seen = traced(Net(), names, lambda model: torch.div(*total_and_weight(model, batch)))
    for mode in Mode(3), Mode(3, "fp16"):
        model = Net()
        deepspeed.zero.Init(model, config_dict_or_path=mode.settings())
        for layer in model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        watchers = [sw.TensorStats(s, "l2", match="layers.?", by="layer") for s in seen]
        callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), *watchers]
        rows = train(mode.engine(model), loader(2), callbacks)
        rows.assert_steps(reference(mode, 1)[0], mode)
        for source, tensors in seen.items():
            assert_close(rows.steps()[0], expected_row(source, tensors, ["l2"]), mode)


def check_noise():
    batches = noise.noisy_batches([9, 30, 11, 7, 12, 20] * 2, torch.float32)
    steps = [[batches[first + rank : first + 6 : 3] for rank in range(3)] for first in (0, 6)]
    halves = Mode(1, "bf16", config=FLOAT32_SUMS), Mode(2, "fp16")
    for mode, loss in *((each, weighted) for each in (*STAGES[:3], *halves)), (Mode(2), plain_mean):
        model = noise.make_model().float()
        expected = [noise.scale_of(model, *step, plain=loss is plain_mean) for step in steps]
        engine = mode.engine(model, noise.standing)
        callbacks = [sw.MicrobatchLoss(), sw.GradientNoise(window=1)]
        with DeepSpeedAdapter(callbacks, engine=engine, sinks=[rows := Rows()]) as loop:
            for batch in loop.epoch(batches[dist.get_rank() :: 3]):
                engine.backward(loss(engine, batch | {"x": batch["x"].to(model[0].weight)}))
                engine.step()
        found = [row["noise/scale"] for row in rows.steps()]
        assert found == pytest.approx(expected, rel=mode.tolerance), mode


def check_unreached():
    """Stage 3 keeps a parameter's last gradient until it is asked to step."""
    for managed in True, False:
        model, callbacks = Net(), [sw.MicrobatchLoss(), sw.GradientStats(by="tensor")]
        model.layers.append(nn.Linear(5, 5))
        engine = Mode(3, window=1, config={"managed_gradient_accumulation": managed}).engine(model)
        with DeepSpeedAdapter(callbacks, engine=engine, sinks=[rows := Rows()]) as loop:
            for batch in loop.epoch(loader(2)):
                engine.backward(sw.weighted_loss(*total_and_weight(engine, batch)))
                engine.step()
                del model.layers[2:]
        first, second = (row["grad/l2/layers.2.weight"] for row in rows.steps())
        assert first > 0 and second == 0


def spoiled_at(*numbers):
    """Return a loss that is NaN in these microbatches of the last rank."""
    calls = iter(range(1000))

    def loss(total, weight):
        is_bad = next(calls) in numbers and dist.get_rank() == dist.get_world_size() - 1
        return sw.weighted_loss(total * (math.nan if is_bad else 1), weight)

    return loss


def check_spikes():
    for mode in Mode(2, window=1), Mode(3, "bf16", window=1):
        factors = iter([1] * 6 + [1 + 1000 * dist.get_rank(), 1])
        loss = partial(lambda each, total, n: sw.weighted_loss(total * next(each), n), factors)
        callbacks = [sw.MicrobatchLoss(), sw.SkipSpikes(sigmas=20, window=5)]
        rows = train(engine := mode.engine(), loader(8), callbacks, loss=loss)
        assert [row["skip/count"] for row in rows.steps()] == [0] * 6 + [1, 1]
        assert_weights(engine, reference(mode, 8, skipped=[7])[1], mode)


def check_skips():
    """Momentum would move the weights on gradients that were only zeroed."""
    for mode in *STAGES, Mode(0, "bf16"), Mode(1, "bf16", config=FLOAT32_SUMS), Mode(3, "fp16"):
        steps, weights = reference(mode, 4, skipped=[1, 3])
        guard = sw.NonFiniteGuard(action="skip")
        callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), sw.OptimizerStats(), guard]
        with pytest.warns(match="is skipped") if dist.get_rank() == 0 else torch.enable_grad():
            rows = train(engine := mode.engine(), loader(8), callbacks, loss=spoiled_at(0, 5))
        assert_weights(engine, weights, mode)
        assert [row["nonfinite/skipped_steps"] for row in rows.steps()] == [1, 1, 2, 2]
        assert ["optimizer/lr" in row for row in rows.steps()] == [False, True, False, True]
        assert_close(rows.steps()[3], {"train/loss": steps[3].loss}, mode)


def check_errors():
    for mode in STAGES:
        with pytest.raises(sw.NonFiniteError) as caught:
            callbacks = [sw.MicrobatchLoss(), sw.NonFiniteGuard()]
            train(engine := mode.engine(), loader(6), callbacks, loss=spoiled_at(2))
        assert (caught.value.step, caught.value.rank) == (2, 1)
        assert "layers.1.weight" in caught.value.parameters
        dist.all_gather_object(messages := [None, None], str(caught.value))
        assert messages[0] == messages[1]
        assert_weights(engine, reference(mode, 1)[1], mode)


def check_overflow():
    scaling = {"enabled": True, "initial_scale_power": 36, "hysteresis": 1}
    for stage in 2, 3:
        mode = Mode(stage, "fp16", window=1, config={"fp16": scaling})
        callbacks = [*sw.recommended(), sw.ExpectationGuard()]
        rows = train(engine := mode.engine(), loader(26), callbacks).steps()
        overflows = engine.skipped_steps
        assert 12 < overflows < 26 and rows[-1]["nonfinite/overflows"] == overflows
        assert sum("optimizer/lr" in row for row in rows) == 26 - overflows
        first = next(row["step"] for row in rows if "optimizer/lr" in row)
        steps, _ = reference(mode, first, skipped=range(first))
        expected = expected_row("grad", steps[-1].gradients, GRADIENT_KEYS, by_tensor=False)
        assert_close(rows[first - 1], expected, mode)
        assert not next(each for each in callbacks if isinstance(each, sw.HealthGuard)).findings


def check_health():
    def findings(mode, model=None, optimizer=optimizer_for, scheduler=None):
        engine, guard = mode.engine(model, optimizer), sw.HealthGuard()
        _unstepped = scheduler and scheduler(engine.basic_optimizer)
        with pytest.warns() if model or scheduler else torch.enable_grad():
            train(engine, loader(24), [sw.MicrobatchLoss(), guard])
        return [(finding.check, finding.message) for finding in guard.findings]

    def still(model):
        return torch.optim.SGD(model.parameters(), lr=0.0)

    def warm_up(optimizer):
        return torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=5)

    for stage in 0, 1, 3:
        assert findings(Mode(stage, "bf16", window=1)) == []
    for mode in Mode(2, window=1), Mode(3, window=1):
        cut = Net()
        cut.layers[1].register_forward_pre_hook(lambda _, args: (0 * args[0],))
        ((check, message),) = findings(mode, cut)
        assert check in ("no_gradient", "dead_units") and "layers.0" in message
        ((check, message),) = findings(mode, Net(), still)
        assert check == "not_updated" and "learning rate has been 0" in message
    assert [check for check, _ in findings(mode, scheduler=warm_up)] == ["schedule"]


def check_edits():
    class Halve(sw.Callback):
        def on_gradients_ready(self, state):
            for gradient in state.gradients.values():
                gradient.mul_(0.5)

    for mode in Mode(2, clip=0.0), Mode(3, "fp16", clip=0.0):
        ((step,), _), engine = reference(mode, 1), mode.engine()
        train(engine, loader(2), [sw.MicrobatchLoss(), Halve()])
        halfway = {name: p + step.updates.get(name, 0) / 2 for name, p in step.weights.items()}
        assert_weights(engine, halfway, mode)


def check_checkpoints():
    class Count(sw.Callback):
        steps = 0

        def on_train_step_end(self, state):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state_dict):
            self.steps = state_dict["steps"]

    def fit(adapter, engine, batches):
        with adapter:
            for batch in adapter.epoch(batches):
                engine.backward(sw.weighted_loss(*total_and_weight(engine, batch)))
                engine.step()
                if engine.micro_steps == 4 and len(batches) == 8:
                    engine.save_checkpoint(folder, None, {"mine": 7})

    with tempfile.TemporaryDirectory(dir=".") as own:
        dist.broadcast_object_list(shared := [own])
        folder = shared[0]
        for mode in STAGES:
            (steps, weights), engine = reference(mode, 4), mode.engine()
            callbacks = [sw.MicrobatchLoss(), sw.GradientStats()]
            fit(DeepSpeedAdapter([*callbacks, Count()], engine=engine, sinks=[]), engine, loader(8))
            engine, count, rows = mode.engine(), Count(), Rows()
            adapter = DeepSpeedAdapter([*callbacks, count], engine=engine, sinks=[rows])
            assert engine.load_checkpoint(folder)[1]["mine"] == 7
            fit(adapter, engine, loader(8, first=4))
            assert count.steps == 4 and [row["step"] for row in rows.steps()] == [3, 4]
            rows.assert_steps(steps[2:], mode)
            assert_weights(engine, weights, mode)
        (engine := mode.engine()).load_checkpoint(folder)
        with pytest.warns(match="make the adapter before engine.load_checkpoint"):
            assert train(engine, loader(6, first=4)).steps()[0]["step"] == 3
        dist.barrier()


def check_other_loops():
    """Windows of the script's own, and a `gradients_ready` in each microbatch."""
    for stage in range(4):
        mode = Mode(stage, config={"managed_gradient_accumulation": False})
        (steps, weights), engine, rows = reference(mode, 2), mode.engine(), Rows()
        with LoopAdapter(model=engine, optimizer=engine.optimizer, sinks=[rows]) as loop:
            for count, batch in enumerate(loop.epoch(loader(4)), 1):
                loss = sw.weighted_loss(*total_and_weight(engine, batch))
                engine.backward(loss, False, count > 2)
                sw.gradients_ready()
                if count % 2 == 0:
                    engine.step()
            with torch.no_grad():
                for batch in loop.epoch(loader(2), "eval"):
                    sw.weighted_loss(*total_and_weight(engine, batch))
        rows.assert_steps(steps, mode)
        assert_weights(engine, weights, mode)
        assert "eval/loss" in rows.rows[-1]


def check_refusals():
    from deepspeed.pipe import PipelineModule

    offload = {"offload_optimizer": {"device": "cpu"}}
    autocast = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    for name, mode in {
        "offload_optimizer": Mode(2, zero=offload, config={"zero_force_ds_cpu_optimizer": False}),
        "ZeRO\\+\\+": Mode(3, zero={"zero_quantized_gradients": True}),
        "offload_param": Mode(3, zero={"offload_param": {"device": "cpu"}}),
        "fp16 at ZeRO stage 0": Mode(0, "fp16"),
        "torch_autocast in float16": Mode(2, config=autocast),
        "gradient_allreduce_op": Mode(0, config={"gradient_allreduce_op": "sum"}),
    }.items():
        with pytest.raises(RuntimeError, match=f"does not support DeepSpeed with {name}"):
            train(mode.engine(), [])
    # These need more ranks, or a GPU, to be what they are.
    for name, attribute, value in (
        ("tensor parallelism", "mp_world_size", 2),
        ("sequence parallelism", "sequence_parallel_size", 2),
        ("its own MoE layers", "has_moe_layers", True),
        ("DeepCompile", "is_deepcompile_enabled", lambda: True),
        ("the optimizer SGD", "enable_backward_allreduce", False),
    ):
        engine = Mode(2).engine()
        with patch.object(engine, attribute, value), pytest.raises(RuntimeError, match=name):
            train(engine, [])
    with pytest.raises(RuntimeError, match="GradientNoise does not support ZeRO stage 3"):
        train(Mode(3).engine(), [], [sw.GradientNoise()])
    engine = Mode(2).engine()
    del engine.optimizer.averaged_gradients
    with pytest.raises(RuntimeError, match=r"lacks DeepSpeedZeroOptimizer\.averaged_gradients"):
        train(engine, [])
    with pytest.raises(TypeError, match=r"DeepSpeedEngine.*not a Net"):
        DeepSpeedAdapter(engine=engine.module)
    inner = LoopAdapter(model=engine.module, optimizer=engine.optimizer)
    with pytest.raises(RuntimeError, match="the engine in the model's place"), inner:
        pass
    with patch("deepspeed.utils.groups.mpu", None), pytest.raises(RuntimeError, match="pipeline"):
        train(Mode(0).engine(PipelineModule([nn.Linear(2, 2)], num_stages=1)), [])


def check_misuse():
    def run(mode, backward, match):
        engine = mode.engine()
        adapter = LoopAdapter(model=engine, optimizer=engine.optimizer, sinks=[])
        with pytest.raises(RuntimeError, match=match), adapter as loop:
            for batch in loop.epoch(loader(4)):
                backward(engine, sw.weighted_loss(*total_and_weight(engine, batch)))
                engine.step()

    def clipping(engine, loss):
        engine.backward(loss)
        nn.utils.clip_grad_norm_(engine.parameters(), 0.1)

    def failing(engine, loss):
        loss.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.backward(loss)

    run(Mode(2), lambda engine, loss: loss.backward(), r"Call engine.backward\(loss\)")
    run(Mode(2), lambda engine, loss: engine.backward(loss / 2), "multiplied by 0.5")
    run(Mode(2), failing, r"after engine.backward\(\) has raised")
    run(Mode(0), clipping, "Leave the clipping to the engine")


def check_reads():
    """Between reports, the only reads from the device are the engine's own."""

    def reads(engine, batches, loss):
        for number, batch in enumerate(batches):
            with (counted := Reads()) if number % 2 == 0 else counted:
                engine.backward(loss(*total_and_weight(engine, batch)))
                engine.step()
        return counted.count

    for mode in *STAGES, Mode(1, "bf16", config=FLOAT32_SUMS), Mode(2, "fp16"):
        theirs = reads(mode.engine(), loader(6)[2:], torch.div)
        with DeepSpeedAdapter(engine=(engine := mode.engine()), sinks=[]) as loop:
            assert reads(engine, loop.epoch(loader(6)[2:]), sw.weighted_loss) == theirs, mode


def check_cost():
    """The callbacks get the engine's own memory, and a plain loss trains as if unwatched."""

    class Addresses(sw.Callback):
        def on_gradients_ready(self, state):
            theirs = engine.optimizer.averaged_gradients.values()
            addresses = {each.data_ptr() for group in theirs for each in group}
            seen.append({each.data_ptr() for each in state.gradients.values()} <= addresses)

    seen = []
    for mode in STAGES[1:]:
        train(engine := mode.engine(), loader(2), [sw.MicrobatchLoss(), Addresses()])
    assert seen == [True] * 3
    for mode in *STAGES, Mode(2, "fp16"):
        callbacks = [*sw.recommended(), sw.TensorStats("grad", "std")]
        train(watched := mode.engine(), loader(4), callbacks, loss=lambda total, _: total / 12)
        alone = mode.engine()
        for batch in loader(4):
            alone.backward(total_and_weight(alone, batch)[0] / 12)
            alone.step()
        torch.testing.assert_close(weights_of(watched), weights_of(alone), rtol=0, atol=0)
