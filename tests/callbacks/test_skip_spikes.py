import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import stepwatch as sw
from stepwatch.graphs.hazards import watching_for_hazards
from stepwatch.integrations.loop import LoopAdapter
from tests.support import loops
from tests.support.jobs import joined, make_model, plain_mean, weighted
from tests.support.ranks import on_ranks
from tests.support.spikes import (
    OPTIMIZERS,
    assert_identical,
    batches_with,
    dropped,
    plain_training,
    trained,
    without,
)

BOTH_WAYS = pytest.mark.parametrize("optimizer", ["adamw", "fused-adamw"])


def train(batches, optimizer, callbacks=(), *, model=None, loss=None, window=1, scaler=None):
    """Return the weights with the optimizer's state, and the rows."""
    model, sink = model or make_model(), sw.MemorySink()
    optimizer, scaler = OPTIMIZERS[optimizer](model), scaler or torch.amp.GradScaler(enabled=False)
    callbacks = [sw.SkipSpikes(window=8), *(callbacks or [sw.MicrobatchLoss()])]
    with LoopAdapter(
        callbacks, model=model, optimizer=optimizer, scaler=scaler, sinks=[sink]
    ) as loop:
        for count, batch in enumerate(loop.epoch(batches), 1):
            if loss is None:
                sw.record(loss=(mean := plain_mean(model, batch)))
            scaler.scale(mean / window if loss is None else loss(model, batch)).backward()
            if count % window == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert "found_inf" not in vars(optimizer)
    return trained(model, optimizer), sink.rows


def drops(losses, norms=None, *, others=(), fused=True, **options):
    """Return the steps that are dropped, of those with these losses and gradient norms."""
    model = nn.ParameterList([torch.zeros((), dtype=torch.float64)])

    def backward(pair):
        sw.record(loss=torch.tensor(pair[0], dtype=torch.float64))
        (model[0] * pair[1]).backward()

    pairs = list(zip(losses, norms or [1.0] * len(losses), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), fused=fused)
    callbacks = [sw.SkipSpikes(**options), *others]
    rows = loops.train(model, callbacks, backward, pairs, optimizer=optimizer)
    return [step for step, row in enumerate(rows, 1) if "skip/step" in row]


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_bit_is_that_of_a_run_without_the_batches(optimizer, window):
    batches = batches_with(14 * window, {10 * window: 100, 12 * window: math.nan})
    found, rows = train(batches, optimizer, window=window)
    clean = without(batches, [10, 12], window)
    assert_identical(found, plain_training(clean, OPTIMIZERS[optimizer], window=window))
    assert [row.get("skip/step") for row in rows[8:13]] == [None, 1, None, 1, None]
    assert [row["skip/count"] for row in rows[8:13]] == [0, 1, 1, 2, 2]


@BOTH_WAYS
def test_a_dropped_batch_of_another_weight_leaves_no_bit_in_the_correction(optimizer):
    batches = batches_with(12, {10: 100}, sizes=[*[30, 37, 33] * 3, 1000], dtype=torch.float32)
    batches[10:] = batches[:2]
    runs = [
        train(each, optimizer, model=make_model().float(), loss=weighted)
        for each in (batches, without(batches, [10]))
    ]
    assert [dropped(rows) for _, rows in runs] == [[10], []]
    assert_identical(runs[0][0], runs[1][0])
    assert runs[0][1][-1]["train/epoch_loss"] == runs[1][1][-1]["train/epoch_loss"]


@BOTH_WAYS
def test_batch_norm_forgets_the_batch(optimizer):
    def model():
        return nn.Sequential(nn.BatchNorm1d(4), make_model(), nn.BatchNorm1d(1)).double()

    batches = batches_with(24, {19: 100})
    batches[21]["x"][0, 0] = math.nan
    found, _ = train(batches, optimizer, model=model(), window=2)
    clean = without(batches, [10, 11], window=2)
    assert_identical(found, plain_training(clean, OPTIMIZERS[optimizer], model(), window=2))


@pytest.mark.parametrize("series", ["loss", "norm"])
@pytest.mark.parametrize(("value", "expected"), [(3.51, [21]), (3.49, []), (0.0, [])])
def test_the_limit_is_so_many_deviations_above_the_mean(series, value, expected):
    values = [1.0, 2.0] * 10 + [value]
    given = (values, None) if series == "loss" else ([1.0] * 21, values)
    assert drops(*given, sigmas=4) == expected


def test_nothing_is_dropped_before_20_steps():
    assert drops([1.0] * 19 + [100.0]) == []
    assert drops([1.0] * 20 + [100.0]) == [21]


def test_the_history_has_the_window_and_no_dropped_step():
    assert drops([1.0] * 5 + [100.0, 2.0, 1.0, 2.0], window=5) == [6, 7, 9]
    assert drops([9.0] + [1.0] * 4 + [2.0], window=5) == []
    assert drops([9.0] + [1.0] * 5 + [2.0], window=5) == [7]


@pytest.mark.parametrize("fused", [False, True])
def test_a_new_level_is_accepted_for_good_and_guarded_in_its_turn(fused):
    losses = [1.0] * 5 + [9.0] * 15 + [90.0, 9.0]
    found, (warning,) = loops.warned(drops, losses, fused=fused, window=5, max_in_a_row=3)
    assert found == [6, 7, 8, 21]
    assert "dropped 3 updates in a row (max_in_a_row=3)" in warning and "step 9 is no" in warning


def test_an_applied_step_ends_a_row_of_drops():
    assert drops([1.0] * 5 + [9.0, 9.0, 1.0] * 2, window=5, max_in_a_row=2) == [6, 7, 9, 10]


@pytest.mark.parametrize("fused", [False, True])
def test_a_harder_source_with_some_of_the_old_mixed_in_is_accepted(fused):
    losses = [1.0] * 5 + [9.0, 9.0, 9.0, 1.0] * 8
    found, (warning,) = loops.warned(drops, losses, fused=fused, window=5, max_in_a_row=4)
    assert found == [step for step in range(6, 28) if step % 4 != 1]  # 17, against 5 applied.
    assert "or most of the recent ones, and step 28 is no better" in warning


def test_frequent_drops_are_told_of_once():
    found, (warning,) = loops.warned(drops, ([1.0] * 5 + [9.0]) * 22, window=5)
    assert len(found) == 22 and "dropped 20 of the steps from 6 to 120" in warning


@BOTH_WAYS
def test_the_script_has_its_gradients_in_a_dropped_step(optimizer):
    def training(batches, callbacks):
        made, norms = OPTIMIZERS[optimizer](model := make_model()), []
        with sw.watch(model, made, callbacks, sinks=[]) if callbacks else nullcontext():
            for batch in batches:
                plain_mean(model, batch).backward()
                sw.gradients_ready()
                norms.append(model[0].weight.grad.norm().item())
                nn.utils.clip_grad_value_(model.parameters(), 0.1)
                made.step()
                assert model[0].weight.grad is not None
                made.zero_grad(set_to_none=False)
        return trained(model, made), norms

    batches = batches_with(12, {10: 100})
    found, norms = training(batches, [sw.SkipSpikes(window=8)])
    assert norms[:10] == training(batches, [])[1][:10]
    assert_identical(found, training(without(batches, [10]), [])[0])


def test_flat_and_falling_curves_give_no_alarm():
    assert drops([0.1] * 30 + [0.1 * (1 + 2**-7)]) == []  # The least change in bfloat16.
    assert drops([0.0] * 30, [0.0] * 30) == []
    noise = (1 + 0.05 * torch.randn(300)).tolist()
    falling = [each * 0.98**step for step, each in enumerate(noise)]
    assert drops([each - 0.5 for each in falling], falling) == []


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_stays_out_of_the_history(bad):
    losses = [1.0, bad, *[1.0] * 4, bad, 1.0, 1.0, 2.0, 1.0]
    assert drops(losses, [1.0] * 7 + [bad] + [1.0] * 3, window=5) == [7, 8, 10]


def test_a_step_with_no_data_stays_out_of_the_history():
    batches = batches_with(11, {11: 1.5}, sizes=[512] * 8 + [0, 0, 512])
    assert dropped(train(batches, "sgd", loss=weighted)[1]) == [11]


@BOTH_WAYS
def test_a_scaler_backs_off_for_an_overflow_and_not_for_a_spike(optimizer):
    def loss(model, batch):
        mean = plain_mean(model, batch)
        sw.record(loss=mean)
        if batch is batches[8]:
            mean.register_hook(lambda gradient: gradient * math.inf)
        return mean

    batches = batches_with(12, {10: 100}, dtype=torch.float32)
    scaler, guard = torch.amp.GradScaler("cpu", init_scale=1024), sw.NonFiniteGuard()
    options = {"model": make_model().float(), "loss": loss, "scaler": scaler}
    found, rows = train(batches, optimizer, [guard], **options)
    clean = without(batches, [9, 10])
    assert_identical(found, plain_training(clean, OPTIMIZERS[optimizer], make_model().float()))
    assert (dropped(rows), rows[-1]["nonfinite/overflows"], scaler.get_scale()) == ([10], 1, 512)


@BOTH_WAYS
def test_a_guard_that_checks_each_step_has_the_first_word_on_nan(optimizer):
    batches = batches_with(12, {10: math.nan, 11: 100})
    with pytest.raises(sw.NonFiniteError, match="tep 10"):
        train(batches, optimizer, [sw.NonFiniteGuard()])
    with pytest.warns(UserWarning, match="The step is skipped"):
        found, rows = train(batches, optimizer, [sw.NonFiniteGuard(action="skip")])
    assert (dropped(rows), rows[-1]["nonfinite/skipped_steps"]) == ([11], 1)
    assert_identical(found, plain_training(without(batches, [10, 11]), OPTIMIZERS[optimizer]))


@BOTH_WAYS
def test_the_recommended_callbacks_take_a_dropped_step_for_harmless(optimizer):
    batches = batches_with(24, {10: math.nan, 22: 1e6})
    callbacks = [*sw.recommended(), sw.ExpectationGuard(min_steps=1)]
    (_, rows), warnings = loops.warned(train, batches, optimizer, callbacks)
    assert (dropped(rows), warnings) == ([10, 22], [])
    assert [row["step"] for row in rows[:24] if "optimizer/lr" not in row] == [10, 22]
    assert rows[21]["spike/train/loss"] == 1


def test_dropped_steps_are_no_divergence():
    others = [sw.MicrobatchLoss(), sw.SpikeGuard()]
    assert drops([1.0] * 30 + [1e3] * 10, others=others) == [*range(31, 41)]
    with pytest.raises(sw.DivergenceError), pytest.warns(UserWarning, match="in a row"):
        drops([1.0] * 30 + [1e3] * 30, others=others)


def test_lasting_nan_is_left_to_the_guard():
    guard = sw.NonFiniteGuard(check="report")
    with pytest.raises(sw.NonFiniteError, match="tep 8"), pytest.warns(UserWarning, match="a row"):
        drops([1.0] * 5 + [math.nan] * 3, others=[guard], window=5, max_in_a_row=2)


@pytest.mark.parametrize(("optimizer", "reads"), [("adamw", 1), ("fused-adamw", 0)])
def test_the_reads_from_the_device(optimizer, reads):
    model, found = make_model(), []
    optimizer = OPTIMIZERS[optimizer](model)
    options = {"model": model, "optimizer": optimizer, "report_every": 100, "sinks": []}
    with LoopAdapter([sw.SkipSpikes(window=8)], **options) as loop:
        steps = loop.epoch(batches_with(12, {10: 100}))
        batch = next(steps)
        for _ in range(11):
            weighted(model, batch).backward()
            with watching_for_hazards(torch.device("cpu"), found.append):
                sw.gradients_ready()
            optimizer.step()
            optimizer.zero_grad()
            with watching_for_hazards(torch.device("cpu"), found.append):
                batch = next(steps)
    assert len(found) == 11 * reads, found


@BOTH_WAYS
def test_under_watch_with_clipping(optimizer):
    def training(batches, callbacks):
        model, sink = make_model(), sw.MemorySink()
        made = OPTIMIZERS[optimizer](model)
        with sw.watch(model, made, callbacks, sinks=[sink]) if callbacks else nullcontext():
            for batch in torch.utils.data.DataLoader(batches, batch_size=None):
                made.zero_grad()
                plain_mean(model, batch).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                made.step()
        return trained(model, made), sink.rows

    batches = batches_with(12, {10: 100})
    found, rows = training(batches, [sw.SkipSpikes(window=8)])
    assert dropped(rows) == [10]
    assert_identical(found, training(without(batches, [10]), [])[0])


@pytest.mark.parametrize("second", ["sgd", "fused-sgd"])
@pytest.mark.parametrize("in_turns", [False, True])
def test_several_optimizers(in_turns, second):
    """In turns each has its own level, and loses only its own update."""
    models, sink = nn.ModuleList([make_model(), make_model()]), sw.MemorySink()
    kinds = OPTIMIZERS["fused-adamw"], OPTIMIZERS[second]
    optimizers = [kind(model) for kind, model in zip(kinds, models, strict=True)]
    data = batches_with(12, {10: 3}), batches_with(12, dict.fromkeys(range(1, 13), 30 * in_turns))
    callbacks = [sw.SkipSpikes(window=8)]
    with LoopAdapter(callbacks, model=models, optimizer=optimizers, sinks=[sink]) as loop:
        for pair in loop.epoch(list(zip(*data, strict=True))):
            for turn in [[0], [1]] if in_turns else [[0, 1]]:
                sw.record(loss=(loss := sum(plain_mean(models[n], pair[n]) for n in turn)))
                loss.backward()
                for n in turn:
                    optimizers[n].step()
                    optimizers[n].zero_grad()
    assert dropped(sink.rows) == [10]
    for n, lost in enumerate([[10], [] if in_turns else [10]]):
        expected = plain_training(without(data[n], lost), kinds[n])
        assert_identical(trained(models[n], optimizers[n]), expected)


def test_a_new_fused_sgd_may_lose_its_first_step_after_a_resume():
    batches, saved = batches_with(12, {9: 100}), None
    for part in batches[:8], batches[8:]:
        model, sink = make_model(), sw.MemorySink()
        optimizer = OPTIMIZERS["fused-sgd"](model)
        callback = sw.SkipSpikes(window=6 if saved else 8)
        loop = LoopAdapter([callback], model=model, optimizer=optimizer, sinks=[sink])
        if saved:
            loop.load_state_dict(saved)
        with loop:
            for batch in loop.epoch(part):
                plain_mean(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        saved = loop.state_dict()
    assert dropped(sink.rows) == [9]
    assert_identical(
        trained(model, optimizer), plain_training(batches[9:], OPTIMIZERS["fused-sgd"])
    )


def _on_a_rank(rank):
    batches = batches_with(24, {20: 100}, sizes=(20, 37, 31))  # Rank 1 has it, in step 10.
    steps = without([joined(batches[start : start + 2]) for start in range(0, 24, 2)], [10])
    for wrap in nn.parallel.DistributedDataParallel, fully_shard:
        for name, optimizer in OPTIMIZERS.items():
            if (wrap, name) == (fully_shard, "fused-sgd"):  # torch has none for DTensors.
                continue
            model = wrap(make_model())
            (weights, state), rows = train(batches[rank::2], name, model=model, loss=weighted)
            tensors = [*weights.values(), *(t for each in state.values() for t in each.values())]
            weights, state = plain_training(steps, optimizer)
            expected = [*weights.values(), *(t for each in state.values() for t in each.values())]
            whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
            torch.testing.assert_close(whole, expected, rtol=1e-10, atol=1e-13)
            assert dropped(rows) == [10]


def test_all_ranks_drop_the_step_in_which_one_has_a_corrupt_batch():
    on_ranks(2, _on_a_rank)


@pytest.mark.parametrize(
    "options", [{"sigmas": 0}, {"sigmas": math.nan}, {"window": 4}, {"max_in_a_row": 0}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        sw.SkipSpikes(**options)
