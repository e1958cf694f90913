"""Which of Megatron's modes the adapter can follow. It refuses the others at the start."""

from collections.abc import Sequence
from typing import Any

from stepwatch.taps.graph_plan import GraphPlan

_OPTIMIZERS = "FP32Optimizer", "Float16OptimizerWithFloat16Params", "DistributedOptimizer"
# Settings of the model, its wrapper or its optimizer. An older version may lack any of them.
_FLAGS = (
    "fp16",
    "loss_scale",
    "mtp_num_layers",
    "overlap_moe_expert_parallel_comm",
    "hybrid_context_parallel",
    "use_megatron_fsdp",
    "fp8_param_gather",
    "fp4_param_gather",
    "optimizer_cpu_offload",
    "use_precision_aware_optimizer",
    "optimizer_cuda_graph",
)
_SIZES = "gtp_weight_remat_size", "expert_gtp_weight_remat_size"


def refusal(what: str, mend: str = "") -> RuntimeError:
    return RuntimeError(f"MegatronAdapter does not support {what}. {mend}".strip())


def is_a(value: object, *classes: str) -> bool:
    """Go by names, since many of Megatron's classes exist only with Transformer Engine."""
    own = (kind for kind in type(value).__mro__ if kind.__module__.startswith("megatron."))
    return any(kind.__name__ in classes for kind in own)


def checked_chunks(model: Any) -> list[Any]:
    chunks = list(model) if isinstance(model, Sequence) else [model]
    for chunk in chunks or [model]:
        if not is_a(chunk, "DistributedDataParallel"):
            raise TypeError(
                "model must be this rank's chunks, each in Megatron's DistributedDataParallel, not "
                f"a {type(chunk).__name__}. MegatronAdapter supports neither of its FSDP wrappers."
            )
    return chunks


def optimizers_in(optimizer: Any) -> list[Any]:
    """Return the links of a chain that have something to update."""
    if type(optimizer).__name__ == "ChainedOptimizer":
        return [each for link in optimizer.chained_optimizers for each in optimizers_in(link)]
    if not is_a(optimizer, "MegatronOptimizer"):
        found = type(optimizer).__name__
        raise TypeError(f"optimizer must come from get_megatron_optimizer(), and is a {found}.")
    if not is_a(optimizer, *_OPTIMIZERS):
        raise refusal(type(optimizer).__name__)
    return [] if optimizer.is_stub_optimizer else [optimizer]


def check_settings(chunks: list[Any], optimizer: Any, plan: GraphPlan) -> None:
    configs = [chunks[0].config, chunks[0].ddp_config, optimizer.config]
    for config in configs:
        found = [name for name in _FLAGS if getattr(config, name, None)]
        if found := found + [name for name in _SIZES if (getattr(config, name, 1) or 1) > 1]:
            raise refusal(f"{found[0]}={getattr(config, found[0])!r}")
    if plan.full_iteration:
        mend = "Its replays run no forward step. Capture layers instead."
        raise refusal("a full_iteration CUDA graph", mend)


def check_correction(config: Any) -> None:
    """Refuse injected losses that cannot be given their microbatch's weight."""
    balance = config.moe_aux_loss_coeff
    coefficients = [*(balance if isinstance(balance, list) else [balance]), config.moe_z_loss_coeff]
    routers = config.num_moe_experts and any(coefficients)
    if routers and max(config.pipeline_model_parallel_size, config.context_parallel_size) > 1:
        what = "routers' losses under pipeline or context parallelism"
    elif getattr(config, "dsa_indexer_loss_coeff", None):
        what = "dsa_indexer_loss_coeff"
    else:
        return
    raise refusal(
        f"correcting the mean of means with {what}, where a microbatch's weight is out of reach",
        "Set calculate_per_token_loss=True, or keep Megatron's gradients with "
        "MicrobatchLoss(scaling='host').",
    )
