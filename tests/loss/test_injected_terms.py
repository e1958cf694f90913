"""A loss that the model injects in the backward pass would lose its weight, which is warned of."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from tests.support.hosts import run
from tests.support.jobs import Job, make_batches, plain_mean, weighted
from tests.support.loops import warned


class AddBalanceLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, coefficient, loss):
        ctx.gradient = torch.full_like(loss, coefficient)
        return hidden

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, ctx.gradient


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, factor):
        ctx.save_for_backward(hidden, factor)
        return hidden * factor

    @staticmethod
    def backward(ctx, gradient):
        hidden, factor = ctx.saved_tensors
        return gradient * factor, (gradient * hidden).sum()


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, offset):
        return hidden + offset

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum().reshape(1)


def injecting(model, hidden):
    return AddBalanceLoss.apply(hidden, 0.01, hidden.square().mean())


def recomputed(model, hidden):
    return checkpoint(injecting, model, hidden, use_reentrant=True)


def said_of(host, layer, loss=weighted, callbacks=None):
    def loss_of(model, batch):
        return loss(lambda x: model[2](layer(job.model, model[:2](x))), batch)

    job = Job(make_batches([2, 30, 5, 11]), callbacks, loss=loss_of, window=2)
    return [message for message in warned(run, host, job)[1] if "inject" in message]


@pytest.mark.parametrize("layer", [injecting, recomputed])
def test_one_warning_names_the_function_and_the_mend(host, layer):
    (message,) = said_of(host, layer)
    assert message.startswith("AddBalanceLoss ")
    assert "weighted_loss(total + 0.01 * aux * weight, weight)" in message


def test_no_warning_where_the_gradients_stay_the_hosts():
    assert not said_of("loop", injecting, plain_mean)
    assert not said_of("loop", injecting, callbacks=[sw.GradientStats()])


def test_a_scalar_that_the_output_depends_on_is_no_injected_loss():
    assert not said_of("loop", lambda model, hidden: Scale.apply(hidden, hidden.mean()))
    assert not said_of("loop", lambda model, hidden: Shift.apply(hidden, model[2].bias))
