"""A small model and data to try a callback or a metric on. No global random number is drawn."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from stepwatch.loss.weighted import weighted_loss
from stepwatch.run.active import record
from stepwatch.testing.isolation import copied

_ROWS, _FEATURES, _CLASSES = 8, 4, 3


def model() -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = nn.Linear(_FEATURES, _FEATURES), nn.Tanh(), nn.Linear(_FEATURES, _CLASSES)
        return nn.Sequential(*layers)


def batches(count: int) -> list[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(count, _ROWS, _FEATURES, generator=generator)
    labels = torch.randint(_CLASSES, (count, _ROWS), generator=generator)
    return list(zip(features, labels, strict=True))


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    features, labels = batch
    logits = model(features)
    record(outputs={"logits": logits})
    return weighted_loss(F.cross_entropy(logits, labels, reduction="sum"), len(labels))


def loss_of_no_batch(model: nn.Module, batch: Any) -> Tensor:
    return weighted_loss(model(torch.ones(1, _FEATURES)).sum())


def arguments_for(metric: Metric | MetricCollection, count: int) -> list[tuple[Tensor, ...]]:
    """Return updates of the first common kind that the metric accepts."""
    generator = torch.Generator().manual_seed(0)

    def fractions(*shape: int) -> Tensor:
        return torch.rand(count, _ROWS, *shape, generator=generator)

    def labels(classes: int, *shape: int) -> Tensor:
        return torch.randint(classes, (count, _ROWS, *shape), generator=generator)

    def declared(name: str) -> int:
        return next(filter(None, (getattr(m, name, None) for m in metric.modules())), 0)

    kinds: list[tuple[Tensor, ...]] = [
        (fractions(), labels(2)),
        (fractions(),),
        (fractions(5, _CLASSES), labels(_CLASSES, 5)),
        (fractions(_CLASSES), fractions(_CLASSES)),
    ]
    if classes := declared("num_classes"):
        kinds.insert(0, (fractions(classes), labels(classes)))
    elif columns := declared("num_labels"):
        kinds.insert(0, (fractions(columns), labels(2, columns)))
    complaints = []
    for kind in kinds:
        updates = list(zip(*kind, strict=True))
        try:
            copied(metric).update(*updates[0])
        except Exception as complaint:
            complaints.append(complaint)
        else:
            return updates
    raise ValueError(
        f"{type(metric).__name__}.update takes none of the sample inputs. Pass tuples of its "
        "arguments, as in batches=[(preds, target), ...]."
    ) from complaints[0]
