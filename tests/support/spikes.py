"""Batches of which some are corrupt, and a training in plain torch that never sees those."""

import torch

from tests.support.jobs import make_batches, make_model, plain_mean

OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
    "fused-sgd": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    "fused-adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True),
}


def batches_with(count, corrupt, sizes=(32,), dtype=torch.float64):
    """`corrupt` has what to add to the targets, by the batch's number from 1."""
    batches = make_batches([sizes[index % len(sizes)] for index in range(count)], dtype)
    for number, offset in corrupt.items():
        batches[number - 1]["y"] += offset
    return batches


def without(batches, steps, window=1):
    return [batch for index, batch in enumerate(batches) if index // window + 1 not in steps]


def plain_training(batches, optimizer, model=None, window=1):
    model = model or make_model()
    optimizer = optimizer(model)
    for count, batch in enumerate(batches, 1):
        (plain_mean(model, batch) / window).backward()
        if count % window == 0:
            optimizer.step()
            optimizer.zero_grad()
    return trained(model, optimizer)


def trained(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def dropped(rows):
    return [row["step"] for row in rows if "skip/step" in row]
