"""The part of `not_updated` about parameters that no optimizer's step ever comes to."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import takewhile

import torch
from torch.optim import Optimizer

from stepwatch.callbacks.health_guard.check import Check, Verdict
from stepwatch.callbacks.health_guard.evidence import Facts
from stepwatch.callbacks.health_guard.parameters import (
    ENOUGH,
    SHORT_RUN,
    TEACHERS,
    Named,
    magnitudes,
    named_parameters,
    samples,
    shards_of,
    some,
    twins,
    words_in,
)
from stepwatch.compat.trees import local
from stepwatch.core.state import State
from stepwatch.distributed.holdings import held_by

_FIXED = TEACHERS | {"backbone", "pretrained", "vgg", "lpips", "perceptual"}
_SHARE = 1 / 3  # An optimizer with less of the model is taken to have been given a choice of it.
_LONGEST_WINDOW = 512  # Microbatches.
_CAUSES = {
    "copy": "the optimizer holds other tensors, which are no longer the model's. Make the "
    "optimizer after whatever replaces parameters, such as a new head, a copy or a move of the "
    "model, load_state_dict(assign=True), or FSDP.",
    "unheld": "no optimizer holds them. Make the optimizer once the model is complete, and give it "
    "all parameters. If they are meant to stay as they are, call requires_grad_(False) on them.",
    "thawed": "they were unfrozen, but no optimizer holds them. Give them to the optimizer with "
    "add_param_group().",
    "unstepped": "their optimizer was never stepped. Call its step(), with the parentheses, and "
    "check any condition around the call.",
}


class LeftOut:
    """Follows such parameters for a while, since the script may move them in some other way."""

    def __init__(self, check: Check) -> None:
        self._check, self._state = check, check.state
        model = named_parameters(self._state)
        self._frozen = {id(each.parameter) for each in model if not each.parameter.requires_grad}
        self._first: dict[str, tuple[int, list[float]]] = {}
        self._moved: set[str] = set()
        self._microbatches = 0
        self._reached: set[Optimizer] = set()
        self.stepped: set[Optimizer] = set()

    def see_microbatch(self) -> None:
        state, self._microbatches = self._state, self._microbatches + 1
        microbatch = state.progress.microbatch
        # Under `sw.watch` it ends at the next forward pass, perhaps after zero_grad().
        if len(state.optimizers) == 1 and microbatch is not None and microbatch.backward:
            self._reached.update(state.optimizers)
        for optimizer in state.optimizers if self._microbatches < SHORT_RUN else ():
            gradients = map(state.inventory.gradient_of, held_by(optimizer))
            if optimizer not in self._reached and any(g is not None for g in gradients):
                self._reached.add(optimizer)

    def note_unheld(self) -> None:
        device = self._state.main_device
        for cause, found in _accused(self._state, self._frozen).items():
            if weights := [local(each.parameter) for each in found]:
                prints = samples(weights, device).sum(1), magnitudes(weights, device)
                labels = [(cause, each.name) for each in found]
                self._check.note("unheld", torch.stack(prints, 1), labels)

    def note_unstepped(self, *, at_end: bool) -> None:
        """Before the end, a step may be yet to come: after a long window, or in a later phase."""
        state = self._state
        is_due = at_end or (not self.stepped and self._microbatches >= _LONGEST_WINDOW)
        has_skips = state.progress.skipped or (state.losses.may_overflow and state.progress.steps)
        if is_due and self._microbatches >= ENOUGH and (self.stepped or not has_skips):
            covered = {id(p) for optimizer in self.stepped for p in held_by(optimizer)}
            for optimizer in state.optimizers:
                if optimizer in self._reached and covered.isdisjoint(map(id, held_by(optimizer))):
                    names = [shard.name for shard in shards_of(state, optimizer)]
                    self._check.note("unstepped", [1] * len(names), names)

    def judge(self, facts: Facts, step: int) -> Iterator[Verdict]:
        still: dict[str, dict[str, int]] = defaultdict(dict)
        for (cause, name), prints in facts.get("unheld", {}).items():
            since, first = self._first.setdefault(name, (step, prints))
            if prints != first:
                self._moved.add(name)
            elif step - since >= ENOUGH and name not in self._moved:
                still[cause][name] = since
        if "unstepped" in facts:
            still["unstepped"] = dict.fromkeys(facts["unstepped"], self._check.first_step)
        for cause, names in still.items():
            seen = (
                f"{some(names)} had gradients from step {min(names.values())} on, and never moved"
            )
            yield Verdict(cause, f"{seen}: {_CAUSES[cause]}")


def _accused(state: State, frozen_at_first: Collection[int]) -> dict[str, list[Named]]:
    """Return, by cause, those that have a gradient and seem to be left out by mistake.

    To leave out a backbone, a teacher or most of a model is a common way to freeze it.
    """
    held = {id(p): p for optimizer in state.optimizers for p in held_by(optimizer)}
    model = list({id(each.parameter): each for each in named_parameters(state)}.values())
    trainable = [each for each in model if each.parameter.requires_grad]

    def has_gradient(parameter: torch.Tensor) -> bool:
        return state.inventory.gradient_of(parameter) is not None

    outside = [e for e in trainable if id(e.parameter) not in held and has_gradient(e.parameter)]
    if not outside:
        return {}
    present = {id(each.parameter) for each in model}
    lost = [p for key, p in held.items() if key not in present and p.requires_grad]
    if lost and not any(map(has_gradient, lost)):
        return {"copy": outside}
    if lost and not present & held.keys():  # It has master weights, or a prompt of its own.
        return {}
    thawed = [each for each in outside if id(each.parameter) in frozen_at_first]
    if thawed:
        return {"thawed": thawed}
    meant = [e for e in trainable if e.module.training and not words_in(e.name) & _FIXED]
    teachers = twins(model, lambda each: id(each.parameter) in held)
    meant = [each for each in meant if each.name not in teachers]
    shapes = {shard.name: shard.shape for shard in state.inventory.shards}  # ZeRO empties them.
    sizes = {e.name: math.prod(shapes.get(e.name, e.parameter.shape)) for e in meant}
    accused = {each.name for each in _forgotten(meant, list(held), sizes)}
    return {"unheld": [each for each in outside if each.name in accused]}


def _forgotten(meant: list[Named], order: list[int], sizes: dict[str, int]) -> list[Named]:
    """Return the part of a model that the optimizers, whose ids are `order`, should have had."""
    held = set(order)
    # A container's own parameters come before its layers', wherever they are used.
    layers = [each for each in meant if next(each.module.children(), None) is None]
    lacking = {each.module for each in meant if id(each.parameter) not in held}
    if layers and lacking == {layers[-1].module}:
        return meant
    share = sum(sizes[each.name] for each in meant if id(each.parameter) in held)
    if share < _SHARE * sum(sizes[each.name] for each in meant):
        return []
    front = [*takewhile(lambda each: id(each.parameter) not in held, layers)]
    # A replaced embedding's old table lives on in the head that it was tied to.
    is_untied = len(front) == 1 and order[:1] == [id(layers[-1].parameter)]
    return layers[len(front) :] if front and not is_untied else meant
