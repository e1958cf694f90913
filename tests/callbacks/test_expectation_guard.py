import math

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.integrations.lightning import LightningAdapter
from stepwatch.integrations.loop import LoopAdapter
from tests.callbacks.test_spike_guard import Curve
from tests.support import hosts
from tests.support.jobs import Job, make_batches, make_model, weighted
from tests.support.ranks import on_ranks

PLANNING_HOSTS = [host for host in hosts.HOSTS if host != "loop"]


def job_with(*callbacks, **fields):
    return Job(make_batches([2] * 4), [sw.MicrobatchLoss(), *callbacks], **fields)


def failure(host, job):
    with pytest.raises(sw.ExpectationError) as caught:
        hosts.run(host, job)
    return caught.value


def test_min_steps_counts_optimizer_steps(host):
    hosts.run(host, job_with(sw.ExpectationGuard(2), window=2))
    error = failure(host, job_with(sw.ExpectationGuard(3), window=2))
    assert error.details == {"expectation": "min_steps", "expected": 3, "actual": 2}


@pytest.mark.parametrize("host", PLANNING_HOSTS)
def test_by_default_the_hosts_max_steps_must_be_reached(host):
    if host == "transformers":
        pytest.skip("the Trainer runs as many epochs as max_steps needs")
    hosts.run(host, job_with(sw.ExpectationGuard(), max_steps=3))
    hosts.run(host, job_with(sw.ExpectationGuard(0), max_steps=6))
    error = failure(host, job_with(sw.ExpectationGuard(), max_steps=6))
    assert "after 4 steps, and the host's max_steps is 6" in str(error)


class Stream:
    """Goes on where it was after a resume, and never starts again."""

    def __init__(self):
        self.batches, self.position = make_batches([2] * 4), 0

    def __iter__(self):
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]

    def __len__(self):
        return len(self.batches)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_used_up_loader_fails_a_resumed_run_unless_that_was_finished(host, tmp_path):
    if host == "transformers":
        pytest.skip("the Trainer keeps no loader state, so a resumed loader is never used up")

    def job(steps, **fields):
        min_steps = None if host in PLANNING_HOSTS else steps
        guard = sw.ExpectationGuard(min_steps, ends={"train/loss": (0, 99)}, gradients=True)
        return Job(Stream(), [sw.MicrobatchLoss(), guard], max_steps=steps, epochs=2, **fields)

    hosts.run(host, job(4, save=(tmp_path, 4)))
    hosts.run(host, job(4, resume=tmp_path))
    error = failure(host, job(6, resume=tmp_path))
    assert (error.actual, error.expected) == (4, 6)


def test_stopping_on_purpose_and_evaluating_alone_pass():
    class Stop(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    job = job_with(sw.ExpectationGuard(stays={"train/loss": (0, None)}, gradients=True))
    callbacks = [LightningAdapter(job.callbacks, sinks=[]), Stop()]
    trainer = pl.Trainer(max_steps=9, callbacks=callbacks, **hosts.QUIET_TRAINER)
    trainer.validate(hosts.Automatic(job), hosts.Batches(job.loader), verbose=False)
    trainer.fit(hosts.Automatic(job), hosts.Batches(job.loader))
    assert trainer.global_step == 1


def test_a_watched_loop_goes_on_past_the_report_that_shows_an_update():
    optimizer = torch.optim.SGD((model := make_model()).parameters())
    with sw.watch(model, optimizer, [sw.ExpectationGuard(12)], sinks=[]) as watcher:
        for batch in make_batches([2] * 12):
            model(batch["x"]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not watcher.findings


def test_a_run_without_a_step_fails():
    assert failure("loop", Job([], [sw.ExpectationGuard()])).actual == 0


@pytest.mark.parametrize("bad", [5.5, -1.0, math.nan])
def test_stays_names_the_first_value_out_of_bounds(host, bad):
    job = job_with(Curve([0, 5, bad, 9], "x"), sw.ExpectationGuard(stays={"x": (0, 5)}))
    error = failure(host, job)
    assert (error.step, error.key, error.bounds) == (3, "x", (0, 5))
    assert str(error) == f"x is {bad} at step 3, and should be at least 0.0 and at most 5.0."
    assert job.column("x")[:2] == [0, 5]


def test_ends_looks_at_the_last_value_alone(host):
    def job(values):
        guard = sw.ExpectationGuard(ends={"x": (None, 1), "eval/loss": (0, None)})
        return job_with(Curve(values, "x"), guard, eval_loader=make_batches([2]))

    hosts.run(host, job([9, math.nan, 9, 1]))
    assert failure(host, job([0, 0, 0, 2])).value == 2


def test_a_scalers_overflows_are_not_out_of_bounds():
    callbacks = [sw.GradientStats(), sw.ExpectationGuard(stays={"grad/l2": (0, 99)})]
    job = Job(make_batches([2] * 9, torch.float32), callbacks, make_model().float(), scale=2.0**20)
    assert not math.isfinite(hosts.run("loop", job).column("grad/l2")[0])


def test_a_spike_score_can_be_bounded():
    guard = sw.ExpectationGuard(stays={"spike/score/x": (0, 1)})
    callbacks = Curve([1] * 22 + [9, 1], "x"), sw.SpikeGuard("x"), guard
    assert failure("loop", job_with(*callbacks, epochs=6)).step == 23


def test_a_key_that_never_appears_fails_and_every_miss_is_told(host):
    guard = sw.ExpectationGuard(stays={"train/los": (0, 9)}, ends={"eval/loss": (0, 9)})
    error = failure(host, job_with(guard))
    assert (error.key, error.value) == ("train/los", None)
    assert "nearest keys are: train/loss" in str(error) and "eval/loss never" in str(error)


def test_a_trainable_parameter_without_a_gradient_is_named(host):
    def job(**arguments):
        model = make_model()
        model[1].spare = nn.Linear(1, 1)
        model[1].spare.bias.requires_grad_(False)
        return job_with(sw.ExpectationGuard(gradients=True, **arguments), model=model)

    (name,) = failure(host, job()).parameters
    assert name.removeprefix("net.") == "1.spare.weight"
    hosts.run(host, job(unused="*.spare.*"))


def test_a_trainable_parameter_that_no_optimizer_holds_is_named():
    def job(**arguments):
        guard = sw.ExpectationGuard(gradients=True, **arguments)
        return job_with(guard, optimizer=lambda model: torch.optim.SGD(model[0].parameters()))

    error = failure("loop", job())
    assert error.parameters == ["2.weight", "2.bias"] and "no optimizer holds" in str(error)
    hosts.run("loop", job(unused="2.*"))


def test_a_run_that_never_steps_its_optimizer_fails_unless_an_earlier_part_did():
    def train(state=None, *, steps):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters())
        loop = LoopAdapter([sw.ExpectationGuard(2)], model=model, optimizer=optimizer, sinks=[])
        if state:
            loop.load_state_dict(state)
        with loop:
            for batch in loop.epoch(make_batches([2] * 2)):
                weighted(model, batch).backward()
                sw.gradients_ready()
                if steps:
                    optimizer.step()
                optimizer.zero_grad()
            states.append(loop.state_dict())

    states = []
    for total in (2, 4):
        with pytest.raises(sw.ExpectationError, match="nothing was trained") as caught:
            train(*states[-1:], steps=False)
        assert caught.value.details == {"expectation": "updates", "steps": total}
    train(states[-1], steps=True)
    train(states[-1], steps=False)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_must_let_one_step_through(fused):
    def job(scale):
        return Job(
            make_batches([2] * 9, torch.float32),
            [sw.MicrobatchLoss(), sw.ExpectationGuard(9)],
            make_model().float(),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=fused),
            scale=scale,
        )

    hosts.run("loop", job(2.0**20))
    assert failure("loop", job(2.0**60)).expectation == "updates"


@pytest.mark.filterwarnings("ignore:NonFiniteGuard", "ignore:.*returned `None`")
@pytest.mark.parametrize("loss", [lambda *_: None, lambda *both: weighted(*both) * math.nan])
def test_steps_without_a_loss_and_dropped_ones_train_nothing(loss):
    class Module(hosts.Automatic):
        def training_step(self, batch, index):
            return loss(self.net, batch)

    job = job_with(sw.NonFiniteGuard(action="skip"), sw.ExpectationGuard(4))
    adapter = LightningAdapter(job.callbacks, sinks=[])
    trainer = pl.Trainer(max_steps=4, callbacks=[adapter], **hosts.QUIET_TRAINER)
    with pytest.raises(sw.ExpectationError, match="no update was applied in 4 steps"):
        trainer.fit(Module(job), hosts.Batches(job.loader))


def test_ends_waits_for_training_only_if_the_guard_expects_some():
    def validate(**arguments):
        job = job_with(sw.ExpectationGuard(ends={"eval/loss": (None, 0)}, **arguments))
        adapter = LightningAdapter(job.callbacks, sinks=[])
        trainer = pl.Trainer(max_epochs=1, callbacks=[adapter], **hosts.QUIET_TRAINER)
        module, batches = hosts.Automatic(job), hosts.Batches(job.loader)
        trainer.validate(module, batches, verbose=False)
        return lambda: trainer.fit(module, batches, batches)

    with pytest.warns(UserWarning, match="eval/loss ended at .* taken for a baseline"):
        fit = validate(min_steps=4)
    with pytest.raises(sw.ExpectationError, match="eval/loss ended at") as caught:
        fit()
    assert caught.value.step == 4
    for arguments in ({}, {"min_steps": 0, "gradients": True}):
        with pytest.raises(sw.ExpectationError, match=r"If it is a baseline .* min_steps=1"):
            validate(**arguments)


def _each_rank_uses_its_own_expert(rank):
    model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
    optimizer = torch.optim.SGD(model.parameters())
    loop = LoopAdapter([sw.ExpectationGuard(gradients=True)], model=model, optimizer=optimizer)
    with pytest.raises(sw.ExpectationError) as caught, loop:
        for step in loop.epoch(range(2)):
            model[rank * step](torch.ones(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return caught.value.parameters


def test_a_gradient_in_any_step_on_any_rank_is_enough():
    assert on_ranks(2, _each_rank_uses_its_own_expert) == [["2.weight"]] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"min_steps": -1},
        {"stays": ["train/loss"]},
        {"stays": {"train/loss": 3}},
        {"ends": {"train/loss": (3, 1)}},
        {"ends": {"train/loss": (math.nan, 1)}},
        {"gradients": "yes"},
        {"unused": "head.*"},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        sw.ExpectationGuard(**arguments)


def logging(**values):
    class Logs(sw.Callback):
        def on_train_step_end(self, state):
            for key, value in values.items():
                state.log(key, value)

    return Logs()


@pytest.mark.parametrize("kind", ["stays", "ends"])
def test_a_glob_bounds_every_key_that_it_matches(kind):
    logs = {"a/0": 1, "a/1": 5, "a/2": 7, "b": 9}
    hosts.run("loop", job_with(logging(**logs), sw.ExpectationGuard(**{kind: {"a/*": (1, 7)}})))
    guard = sw.ExpectationGuard(**{kind: {"a/*": (None, 2)}})
    error = failure("loop", job_with(logging(**logs), guard))
    assert (error.expectation, error.key, error.value) == (kind, "a/1", 5)
    assert str(error).endswith("should be at most 2.0. So should a/2.")


@pytest.mark.parametrize("kind", ["stays", "ends"])
def test_a_glob_that_matches_nothing_fails(kind):
    guard = sw.ExpectationGuard(**{kind: {"s*": (None, None)}})
    error = failure("loop", job_with(guard))
    assert (error.key, error.value) == ("s*", None)


@pytest.mark.parametrize("kind", ["stays", "ends"])
def test_a_key_that_exists_as_written_is_no_glob(kind):
    logs = logging(**{"top[1]": 1, "top1": 5})
    hosts.run("loop", job_with(logs, sw.ExpectationGuard(**{kind: {"top[1]": (None, 2)}})))
    guard = sw.ExpectationGuard(**{kind: {"top[1]": (3, None)}})
    assert failure("loop", job_with(logs, guard)).key == "top[1]"
