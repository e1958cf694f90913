"""What the evidence of all ranks says of a bad step, and the batches that led to it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from stepwatch.callbacks.non_finite_guard.evidence import Evidence
from stepwatch.callbacks.non_finite_guard.locator import Event
from stepwatch.compat.trees import local, map_tensors
from stepwatch.core.errors import headline, listed, name_ranks, warn

_PLACES = {
    Event.OUTPUT: "It began in the forward pass of {}.",
    Event.OUTPUT_FROM_INPUT: (
        "It first shows in the forward pass of {}, whose input was already non-finite."
    ),
    Event.GRADIENT: "It began in the backward pass of {}.",
    Event.INCOMING_GRADIENT: (
        "It first shows in the backward pass, in the gradient that reaches {} from the code that "
        "uses its output, such as the loss."
    ),
}


@dataclass
class Finding:
    """A bad step.

    Attributes:
        ranks: Where it began.
        loss: The non-finite loss of the first of them, or `None` if all losses were finite.
        parameters: Those whose final gradient is non-finite on any rank.
    """

    step: int
    ranks: list[int]
    loss: float | None = None
    parameters: list[str] = field(default_factory=list)
    module: str | None = None
    event: Event | None = None
    batch_files: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, evidence: Evidence, step: int) -> "Finding":
        table, counts = evidence.table, evidence.counts.tolist()
        # In the order in which a NaN travels. By the last, DDP has spread it to every rank.
        loss, own_gradients, gradients, _, places = table.unbind(1)
        signs = ~loss.isfinite(), ~own_gradients.isfinite(), gradients
        ranks = next(sign for sign in signs if sign.any()).nonzero().flatten().tolist()
        module = event = None
        if evidence.locator is not None and (place := int(places[ranks[0]])):
            module, event = evidence.locator.decode(place)
        if signs[0].any() and event is Event.INCOMING_GRADIENT:
            module, event = None, Event.OUTPUT  # The loss itself, made of finite outputs.
        parameters = [name for name, count in zip(evidence.names, counts, strict=True) if count]
        first_loss = loss[ranks[0]].item() if signs[0].any() else None
        return cls(step, ranks, first_loss, parameters, module, event)

    @property
    def direction(self) -> str | None:
        if self.event is None:
            return None
        return "forward" if self.event < Event.GRADIENT else "backward"

    def __str__(self) -> str:
        where = f"at step {self.step}, starting on {name_ranks(self.ranks)}"
        if self.loss is None:
            sentences = [f"the gradients are not finite {where}."]
        else:
            sentences = [f"the loss is {self.loss} {where}."]
        if self.event is not None:
            unnamed = {"": "the model itself", None: "the loss, outside any module"}
            place = unnamed.get(self.module, f"module {self.module!r}")
            sentences.append(_PLACES[self.event].format(place))
        if self.parameters:
            sentences.append(f"Non-finite gradients: {listed(self.parameters, most=5)}.")
        return " ".join(sentences)

    @property
    def advice(self) -> str:
        if self.loss is None:
            return "Look for a root, norm, log or division at 0, or for a NaN that a mask hides."
        return (
            "Check the batch and the learning rate. A mean over an all-masked batch is NaN too, "
            "which weighted_loss avoids."
        )


def save_batches(batches: list[Any], path: Path) -> str | None:
    """Return the path, or warn and return `None`: a failure here must not hide the NaN."""
    try:
        # A copy, since saving a slice of a dataset would save all of it.
        copies = map_tensors(lambda t: local(t).detach().to("cpu", copy=True), batches)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(copies, path)
    except Exception as error:
        warn(f"NonFiniteGuard could not save {path}: {headline(error)}")
        return None
    return str(path)
