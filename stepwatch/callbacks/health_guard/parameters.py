"""Cheap looks at many parameters or gradients at once, and what their names tell."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.compat.tensors import at_least_single, foreach_norm
from stepwatch.core.errors import listed
from stepwatch.core.state import State
from stepwatch.distributed.gradient_source import stored_values
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.names import join
from stepwatch.distributed.shard import Shard
from stepwatch.metrics.pieces import as_real

TEACHERS = frozenset({"teacher", "target", "targ", "ema", "momentum", "ref", "reference", "frozen"})

ENOUGH = 12  # Updates, to call something lasting. A scaler may skip the first few steps.
SHORT_RUN = 64  # Steps, in which a cheap check looks often enough to give a CI job its verdict.

_WIDTH, _ELEMENTS = 64, 2**17  # Of one tensor's sample, and of all together.


class Named(NamedTuple):
    name: str
    parameter: Tensor
    module: nn.Module


def named_parameters(state: State) -> Iterator[Named]:
    """Walk the model as it is now, which may not be as it was at the start."""
    for entry in state.inventory.walk():
        # `stepwatch run` has a module of its own for the optimizers' tensors that the model lacks.
        if type(entry.module).__module__.startswith("stepwatch.cli"):
            continue
        for name, parameter in entry.module.named_parameters(recurse=False):
            yield Named(join(entry.name, name), parameter, entry.module)


def twins(model: Sequence[Named], in_use: Callable[[Named], bool]) -> set[str]:
    """Return the parameters of networks that are built like one in use, as a teacher is."""
    networks: dict[str, list[Named]] = defaultdict(list)
    for each in model:
        if each.name.count(".") > 1 and not each.name[0].isdigit():
            networks[each.name.partition(".")[0]].append(each)
    builds = {
        key: tuple((each.name[len(key) :], each.parameter.shape) for each in network)
        for key, network in networks.items()
    }
    used = {key for key, network in networks.items() if any(map(in_use, network))}
    known = {builds[key] for key in used}
    idle = (key for key in networks if key not in used and builds[key] in known)
    return {each.name for key in idle for each in networks[key]}


def words_in(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def with_class(name: str, module: nn.Module) -> str:
    """A name alone may be only a number."""
    return f"{name or 'the model'} ({type(module).__name__})"


def some(names: Collection[str]) -> str:
    return listed(list(names), 4) + f" ({len(names)} parameters)" * (len(names) > 4)


def shards_of(state: State, optimizer: Optimizer) -> list[Shard]:
    """Return this rank's shards of the parameters that an optimizer trains."""
    held = {id(p) for p in held_by(optimizer) if p.requires_grad}
    return [shard for shard in state.inventory.shards if id(shard.parameter) in held]


def gradient_of(state: State, shard: Shard) -> Tensor | None:
    """Unlike `state.gradients`, this takes no collective, however the gradient is laid out."""
    gradient: Tensor | None = state.inventory.gradient_of(shard.parameter)
    return gradient if gradient is None or shard.simple else shard.own_part(gradient)


@torch.no_grad()
def magnitudes(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Return each tensor's sum of absolute values, which is 0 only if all are, or for `None`."""
    alike: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for row, tensor in enumerate(tensors):
        if tensor is not None:
            values = stored_values(tensor)
            alike[values.device, values.dtype][row] = values
    found = [torch.zeros((), dtype=torch.float32, device=device)] * len(tensors)
    for group in alike.values():
        for row, norm in zip(group, foreach_norm(list(group.values()), 1), strict=True):
            found[row] = norm if norm.device == device else _moved(norm, device)
    return torch.stack(found)


@torch.no_grad()
def samples(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Return a row of evenly spread elements for each tensor, filled up with zeros."""
    width = max(4, min(_WIDTH, _ELEMENTS // len(tensors)))
    zeros, pieces = torch.zeros(width, dtype=torch.float32, device=device), []
    for tensor in tensors:
        if tensor is None or tensor.is_meta or tensor.layout is not torch.strided:
            pieces.append(zeros)
            continue
        piece = _spread(as_real(tensor), width)
        pieces.append(piece if piece.device == device else _moved(piece, device))
        if (size := piece.numel()) < width:
            pieces.append(zeros[size:])
    return at_least_single(torch.cat(pieces)).view(len(tensors), width)


def _spread(tensor: Tensor, width: int) -> Tensor:
    if not tensor.is_contiguous():  # In the order of memory, so that `channels_last` needs no copy.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor = tensor.permute(order).contiguous()
    size = tensor.numel()
    # An odd stride does not keep to one column.
    stride = max(1, (size // width - 1) | 1)
    return tensor.as_strided((min(size, width),), (stride,))


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type != "cpu")
