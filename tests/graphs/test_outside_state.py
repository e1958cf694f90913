"""A replay notices a change to what the step reads from outside the model."""

import copy
import warnings
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tests.graphs.test_stale_state import assert_noticed, halve

Pair = namedtuple("Pair", ["teacher", "weight"])


def teacher_of(training):
    return copy.deepcopy(training.model.q).requires_grad_(False)


def a_closures_module(training):
    criterion = nn.Tanh()

    def change():
        nonlocal criterion
        criterion = nn.Sigmoid()

    return lambda x: criterion(x).mean(), change


def an_objects_module(training):
    parts = SimpleNamespace(criterion=nn.Tanh())
    return lambda x: parts.criterion(x).mean(), lambda: setattr(parts, "criterion", nn.Sigmoid())


def an_objects_parameter(training):
    parts = SimpleNamespace(gain=nn.Parameter(training.model.discount + 1, requires_grad=False))
    other = nn.Parameter(parts.gain / 2, requires_grad=False)
    return lambda _: parts.gain, lambda: setattr(parts, "gain", other)


def a_lists_module(training):
    parts = [nn.Tanh(), nn.Tanh()]
    return lambda x: sum(part(x).mean() for part in parts), lambda: parts.__setitem__(1, nn.ReLU())


def a_teachers_weights(training):
    teacher = teacher_of(training)
    return lambda x: teacher.forward(x).mean(), lambda: halve(*teacher.parameters())


def a_named_tuples_teacher(training):
    pair = Pair(teacher_of(training), 1.0)
    return lambda x: pair.teacher(x).mean(), lambda: halve(*pair.teacher.parameters())


def a_scripted_teacher(training):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        teacher = torch.jit.script(teacher_of(training))
    return lambda x: teacher(x).mean(), lambda: halve(*teacher.parameters())


def a_closures_tensor(training):
    gain = training.model.discount + 1
    return lambda x: gain.square(), lambda: halve(gain)


def a_dicts_tensor(training):
    gains = {"a": training.model.discount + 1}
    return lambda _: sum(gains.values()), lambda: gains.update(a=gains["a"] / 2)


def helper(options):
    return options.beta


def a_class_default(training):
    options = type("Options", (), {"beta": 1.0})()
    return lambda _: helper(options), lambda: setattr(options, "beta", 0.5)


def a_slot(training):
    @dataclass(slots=True)
    class Options:
        beta: float = 1.0

    options = Options()
    return lambda _: helper(options), lambda: setattr(options, "beta", 0.5)


def an_integer_key(training):
    betas = {0: 1.0}
    return lambda _: betas[0], lambda: betas.update({0: 0.5})


def a_lists_index(training):
    betas = [1.0]
    return lambda _: betas[-1], lambda: betas.append(0.5)


def a_user_dict(training):
    options = UserDict(beta=1.0)
    return lambda _: options["beta"], lambda: options.update(beta=0.5)


def a_default_argument(training):
    options = SimpleNamespace(beta=1.0)
    return lambda _, given=options: given.beta, lambda: setattr(options, "beta", 0.5)


def unpacked_options(training):
    options = {"min": 0.0}
    return lambda x: x.clamp(**options).mean(), lambda: options.update(max=0.5)


def a_custom_backward(training):
    options = SimpleNamespace(beta=1.0)

    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -options.beta * gradient

    return lambda x: Reversed.apply(training.model(x)).mean(), lambda: setattr(options, "beta", 0.5)


def a_class_method(training):
    class Schedule:
        beta = 1.0

        @classmethod
        def now(cls):
            return cls.beta

    schedule = Schedule()
    return lambda _: schedule.now(), lambda: setattr(Schedule, "beta", 0.5)


@pytest.mark.parametrize(
    "setup",
    [
        a_closures_module,
        an_objects_module,
        an_objects_parameter,
        a_lists_module,
        a_teachers_weights,
        a_named_tuples_teacher,
        a_scripted_teacher,
        a_closures_tensor,
        a_dicts_tensor,
        a_class_default,
        a_slot,
        an_integer_key,
        a_lists_index,
        a_user_dict,
        a_default_argument,
        unpacked_options,
        a_custom_backward,
        a_class_method,
    ],
)
def test_a_change_outside_the_model(device, setup):
    assert_noticed(device, setup)


def test_a_tensor_that_wraps_others(device):
    def setup(training):
        both = TwoTensor(training.model.discount + 1, training.model.discount + 1)
        return lambda _: both.a * 1, lambda: halve(both.a)

    assert_noticed(device, setup, "both")
