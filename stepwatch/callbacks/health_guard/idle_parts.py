"""Reasons why a parameter may be without a gradient that are no mistake."""

import re
from collections.abc import Collection, Iterator

from torch import nn

from stepwatch.callbacks.health_guard.parameters import TEACHERS, named_parameters, twins, words_in
from stepwatch.core.state import State
from stepwatch.distributed.shard import Shard
from stepwatch.distributed.survey import class_name

# Pretrained models bring these along, for tasks other than the one at hand.
_SPARE = re.compile(r"pooler|mask_token|masked_spec_embed|mask_emb|seg_embed|r_s_bias")
_STACKS = {"layers", "layer", "blocks", "h", "stages"}
_CONTAINERS = {class_name(nn.ModuleList), class_name(nn.ModuleDict)}


def excused(state: State, shards: list[Shard]) -> list[str]:
    """Return the names of teachers, of well-known spare parts, and of what the model has lost."""
    model = list(named_parameters(state))
    trainable = [each for each in model if each.parameter.requires_grad]
    resting = {each.name for each in trainable if not each.module.training}
    if len(resting) == len(trainable):  # The mode tells no part from another.
        resting = set()
    inventory, present = state.inventory, {id(each.parameter) for each in model}
    has_copies = any(id(each.parameter) not in inventory.optimized for each in trainable)
    targets = twins(model, lambda each: inventory.gradient_of(each.parameter) is not None)
    return [
        shard.name
        for shard in shards
        if shard.name in resting
        or shard.name in targets
        or not (shard.parameter.requires_grad and all(shard.shape))
        or words_in(shard.name) & TEACHERS
        or _SPARE.search(shard.name)
        or (has_copies and id(shard.parameter) not in present)
    ]


def explained(state: State, idle: list[str], live: Collection[str]) -> set[str]:
    """Return seldom used parts, such as experts, and biases that a norm or a softmax cancels."""
    used = {place for name in live for place in _places(state, name)} if idle else set()
    return {
        name
        for name in idle
        if "expert" in name.lower()
        or not used.isdisjoint(_places(state, name))
        or (name.endswith("bias") and f"{name.removesuffix('bias')}weight" in live)
        or name.replace("weight_hh", "weight_ih") in live  # An RNN is read at its first state.
    }


def _places(state: State, name: str) -> Iterator[tuple[str, ...]]:
    """Yield a name without its key in each list or dict whose entries need not all be called."""
    parts, classes = name.split("."), state.inventory.classes
    for depth in range(1, len(parts) - 1):
        kinds = classes.get(".".join(parts[:depth]), frozenset())
        if kinds & _CONTAINERS and parts[depth - 1] not in _STACKS:
            yield *parts[:depth], "*", *parts[depth + 1 :]
