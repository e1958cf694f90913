"""A replay never works on a part of the training that the loop has since replaced."""

import copy
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters

import stepwatch as sw
from tests.graphs.test_refusals import train
from tests.graphs.test_replays import compare
from tests.graphs.training import Training, adam, masked_batches, no_waiting, total_and_weight


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self.register_buffer("discount", torch.tensor(0.5))
        self.double()

    def forward(self, x):
        return self.q(x) - self.discount * self.target(x)


class LogsItsScale(sw.Callback):
    def on_train_start(self, state):
        self.scale = torch.ones_like(state.model.discount)

    def on_microbatch_end(self, state):
        state.log(f"{state.phase}/scaled", state.loss * self.scale)


def run(device, setup, calls):
    """`setup` returns a factor of the loss, and a change that comes before the sixth of 7 steps."""

    def drive(training, wrap):
        factor, change = setup(training)

        def step(batch):
            training.calls.append(None)
            total, weight = total_and_weight(training.model, batch)
            sw.weighted_loss(total * factor(batch["x"]), weight).backward()
            training.update()

        graphed = wrap(step)
        for index, batch in enumerate(training.loop.epoch(masked_batches(7, device))):
            if index == 5:
                change()
            with no_waiting(device, index > 3):
                graphed(batch)

    def make():
        return Training(device, [sw.MicrobatchLoss(), LogsItsScale()], model=Agent())

    compare(make, drive, calls)


def assert_noticed(device, setup, name=""):
    with pytest.warns(UserWarning, match=rf"{re.escape(name)}\S*, which has .* eagerly") as caught:
        run(device, setup, calls=6)
    assert [warning.filename for warning in caught] == [__file__]


def of_the_training(change):
    return lambda training: (lambda _: 1.0, lambda: change(training))


def halve(*tensors):
    for tensor in tensors:
        tensor.data = tensor.data / 2


def halved_state(module):
    return {name: tensor / 2 for name, tensor in module.state_dict().items()}


def through_a_vector(training):
    parameters = list(training.model.q.parameters())
    vector_to_parameters(parameters_to_vector(parameters).detach(), parameters)


def transposes(training):
    weight = training.model.target[0].weight
    weight.data = weight.data.t()


def adds_a_bias(training):
    last = training.model.target[2]
    last.bias = nn.Parameter(last.weight.new_ones(1), requires_grad=False)


def momentum(training):
    return training.optimizer.state[training.model.q[0].weight]


def there_and_back(training):
    training.kept = [p.data for p in training.model.parameters()]  # So the addresses are new.
    training.model.q.float().double()


REPLACEMENTS = {
    "target": ("model.target", lambda t: setattr(t.model, "target", copy.deepcopy(t.model.target))),
    "activation": ("model.q.1", lambda t: t.model.q.__setitem__(1, nn.ReLU())),
    "appended": ("model.q", lambda t: t.model.q.append(nn.Tanh())),
    "bias": ("model.target.2.bias", adds_a_bias),
    "pruned": ("target.0.weight", lambda t: prune.l1_unstructured(t.model.target[0], "weight", 5)),
    "average": ("model.target.0.weight", lambda t: halve(*t.model.target.parameters())),
    "buffer": ("model.discount", lambda t: halve(t.model.discount)),
    "vector": ("model.q.0.weight", through_a_vector),
    "transposed": ("model.target.0.weight", transposes),
    "to": ("model.q.0.weight", there_and_back),
    "assign": (
        "model.target.0.weight",
        lambda t: t.model.target.load_state_dict(halved_state(t.model.target), assign=True),
    ),
    "momentum": ("['momentum_buffer']", lambda t: halve(*momentum(t).values())),
    "cleared": ("SGD.state[<key 0>]", lambda t: t.optimizer.state.clear()),
    "callback": ("self.scale", lambda t: halve(t.callbacks[1].scale)),
}


@pytest.mark.parametrize("kind", REPLACEMENTS)
def test_a_part_of_the_training_that_is_replaced(device, kind):
    name, change = REPLACEMENTS[kind]
    assert_noticed(device, of_the_training(change), name)


def test_a_gradient_that_is_given_other_memory_between_replays(device):
    def drive(training, wrap):
        backward = wrap(training.backward)
        for index, batch in enumerate(training.loop.epoch(masked_batches(7, device))):
            backward(batch)
            if index >= 4:
                halve(training.model.head.weight.grad)
            training.update()

    with pytest.warns(UserWarning, match=r"holds a parameter's \.grad"):
        compare(lambda: Training(device, [sw.MicrobatchLoss()]), drive, calls=6)


@pytest.mark.parametrize("name", ["model.discount", ".grad"])
def test_a_step_that_gives_a_tensor_other_memory(device, name):
    training = Training(device, [sw.MicrobatchLoss()], model=Agent())
    model = training.model

    def step(batch):
        training.backward(batch)
        sw.gradients_ready()
        halve(model.q[0].weight.grad if name == ".grad" else model.discount)
        training.optimizer.step()
        training.optimizer.zero_grad(set_to_none=False)

    with pytest.raises(RuntimeError, match=f"{name} other memory"):
        train(training, step)
    assert model.discount.item() == (0.5 if name == ".grad" else 0.5 / 2**3)


def test_a_step_may_give_other_memory_to_a_gradient_that_it_made(device):
    def drive(training, wrap):
        def step(batch):
            training.backward(batch)
            halve(training.model.head.weight.grad)
            training.update()

        graphed = wrap(step)
        for batch in training.loop.epoch(masked_batches(7, device)):
            graphed(batch)

    compare(lambda: Training(device, [sw.MicrobatchLoss(), sw.GradientStats()]), drive)


def test_a_step_that_replaces_a_buffer_by_its_name(device):
    training = Training(device, [sw.MicrobatchLoss()], model=Agent())

    def step(batch):
        training.step(batch)
        for name, buffer in training.model.named_buffers():
            setattr(training.model, name, buffer / 2)

    with pytest.warns(UserWarning, match="changes model.discount in Python"):
        train(training, step)


def test_the_mode_of_a_module_that_came_in_the_warm_up(device):
    class Doubles(nn.Module):
        def forward(self, x):
            return x * (1 + vars(self)["training"])

    def drive(training, wrap):
        step = wrap(training.step)
        for index, batch in enumerate(training.loop.epoch(masked_batches(7, device))):
            step(batch)
            if index == 0:
                training.model.q[1] = Doubles()
            training.model.q[1].train(index != 5)

    with pytest.warns(UserWarning, match="modes"):
        compare(lambda: Training(device, [sw.MicrobatchLoss()], model=Agent()), drive, calls=5)


def evaluates(training):
    training.model.eval()
    for batch in training.loop.epoch(masked_batches(2, training.device), "eval"):
        with torch.no_grad():
            sw.weighted_loss(*total_and_weight(training.model, batch))
    training.model.train()


def swaps_weights_and_back(training):
    weight = training.model.q[0].weight
    kept, weight.data = weight.data, weight.data / 2
    evaluates(training)
    weight.data = kept


HARMLESS = {
    "load_state_dict": lambda t: t.model.load_state_dict(halved_state(t.model)),
    "copy_": lambda t: t.model.target[0].weight.data.copy_(t.model.q[0].weight.data),
    "checkpoint": lambda t: copy.deepcopy([p.state_dict() for p in (t.model, t.optimizer, t.loop)]),
    "evaluation": evaluates,
    "swap and back": swaps_weights_and_back,
    "to": lambda t: t.model.to(t.device, torch.float64),
    "new submodule": lambda t: setattr(t.model, "best", copy.deepcopy(t.model.q)),
    "momentum": lambda t: momentum(t)["momentum_buffer"].zero_(),
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_a_change_in_place_raises_no_alarm(device, kind):
    with warnings.catch_warnings(action="error"):
        run(device, of_the_training(HARMLESS[kind]), calls=4)


def test_a_container_that_the_step_fills_may_be_emptied(device):
    def setup(training):
        kept = {}

        def factor(x):
            for name in ("mean", "sum"):
                kept[name] = getattr(x, name)()
            return 1.0

        return factor, kept.clear

    with warnings.catch_warnings(action="error"):
        run(device, setup, calls=4)


def test_a_resumed_run_raises_no_alarm(device):
    def drive(training, wrap):
        step, parts = wrap(training.step), (training.model, training.optimizer)
        for index, batch in enumerate(training.loop.epoch(masked_batches(7, device))):
            step(batch)
            for part in parts if index == 1 else ():
                part.load_state_dict(copy.deepcopy(part.state_dict()))

    with warnings.catch_warnings(action="error"):
        compare(lambda: Training(device, [sw.MicrobatchLoss()], adam(device), model=Agent()), drive)
