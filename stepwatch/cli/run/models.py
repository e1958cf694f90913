"""Finds the modules that hold the parameters of some optimizers."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import fx, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from stepwatch.compat.distributed import fsdp2_places
from stepwatch.compat.modules import is_deepspeed_engine, own_parameters
from stepwatch.distributed.holdings import held_by
from stepwatch.distributed.names import unwrapped
from stepwatch.integrations.watching.models import Several

_PARALLEL = nn.parallel.DistributedDataParallel, FullyShardedDataParallel


class Tensors(nn.Module):
    """Holds what an optimizer has, and no module does."""


@contextmanager
def models_of(
    optimizers: Iterable[Optimizer], known: Mapping[str, nn.Module]
) -> Iterator[dict[str, nn.Module]]:
    """Yield the outermost modules, with their wrappers, for the parameters that `known` lacks.

    In the block they hold the optimizers' parameters, and not those that FSDP2 has gathered.
    """
    modules = _live_modules()
    with ExitStack() as cleanup:
        for owner, name, sharded in (place for each in modules for place in fsdp2_places(each)):
            parameters = own_parameters(owner)
            cleanup.callback(parameters.__setitem__, name, parameters[name])
            parameters[name] = sharded
        inner = {id(child) for module in modules for child in module.children()}
        yield _choose([each for each in modules if id(each) not in inner], optimizers, known)


def in_parallel(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Return those with a parameter that is sharded, or under DDP or FSDP."""
    wrappers = [each for each in _live_modules() if _is_parallel(each)]
    wrapped = {id(p) for each in wrappers for p in each.parameters()}
    return [
        optimizer
        for optimizer in optimizers
        if any(id(p) in wrapped or hasattr(p, "placements") for p in held_by(optimizer))
    ]


def _is_parallel(module: nn.Module) -> bool:
    return isinstance(module, _PARALLEL) or is_deepspeed_engine(module)


def _choose(
    outermost: list[nn.Module], optimizers: Iterable[Optimizer], known: Mapping[str, nn.Module]
) -> dict[str, nn.Module]:
    covered = {id(p) for module in known.values() for p in module.parameters()}
    left = {id(p): p for each in optimizers for p in held_by(each) if id(p) not in covered}
    holdings = [(each, set(map(id, each.parameters()))) for each in outermost]

    def fit(holding: tuple[nn.Module, set[int]]) -> tuple[int, ...]:
        module, held = holding
        parts, is_traced = list(module.modules()), isinstance(module, fx.GraphModule)
        is_parallel = any(map(_is_parallel, parts))
        return len(held & left.keys()), is_parallel, not is_traced, -len(held), len(parts)

    chosen: list[nn.Module] = []
    for key in list(left):  # In the optimizers' order, which is the same on all ranks.
        if key in left and (holders := [each for each in holdings if key in each[1]]):
            module, held = max(holders, key=fit)
            chosen.append(module)
            for each in held:
                left.pop(each, None)
    if left:
        chosen.append(rest := Tensors())
        # register_parameter refuses a tensor that is no Parameter.
        own_parameters(rest).update({str(n): tensor for n, tensor in enumerate(left.values())})

    named = dict(known)
    for module in chosen:
        name = type(unwrapped(module)).__name__
        named[f"{name}_{len(named) + 1}" if name in named else name] = module
    return {name: module for name, module in named.items() if name not in known}


def _live_modules() -> list[nn.Module]:
    # Not isinstance, which asks lazy objects for their class. A module may be only half made.
    alive = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    return [m for m in alive if "_modules" in vars(m) and type(m) not in (Several, Tensors)]
