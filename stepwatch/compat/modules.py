"""The insides of modules, optimizers and gradient scalers."""

import math
import sys
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

# The names under which wrappers register the module that they wrap.
FABRIC_NAMES = ("_forward_module", "_original_module")  # The first has the other wrappers.
WRAPPED_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", FABRIC_NAMES[0])

# The live dicts, which unlike the public iterators have the repeats and the empty places.
own_modules: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")

scale_of: Callable[[GradScaler], Tensor | None] = methodcaller("_get_scale_async")
states_by_optimizer: Callable[[GradScaler], dict[int, Any]] = attrgetter("_per_optimizer_states")


def is_deepspeed_engine(module: nn.Module) -> bool:
    """It imports nothing: where there is an engine, its class is loaded."""
    kind = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    return isinstance(module, kind)


def is_under_deepspeed(module: nn.Module) -> bool:
    """An engine hooks the module that it is given."""
    owners = (getattr(hook, "__module__", None) for hook in module._forward_pre_hooks.values())
    return "deepspeed.runtime.engine" in owners


def is_compiled(module: nn.Module, wrappers: tuple[nn.Module, ...]) -> bool:
    wrapped = any("_orig_mod" in wrapper._modules for wrapper in wrappers)
    return wrapped or module._compiled_call_impl is not None


def was_traced(module: nn.Module) -> bool:
    """The compiler marks the parameters of each module that it meets."""
    marked = [hasattr(p, "_dynamo_static_input_type") for p in module.parameters()]
    return bool(marked) and all(marked)


def overflow_flags(scaler: GradScaler, optimizers: list[Optimizer]) -> list[Tensor]:
    """Return the flags by which the scaler will decide to skip the step."""
    states = (scaler._per_optimizer_states.get(id(each)) for each in optimizers)
    return [flag for state in states if state for flag in state["found_inf_per_device"].values()]


def scales_by_powers_of_two(scaler: GradScaler) -> bool:
    """Tell, with no read from the device, whether unscaling can be undone exactly."""
    factors = scaler._init_scale, scaler.get_growth_factor(), scaler.get_backoff_factor()
    return all(math.frexp(factor)[0] == 0.5 for factor in factors)


def takes_step_hooks(optimizer: object) -> bool:
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def skips_overflow_on_device(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    """Return the real optimizer behind Lightning's or accelerate's proxy."""
    for attribute in ("_optimizer", "optimizer"):
        if isinstance(inner := getattr(optimizer, "__dict__", {}).get(attribute), Optimizer):
            return unwrap_optimizer(inner)
    return optimizer
