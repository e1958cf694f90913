"""The modes of an engine that are refused, and what a version of DeepSpeed must have."""

from collections.abc import Iterator
from typing import Any

_ENGINE_NEEDS = "_backward_epilogue", "_running_engine_backward", "_take_model_step", "_config"


def refusal(what: str) -> RuntimeError:
    return RuntimeError(f"stepwatch does not support DeepSpeed with {what}.")


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            lacking = f"{type(owner).__name__}.{name}"
            raise refusal(f"a version that lacks {lacking}. It is tested with DeepSpeed 0.20.3")


def refuse_unsupported(engine: Any, *, training: bool) -> None:
    if engine.pipeline_parallelism:
        raise refusal("its pipeline engine")
    if training:
        require(engine, *_ENGINE_NEEDS)
        if modes := list(_unsupported(engine)):
            raise refusal(", or with ".join(modes))


def _unsupported(engine: Any) -> Iterator[str]:
    config, stage = engine._config, engine.zero_optimization_stage()
    zero, optimizer = config.zero_config, type(engine.basic_optimizer).__name__

    def has(*settings: str) -> bool:
        return any(getattr(zero, setting, None) for setting in settings)

    def offloads(setting: Any) -> bool:
        return stage > 0 and setting is not None and setting.device != "none"

    modes = {
        "offload_optimizer": offloads(zero.offload_optimizer),
        "offload_param": stage == 3 and offloads(zero.offload_param),
        "ZenFlow or Reflow": has("zenflow", "reflow"),
        "ZeRO++": stage == 3
        and (
            has("zero_quantized_weights", "zero_quantized_nontrainable_weights")
            or has("zero_quantized_gradients")
            or zero.zero_hpz_partition_size > 1
        ),
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "sequence parallelism": engine.sequence_parallel_size > 1,
        "its own MoE layers": engine.has_moe_layers,
        "the hybrid engine": type(engine).__name__ == "DeepSpeedHybridEngine",
        "DeepCompile": engine.is_deepcompile_enabled(),
        # These put something else in the gradients' place, or reduce them in the step.
        f"the optimizer {optimizer}": "muon" in optimizer.lower()
        or not engine.enable_backward_allreduce,
        "gradient_allreduce_op='sum'": not getattr(engine, "gradient_average", True),
        "fp16 at ZeRO stage 0": engine.fp16_enabled() and stage == 0,
        "torch_autocast in float16": engine.torch_autocast_enabled()
        and str(engine.torch_autocast_dtype()) == "torch.float16",
    }
    return (mode for mode, is_on in modes.items() if is_on)
