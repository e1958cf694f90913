"""A small mixture of experts, and what its routers see when nobody watches."""

from collections import defaultdict

import torch
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.router_reference import row_of

WIDTH, TOKENS, TOP_K = 4, 6, 2
EVERYTHING = ("scores", "dispatched", "bias")


class Router(nn.Module):
    """Sigmoid scores, a bias that changes the choice, and a capacity that drops tokens."""

    def __init__(self, experts=5, gives=EVERYTHING):
        super().__init__()
        self.gate = nn.Linear(WIDTH, experts)
        self.register_buffer("bias", torch.randn(experts) / 5)
        self.gives = gives

    def route(self, x):
        scores = self.gate(x).sigmoid()
        best = (scores + self.bias).topk(TOP_K).indices
        wanted = torch.zeros_like(scores).scatter(-1, best, 1)
        return scores, wanted * (wanted.cumsum(1) <= 4)

    def forward(self, x, mask):
        scores, sent = self.route(x)
        given = {"scores": (scores, mask), "dispatched": (sent,), "bias": (self.bias,)}
        for name in self.gives:
            sw.observe(f"router/{name}", *given[name])
        return scores * sent


class Block(nn.Module):
    def __init__(self, experts=5, gives=EVERYTHING):
        super().__init__()
        self.router, self.mix = Router(experts, gives), nn.Linear(experts, WIDTH)

    def forward(self, x, mask):
        return x + self.mix(self.router(x, mask))


class Model(nn.Module):
    def __init__(self, gives=EVERYTHING, call=lambda block, x, mask: block(x, mask)):
        super().__init__()
        torch.manual_seed(3)
        self.layers = nn.ModuleDict({str(i): Block(e, gives) for i, e in enumerate((5, 4, 5))})
        self.call = call
        self.double()

    def forward(self, x, mask):
        for block in self.layers.values():
            x = self.call(block, x, mask)
        return x


def make_batch(lengths=(6, 0, 3, 1, 0, 0, 5, 6), seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(len(lengths), TOKENS, WIDTH, generator=generator, dtype=torch.float64)
    return x, torch.arange(TOKENS) < torch.tensor(lengths)[:, None]


def split(batch, sizes):
    return list(zip(*(part.split(sizes) for part in batch), strict=True))


def loss(model, batch):
    x, mask = batch
    return sw.weighted_loss((model(x, mask).square().sum(-1) * mask).sum(), mask.sum())


def frozen(model):
    return torch.optim.SGD(model.parameters(), lr=0)


def router_rows(rows):
    kept = [{k: v for k, v in row.items() if not k.startswith("train/")} for row in rows]
    return [row for row in kept if len(row) > 1]


def train(model, steps, *callbacks, lr=0, forward=None, **options):
    """Each step is a list of microbatches. Return the rows."""
    sink, optimizer = sw.MemorySink(), torch.optim.SGD(model.parameters(), lr=lr)
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink], **options) as loop:
        items = [(batch, batch is step[-1]) for step in steps for batch in step]
        for batch, last in loop.epoch(items):
            (forward or model)(*batch).square().mean().backward()
            if last:
                sw.gradients_ready()
                optimizer.step()
                optimizer.zero_grad()
    return sink.rows


def calls_of(model, batch):
    """Run the joined batch outside a run, and return each router's calls by module name."""
    calls, handles = defaultdict(list), []
    for name, module in model.named_modules():

        def record(router, arguments, name=name):
            scores, sent = router.route(arguments[0])
            sent = sent if "dispatched" in router.gives else None
            bias = router.bias if "bias" in router.gives else None
            calls[name].append((scores, arguments[1], sent, bias))

        if isinstance(module, Router):
            handles.append(module.register_forward_pre_hook(record))
    with torch.no_grad():
        model(*batch)
    for handle in handles:
        handle.remove()
    return calls


def expected_row(model, batch, prefix="router"):
    calls = calls_of(model, batch)
    return row_of({name.removesuffix(".router"): c for name, c in calls.items()}, TOP_K, prefix)
