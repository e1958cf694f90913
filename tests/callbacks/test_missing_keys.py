"""A guard says early that a key does not come, and is silent about one that is yet to."""

import warnings

import pytest

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support import hosts
from tests.support.jobs import Job, make_batches, make_model, plain_mean, sgd, weighted


def warnings_by_step(callbacks, loss=weighted):
    """Train three epochs of 6 steps, with a report every 2, and evaluate after the second."""
    model, said = make_model(), []
    optimizer = sgd(model)
    loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[], report_every=2)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: said.append((step, str(message)))
        with loop:
            for epoch in range(3):
                for step, batch in enumerate(loop.epoch(make_batches([2] * 6)), 6 * epoch + 1):  # noqa: B007
                    loss(model, batch).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                for batch in loop.epoch(make_batches([2]), "eval") if epoch == 1 else ():
                    weighted(model, batch)
    return said


def weightless(model, batch):
    return sw.weighted_loss(0 * model(batch["x"]).sum(), 0)


@pytest.mark.parametrize(
    ("others", "loss", "cause"),
    [
        ([], weighted, "Add sw.MicrobatchLoss()"),
        ([sw.MicrobatchLoss(), sw.GradientStats(every=9)], plain_mean, "sw.record(loss=loss)"),
        ([sw.MicrobatchLoss()], weightless, "a weight of 0"),
    ],
)
def test_a_missing_loss_is_explained_at_the_first_report(others, loss, cause):
    ((step, message),) = warnings_by_step([*others, sw.SpikeGuard()], loss)
    assert step == 2 and "SpikeGuard has no train/loss" in message and cause in message


def test_under_every_host(host):
    job = Job(make_batches([2] * 3), [sw.SpikeGuard()], options={"report_every": 1})
    with pytest.warns(UserWarning, match="up to step 1 it was in no row. Add sw.MicrobatchLoss"):
        hosts.run(host, job)


@pytest.mark.parametrize(
    ("key", "step", "nearest"),
    [("grad/l3", 6, "grad/l2"), ("train/los", 2, "train/loss"), ("eval/los", 13, "eval/loss")],
)
def test_a_misspelt_key_is_named_once_it_could_have_come(key, step, nearest):
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(every=5), sw.SpikeGuard(key)]
    ((when, message),) = warnings_by_step(callbacks)
    assert when == step and f"no {key} " in message and f"keys are: {nearest}" in message


def logs_in(hook, key, phase="train", **schedule):
    def log(self, state):
        if state.phase == phase:
            state.log(key, 1.0)

    return type("Logs", (sw.Callback,), {hook: log})(**schedule)


LATE = {
    "grad/l2": sw.GradientStats(every=7),
    "train/epoch_loss": sw.Callback(),
    "eval/loss": sw.Callback(),
    "rate": logs_in("on_train_step_end", "rate", at=[15]),
    "train/score": logs_in("on_epoch_end", "train/score"),
    "val/score": logs_in("on_microbatch_end", "val/score", "eval"),
    "final": logs_in("on_train_end", "final"),
}


@pytest.mark.parametrize("key", LATE)
def test_a_key_that_is_yet_to_come_is_not_warned_of(key):
    guards = sw.SpikeGuard(key), sw.ExpectationGuard(ends={key: (None, None)})
    assert warnings_by_step([sw.MicrobatchLoss(), LATE[key], *guards]) == []


def test_a_bound_on_a_missing_key_warns_long_before_it_fails():
    guard = sw.ExpectationGuard(ends={"train/loss": (None, 1)})
    with (
        pytest.warns(UserWarning, match="ExpectationGuard has no train/loss.*step 10 "),
        pytest.raises(sw.ExpectationError, match=r"never appeared in a row\. Add sw\.Microbatch"),
    ):
        hosts.run("loop", Job(make_batches([2] * 12), [guard]))


def test_a_loader_that_may_come_last_is_not_warned_of():
    guard = sw.SpikeGuard("eval/loss/test")
    assert [step for step, _ in warnings_by_step([sw.MicrobatchLoss(), guard]) if step < 18] == []
