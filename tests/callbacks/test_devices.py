"""Statistics and guards on a model that is split over devices, or offloaded."""

from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from accelerate import dispatch_model
from torch import nn

import stepwatch as sw
from stepwatch.distributed.devices import main_device
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.metrics.catalogue import CATALOGUE
from tests.support.devices import FIRST, LAST, two_devices
from tests.support.own_callbacks import Mine
from tests.support.ranks import on_ranks


class Layer(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4).to(device))

    def forward(self, x):
        y = x.to(self.weight.device) @ self.weight
        mask = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        sw.observe("hidden", y, mask)
        sw.observe("router/scores", y.sigmoid(), mask)
        sw.observe("router/dispatched", y > 0)
        sw.observe("router/bias", self.weight[0])
        return y


def train_on(first, last):
    names = sorted(CATALOGUE.keys() - {"replica_drift", "update_ratio"})
    sources = "grad", "param", "update", "input", "output", "residual", "output_grad", "hidden"
    callbacks = [
        *(sw.TensorStats(source, names, by="layer") for source in sources),
        sw.TensorStats("update", "update_ratio", name="ratio"),
        sw.TensorStats("grad", "l2", name="whole"),
        sw.MicrobatchLoss(),
        sw.RouterStats(top_k=2),
        sw.NonFiniteGuard(locate=True),
        sw.ExpectationGuard(gradients=True),
        Mine(),
    ]
    torch.manual_seed(0)
    model, sink = nn.Sequential(Layer(first), Layer(last)), sw.MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for count, batch in enumerate(loop.epoch(torch.randn(4, 2, 3, 4))):
            sw.weighted_loss(model(batch.to(first)).square().sum(), 3).backward()
            if count % 2:
                optimizer.step()
                optimizer.zero_grad()
    return sink.rows


def train_on_one_and_on_two(rank):
    alone = train_on("cpu", "cpu")
    with two_devices():
        with pytest.raises(RuntimeError, match="mixes the devices"):
            torch.ones((), device=FIRST) + torch.ones((), device=LAST)
        return alone, train_on(FIRST, LAST)


def test_a_model_on_two_devices_has_the_rows_of_one_on_the_cpu():
    # In another process, since the stand-ins would stay in our caches.
    ((alone, split),) = on_ranks(1, train_on_one_and_on_two)
    assert len(alone[0]) > 300
    assert split == [pytest.approx(row, nan_ok=True) for row in alone]


@pytest.mark.parametrize("last", ["cpu", "disk"])
def test_evaluating_with_the_first_layer_offloaded(tmp_path, last):
    model, sink, x = (
        nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)),
        sw.MemorySink(),
        torch.ones(3, 2),
    )
    expected = model(x).mean().item()
    dispatch_model(model, {"0": "disk", "1": last}, main_device="cpu", offload_dir=tmp_path)
    with LoopAdapter(model=model, sinks=[sink]) as loop, torch.no_grad():
        for batch in loop.epoch([x], "eval"):
            sw.weighted_loss(model(batch).sum(), len(batch))
    assert sink.rows[0]["eval/loss"] == pytest.approx(expected)


def test_training_a_head_on_offloaded_weights(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1, bias=False))
    x, sink = torch.ones(3, 2), sw.MemorySink()
    expected = model[0](x[0]).norm().item(), model[1].weight.norm().item()
    dispatch_model(model, {"0": "disk", "1": "cpu"}, main_device="cpu", offload_dir=tmp_path)
    optimizer = torch.optim.SGD(model[1].parameters())
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), sw.TensorStats("param", "l2")]
    loop = LoopAdapter(
        [*callbacks, sw.NonFiniteGuard()], model=model, optimizer=optimizer, sinks=[sink]
    )
    with pytest.warns(UserWarning, match=r"leave out 0\.weight and 0\.bias"), loop:
        for batch in loop.epoch([x]):
            sw.weighted_loss(model(batch).sum(), len(batch)).backward()
            optimizer.step()
    assert (sink.rows[0]["grad/l2"], sink.rows[0]["param/l2"]) == pytest.approx(expected)


def devices_of_offloaded_weights(rank, cases):
    """NCCL and the GPU are stood in for by a backend on gloo, and by `torch.cuda`'s answers."""

    def backend(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.Backend.register_backend("fast", backend, devices=["cuda"])
    found = []
    for name, in_use in cases:
        dist.destroy_process_group()
        dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
        gpu = {
            "is_available": Mock(return_value=in_use is not None),
            "is_initialized": Mock(return_value=in_use),
        }
        with patch.multiple(torch.cuda, current_device=lambda: 3, **gpu):
            found.append(str(main_device(nn.Linear(1, 1), None)))
    return found


def test_weights_on_the_cpu_train_where_the_group_says_under_any_name():
    expected = {  # By the backend, and whether the GPU is in use, if there is one.
        ("fast", False): "cuda:3",
        ("cuda:fast", False): "cuda:3",
        ("cpu:gloo,cuda:fast", True): "cuda:3",
        ("cpu:gloo,cuda:fast", False): "cpu",
        ("gloo", True): "cpu",
        ("cuda:gloo", None): "cpu",
    }
    assert on_ranks(1, devices_of_offloaded_weights, list(expected)) == [list(expected.values())]
