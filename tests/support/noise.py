"""The gradient noise scale in plain torch."""

import torch
from torch import nn

from tests.support.jobs import joined, make_batches, total_and_weight

WIDTH = 96  # In a few dimensions, one step's estimate would often be negative.


def make_model():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def noisy_batches(sizes, dtype=torch.float64):
    generator, batches = torch.Generator().manual_seed(3), make_batches(sizes, dtype)
    for batch in batches:
        batch["x"] = 0.2 + torch.randn(len(batch["y"]), WIDTH, generator=generator, dtype=dtype)
        batch["y"] = 5 + batch["y"] / 4
    return batches


def summed_gradient(model, batch):
    total, weight = total_and_weight(model, batch)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parts = torch.autograd.grad(total, trained, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts]).double(), weight.item()


def estimate(groups, whole):
    """Return the noise and the signal, from pairs of a summed gradient and its weight."""
    groups, (total, w) = [group for group in groups if group[1]], whole
    k, v = len(groups), sum(weight for _, weight in groups)
    q = sum(gradient.square().sum().item() / weight for gradient, weight in groups)
    p = total.square().sum().item() / w
    return (w * q - v * p) / (k * w - v), (k * p - q) / (k * w - v)


def scale_of(model, *ranks, plain=False):
    """Return that of one step, given each rank's microbatches. A plain mean weighs 1."""
    every = [batch for batches in ranks for batch in batches]
    groups = [summed_gradient(model, batches[0]) for batches in ranks]
    whole = summed_gradient(model, joined(every))
    if plain:
        means = [torch.div(*summed_gradient(model, batch)) for batch in every]
        groups, whole = [(torch.div(*group), 1) for group in groups], (sum(means), len(means))
    noise, signal = estimate(groups, whole)
    return noise / signal


def standing(model):
    """Leaves the weights as they are, so that one model is the reference of every step."""
    return torch.optim.SGD(model.parameters(), lr=0.0)
