import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support import hosts
from tests.support.jobs import Job, make_batches
from tests.support.ranks import on_ranks

REAL_CURVE = Path(
    os.environ.get("STEPWATCH_LOSS_CURVE")
    or Path(__file__).parents[3] / "shared" / "data" / "nanogpt-loss.csv"
)


class Curve(sw.Callback):
    def __init__(self, values, key="train/loss"):
        super().__init__()
        self.values, self.key = values, key

    def on_train_step_end(self, state):
        state.log(self.key, float(self.values[state.step - 1]))


def replay(values, *callbacks, report_every=50):
    """Return the rows of a run whose loss has these values, and its error if it has one."""
    model, sink = torch.nn.Linear(1, 1), sw.MemorySink()
    loop = LoopAdapter(
        [Curve(values), *(callbacks or [sw.SpikeGuard()])],
        model=model,
        optimizer=torch.optim.SGD(model.parameters()),
        sinks=[sink],
        report_every=report_every,
    )
    try:
        with loop:
            for _ in loop.epoch(range(len(values))):
                sw.gradients_ready()
    except sw.GuardError as error:
        return sink.rows, error
    return sink.rows, None


def spikes_in(rows, key="train/loss"):
    return [row["step"] for row in rows if row.get(f"spike/{key}") == 1]


def falling(t):
    return 2 + 4 * np.exp(-t / 150)


def curve(shape, length, seed=0):
    return shape(np.arange(length), np.random.default_rng(seed).normal(size=length))


@pytest.mark.skipif(not REAL_CURVE.is_file(), reason="set STEPWATCH_LOSS_CURVE to the real curve")
def test_the_real_curve_has_three_spikes_and_does_not_stop():
    losses = np.loadtxt(REAL_CURVE, delimiter=",", skiprows=1)[:, 1]
    rows, error = replay(losses)
    assert error is None
    assert spikes_in(rows) == [3194, 5335, 6127]
    assert rows[-1]["spike/score/train/loss"] == pytest.approx(100 * 3 / 6200)
    _, error = replay(losses[:1400] + np.clip(np.arange(1400) - 1000, 0, 300) / 300)
    assert 1100 < error.step < 1400


@pytest.mark.parametrize("unit", [1.0, 1e-200, -1e200])
def test_spikes_and_score_follow_the_definition(unit):
    values = np.random.default_rng(0).standard_cauchy(400)
    before = [values[max(0, i - 100) : i] for i in range(400)]
    expected = [
        i + 1 for i in range(20, 400) if abs(values[i] - before[i].mean()) >= 7 * before[i].std()
    ]
    rows, _ = replay(values * unit, sw.SpikeGuard(window=100))
    assert spikes_in(rows) == expected != []
    scores = [100 * sum(at <= step for at in expected) / step for step in range(1, 401)]
    assert [row["spike/score/train/loss"] for row in rows] == pytest.approx(scores)


def test_a_flat_curve_has_no_spikes_and_a_nan_does_not_blind_the_guard():
    values = [0.1] * 40 + [0.1 + 1e-9, math.nan, math.inf, 0.1, 5.0, 0.1]
    rows, error = replay(values)
    assert (spikes_in(rows), error) == ([45], None)


HEALTHY = {
    "noisy": lambda t, n: falling(t) * (1 + 0.3 * n),
    "noise around zero": lambda t, n: n,
    "tiny": lambda t, n: 1e-9 * falling(t) * np.exp(n),
    "converged, with wobbles": lambda t, n: 2 * np.exp(-t / 10) + 1e-7 * 100 ** np.sin(t / 60),
    "negative": lambda t, n: falling(t) - 4 + 0.2 * n,
    "constant": lambda t, n: 0 * t + 0.1,
    "zero": lambda t, n: 0.0 * t,
    "stepwise": lambda t, n: 5 - t // 150 + 0.01 * n,
    "warm-up bump": lambda t, n: 2 + np.exp(-(((t - 50) / 25) ** 2)) + 0.05 * n,
    "heavy tails": lambda t, n: np.exp(2 * n),
    "mostly zero": lambda t, n: np.maximum(n - 0.5, 0),
    "slow recovery": lambda t, n: falling(t) + 0.05 * n + (t > 420) * 6 * np.exp((420 - t) / 90),
    "brief plateau": lambda t, n: falling(t) + 0.05 * n + 6 * (abs(t - 500) < 30),
    "sawtooth": lambda t, n: falling(t) + t % 200 / 400 + 0.02 * n,
    "a slightly harder dataset": lambda t, n: 3 + 0.02 * n + 0.4 * (t > 450),
    "one example a step": lambda t, n: np.where(t, n**2, 1e-5),
    "an easy task, first and now and then": lambda t, n: np.where(t % 15, 3 + 0.1 * n, 0.1),
    "a wild start that passes": lambda t, n: 2.3 + 1000 * t * np.exp(-t / 1.5) + 0.02 * n,
}


@pytest.mark.parametrize("shape", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_curve_does_not_stop(shape):
    for seed, length in enumerate([700, 20, 25, 30]):
        rows, error = replay(curve(shape, length, seed))
        assert (len(rows), error) == (length, None)


def wander(t, n):
    """An autoregressive process that forgets in about 300 steps."""
    return np.convolve(n, np.exp(-t / 300))[: len(t)]


AROUND_ZERO = {
    "a wander": (wander, 600),
    "a swell": (lambda t, n: 0.05 * n - np.sin(t / 100), 600),
    "0 during a warm-up": (lambda t, n: (t > 30) * (1 + 0.1 * n), 100),
}


@pytest.mark.parametrize(("shape", "length"), AROUND_ZERO.values(), ids=AROUND_ZERO)
def test_a_loss_around_zero_does_not_stop(shape, length):
    rows, error = replay(curve(shape, length, seed=4))
    assert (len(rows), error) == (length, None)


TOWARDS_ZERO = {
    "slowly": lambda t, n: -np.exp(-t / 200) * (1 + 0.1 * n),
    "at once": lambda t, n: -np.exp(-t / 5),
    "after a warm-up": lambda t, n: -np.exp(-np.maximum(t - 50, 0) / 20) + 0.02 * n,
    "after a plateau": lambda t, n: -1 / (1 + np.exp((t - 300) / 20)) + 0.02 * n,
    "after a slight dip": lambda t, n: -np.exp(-abs(t - 30) / 300) + 0.02 * n,
}


@pytest.mark.parametrize("shape", TOWARDS_ZERO.values(), ids=TOWARDS_ZERO)
def test_a_negative_loss_that_climbs_towards_zero_does_not_stop(shape):
    for seed, length in enumerate([800, 60]):
        rows, error = replay(curve(shape, length, seed))
        assert (len(rows), error) == (length, None)


def test_a_policy_that_learns_to_avoid_costs_does_not_stop():
    torch.manual_seed(0)
    policy, sink = torch.nn.Linear(3, 3), sw.MemorySink()
    optimizer, callbacks = torch.optim.Adam(policy.parameters(), 0.02), [sw.MicrobatchLoss()]
    loop = LoopAdapter(
        [*callbacks, sw.SpikeGuard()], model=policy, optimizer=optimizer, sinks=[sink]
    )
    with loop:
        for cues in loop.epoch(torch.randn(400, 256, 3)):
            choices = torch.distributions.Categorical(logits=policy(cues))
            chosen = choices.sample()
            costs = (chosen != cues.argmax(1)) * choices.log_prob(chosen)
            sw.weighted_loss(costs.sum(), len(cues)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert sink.rows[0]["train/loss"] < 2 * sink.rows[399]["train/loss"] < 0


def nll(t, n):
    """Falls from 3 to -2."""
    return -2 + 5 * np.exp(-t / 100) + 0.05 * n


# The shape, the length of the job, and the steps between which it has to stop.
DIVERGING = {
    "jump": (lambda t, n: falling(t) + 0.05 * n + 3 * (t >= 600), 800, 650, 700),
    "slow climb": (lambda t, n: 3 + 0.05 * n + np.maximum(t - 500, 0) / 200, 900, 600, 800),
    "wild": (lambda t, n: np.where(t < 400, falling(t), np.exp(5 + 2 * n)), 600, 450, 500),
    "negative": (lambda t, n: -5 + 0.1 * n + 8 * (t >= 50), 100, 55, 75),
    "leaps, and stays below 0": (lambda t, n: -5 + 0.3 * n + 4 * (t >= 300), 400, 350, 400),
    "falls below 0, and climbs back": (
        lambda t, n: -0.9 + 0.8 * np.exp(-t / 50) + 0.02 * n + np.clip((t - 300) / 150, 0, 0.8),
        700,
        350,
        680,
    ),
    "improves a little, and collapses": (
        lambda t, n: -0.9 + 0.1 * np.exp(-t / 50) + 0.01 * n + np.clip((t - 400) / 45, 0, 0.85),
        600,
        450,
        520,
    ),
    "climbs through 0": (lambda t, n: t / 100 - 1 + 0.05 * n, 300, 100, 200),
    "nears 0, then jumps": (lambda t, n: -np.exp(-t / 99) + 0.02 * n + (t > 400), 600, 450, 500),
    "tiny": (lambda t, n: 1e-12 * (1 + 0.1 * n + 9 * (t >= 50)), 100, 55, 75),
    "explodes from the start": (lambda t, n: 1.2**t, 100, 20, 30),
    "climbs from the start": (lambda t, n: 2 + 0.2 * t + 0.1 * n, 100, 20, 60),
    "a short job doubles": (lambda t, n: 2 + 0.05 * n + 2 * (t >= 40), 100, 50, 100),
    "just before the end": (lambda t, n: falling(t) + 0.05 * n + 5 * (t >= 570), 600, 600, 600),
    "far above its first value": (lambda t, n: np.where(t, 28 + 4 * n, 2.77), 300, 100, 100),
    "sinks, but ends far above its first value": (
        lambda t, n: np.where(t, 25 + 100 * np.exp(-t / 30) + 4 * n, 2.77),
        100,
        100,
        100,
    ),
    "jumps after 8 values": (lambda t, n: np.where(t < 8, 2.3, 50 + n), 300, 20, 100),
    "a short job jumps at once": (lambda t, n: np.where(t < 2, 2.3, 50 + n), 30, 30, 30),
    "after a large first loss": (
        lambda t, n: np.where(t < 1200, 0.01 + 1000 * np.exp(-t / 100), 50 + n),
        1400,
        1250,
        1300,
    ),
    "leaves a swell behind": (lambda t, n: np.sin((t - 3) / 30) + 9 * (t >= 200), 300, 240, 270),
    "crosses 0, then jumps": (lambda t, n: nll(t, n) + 7 * (t > 600), 800, 650, 700),
    "crosses 0, then soon jumps": (lambda t, n: nll(t, n) + 7 * (t > 200), 400, 230, 280),
    "crosses 0, then climbs": (lambda t, n: nll(t, n) + np.maximum(t - 600, 0) / 20, 900, 650, 750),
    "falls from around 0, then jumps": (lambda t, n: nll(t, n) - 3 + 7 * (t > 600), 800, 650, 700),
    "a square from 0": (lambda t, n: t**2, 100, 20, 30),
    "a square from around 0": (lambda t, n: t**2 + 5 * (-1) ** t, 100, 20, 30),
    "a cube from 0": (lambda t, n: t**3, 100, 20, 30),
    "an exponential from 0": (lambda t, n: np.expm1(0.01 * t), 100, 20, 40),
    "a penalty that grows from 0": (lambda t, n: 1e-6 * t**1.5 * np.exp(0.1 * n), 200, 20, 40),
    "collapses after a first value of 0": (
        lambda t, n: np.where(t < 600, (t > 0) * (2 + 8 * np.exp(-t / 200) + 0.05 * n), 10),
        800,
        650,
        700,
    ),
    "jumps after it fell to 0": (lambda t, n: np.maximum(1 - t / 50, 0) + (t > 600), 800, 650, 700),
    "turns NaN from 0": (lambda t, n: np.where(t < 30, 0, np.nan), 100, 35, 45),
    "turns NaN": (lambda t, n: np.where(t < 30, 2, np.nan), 100, 35, 45),
    "always NaN": (lambda t, n: np.nan * t, 30, 30, 30),
}


@pytest.mark.parametrize(("shape", "length", "first", "last"), DIVERGING.values(), ids=DIVERGING)
def test_divergence_stops_the_run(shape, length, first, last):
    _, error = replay(curve(shape, length))
    assert isinstance(error, sw.DivergenceError)
    assert error.key == "train/loss" and first <= error.step <= last


def blow_up(at, peak, decay, plateau):
    """Falls from 2.1 to 0.5, leaps to `peak`, and sinks to `plateau`."""

    def shape(t, n):
        after = plateau + peak * np.exp(-np.maximum(t - at, 0) / decay)
        return np.where(t < at, 0.5 + 1.6 * np.exp(-5 * t / at), after) * (1 + 0.1 * n)

    return shape


# The shape, and the step by which it has to stop.
STAYS_UP = {
    "a plateau after a blow-up": (blow_up(500, 1e4, 30, plateau=2.5), 1000),
    "a plateau in a young run": (blow_up(150, 1e4, 10, plateau=2.5), 400),
    "a plateau after a fall that outlasts the window": (blow_up(500, 1e12, 40, plateau=2.5), 1900),
    "a plateau after a loss around 0": (
        lambda t, n: 0.3 * n + (t >= 600) * (3 + 1000 * np.exp(-abs(t - 600) / 40)),
        1100,
    ),
    "erratic": (
        lambda t, n: np.where(t < 700, 2 + 8 * np.exp(-t / 100) + 0.1 * n, 20 * np.exp(2 * n)),
        1400,
    ),
    "erratic after a loss around 0": (
        lambda t, n: np.where(t < 600, 0.3 * n, 5 * np.exp(2 * n)),
        1400,
    ),
}


@pytest.mark.parametrize(("shape", "last"), STAYS_UP.values(), ids=STAYS_UP)
def test_a_blow_up_does_not_excuse_what_follows(shape, last):
    for seed in range(4):
        _, error = replay(curve(shape, last + 50, seed))
        assert isinstance(error, sw.DivergenceError) and error.step <= last


@pytest.mark.parametrize(("peak", "decay"), [(1e4, 30), (1e12, 40)])
def test_a_blow_up_that_falls_all_the_way_back_does_not_stop(peak, decay):
    rows, error = replay(curve(blow_up(500, peak, decay, plateau=0.5), 2000))
    assert (len(rows), error) == (2000, None)


def test_a_resume_during_the_fall_from_a_blow_up_keeps_the_verdict():
    values = curve(blow_up(150, 1e12, 10, plateau=2.5), 700)
    model, guard = torch.nn.Linear(1, 1), sw.SpikeGuard(window=200)
    optimizer = torch.optim.SGD(model.parameters())
    first, second = (
        LoopAdapter([Curve(values), each], model=model, optimizer=optimizer, sinks=[])
        for each in (guard, sw.SpikeGuard(window=200))
    )
    with first:
        for _ in first.epoch(range(350)):
            sw.gradients_ready()
    second.load_state_dict(first.state_dict())
    with pytest.raises(sw.DivergenceError) as caught, second:
        for _ in second.epoch(range(350)):
            sw.gradients_ready()
    assert str(caught.value) == str(replay(values, sw.SpikeGuard(window=200))[1])
    assert caught.value.best < 1


def test_a_network_that_a_high_learning_rate_killed_stops_the_run():
    torch.manual_seed(0)
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    model = torch.nn.Sequential(linear(16, 32), relu(), linear(32, 32), relu(), linear(32, 8))
    teacher, optimizer = torch.randn(16, 8), torch.optim.Adam(model.parameters(), 3e-3)
    callbacks = [sw.MicrobatchLoss(), sw.SpikeGuard()]
    loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[])
    with pytest.raises(sw.DivergenceError) as caught, loop:
        for index in loop.epoch(range(1000)):
            if index == 500:
                optimizer.param_groups[0]["lr"] = 10.0
            inputs = torch.randn(32, 16)
            labels = (inputs @ teacher + torch.randn(32, 8)).argmax(1)
            loss = torch.nn.functional.cross_entropy(model(inputs), labels, reduction="sum")
            sw.weighted_loss(loss, 32).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert caught.value.step > 500 and caught.value.best < 1 < caught.value.level


def test_other_keys_stop_the_run_only_if_asked():
    flat, rising = np.ones(100), Curve(1 + 50.0 * (np.arange(100) >= 50), "grad/l2")
    rows, error = replay(flat, rising, sw.SpikeGuard("grad/l2"))
    assert (spikes_in(rows, "grad/l2")[0], error) == (51, None)
    assert replay(flat, rising, sw.SpikeGuard(stop_on="grad/l2"))[1].key == "grad/l2"


@pytest.mark.parametrize("report_every", [1, 7, 1000])
def test_the_earliest_verdict_wins_whenever_the_report_comes(report_every):
    values = np.r_[np.ones(30), np.full(30, 10.0), np.full(10, 1000.0)]
    bounds = sw.ExpectationGuard(stays={"train/loss": (None, 100)})
    _, error = replay(values, bounds, sw.SpikeGuard(), report_every=report_every)
    assert (type(error), error.step, error.level, error.best) == (sw.DivergenceError, 38, 10, 1)


def diverging_job(**fields):
    values = 2 + np.sin(np.arange(50)) / 10 + 20 * (np.arange(50) >= 30)
    return Job(make_batches([2] * 25), [Curve(values), sw.SpikeGuard()], **fields)


def verdict(host, job):
    with pytest.raises(sw.DivergenceError) as caught:
        hosts.run(host, job)
    return str(caught.value), [row for row in job.rows if 25 < row["step"] <= caught.value.step]


def test_a_resume_changes_neither_rows_nor_verdict(host, tmp_path):
    hosts.run(host, diverging_job(save=(tmp_path, 25)))
    message, rows = verdict(host, diverging_job(epochs=2, options={"report_every": 3}))
    assert verdict(host, diverging_job(epochs=2, resume=tmp_path)) == (message, rows)
    assert spikes_in(rows)[0] == 31


def test_the_state_of_a_failed_run_has_its_last_rows():
    model, sink = torch.nn.Linear(1, 1), sw.MemorySink()
    callbacks = [Curve([1.0] * 24 + [9.0]), sw.SpikeGuard()]
    optimizer = torch.optim.SGD(model.parameters())
    loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink])
    with pytest.raises(KeyboardInterrupt), loop:
        for index in loop.epoch(range(25)):
            if index == 24:
                raise KeyboardInterrupt
            sw.gradients_ready()
    loop.load_state_dict(loop.state_dict())
    with loop:
        for _ in loop.epoch([0]):
            sw.gradients_ready()
    assert sink.rows[-1]["spike/score/train/loss"] == 100 / 25


def _diverge(rank):
    return verdict("loop", diverging_job(epochs=2))


def test_all_ranks_reach_one_verdict():
    assert on_ranks(2, _diverge) == [_diverge(0)] * 2


def test_a_key_that_never_comes_is_warned_of():
    with pytest.warns(UserWarning, match="never saw a finite value of grad/l3"):
        replay([1.0], sw.SpikeGuard(["grad/l3"]))


@pytest.mark.parametrize(
    "arguments",
    [{"keys": [1]}, {"stop_on": None}, {"window": 2}, {"sigmas": 0}, {"tolerance": math.nan}],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        sw.SpikeGuard(**arguments)
