"""What the default callbacks would launch on a GPU, counted with Triton's interpreter."""

import itertools
from collections import Counter
from contextlib import nullcontext

import pytest
import torch

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.launches import counting_launches, in_interpreter

MIXED = (torch.float32, torch.bfloat16, torch.float16)
CASES = [(2, MIXED[:1], False), (12, MIXED, False), (12, MIXED, True)]


def launches_of_a_step(tensors, dtypes, graphed, microbatches, *, watched):
    """A graph holds the whole step, so its microbatches are one item."""
    sizes = zip(range(tensors), itertools.cycle(dtypes))
    model = torch.nn.ParameterList(torch.ones(5, dtype=dtype) for _, dtype in sizes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(tokens):
        for _ in range(microbatches):
            total = torch.stack([each.float().square().sum() for each in model]).sum()
            (sw.weighted_loss(total, tokens) if watched else total).backward()
        sw.gradients_ready()
        optimizer.step()
        optimizer.zero_grad()

    adapter = LoopAdapter(model=model, optimizer=optimizer, sinks=[], report_every=100)
    with adapter if watched else nullcontext():
        batches = itertools.repeat(torch.tensor(7))
        batches = adapter.epoch(batches) if watched else batches
        call = adapter.graphed(step, warmup=1) if graphed and watched else step
        for _ in range(1 + graphed):
            call(next(batches))
        with counting_launches() as launches:
            call(next(batches))
    return Counter(launches)


def added_launches():
    return {
        (case, count): launches_of_a_step(*case, count, watched=True)
        - launches_of_a_step(*case, count, watched=False)
        for case in CASES
        for count in (1, 2)
    }


@pytest.fixture(scope="module")
def added():
    return in_interpreter(added_launches)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_at_most_six_a_microbatch_and_ten_a_step(added, case):
    """The bare loop does not even divide its loss."""
    microbatch = added[case, 2] - added[case, 1]
    step = added[case, 1] - microbatch
    assert 0 < microbatch.total() <= 6, microbatch
    assert 0 < step.total() <= 10, step
    assert "_local_scalar_dense" not in added[case, 2]
