"""A pipeline's stages scale their gradients alike, although only the last has a loss."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.ranks import on_ranks


def _gradients_in_fp16(rank):
    torch.manual_seed(0)
    whole, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(6, 4)
    stage = copy.deepcopy(whole[rank])
    model, optimizer = nn.ModuleDict({str(rank): stage}), torch.optim.SGD(stage.parameters(), lr=0)
    whole(inputs).square().mean().backward()
    found = []
    with LoopAdapter(model=model, optimizer=optimizer, sinks=[]) as loop:
        for _ in loop.epoch(range(2)):
            passed = torch.empty(6, 4)
            if rank == 0:
                with torch.autocast("cpu", torch.float16):
                    hidden = stage(inputs).float()
                dist.send(hidden.detach(), 1)
                dist.recv(passed, 1)
                hidden.backward(passed)
            else:
                dist.recv(passed, 0)
                with torch.autocast("cpu", torch.float16):
                    loss = sw.weighted_loss(
                        stage(passed.requires_grad_()).float().square().sum(), 6
                    )
                loss.backward()
                dist.send(passed.grad, 0)
            optimizer.step()
            found.append((stage.weight.grad.norm() / whole[rank].weight.grad.norm()).item())
            optimizer.zero_grad()
    return found


def test_under_fp16():
    ratios = torch.tensor(on_ranks(2, _gradients_in_fp16))
    torch.testing.assert_close(ratios, torch.ones(2, 2), rtol=5e-3, atol=0)
