"""What the evidence of all ranks says of a bad step."""

from dataclasses import dataclass

from stepwatch.callbacks.non_finite_guard.evidence import (
    GRADIENTS,
    LOSS,
    OWN_GRADIENTS,
    PLACE,
    Evidence,
)
from stepwatch.callbacks.non_finite_guard.locator import Event
from stepwatch.core.builtin import Cells
from stepwatch.core.errors import listed, name_ranks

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


@dataclass(frozen=True)
class Finding:
    """A bad step.

    Attributes:
        ranks: Where it began.
        loss: The non-finite loss of the first of them, or `None` if all losses were finite.
        parameters: Those whose final gradient is non-finite on any rank.
    """

    step: int
    ranks: list[int]
    loss: float | None
    parameters: list[str]
    module: str | None
    event: Event | None

    @classmethod
    def read(cls, evidence: Evidence, cells: Cells, step: int) -> "Finding":
        table, counts = cells["ranks"].values, cells["parameters"].values.flatten().tolist()
        # In the order in which a NaN travels. By the last, DDP has spread it to every rank.
        signs = ~table[:, LOSS].isfinite(), ~table[:, OWN_GRADIENTS].isfinite(), table[:, GRADIENTS]
        ranks = next(sign for sign in signs if sign.any()).nonzero().flatten().tolist()
        origin = table[ranks[0]].tolist()
        module = event = None
        if evidence.locator is not None and origin[PLACE]:
            module, event = evidence.locator.decode(int(origin[PLACE]))
        if signs[0].any() and event is Event.INCOMING_GRADIENT:
            module, event = None, Event.OUTPUT  # The loss itself, made of finite outputs.
        parameters = [name for name, count in zip(evidence.names, counts, strict=True) if count]
        return cls(step, ranks, origin[LOSS] if signs[0].any() else None, parameters, module, event)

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
