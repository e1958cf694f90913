"""How tensor and sequence parallelism lay out what goes through Megatron's own modules."""

from collections.abc import Mapping
from typing import Any

from stepwatch.integrations.megatron.support import is_a
from stepwatch.metrics.layouts import Layout, Replicated, Sharded

_COLUMNS = "ColumnParallelLinear", "TEColumnParallelLinear", "TELayerNormColumnParallelLinear"
_ROWS = "RowParallelLinear", "TERowParallelLinear"
_BLOCKS = "TransformerBlock", "TransformerLayer", "MambaLayer"


def activation_layouts(modules: Mapping[str, Any], config: Any, group: Any) -> dict[str, Layout]:
    """Leave out what is in doubt. To watch that is an error, which asks for a declaration."""
    layouts: dict[str, Layout] = {}
    for name, module in modules.items() if group.size() > 1 else ():
        if ".experts" in name or ".shared_experts" in name:
            continue
        around, _, key = name.rpartition(".")
        given, made = _layouts(key, module, modules[around], around, config, group)
        found = {"input": given, "output": made, "output_grad": made}
        found["residual"] = made if given == made else None
        layouts |= {f"{source}:{name}": layout for source, layout in found.items() if layout}
    return layouts


def _layouts(
    key: str, module: Any, parent: Any, around: str, config: Any, group: Any
) -> tuple[Layout | None, Layout | None]:
    """Return those of the module's first input and its first output."""
    whole, features, heads = Replicated(), Sharded(-1, group), Sharded(-2, group)
    tokens = Sharded(0, group) if config.sequence_parallel else whole
    if is_a(module, *_BLOCKS) or is_a(parent, *_BLOCKS) or key == "final_layernorm":
        return tokens, tokens
    if is_a(module, "LanguageModelEmbedding"):
        return None, tokens if module.scatter_to_sequence_parallel else whole
    if is_a(parent, "LanguageModelEmbedding"):
        if key == "embedding_dropout":
            return (tokens, tokens) if parent.scatter_to_sequence_parallel else (whole, whole)
        return None, tokens if getattr(module, "reduce_scatter_embeddings", False) else whole
    if key == "rotary_pos_emb":
        return None, whole
    if around.endswith("core_attention") and key in ("scale_mask_softmax", "attention_dropout"):
        return Sharded(1, group), Sharded(1, group)
    if key != "output_layer" and not is_a(parent, "SelfAttention", "MLP"):
        return None, None
    if is_a(module, *_COLUMNS):
        return tokens, whole if getattr(module, "gather_output", False) else features
    if is_a(module, *_ROWS):
        return features, tokens
    if key == "core_attention":
        return heads, features
    if key in ("q_layernorm", "k_layernorm") and config.num_query_groups >= group.size():
        return heads, heads
    return None, None
