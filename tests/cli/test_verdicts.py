"""Each verdict, on curves whose story is known."""

import re

import numpy as np
import pytest

STEPS = np.arange(1, 1201)
MIB = 2**20


def noise(seed, size=0.03):
    return np.exp(size * np.random.default_rng(seed).normal(size=len(STEPS)))


def during(first, last, values, otherwise):
    return np.where((first <= STEPS) & (last >= STEPS), values, otherwise)


def since(first, values, otherwise):
    return during(first, STEPS[-1], values, otherwise)


def growing(first, rate):
    return np.exp(np.minimum(rate * np.maximum(STEPS - first, 0), 25))


def layers(**norms):
    keys = {f"grad/l2/{name}": values for name, values in norms.items()}
    return keys | {"grad/l2": np.sqrt(sum(values**2 for values in keys.values()))}


LOSS, NORM, ONES = (2 + 8 / np.sqrt(STEPS)) * noise(0), noise(1, 0.2), np.ones(len(STEPS))


@pytest.fixture
def check(stepwatch, write_log):
    """Checks a healthy loss and the given curves. Returns the output, and the alarms' titles."""

    def run(curves, every=1, last=None, loss=LOSS):
        curves = curves if loss is None else {"train/loss": loss} | curves
        places = range(every - 1, last or len(STEPS), every)
        rows = [{"step": i + 1, **{k: float(v[i]) for k, v in curves.items()}} for i in places]
        code, out, err = stepwatch("check", write_log("run.jsonl", rows))
        assert (code, err) == (int("FAULT" in out), "")
        return out, re.findall(r"^(?:FAULT|WARNING): .*", out, re.MULTILINE)

    return run


HEALTHY = {
    "plain": layers(a=NORM, b=NORM / 1000),
    "one bad batch": {"train/loss": during(700, 700, 50, LOSS)},
    "a rise that is over": {"train/loss": during(400, 700, 2 * LOSS, LOSS)},
    "noisy": {"train/loss": LOSS * noise(2, 1.0), "grad/l2": noise(3, 1.5)},
    "negative": {"train/loss": LOSS - 5},
    "solved": {"train/loss": 0.9**STEPS, "grad/l2": 0.9**STEPS},
    "wobbles at 0": {"train/loss": since(900, 1e-3 * NORM, 2 * 0.98**STEPS)},
    "began converged": {"train/loss": 0.2 * noise(2)},
    "solved, and rounded": {"train/loss": (2 * 0.98**STEPS).round(4)},
    "a policy's loss of 0": {"train/loss": 0 * ONES, "reward": NORM},
    "a rate that is rounded to 0": {"lr": 0 * ONES},
    "warming up": {"train/loss": 2 * noise(2), "lr": 1e-6 * STEPS},
    "a GAN": {"train/loss": since(600, 3, 2) * noise(2), "d_loss": NORM},
    "frozen": layers(a=0 * NORM, b=NORM),
    "starts at zero": layers(a=since(30, NORM, 0), b=NORM),
    "a rare expert": layers(a=np.where(STEPS % 200 == 100, NORM, 0), b=NORM),
    "leaves a plateau": {"grad/l2": since(600, NORM, NORM / 1000)},
    "overflows": {"grad_norm": np.where((STEPS < 9) | (STEPS % 400 == 0), np.inf, NORM)},
    "noisy evaluation": {"eval/loss": LOSS * noise(2, 0.1)},
    "memory fills up": {"memory/allocated": np.minimum(STEPS, 500) * MIB},
    "memory is freed": {"memory/resident": (STEPS % 30) * 100 * MIB},
    "larger batches": {
        "throughput/steps_per_second": since(600, 1, 4),
        "throughput/weight_per_second": 100 * ONES,
    },
    "gets faster": {"seconds_per_step": since(600, 1, 4)},
}


@pytest.mark.parametrize("every", [1, 20])
@pytest.mark.parametrize("name", HEALTHY)
def test_no_alarm(check, name, every):
    assert check(HEALTHY[name], every)[1] == []


BROKEN = {
    "train/loss diverges from step 6[02]": {"train/loss": since(600, 2 * LOSS, LOSS)},
    "train/loss diverges from step 11": {"train/loss": since(1180, 7e10, LOSS)},
    "train/loss diverges": {"train/loss": -growing(0, 0.02)},
    "train/loss never falls": {"train/loss": 2.3 * noise(2)},
    "train/loss is exactly 0 from step 600": {"train/loss": since(600, 0, LOSS)},
    "NaN or infinity first at step 900": {"train/loss": since(900, np.nan, LOSS)},
    "NaN or infinity first at step 800": {"grad_norm": since(800, np.inf, NORM)},
    "Gradients vanish from step": {"grad/l2": 0 * NORM},
    "Gradients vanish from step 500": {
        "train/loss": since(500, 0, LOSS),
        "grad/l2": since(500, 0, NORM),
    },
    "Gradients vanish in a from step 500": layers(a=since(500, 1e-9, NORM), b=NORM),
    "Gradients vanish in a from step 300": layers(
        a=since(300, np.isin(STEPS, [440, 600, 1180]), NORM), b=NORM
    ),
    "Gradients explode from": {"grad/l2": NORM * growing(900, 0.05)},
    "Gradients explode in a from": {"grad/l2/a": NORM * growing(900, 0.05), "grad/l2/b": NORM},
    "eval/loss/x rises while train/loss falls": {"eval/loss/x": 3 + (STEPS / 900 - 0.3) ** 2},
    "memory/allocated keeps growing": {"memory/allocated": (1000 + STEPS / 10) * MIB},
    "memory/resident keeps growing": {"memory/resident": np.maximum(STEPS, 700) * MIB},
    "Throughput falls by 75%": {"throughput/steps_per_second": since(600, 1, 4)},
    "dead_units at step 40": {"health/dead_units": during(40, 40, 1, 0)},
    "NonFiniteError at step 40": {"nonfinite/found": during(40, 40, 1, 0)},
}


@pytest.mark.parametrize("every", [1, 20])
@pytest.mark.parametrize("title", BROKEN)
def test_a_fault_has_its_steps_and_a_next_thing_to_try(check, title, every):
    out, _ = check(BROKEN[title], every)
    assert re.search(f"FAULT: {title}.*\n  .*steps? [0-9].*\n  Next: ", out)


def test_a_log_of_three_rows_can_blow_up(check):
    alarms = check({"train/loss": since(3, 7e10, 2)}, last=3)[1]
    assert alarms == ["FAULT: train/loss diverges from step 3"]


def test_a_few_rows_that_end_far_above_their_start(check):
    for factor, alarm in [
        (100, "FAULT: train/loss diverges from step 900"),
        (4, "WARNING: train/loss may be diverging from step 900"),
    ]:
        assert check({}, every=100, loss=since(900, factor * LOSS, LOSS))[1] == [alarm]
    assert check({}, every=100)[1] == []


@pytest.mark.parametrize(
    ("rate", "every", "severity"),
    [(1e-3, 10, "FAULT"), (5e-5, 10, "WARNING"), (1e-3, 100, "WARNING"), (0, 300, "FAULT")],
)
def test_a_flat_loss_is_no_all_clear(check, rate, every, severity):
    _, alarms = check({"learning_rate": rate * ONES}, every, loss=10.8 * noise(2, 0.001))
    assert alarms == [f"{severity}: train/loss never falls"]


def test_first_values_that_are_high_by_chance_are_no_fall(check):
    loss = during(1, 4, 2.3 * 1.02, 2.3 * noise(2, 0.01))
    assert check({}, loss=loss)[1] == ["WARNING: train/loss never falls"]


def test_a_loss_that_is_always_0_is_a_warning(check):
    assert check({}, every=20, loss=0 * ONES)[1] == [
        "WARNING: train/loss is exactly 0 from step 20"
    ]


OVERFIT = [2.4, 2.2, 2.1, 2.3, 2.5, 2.7, 2.9, 3.1]


@pytest.mark.parametrize(
    ("steps", "values", "best"),
    [
        (range(8), OVERFIT, 2),
        (range(150, 1201, 150), OVERFIT, 450),
        ([*range(150, 1201, 150), 1201], [*OVERFIT, min(OVERFIT)], 450),
        (range(8), sorted(OVERFIT, reverse=True), None),
    ],
    ids=["by epoch", "by step", "the best checkpoint again", "healthy by epoch"],
)
def test_overfitting_however_evaluations_are_logged(stepwatch, write_log, steps, values, best):
    rows = [{"step": step, "loss": 2 - step / 1000} for step in range(0, 1200, 10)]
    rows += [{"step": step, "val_loss": value} for step, value in zip(steps, values, strict=True)]
    code, out, _ = stepwatch("check", write_log("run.jsonl", rows))
    assert code == (best is not None)
    assert bool(code) == (f"from 2.1 at step {best} to 3.1" in out)


def test_vanished_gradients_are_given_as_they_were_logged(check):
    for left, said in [
        (0, "exactly 0 from step 500"),
        (2e-9, "at most 2e-09 from step 500"),
        (np.isin(STEPS, [700, 900, 1199]), "exactly 0 in 698 of 701 rows from step 500"),
    ]:
        assert f"grad/l2 is {said}" in check({"grad/l2": since(500, left, NORM)})[0]


def test_the_first_layer_is_named(check):
    out, alarms = check(layers(a=NORM * growing(950, 0.1), b=NORM * growing(900, 0.05) / 1000))
    assert len(alarms) == 1
    assert re.search("First in b, at step 9[45]", out)
    out, alarms = check(layers(a=since(700, 0, NORM), b=since(600, 0, NORM)))
    assert alarms == ["FAULT: Gradients vanish from step 700"]
    assert "First in b, at step 600." in out


def test_what_passes_is_a_warning(check):
    out, alarms = check(layers(a=during(300, 360, 0, NORM), b=NORM))
    assert alarms == ["WARNING: Gradients vanish in a from step 300"]
    assert "from step 300 to step 360" in out


def test_each_key_has_its_own_steps_of_nan(check):
    out, _ = check({"a": during(5, 5, np.nan, 1), "b": during(8, 9, np.nan, 1)}, last=20)
    assert "In a, at step 5." in out
    assert "In b, at steps 8 and 9." in out


@pytest.mark.parametrize(
    ("loss", "evaluation", "norm"),
    [
        ("loss", "eval_loss", "grad_norm"),
        ("train_loss_step", "val_loss/dataloader_idx_0", "grad_2.0_norm_total"),
        ("Loss/train", "Loss/test", "train/grad_norm"),
        ("lossf", "val/loss", "norm"),
    ],
)
def test_the_hosts_names(check, loss, evaluation, norm):
    curves = {loss: LOSS, evaluation: STEPS, norm: 0 * NORM, "loss_scale": STEPS}
    out, alarms = check(curves, every=20, loss=None)
    assert alarms[1:] == [f"FAULT: {evaluation} rises while {loss} falls"]
    assert f"{norm} is exactly 0" in out


def test_spikes_are_seven_sigmas_from_the_thousand_values_before(stepwatch, write_log):
    values = np.random.default_rng(0).standard_t(2, 6000)
    before = [values[max(0, i - 1000) : i] for i in range(20, len(values))]
    steps = [i for i, b in enumerate(before, 20) if abs(values[i] - b.mean()) >= 7 * b.std()]
    rows = [{"step": step, "grad/l2": value} for step, value in enumerate(values.tolist())]
    out = stepwatch("check", write_log("run.jsonl", rows)).out
    assert f"NOTE: {len(steps)} spikes in grad/l2\n  At steps {steps[0]}, {steps[1]}," in out


def with_drops(steps, value):
    """A healthy run in which `SkipSpikes` drops these steps, where the head has this norm."""
    is_dropped = np.isin(STEPS, steps)
    curves = layers(body=NORM, head=np.where(is_dropped, value, 0.5))
    curves |= {"train/loss": np.where(is_dropped, value, LOSS), "skip/count": is_dropped.cumsum()}
    rows = [{"step": int(s), **{k: float(v[s - 1]) for k, v in curves.items()}} for s in STEPS]
    return [row | {"skip/step": 1} if row["step"] in steps else row for row in rows]


@pytest.mark.parametrize("value", [1e9, np.nan])
def test_dropped_steps_are_a_note_even_at_the_end(stepwatch, write_log, value):
    code, out, _ = stepwatch("check", write_log("run.jsonl", with_drops(range(1191, 1201), value)))
    titles = re.findall(r"^(?:FAULT|WARNING|NOTE): .*", out, re.MULTILINE)
    assert (code, titles) == (0, ["NOTE: SkipSpikes dropped 10 steps"])
    assert ("1191 the gradient rose most in head, from about 0.5 to 1e+09" in out) == (value > 0)


def test_frequent_drops_are_a_warning(stepwatch, write_log):
    _, out, _ = stepwatch("check", write_log("run.jsonl", with_drops(range(30, 1200, 10), 50)))
    assert "WARNING: SkipSpikes dropped 117 steps" in out


def test_a_spike_of_the_norm_names_its_layer(check):
    out, _ = check(layers(body=NORM, head=during(600, 600, 40, 0.5)))
    assert "At step 600 the gradient rose most in head, from about 0.5 to 40." in out
