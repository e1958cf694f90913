"""Python that a replay skips is an error where it matters, and only there."""

import re
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torchmetrics as tm
from torch import nn

import stepwatch as sw
from tests.graphs.test_refusals import train
from tests.graphs.test_replays import compare, whole_steps
from tests.graphs.training import Net, Training, masked_batches, total_and_weight


def with_evaluations(training, wrap):
    step, loop = wrap(training.step), training.loop
    for index, batch in enumerate(loop.epoch(masked_batches(9, training.device))):
        step(batch)
        for held_out in loop.epoch([batch], "eval") if index in (1, 5) else ():
            with torch.no_grad():
                sw.weighted_loss(*total_and_weight(training.model, held_out))


class Kept:
    def __init__(self):
        self.scale, self.losses = 2.0, []


class KeepsInEvaluation(sw.Callback):
    def __init__(self):
        super().__init__()
        self.losses, self.kept = [], Kept()

    def on_microbatch_end(self, state):
        state.log(f"{state.phase}/scaled", state.loss * self.kept.scale)
        if state.phase == "eval":
            self.losses.append(state.loss)
            self.kept.losses.append(state.loss)


class SharesAName(sw.Callback):
    def on_microbatch_end(self, state):
        state.log(f"{state.phase}/twice", state.loss * 2)

    def on_train_step_end(self, state):
        self.loss = float(state.step)


class ReadsWhatTheModelLeft(sw.Callback):
    def on_train_start(self, state):
        state.model.head.register_forward_hook(lambda m, _, y: setattr(m, "last", y.detach()))

    def on_microbatch_end(self, state):
        state.log(f"{state.phase}/last", state.model.head.last)


@pytest.mark.parametrize("kind", [KeepsInEvaluation, SharesAName, ReadsWhatTheModelLeft])
def test_what_the_graph_does_not_hold_may_change(device, kind):
    compare(lambda: Training(device, [sw.MicrobatchLoss(), kind()]), with_evaluations)
    assert "__getattribute__" not in vars(kind)


@pytest.mark.parametrize("schedule", [{}, {"every": 2}])
@pytest.mark.parametrize("drive", [whole_steps, with_evaluations])
def test_a_compute_group_that_is_logged_at_every_step(device, drive, schedule):
    class Errors(sw.Callback):
        def __init__(self):
            super().__init__(**schedule)
            self.errors = tm.MetricCollection(
                {"mse": tm.MeanSquaredError(), "rmse": tm.MeanSquaredError(squared=False)},
                compute_groups=[["mse", "rmse"]],
            )

        def on_microbatch_end(self, state):
            self.errors.update(state.batch["x"][:, 0], state.batch["y"])

        def on_train_step_end(self, state):
            state.log("error", self.errors)

    graphed = compare(lambda: Training(device, [sw.MicrobatchLoss(), Errors()]), drive)
    squares = [root**2 for root in graphed.column("error/rmse")]
    assert squares and squares == pytest.approx(graphed.column("error/mse"), rel=1e-5)


def assigns_grad(self, state):
    state.model.head.bias.grad = state.model.head.bias.grad * 0.1


def assigns_data(self, state):
    state.model.head.bias.data = state.model.head.bias.data * 0.1


def draws(self, state):
    state.log("noise", torch.randn_like(state.loss))


def hooked(hook, **schedule):
    return [
        sw.MicrobatchLoss(),
        type("Mine", (sw.Callback,), {"on_gradients_ready": hook})(**schedule),
    ]


@pytest.mark.parametrize(
    ("hook", "cause"), [(assigns_grad, ".grad"), (assigns_data, ".data"), (draws, "random numbers")]
)
def test_what_a_schedule_cannot_take_back(device, hook, cause):
    line = hook.__code__.co_firstlineno + 1
    with pytest.raises(RuntimeError, match=rf"Mine.on_gradients_ready.*{cause}.*\n.*line {line}\n"):
        train(Training(device, hooked(hook, every=5)))


def test_a_hook_of_every_step_may_assign_a_gradient(device):
    compare(lambda: Training(device, hooked(assigns_grad)), whole_steps)


def test_a_number_on_the_model_that_the_loop_anneals(device):
    training = Training(device, hooked(lambda _, state: state.log("beta", state.model.head.beta)))
    head = training.model.head
    head.beta = 0.0
    with pytest.raises(RuntimeError, match=r"captured with state\.model\.head\.beta"):
        train(training, after=lambda count: setattr(head, "beta", float(count > 5)))
    assert training.column("beta") == [0.0] * 6


def test_a_logged_rate_of_an_optimizer_outside_the_graph(device):
    def logs_rate(self, state):
        state.log("lr", state.optimizers[0].param_groups[0]["lr"])

    def update(count):
        training.optimizer.step()
        scheduler.step()

    training = Training(device, hooked(logs_rate))
    scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 6)
    with pytest.raises(RuntimeError, match=r"captured with .*param_groups\[0\]\['lr'\]"):
        train(training, lambda batch: (training.backward(batch), sw.gradients_ready()), update)
    assert training.column("lr") == [0.05] * 6


def test_a_batch_from_a_closure(device):
    training = Training(device, [sw.MicrobatchLoss()])
    with pytest.raises(RuntimeError, match="given no tensor"), training.loop as loop:
        step = loop.graphed(lambda: training.step(batch))
        for batch in loop.epoch(masked_batches(5, device)):  # noqa: B007
            step()


@pytest.mark.parametrize("window", [2, 4], ids=["in the warm-up", "in the capture"])
def test_an_optimizer_that_steps_in_some_calls(device, window):
    training = Training(device, [sw.MicrobatchLoss()])

    def step(batch):
        training.backward(batch)
        if training.python_calls % window == 0:
            training.update()

    with pytest.raises(RuntimeError, match="in some calls"):
        train(training, step)


def test_a_submodule_in_another_mode_runs_eagerly(device):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
        return Training(device, [sw.MicrobatchLoss()], model=model)

    def drive(training, wrap):
        step = wrap(training.step)
        for index, batch in enumerate(training.loop.epoch(masked_batches(9, device))):
            training.model[0].train(index not in (5, 6))
            step(batch)

    with pytest.warns(UserWarning, match="modes"):
        compare(make, drive, calls=6)


class Scaled(Net):
    gain = 1.0

    def __init__(self):
        super().__init__(1)
        self.config, self.drop, self.beta = SimpleNamespace(shift=0.0), nn.Dropout(0.0), 1.0
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, x):
        self.hidden = self.drop(x) * self.gain + self.config.shift + self.offset
        return super().forward(self.hidden)


TEMPERATURE = 1.0


def scaled_loss(model, batch):
    total, weight = total_and_weight(model, batch)
    return total * model.beta / TEMPERATURE, weight


CHANGES = {
    "gain": lambda model, _: setattr(model, "gain", 2.0),
    "beta": lambda model, _: setattr(model, "beta", 2.0),
    "config.shift": lambda model, _: setattr(model.config, "shift", 1.0),
    "drop.p": lambda model, _: setattr(model.drop, "p", 1.0),
    "offset": lambda model, _: setattr(model, "offset", model.offset + 1),
    "TEMPERATURE": lambda *_: globals().update(TEMPERATURE=2.0),
    r"options\['scale'\]": lambda _, options: options.update(scale=2.0),
    "extra": None,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_call_runs_eagerly_once_a_value_that_the_step_reads_has_changed(
    device, name, monkeypatch
):
    def drive(training, wrap):
        monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
        options, extra = {"scale": 1.0}, torch.ones((), device=device)

        def step(batch):
            training.calls.append(None)
            total, weight = scaled_loss(training.model, batch)
            sw.weighted_loss(total * options["scale"] * extra, weight).backward()
            training.update()

        graphed = wrap(partial(step))
        for index, batch in enumerate(training.loop.epoch(masked_batches(7, device))):
            if index == 5 and name == "extra":
                extra = 2 * extra
            elif index == 5:
                CHANGES[name](training.model, options)
            graphed(batch)

    with pytest.warns(UserWarning, match=rf"reads \S*{name}, which has changed") as caught:
        compare(lambda: Training(device, [sw.MicrobatchLoss()], model=Scaled()), drive, calls=6)
    assert [warning.filename for warning in caught] == [__file__]


def test_values_that_the_step_does_not_read_or_sets_first_may_change(device):
    def drive(training, wrap):
        step = wrap(training.step)
        for index, batch in enumerate(training.loop.epoch(masked_batches(7, device))):
            training.loss = step(batch)
            training.model.epoch = training.model.config.epoch = training.zero_grad = index
            training.model.gain = float("1")
            with torch.no_grad():
                training.model(batch["x"])

    with warnings.catch_warnings(action="error"):
        compare(lambda: Training(device, [sw.MicrobatchLoss()], model=Scaled()), drive)


def calls_a_method_of_that_name(training, state):
    def update(optimizer):
        optimizer.step()
        optimizer.zero_grad()

    def step(batch, state):
        outputs = SimpleNamespace(loss=training.backward(batch))
        update(training.optimizer)
        return outputs.loss * state.scale

    return step


def returns_a_key_of_that_name(training, state):
    entries = vars(state)
    return lambda batch, _: {"loss": training.step(batch) * entries["scale"]}


def gets_a_nested_key(training, state):
    entries = {"train": vars(state)}
    return lambda batch, _: {"loss": training.step(batch) * entries["train"].get("scale", 1.0)}


def hands_the_state_on(training, state):
    def scaled(loss, options):
        return loss * options.scale

    return lambda batch, state: scaled(training.step(batch), state)


@pytest.mark.parametrize(
    "make",
    [
        calls_a_method_of_that_name,
        returns_a_key_of_that_name,
        gets_a_nested_key,
        hands_the_state_on,
    ],
)
def test_only_the_part_of_the_loops_state_that_the_step_reads_is_checked(device, make):
    def drive(training, wrap):
        state = SimpleNamespace(scale=2.0, step=0, loss=0.0)
        step = wrap(make(training, state))
        for index, batch in enumerate(training.loop.epoch(masked_batches(9, device))):
            state.step = state.loss = training.model.step = index
            state.scale = 3.0 if index == 8 else 2.0
            step(batch, state)

    with pytest.warns(UserWarning, match=r"reads \S*scale\S*, which has changed") as caught:
        compare(lambda: Training(device, [sw.MicrobatchLoss()]), drive, calls=5)
    assert len(caught) == 1


def test_a_batch_may_be_one_dict_that_is_filled_again(device):
    def drive(training, wrap):
        step, held = wrap(lambda batch: training.step(batch) + batch["y"].sum()), {}
        for batch in training.loop.epoch(masked_batches(7, device)):
            held.update(batch)
            step(held)

    compare(lambda: Training(device, [sw.MicrobatchLoss()]), drive)


def test_a_local_variable_may_have_an_attributes_name(device):
    class Options(dict):
        def __getattr__(self, name):
            return SimpleNamespace(**self[name])

    def drive(training, wrap):
        options = Options(train={"scale": 2.0})

        def step(batch):
            training.step(batch)
            hidden = training.model.hidden
            train = options.train
            return hidden * train.scale

        graphed = wrap(step)
        for batch in training.loop.epoch(masked_batches(7, device)):
            graphed(batch)

    with warnings.catch_warnings(action="error"):
        compare(lambda: Training(device, [sw.MicrobatchLoss()], model=Scaled()), drive)


@pytest.mark.parametrize("name", ["kept.total", "entries['total']", "entries['count']"])
def test_an_attribute_or_an_entry_that_the_step_carries_on(device, name):
    training, zero = Training(device, [sw.MicrobatchLoss()]), torch.zeros((), device=device)
    kept, entries = SimpleNamespace(total=zero), {"total": zero, "count": 0}

    def step(batch):
        loss = training.step(batch).detach()
        if name == "kept.total":
            kept.total = kept.total + loss
        elif name == "entries['total']":
            entries["total"] = entries["total"] + loss
        else:
            entries["count"] += 1

    with pytest.warns(UserWarning, match=re.escape(f"changes {name} in Python")):
        train(training, step)


@pytest.mark.parametrize("start", [int, partial(torch.zeros, ())], ids=["number", "tensor"])
def test_a_value_that_the_step_carries_on_in_python(device, start):
    training, count = Training(device, [sw.MicrobatchLoss()]), start()

    def step(batch):
        nonlocal count
        count = count + 1
        training.step(batch)

    with pytest.warns(UserWarning, match="changes count in Python") as caught:
        train(training, step)
    assert [warning.filename for warning in caught] == [train.__code__.co_filename]
