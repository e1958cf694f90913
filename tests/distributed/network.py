"""A small residual network, and what one step on all its batches joined must log."""

import torch
from torch import nn

import stepwatch as sw
from tests.support.loops import watch
from tests.support.statistics import STATISTICS, expected_row, traced

MODULES = ["first", "layers.0", "layers.0.up", "layers.0.down", "layers.1", "head"]
SIZES = [2, 9, 5, 0, 1, 7, 3, 4]  # Rows that count, in each batch.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Network(nn.Module):
    """A pipeline stage sets the modules that it does not hold to `None`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first = nn.Linear(4, 5)
        self.layers = nn.ModuleDict({"0": Block(), "1": Block()})
        self.head = nn.Linear(5, 1)
        self.double()

    def forward(self, x):
        for module in filter(None, [self.first, *self.layers.values(), self.head]):
            x = module(x)
        return x


def batches():
    """Each has ten rows. The last column of the target says whether a row counts."""
    generator = torch.Generator().manual_seed(2)
    data = torch.randn(len(SIZES), 10, 6, generator=generator, dtype=torch.float64)
    data[..., 5] = torch.arange(10) < torch.tensor(SIZES)[:, None]
    return [(batch[:, :4], batch[:, 4:]) for batch in data]


def join(batches):
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def total_and_weight(output, target):
    return ((output[:, 0] - target[:, 0]).square() * target[:, 1]).sum(), target[:, 1].sum()


def weighted(output, target):
    return sw.weighted_loss(*total_and_weight(output, target))


def everything(prefix=""):
    def unprefixed(name):
        return name.removeprefix(prefix)

    def chosen(name):
        return unprefixed(name) if unprefixed(name) in MODULES else None

    return [
        sw.MicrobatchLoss(),
        watch("param", by=unprefixed),
        watch("grad", by=unprefixed),
        watch("update", [*STATISTICS, "update_ratio"], by=unprefixed),
        watch("residual", match=Block, by=unprefixed),
        *(watch(s, match=f"{prefix}*", by=chosen) for s in ("input", "output", "output_grad")),
        watch("output_grad", ["l2", "kurtosis"], match=f"{prefix}*", by=chosen, name="rescaled"),
    ]


def expected_rows(steps, model=None):
    """`steps` has the batches of each step, over all ranks."""
    model, rows = model or Network(), []
    called = [name for name, _ in model.named_modules() if name not in ("", "layers")]
    for x, target in map(join, steps):

        def loss_of(copy, x=x, target=target):
            return torch.div(*total_and_weight(copy(x), target))

        copy, seen = traced(model, called, loss_of)
        before = {name: p.detach() for name, p in copy.named_parameters()}
        gradients = {name: p.grad for name, p in copy.named_parameters()}
        row = {"train/loss": loss_of(model).item(), "train/weight": target[:, 1].sum().item()}
        for name, parameter in model.named_parameters():
            parameter.data.add_(gradients[name], alpha=-0.1)
        updates = {name: p.detach() - before[name] for name, p in model.named_parameters()}
        row |= expected_row("param", before) | expected_row("grad", gradients)
        row |= expected_row("update", updates) | expected_row("residual", seen.pop("residual"))
        for group in ("", *(f"/{name}" for name in before)):
            row[f"update/update_ratio{group}"] = row[f"update/l2{group}"] / row[f"param/l2{group}"]
        others = tuple(f"/{name}" for name in called if name not in MODULES)
        activations = expected_row("rescaled", seen["output_grad"], ["l2", "kurtosis"])
        for source, tensors in seen.items():
            activations |= expected_row(source, tensors)
        rows.append(row | {k: v for k, v in activations.items() if not k.endswith(others)})
    return rows
