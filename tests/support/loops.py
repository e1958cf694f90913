"""The shortest training loop around some callbacks."""

import warnings

import torch

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.statistics import STATISTICS


def watch(source, stats=STATISTICS, **options):
    return sw.TensorStats(source, list(stats), **{"by": "tensor", **options})


def train(model, callbacks, backward, batches=(None,), *, window=1, optimizer=None, **options):
    """Call `backward(batch)` for each batch, and return the rows of the steps."""
    sink = sw.MemorySink()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink], **options) as loop:
        for count, batch in enumerate(loop.epoch(batches), 1):
            backward(batch)
            if count % window == 0:
                sw.gradients_ready()
                optimizer.step()
                optimizer.zero_grad()
    rows = [{} for _ in range(len(batches) // window)]
    for row in sink.rows:
        rows[row.pop("step") - 1] |= row
    return rows


def warned(function, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **options)
    return result, [
        str(each.message) for each in caught if each.filename.startswith(sw.__path__[0])
    ]
