"""Steps whose backward passes reach only some parameters, or run inside one another."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter

X = torch.arange(6.0).view(2, 3)
HEAD_NORM = math.hypot(*X.sum(0).tolist(), len(X))  # Of the gradient of `head(X).sum()`.


def two_heads(*callbacks):
    torch.manual_seed(0)
    heads, sink = nn.ModuleList(nn.Linear(3, 1) for _ in range(2)), sw.MemorySink()
    optimizer = torch.optim.SGD(heads.parameters(), lr=0.1)
    return (
        heads,
        optimizer,
        sink,
        LoopAdapter(callbacks, model=heads, optimizer=optimizer, sinks=[sink]),
    )


def test_a_pass_that_misses_the_last_layer_is_heard_and_another_models_is_not():
    heads, optimizer, sink, loop = two_heads(sw.MicrobatchLoss(), sw.GradientStats())
    with loop, pytest.raises(RuntimeError, match="changed after the backward pass of step 4"):
        for step in loop.epoch(range(1, 5)):
            heads[step == 1](X).sum().backward()
            if step == 4:
                heads[0].bias.grad.mul_(2)
            nn.Linear(3, 1)(X).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [row["grad/l2"] for row in sink.rows[:3]] == pytest.approx([HEAD_NORM] * 3)


@pytest.mark.parametrize("clipped", [[0], [0, 1]])
def test_each_head_is_clipped_after_its_own_pass(clipped):
    heads, optimizer, sink, loop = two_heads(sw.GradientStats(), sw.OptimizerStats())
    with loop:
        for _ in loop.epoch(range(3)):
            for number, head in enumerate(heads):
                head(X).sum().backward()
                if number in clipped:
                    clip_grad_norm_(head.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    assert [row["grad/l2"] for row in sink.rows] == pytest.approx([HEAD_NORM * 2**0.5] * 3)
    assert all(row["optimizer/clipped"] for row in sink.rows)


def test_clipping_hides_no_infinity_from_the_guard():
    heads, optimizer, _, loop = two_heads(sw.GradientStats(), sw.NonFiniteGuard())
    with pytest.raises(sw.NonFiniteError, match=r"0\.weight"), loop:
        for _ in loop.epoch([0]):
            for head, inputs in zip(heads, (X + math.inf, X), strict=True):
                head(inputs).sum().backward()
                clip_grad_value_(head.parameters(), 1)
            optimizer.step()


def test_a_gradient_that_was_not_clipped_is_shown_as_it_is_at_the_step():
    heads, optimizer, sink, loop = two_heads(sw.GradientStats())
    with loop:
        for _ in loop.epoch([0]):
            (heads[0](X) + heads[1](X)).sum().backward()
            clip_grad_norm_(heads[0].parameters(), 0.1)
            for parameter in heads[1].parameters():
                parameter.grad.data.mul_(10)
            optimizer.step()
    assert sink.rows[0]["grad/l2"] == pytest.approx(HEAD_NORM * 101**0.5)


def test_reentrant_checkpointing_is_one_microbatch_to_a_watcher():
    heads, optimizer, sink, _ = two_heads()
    with sw.watch(heads, optimizer, [sw.MicrobatchLoss()], sinks=[sink]):
        for _ in range(3):
            output = checkpoint(heads[1], X.clone().requires_grad_(), use_reentrant=True)
            sw.weighted_loss(output.sum(), 2).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [row["train/weight"] for row in sink.rows if "train/weight" in row] == [2] * 3


@pytest.mark.parametrize("third", [3.0, math.inf])
def test_a_step_that_spans_epochs_gives_each_its_own_losses(third):
    heads, optimizer, sink, loop = two_heads(sw.MicrobatchLoss())
    losses, count = [1.0, 2.0, third, 4.0, 5.0, 9.0, 7.0, 8.0, 12.0], 0
    with loop:
        for first in (0, 3, 6):
            for loss in loop.epoch(losses[first : first + 3]):
                sw.weighted_loss(0 * heads[0](X).sum() + loss, 1).backward()
                if (count := count + 1) % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    found = [row["train/epoch_loss"] for row in sink.rows if "train/epoch_loss" in row]
    assert found == [(3 + third) / 3, 6, 9]
