import copy
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support import hosts
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    make_batches,
    make_model,
    total_and_weight,
    weighted,
)

ALL_PARAMETERS = ["0.weight", "0.bias", "2.weight", "2.bias"]


def spoiled(count, *bad, value=math.nan, dtype=torch.float64):
    """Batches, of which those with these numbers, from 1, have a non-finite target."""
    batches = make_batches([3] * count, dtype)
    for number in bad:
        batches[number - 1]["y"][0] = value
    return batches


def guarded(loader, guard=None, **fields):
    return Job(loader, [sw.MicrobatchLoss(), guard or sw.NonFiniteGuard()], **fields)


def failure(host, job):
    with pytest.raises(sw.NonFiniteError) as caught:
        hosts.run(host, job)
    return caught.value


def named(host, *names):
    """The LightningModule of these tests keeps the model in an attribute."""
    return ["net." * host.startswith("lightning") + name for name in names]


def assert_same_weights(model, expected):
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_loss_names_its_step_and_leaves_the_weights_of_the_step_before(host, value):
    job = guarded(spoiled(8, 5, value=value), window=2)
    reference = big_batch_run(job, job.loader[:4])
    error = pickle.loads(pickle.dumps(failure(host, job)))
    assert (error.step, error.rank, error.parameters) == (3, 0, named(host, *ALL_PARAMETERS))
    assert str(error).startswith(f"the loss is {value} at step 3, starting on rank 0.")
    assert job.column("step") == [1, 2]
    assert_same_weights(job.model, reference[1])


def test_a_bad_loss_with_finite_gradients_stops_the_run(host):
    def loss(model, batch):
        total, weight = total_and_weight(model, batch)
        return sw.weighted_loss(total + math.inf, weight)

    error = failure(host, guarded(spoiled(2), loss=loss))
    assert (error.step, error.loss, error.parameters) == (1, math.inf, [])


def test_a_loss_that_is_recorded_after_the_optimizer_is_found_at_the_report():
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loop = LoopAdapter([sw.NonFiniteGuard()], model=model, optimizer=optimizer, sinks=[])
    with pytest.raises(sw.NonFiniteError, match="loss is nan at step 2"), loop:
        for index, batch in enumerate(loop.epoch(spoiled(3))):
            model(batch["x"]).sum().backward()
            optimizer.step()
            sw.record(loss=math.nan if index == 1 else 1.0)


@pytest.mark.parametrize("check", ["step", "report"])
def test_masked_microbatches_are_no_alarm_and_training_is_unchanged(host, check):
    job = guarded(make_batches([3, 0, 0, 0, 0, 2]), window=2)
    job.callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), sw.NonFiniteGuard(check=check)]
    reference = big_batch_run(job)
    assert_matches(hosts.run(host, job), reference)


def step_with(gradients, guard):
    model = nn.ParameterList([torch.zeros(g.shape, dtype=g.dtype) for g in gradients])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with LoopAdapter([guard], model=model, optimizer=optimizer, sinks=[]) as loop:
        for _ in loop.epoch([0]):
            for parameter, gradient in zip(model, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()


def test_only_the_non_finite_ones_among_huge_and_odd_gradients_are_named():
    kinds = torch.float16, torch.bfloat16, torch.float32, torch.float64
    huge = [torch.full((300,), torch.finfo(kind).max, dtype=kind) for kind in kinds]
    fine = [*huge, torch.full((70_000,), 1e20), torch.empty(0), torch.eye(3).to_sparse()]
    bad = [torch.tensor([1j, complex(0, math.inf)]), torch.tensor([0, math.nan]).to_sparse()]
    step_with(fine, sw.NonFiniteGuard())
    with pytest.raises(sw.NonFiniteError) as caught:
        step_with(fine + bad, sw.NonFiniteGuard())
    assert (caught.value.parameters, caught.value.loss) == (["7", "8"], None)


@pytest.mark.parametrize("report_every", [1, 4, 100])
def test_the_report_check_names_the_first_bad_step(host, report_every):
    job = guarded(spoiled(6, 3), sw.NonFiniteGuard(check="report"))
    job.options["report_every"] = report_every
    error = failure(host, job)
    assert (error.step, error.rank, error.parameters) == (3, 0, named(host, *ALL_PARAMETERS))
    assert [row.get("nonfinite/found") for row in job.rows[:3]] == [None, None, 1]


def test_no_checkpoint_gets_past_a_pending_finding(host, tmp_path):
    job = guarded(spoiled(6, 3), sw.NonFiniteGuard(check="report"), save=(tmp_path, 4))
    assert failure(host, job).step == 3
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


class CountReads(TorchDispatchMode):
    reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        data_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.reads += bool(data_tags.intersection(func.tags))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("locate", [False, True])
@pytest.mark.parametrize(("check", "reads"), [("step", 5), ("report", 0)])
def test_reads_from_the_device_in_five_steps(check, reads, locate):
    model, guard = make_model(), sw.NonFiniteGuard(check=check, locate=locate)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with LoopAdapter([guard], model=model, optimizer=optimizer, sinks=[]) as loop:
        batches = loop.epoch(spoiled(6))
        with CountReads() as counter:
            for _ in range(5):
                weighted(model, next(batches)).backward()
                sw.gradients_ready()
                optimizer.step()
    assert counter.reads == reads
    assert (guard.declare().not_capturable is None) == (check == "report")


OPTIMIZERS = {
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), lr=0.1, fused=True),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_skipping_trains_as_if_the_bad_steps_were_not_there(host, optimizer):
    batches = spoiled(5, 1, 3)
    job = guarded(batches, sw.NonFiniteGuard(action="skip"), optimizer=optimizer, clip=1.0)
    _, expected = big_batch_run(job, [batches[1], *batches[3:]])
    with pytest.warns(UserWarning, match="The step is skipped"):
        hosts.run(host, job)
    assert job.column("nonfinite/skipped_steps") == [1, 1, 2, 2, 2]
    assert_same_weights(job.model, expected)


@pytest.mark.filterwarnings("ignore:NonFiniteGuard")
@pytest.mark.parametrize("host", ["loop", "lightning"])
def test_dropped_steps_reach_neither_the_epoch_loss_nor_other_guards(host):
    batches = spoiled(8, 3, 8)
    bounds = {"grad/l2": (0, 99), "train/loss": (0, 99)}
    job = guarded(batches, sw.NonFiniteGuard(action="skip"), window=2, eval_loader=spoiled(1))
    job.callbacks += [sw.GradientStats(), sw.ExpectationGuard(4, stays=bounds, ends=bounds)]
    (first, second), _ = big_batch_run(job, batches[:2] + batches[4:6])
    hosts.run(host, job)
    expected = (first["train/loss"] + second["train/loss"]) / 2
    assert job.column("train/epoch_loss") == [pytest.approx(expected, rel=1e-9)]


@pytest.mark.filterwarnings("ignore:NonFiniteGuard")
def test_dropped_steps_are_no_divergence_and_excuse_no_evaluation():
    guard = sw.NonFiniteGuard(action="skip")
    job = guarded(spoiled(20, *range(11, 21)), guard, eval_loader=spoiled(1, 1))
    job.callbacks += [sw.SpikeGuard(), sw.ExpectationGuard(ends={"eval/loss": (0, 99)})]
    with pytest.raises(sw.ExpectationError, match="eval/loss ended at nan"):
        hosts.run("loop", job)


class NanLearningRate(sw.Callback):
    def on_gradients_ready(self, state):
        self.optimizer.param_groups[0]["lr"] = math.nan if state.step == 2 else 0.1

    def make_optimizer(self, model):
        self.optimizer = torch.optim.SGD(model.parameters())
        return self.optimizer


def spoiled_by_the_second_update(steps, guard=None, **fields):
    schedule = NanLearningRate()
    job = guarded(spoiled(steps), guard, optimizer=schedule.make_optimizer, **fields)
    job.callbacks.append(schedule)
    return job


@pytest.mark.parametrize("check", ["step", "report"])
def test_a_last_update_that_spoils_the_weights_fails_the_run(check):
    error = failure("loop", spoiled_by_the_second_update(2, sw.NonFiniteGuard(check=check)))
    assert (error.step, error.weights, error.parameters) == (2, ALL_PARAMETERS, [])


def test_spoiled_weights_reach_no_checkpoint(host, tmp_path):
    job = spoiled_by_the_second_update(4, save=(tmp_path, 2))
    error = failure(host, job)
    assert (error.step, error.weights) == (2, named(host, *ALL_PARAMETERS))
    assert job.column("step")[:2] == [1, 2]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_a_loss_of_spoiled_weights_is_put_down_to_the_previous_update(action):
    error = failure("loop", spoiled_by_the_second_update(4, sw.NonFiniteGuard(action=action)))
    assert (error.step, error.weights) == (3, ALL_PARAMETERS)
    assert "the previous update (step 2) spoiled them" in str(error)


def test_an_infinite_weight_that_the_run_began_with_is_no_alarm():
    model = layers(lambda x: x.softmax(-1), position=0)
    model[0].bias.data[0] = -math.inf
    hosts.run("loop", guarded(spoiled(2), model=model))
    assert model[0].bias[0] == -math.inf


@pytest.mark.filterwarnings("ignore:NonFiniteGuard")
def test_the_limit_on_skips_holds_across_a_resume(host, tmp_path):
    def job(**fields):
        guard = sw.NonFiniteGuard(action="skip", max_skips=2)
        return guarded(spoiled(2, 1), guard, **fields)

    hosts.run(host, job(save=(tmp_path, 2)))
    resumed = job(resume=tmp_path, epochs=3)
    error = failure(host, resumed)
    assert error.step == 5 and "max_skips=2" in str(error)
    assert resumed.column("nonfinite/skipped_steps") == [2, 2]


def scaled(loader, guard, scale, **fields):
    return guarded(loader, guard, model=make_model().float(), scale=scale, **fields)


@pytest.mark.parametrize("check", ["step", "report"])
def test_overflows_are_counted_in_their_own_rows(host, check):
    job = scaled(spoiled(10, dtype=torch.float32), sw.NonFiniteGuard(check=check), 2.0**22)
    job.callbacks.append(sw.GradientStats())
    hosts.run(host, job)
    overflowed = torch.tensor(job.column("grad/nonfinite")) > 0
    assert 0 < overflowed.sum() < 10
    assert job.column("nonfinite/overflows") == overflowed.cumsum(0).tolist()


@pytest.mark.parametrize("check", ["step", "report"])
def test_overflows_that_go_on_are_fatal(host, check):
    guard = sw.NonFiniteGuard(check=check, max_overflows=3)
    error = failure(host, scaled(spoiled(6, dtype=torch.float32), guard, 2.0**60))
    assert error.step == 4 and "4 steps in a row" in str(error)


def test_a_nan_loss_is_no_overflow(host):
    batches = spoiled(3, 2, dtype=torch.float32)
    assert failure(host, scaled(batches, None, 4.0)).step == 2
    job = scaled(batches, sw.NonFiniteGuard(action="skip"), 4.0, optimizer=OPTIMIZERS["fused"])
    with pytest.warns(UserWarning, match="skipped"):
        hosts.run(host, job)
    assert job.column("nonfinite/overflows") == [0, 0, 0]
    assert job.column("nonfinite/skipped_steps") == [0, 1, 1]
    assert all(parameter.isfinite().all() for parameter in job.model.parameters())


def test_a_nan_that_the_scaler_did_not_see_is_no_overflow():
    class Spoil(sw.Callback):
        def on_gradients_ready(self, state):
            state.model[0].bias.grad[0] = math.nan

    job = scaled(spoiled(2, dtype=torch.float32), None, 4.0)
    job.callbacks.append(Spoil())
    assert failure("loop", job).parameters == ["0.bias"]


class Layer(nn.Linear):
    def __init__(self, after=lambda x: x):
        super().__init__(4, 4, dtype=torch.float64)
        self.after = after

    def forward(self, x):
        return self.after(super().forward(x))


def root_at_zero(x):
    return (x - x.detach()).sqrt()


def layers(after, position=2):
    four = [Layer(after) if index == position else Layer() for index in range(4)]
    return nn.Sequential(*four, nn.Linear(4, 1, dtype=torch.float64))


@pytest.mark.parametrize(
    ("after", "direction"), [(lambda x: x / 0, "forward"), (root_at_zero, "backward")]
)
def test_locate_names_the_module_and_the_pass(host, after, direction):
    error = failure(host, guarded(spoiled(2), sw.NonFiniteGuard(locate=True), model=layers(after)))
    (module,) = named(host, "2")
    assert (error.module, error.direction) == (module, direction)
    assert f"began in the {direction} pass of module '{module}'" in str(error)


class Block(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.second, self.call = Layer(), Layer(root_at_zero), call
        self.third = nn.Sequential(Layer(), nn.ReLU(inplace=True))

    def forward(self, x):
        return self.call(self, x).sum(-1, keepdim=True)


@pytest.mark.parametrize("check", ["step", "report"])
@pytest.mark.parametrize(
    ("call", "module"),
    [
        (lambda m, x: m.third(root_at_zero(m.first(x))), "0"),
        (lambda m, x: m.third(m.second(x)), "0.second"),
        (lambda m, x: checkpoint(m.second, m.first(x), use_reentrant=True), "0.second"),
        (lambda m, x: checkpoint(m.second, m.first(x), use_reentrant=False), "0.second"),
    ],
    ids=["between-children", "first-module", "reentrant", "non-reentrant"],
)
def test_locate_in_the_backward_pass(call, module, check):
    guard = sw.NonFiniteGuard(locate=True, check=check)
    error = failure("loop", guarded(spoiled(2), guard, model=nn.Sequential(Block(call))))
    assert (error.module, error.direction) == (module, "backward")


def test_locate_does_not_blame_a_module_for_what_it_was_handed():
    batches = spoiled(1)
    batches[0]["x"][0, 0] = math.nan
    error = failure("loop", guarded(batches, sw.NonFiniteGuard(locate=True)))
    assert error.module == "0" and "input was already non-finite" in str(error)

    def loss(model, batch):
        return sw.weighted_loss(root_at_zero(model(batch["x"])).sum() + 1)

    error = failure("loop", guarded(spoiled(1), sw.NonFiniteGuard(locate=True), loss=loss))
    assert error.module == "2" and "such as the loss" in str(error)


def test_locate_names_no_module_for_a_bad_target():
    error = failure("loop", guarded(spoiled(1, 1), sw.NonFiniteGuard(locate=True)))
    assert (error.module, error.direction) == (None, "forward")
    assert "of the loss, outside any module" in str(error)


def test_locate_passes_over_an_infinity_that_healthy_steps_have():
    factors = iter([1.0, math.nan])
    model = layers(lambda x: x * next(factors))
    model[0].after = lambda x: x + torch.tensor([0, 0, 0, -math.inf])
    model.insert(1, nn.Softmax(-1))
    error = failure("loop", guarded(spoiled(2), sw.NonFiniteGuard(locate=True), model=model))
    assert (error.step, error.module) == (2, "3")


def test_locate_names_a_compiled_module_and_leaves_nothing_behind():
    model, guard = layers(root_at_zero), sw.NonFiniteGuard(locate=True)
    model[2] = torch.compile(nn.Sequential(model[2]), backend="aot_eager", fullgraph=True)
    assert failure("loop", guarded(spoiled(1), guard, model=model)).module == "2"
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert copy.deepcopy(guard).state_dict() == guard.state_dict()


def test_the_bad_steps_microbatches_are_saved(host, tmp_path):
    batches = spoiled(6, 3)
    error = failure(host, guarded(batches, sw.NonFiniteGuard(save_batch=tmp_path), window=2))
    assert error.batch_files == [str(tmp_path / "step2-rank0.pt")]
    torch.testing.assert_close(torch.load(error.batch_files[0]), batches[2:4], equal_nan=True)


def test_a_batch_that_cannot_be_saved_does_not_hide_the_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="could not save"):
        job = guarded(spoiled(1, 1), sw.NonFiniteGuard(save_batch=tmp_path / "file"))
        assert failure("loop", job).batch_files == []


def test_a_run_that_applied_no_step_warns():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hosts.run("loop", guarded(spoiled(2, 1, 2), sw.NonFiniteGuard(action="skip")))
    assert "none of the 2 steps changed a weight" in str(caught[-1].message)


@pytest.mark.parametrize(
    "arguments",
    [
        {"check": "epoch"},
        {"action": "warn"},
        {"check": "report", "action": "skip"},
        {"check": "report", "save_batch": "folder"},
        {"save_batch": True},
        {"max_skips": 0},
        {"locate": "no"},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        sw.NonFiniteGuard(**arguments)
