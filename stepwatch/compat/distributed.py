"""The insides of process groups, DTensor, DDP, FSDP and pipeline stages."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

DDP_BUFFER_SYNC = "_sync_buffers"  # The method in which DDP waits for rank 0's buffers.
DDP_JOIN_END = "_sync_final_model"  # The one that all ranks call as they leave `join()`.

_STAGE_MODULE = "torch.distributed.pipelining.stage"
_DRY_RUNS = ("_forward_metadata_inference", "_shape_inference")  # The name depends on the version.

_uncounted: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def device_types_of(group: Any) -> set[str]:
    """Return those for which the group has a backend, however that was spelt."""
    return {device.type for device in group._device_types}


def timeouts_of(group: Any) -> Iterator[timedelta]:
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):  # Not every backend tells.
            yield group._get_backend(device).options._timeout


def collectives_begun() -> dict[str, int]:
    """Return the count of each process group, by name. It exchanges nothing, and never waits."""
    counts: dict[str, int] = {}
    if dist.is_available() and dist.is_initialized():
        for group, name in list(dist.distributed_c10d._world.pg_names.items()):
            counts[name] = _begun_in(group) - _uncounted.get(group, 0)
    return counts


@contextmanager
def uncounted(group: Any) -> Iterator[None]:
    """For messages between two ranks, which torch counts as it does collectives of all."""
    before = _begun_in(group)
    yield
    _uncounted[group] = _uncounted.get(group, 0) + _begun_in(group) - before


def _begun_in(group: Any) -> int:
    with suppress(RuntimeError):  # Not every backend counts.
        return group._get_sequence_number_for_group()
    return 0


def joinable(model: nn.Module) -> nn.Module | None:
    """Return the DDP wrapper that is in `join()`, or has been."""
    wrappers = (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel))
    return next((wrapper for wrapper in wrappers if wrapper._join_config.enable), None)


def join_raises(wrapper: Any) -> bool:
    return wrapper._join_config.throw_on_early_termination


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def split_like(dtensor: Any, whole: Tensor, dims: set[int]) -> Tensor:
    """Return this rank's part of a plain tensor, split in `dims` exactly as the DTensor is."""
    mesh = dtensor.device_mesh
    for parts, own, each in zip(mesh.shape, mesh.get_coordinate(), dtensor.placements, strict=True):
        if getattr(each, "dim", None) in dims:
            whole = each._split_tensor(whole, parts, with_padding=False)[0][own]
    return whole


def zero_parts(optimizer: Any) -> tuple[Any, Any]:
    """Return the optimizer that has this rank's state, and the group of a ZeRO one around it."""
    module = sys.modules.get("torch.distributed.optim")
    if module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer):
        return optimizer.optim, optimizer.process_group
    return optimizer, None


def is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def fsdp2_places(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield where each parameter that this module shards is registered, and its sharded form."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups: list[Any] = getattr(state, "_fsdp_param_groups", []) or [state._fsdp_param_group]
    for group in filter(None, groups):
        for parameter in group.fsdp_params:
            info = parameter._module_info
            shared = zip(info.shared_modules, info.shared_param_names, strict=True)
            for owner, name in [(info.module, info.param_name), *shared]:
                yield owner, name, parameter.sharded_param


def is_flat_parameter(parameter: Tensor) -> bool:
    return getattr(parameter, "_is_flat_param", False)


def fsdp1_handle(module: nn.Module) -> Any:
    """Return what has the `flat_param` and its `process_group`, or `None`."""
    return getattr(module, "_handle", None)


def fsdp1_replica_group(module: nn.Module) -> Any:
    return getattr(module, "_inter_node_pg", None)


def fsdp1_parameters(handle: Any) -> Iterator[tuple[list[Any], tuple[int, ...], Any, Any]]:
    """Yield each one's uses, shape and shard, and with `use_orig_params` the parameter itself."""
    flat = handle.flat_param
    infos = zip(flat._param_infos, flat._shard_param_infos, strict=True)
    for index, (info, shard) in enumerate(infos):
        uses = [info] + [
            shared
            for shared in flat._shared_param_infos
            if shared.prim_module is info.module and shared.prim_param_name == info.param_name
        ]
        original = flat._params[index] if handle._use_orig_params else None
        yield uses, tuple(flat._shapes[index]), shard, original


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def fsdp2_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp2_gathered(module: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each sharded parameter that has been used, and the one that autograd knows it by."""
    for group in fsdp2_groups(module):
        for parameter in group.fsdp_params:
            if hasattr(parameter, "_unsharded_param"):
                yield parameter.sharded_param, parameter._unsharded_param


def may_narrow_to_fp16(module: Any) -> bool:
    """Whether a DDP or FSDP wrapper may compute or send gradients in fp16."""
    policy = None
    if is_fsdp2(module):
        policy = module._get_fsdp_state()._mp_policy
    elif is_fsdp1(module):
        policy = module.mixed_precision
    dtypes = [getattr(policy, name, None) for name in ("param_dtype", "reduce_dtype")]
    return torch.float16 in dtypes or bool(vars(module).get("_comm_hooks"))


def stage_class() -> type | None:
    """Return the base class of pipeline stages, if they have been imported."""
    return module._PipelineStageBase if (module := sys.modules.get(_STAGE_MODULE)) else None


def in_dry_run() -> bool:
    """Whether a stage is calling its module on made-up input, to learn the shapes."""
    frame: FrameType | None = sys._getframe() if _STAGE_MODULE in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name in _DRY_RUNS and frame.f_globals["__name__"] == _STAGE_MODULE:
            return True
        frame = frame.f_back
    return False
