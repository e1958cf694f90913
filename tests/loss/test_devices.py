"""A model on two devices. Fake tensors have no values, but they too refuse to mix devices."""

from itertools import product
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import stepwatch as sw
from stepwatch.integrations.host import GradientSource, Host
from tests.support.ranks import on_ranks

FIRST, LAST = torch.device("lazy:0"), torch.device("lazy:1")  # Autograd needs no driver for these.


class Scaled(GradientSource):
    def loss_scale(self):
        return torch.ones((), device=FIRST)


def _train(scaling, how, counted_on):
    model = nn.ParameterList(torch.ones(3, device=device) for device in (FIRST, LAST))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    host = Host([sw.MicrobatchLoss(scaling)], sinks=[])
    state = host.start(model, [optimizer], gradients=Scaled())
    with state.cleanup:  # With no values, the run cannot end with a report.
        host.begin_pass("train")
        for count in range(1, 5):
            host.begin_microbatch(None)
            loss = (model[0].to(LAST) * model[1]).sum()
            if how != "plain":
                loss = sw.weighted_loss(loss, torch.ones((), device=counted_on))
            if how == "with a term":
                loss = loss + model[1].sum()
            (loss if how == "by hand" else host.weigh(loss, 2)).backward()
            if count % 2 == 0:
                optimizer.step()
            host.end_microbatch()
    assert state.step == 2
    assert [parameter.grad.device for parameter in model] == [FIRST, LAST]


def _every_case(rank):
    uses = ["by hand", "returned", "with a term", "plain"]
    no_autocast = patch("torch.is_autocast_enabled", return_value=False)  # It lacks these devices.
    with FakeTensorMode(allow_non_fake_inputs=True), no_autocast:
        for case in product(["weight", "microbatch"], uses, [FIRST, LAST]):
            _train(*case)


def test_the_loss_may_be_on_another_device_than_the_run():
    on_ranks(1, _every_case)  # In another process, since fake tensors would stay in our caches.
