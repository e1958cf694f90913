"""`GradientNoise` against a known answer, and against its formula in plain torch."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers import Trainer

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.integrations.transformers import TransformersAdapter
from tests.support import stock_models, turns
from tests.support.hugging_face import quiet_arguments
from tests.support.jobs import joined, plain_mean, weighted
from tests.support.launches import counting_launches
from tests.support.loops import train, warned
from tests.support.noise import (
    WIDTH,
    estimate,
    make_model,
    noisy_batches,
    scale_of,
    standing,
    summed_gradient,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("error:GradientNoise")

BATCHES = noisy_batches([9, 30, 11, 7, 12, 20, 8, 14])
STEPS = [BATCHES[start : start + 2] for start in range(0, 8, 2)]


def scales(model, batches=BATCHES, *, backward=None, beside=None, window=2, **noise):
    """Return each step's value, or `None`. By default it has no average of earlier steps."""
    beside = [sw.MicrobatchLoss()] if beside is None else beside
    callbacks = [*beside, sw.GradientNoise(window=noise.pop("span", 1), **noise)]
    backward = backward or (lambda batch: weighted(model, batch).backward())
    rows = train(model, callbacks, backward, batches, window=window, optimizer=standing(model))
    return [row.get("noise/scale") for row in rows]


def expected(model, steps=STEPS, **options):
    return close([step and scale_of(model, step, **options) for step in steps])


def close(values, rel=1e-9):
    return [value and pytest.approx(value, rel=rel) for value in values]


class Quadratic(nn.Module):
    """With x ~ N(0, I) in 100 dimensions and |theta| = 1, the noise scale is 100."""

    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.full((100,), 0.1))

    def forward(self, x):
        return (self.theta - x).square().sum() / 2


def on_the_quadratic(model, window, seed=0):
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(80, (400 * window,), generator=generator).tolist()
    batches = [torch.randn(size, 100, generator=generator) for size in sizes]

    def backward(x):
        sw.weighted_loss(model(x), len(x)).backward()

    return scales(model, batches, backward=backward, window=window, span=200)[-1]


def test_the_quadratic():
    assert on_the_quadratic(Quadratic(), window=3) == pytest.approx(100, rel=0.1)


class Tied(nn.Module):
    """One layer is used twice, one weight is in two layers, and some parameters get no gradient."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.twice, self.again = (nn.Linear(WIDTH, WIDTH).double() for _ in range(3))
        self.last, self.reentrant = nn.Linear(WIDTH, 1).double(), reentrant
        self.again.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            plain = self.reentrant is None
            x = self.twice(x) if plain else checkpoint(self.twice, x, use_reentrant=self.reentrant)
        return self.last(self.again(x.tanh()))


def _accumulating(model, loss, sync, batch):
    with sync(batch):
        loss(model, batch).backward()


def _data_parallel(rank):
    own, halves = BATCHES[rank::2], (BATCHES[:4], BATCHES[4:])

    def closes(batch):
        return batch is own[1] or batch is own[3]

    def fsdp_sync(batch):
        sharded.set_requires_gradient_sync(closes(batch))
        return nullcontext()

    def ddp_sync(batch):
        return nullcontext() if closes(batch) else replicated.no_sync()

    mesh = init_device_mesh("cpu", (2,))
    replicated, sharded = DistributedDataParallel(Tied(False)), Tied(False)
    for part in (sharded.twice, sharded):
        fully_shard(part, mesh=mesh)
    for model, sync in ((replicated, ddp_sync), (sharded, fsdp_sync)):
        for loss in (weighted, plain_mean):
            plain = loss is plain_mean
            wanted = [scale_of(Tied(), step[::2], step[1::2], plain=plain) for step in halves]
            for each in (sync, nullcontext):
                found = scales(model, own, backward=partial(_accumulating, model, loss, each))
                assert found == pytest.approx(wanted, rel=1e-9), (type(model), loss, each)
        wanted = [scale_of(Tied(), [one], [other]) for one, other in STEPS]
        assert scales(model, own, window=1) == pytest.approx(wanted, rel=1e-9)

    def twice(batch):
        for _ in range(2):
            weighted(replicated, batch).backward()

    with pytest.warns(UserWarning, match="leaves out step 1: a parameter got one microbatch's"):
        assert scales(replicated, own, backward=twice) == [None, None]

    for model in (DistributedDataParallel(Quadratic()), fully_shard(Quadratic(), mesh=mesh)):
        assert on_the_quadratic(model, 1, seed=rank) == pytest.approx(100, rel=0.1)

    refused = {
        "FSDP1": FullyShardedDataParallel(make_model(), device_id=torch.device("cpu")),
        "tensor or expert": parallelize_module(make_model(), mesh, {"0": ColwiseParallel()}),
        "pipeline": nn.ModuleDict({f"stage{rank}": make_model()}),
        "ranks that may not average": make_model(),
    }
    for name, model in refused.items():
        with pytest.raises(RuntimeError, match=f"GradientNoise does not support {name}"):
            scales(model, [])
        dist.barrier()


def test_ddp_and_fsdp2_are_exact_and_other_splits_are_refused():
    on_ranks(2, _data_parallel)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_tied_weights_and_activation_checkpointing(reentrant):
    assert scales(Tied(reentrant)) == expected(Tied())


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_code(whole_step):
    model, compiled = make_model(), partial(torch.compile, backend="aot_eager", dynamic=True)
    loss = weighted if whole_step else compiled(weighted, fullgraph=True)

    def backward(batch):
        loss(model, batch).backward()

    found = scales(model, backward=compiled(backward) if whole_step else backward)
    torch.compiler.reset()
    assert found == expected(make_model())


def test_several_passes_in_a_microbatch_and_one_that_leaves_no_gradient():
    model = make_model()

    def backward(batch):
        torch.autograd.grad(model(batch["x"]).sum(), list(model.parameters()))
        for part in (slice(3), slice(3, None)):
            weighted(model, {key: rows[part] for key, rows in batch.items()}).backward()

    assert scales(model, backward=backward) == expected(model)


def test_only_what_the_optimizer_gets_counts():
    model, wanted = make_model(), make_model()
    model[0].bias.register_hook(torch.zeros_like)
    optimizer = torch.optim.SGD([*model[0].parameters(), model[2].weight], lr=0)
    callbacks = [sw.MicrobatchLoss(), sw.GradientNoise(window=1)]
    step = partial(_accumulating, model, weighted, nullcontext)
    rows = train(model, callbacks, step, BATCHES, window=2, optimizer=optimizer)
    for layer in wanted[::2]:
        layer.bias.requires_grad_(False)
    assert [row["noise/scale"] for row in rows] == expected(wanted)


@pytest.mark.parametrize("scaling", ["microbatch", "host"])
def test_a_mean_of_means_is_still_in_units_of_the_weight(scaling):
    model, wanted = make_model(), []
    for step in STEPS:
        first, second = (summed_gradient(model, batch) for batch in step)
        weight = 4 / (1 / first[1] + 1 / second[1])  # A joined batch of this size is as noisy.
        mean = (torch.div(*first) + torch.div(*second)) / 2
        noise, signal = estimate([first], (mean * weight, weight))
        wanted.append(noise / signal if noise > 0 and signal > 0 else None)
    assert any(wanted)
    assert scales(model, beside=[sw.MicrobatchLoss(scaling)]) == close(wanted)


def test_noise_and_signal_are_averaged_apart():
    model, sums, wanted = make_model(), torch.zeros(2, dtype=torch.float64), []
    for step in STEPS:
        first, whole = summed_gradient(model, step[0]), summed_gradient(model, joined(step))
        sums = 0.75 * sums + sums.new_tensor(estimate([first], whole)) * (1 - first[1] / whole[1])
        wanted.append((sums[0] / sums[1]).item())
    assert scales(model, span=4) == pytest.approx(wanted, rel=1e-9)


class SkipsSecond(sw.Callback):
    def on_gradients_ready(self, state):
        state.skip_step(torch.tensor(state.step == 2))


@pytest.mark.parametrize("fault", ["skipped", "not finite", "first is empty", "rest is empty"])
def test_a_step_that_says_nothing_leaves_the_averages_alone(fault):
    batches = copy.deepcopy(BATCHES)
    if fault == "not finite":
        batches[3]["y"][0] = math.inf
    elif fault != "skipped":
        batches[2 if fault == "first is empty" else 3]["mask"].fill_(False)
    beside = [sw.MicrobatchLoss(), *[SkipsSecond()] * (fault == "skipped")]
    model = make_model()
    callbacks = [*beside, sw.GradientNoise()]
    optimizer = standing(model)
    optimizer.register_step_pre_hook(lambda *_: model.zero_grad())  # Even 0 * inf is NaN.
    step = partial(_accumulating, model, weighted, nullcontext)
    rows = train(model, callbacks, step, batches, window=2, optimizer=optimizer)
    first, *later = scales(make_model(), BATCHES[:2] + BATCHES[4:], span=200)
    assert [row.get("noise/scale") for row in rows] == pytest.approx([first, None, *later])


def test_a_step_that_is_skipped_on_the_device_does_not_count():
    def logged(batches):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, fused=True)
        callbacks = [sw.MicrobatchLoss(), sw.GradientNoise(), sw.SkipSpikes(window=5)]
        step = partial(_accumulating, model, weighted, nullcontext)
        rows = train(model, callbacks, step, batches, window=2, optimizer=optimizer)
        return [row.get("noise/scale") for row in rows]

    spike = [batch | {"y": 100 * batch["y"]} for batch in STEPS[0]]
    *before, last = logged(BATCHES * 2 + STEPS[1])
    assert logged(BATCHES * 2 + spike + STEPS[1]) == [*before, None, last]


def test_an_overflow_and_a_changing_loss_scale():
    model, batches = make_model().float(), noisy_batches([9, 30, 11, 7, 12, 20], torch.float32)
    optimizer, sink = standing(model), sw.MemorySink()
    scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-100, growth_interval=1)
    callbacks = [sw.MicrobatchLoss(), sw.GradientNoise()]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for count, batch in enumerate(loop.epoch(batches), 1):
            scaler.scale(weighted(model, batch)).backward()
            if count % 2 == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    found = [row.get("noise/scale") for row in sink.rows[:3]]
    assert found == close([None, *scales(model, batches[2:], span=200)], rel=1e-4)


@pytest.mark.parametrize("raises", [False, True])
def test_microbatches_that_were_zeroed_do_not_count(raises):
    model = make_model()

    def backward(batch):
        loss = weighted(model, batch)
        if batch is not BATCHES[1]:
            loss.backward()
        elif raises:
            loss.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                loss.backward()
        if batch is BATCHES[1]:
            model.zero_grad()

    assert scales(model, BATCHES[:4], backward=backward, window=4) == expected(model, STEPS[1:2])


@pytest.mark.parametrize("set_to_none", [False, True])
def test_steps_that_are_not_the_sum_of_their_microbatches_are_left_out(set_to_none):
    model = make_model()

    def backward(batch):
        if batch is not BATCHES[-1]:
            model.zero_grad(set_to_none)
        plain_mean(model, batch).backward()

    with pytest.warns(UserWarning, match="leaves out the steps whose gradients are zeroed"):
        found = scales(model, backward=backward)
    assert found == expected(model, [None, None, None, STEPS[3]], plain=True)


def test_a_schedule():
    model = make_model()
    assert scales(model, every=2) == expected(model, [None, STEPS[1], None, STEPS[3]])


def test_a_loop_that_is_only_watched():
    model, sink = make_model(), sw.MemorySink()
    optimizer, callbacks = standing(model), [sw.GradientNoise(window=1)]
    with sw.watch(model, optimizer, callbacks=callbacks, sinks=[sink]):
        for count, batch in enumerate(DataLoader(BATCHES, batch_size=None), 1):
            (plain_mean(model, batch) / 2).backward()
            if count % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert [row["noise/scale"] for row in sink.rows] == expected(model, plain=True)


def test_a_second_pass_over_a_batch_is_no_independent_microbatch():
    model, sink = make_model(), sw.MemorySink()
    optimizer = standing(model)
    with (
        pytest.warns(UserWarning, match="two backward passes for one batch"),
        sw.watch(model, optimizer, [sw.GradientNoise()], sinks=[sink]),
    ):
        for batch in BATCHES:
            (loss := plain_mean(model, batch)).backward(retain_graph=True)
            (loss / 9).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not any("noise/scale" in row for row in sink.rows)


def test_a_long_silence_is_explained():
    model = make_model()

    def backward(batch):
        weighted(model, batch).backward()
        for parameter in model.parameters() if batch is BATCHES[1] else ():
            parameter.grad.data.mul_(0.01)

    found, (message,) = warned(scales, model, BATCHES[:2] * 101, backward=backward)
    assert set(found) == {None} and "has logged nothing by step 100" in message


def test_the_trainers_own_gradient_weighs_microbatches_by_their_tokens(tmp_path):
    def found(scaling):
        model, sink = stock_models.build("LlamaForCausalLM"), sw.MemorySink()
        rows = stock_models.token_rows([8, 3, 2, 7, 6, 4] * 2)
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
        arguments = quiet_arguments(tmp_path, learning_rate=0, num_train_epochs=1, **sizes)
        trainer = Trainer(model, arguments, train_dataset=rows)
        callbacks = [sw.MicrobatchLoss(scaling), noise := sw.GradientNoise()]
        TransformersAdapter(callbacks, sinks=[sink]).attach(trainer)
        trainer.train()
        return noise.state_dict()

    assert (exact := found("weight")) and found("host") == pytest.approx(exact, rel=1e-4)


def test_one_microbatch_on_one_rank_is_told_once_what_it_needs():
    found, messages = warned(scales, make_model(), window=1)
    assert found == [None] * 8
    (message,) = messages
    assert "Accumulate two or more microbatches" in message


def test_optimizers_that_step_together():
    model, sink = make_model(), sw.MemorySink()
    optimizers = [standing(model[0]), standing(model[2])]
    callbacks = [sw.MicrobatchLoss(), sw.GradientNoise(window=1)]
    with LoopAdapter(callbacks, model=model, optimizer=optimizers, sinks=[sink]) as loop:
        for count, batch in enumerate(loop.epoch(BATCHES), 1):
            weighted(model, batch).backward()
            for optimizer in optimizers if count % 2 == 0 else ():
                optimizer.step()
                optimizer.zero_grad()
    assert [row["noise/scale"] for row in sink.rows[:4]] == expected(model)


@pytest.mark.parametrize("script", [turns.dcgan, turns.item_by_item, turns.accumulating])
def test_optimizers_that_take_turns_are_refused(script):
    gan, sink = turns.Gan(), sw.MemorySink()
    adapter = LoopAdapter(
        [sw.GradientNoise()], model=gan.nets, optimizer=gan.optimizers, sinks=[sink]
    )
    with pytest.warns(UserWarning, match="does not support optimizers that take turns"), adapter:
        for index, item in enumerate(adapter.epoch(turns.make_items())):
            script(gan, item, index)
    assert not any("noise/scale" in row for row in sink.rows)


def test_it_reads_nothing_and_neither_copies_nor_changes_a_gradient():
    model, addresses, launches = make_model(), [], []
    model[2].weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    optimizer = standing(model)
    with LoopAdapter([sw.GradientNoise()], model=model, optimizer=optimizer, sinks=[]) as loop:
        for count, batch in enumerate(loop.epoch(BATCHES), 1):
            with counting_launches() if count > 2 else nullcontext([]) as found:
                plain_mean(model, batch).backward()
                if count == 1:  # Autograd takes over a gradient that nobody else holds.
                    assert model[2].weight.grad.data_ptr() == addresses[0]
                if count % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            launches += found
    assert launches and "_local_scalar_dense" not in launches


@pytest.mark.parametrize("window", [0, 1.5, "many"])
def test_a_bad_window(window):
    with pytest.raises((TypeError, ValueError), match="window must be a whole number"):
        sw.GradientNoise(window=window)
