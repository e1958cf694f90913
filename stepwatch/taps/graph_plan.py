"""Which parts of a model run inside CUDA graphs."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from stepwatch.distributed.names import without_fabric

# Megatron Core's names for the regions of a layer that it can capture.
REGIONS = frozenset({"attn", "mlp", "moe", "moe_router", "moe_preprocess", "mamba"})

_FEED_FORWARD = {"mlp", "moe", "moe_router", "moe_preprocess"}
# The regions that may capture each part of a Megatron layer. The first match decides.
_REGIONS_OF_PART = {
    "input_layernorm": {"attn"},
    "self_attention": {"attn"},
    "pre_cross_attn_layernorm": {"attn"},
    "cross_attention": {"attn"},
    "pre_mlp_layernorm": _FEED_FORWARD,
    "mlp.experts": {"moe"},
    "mlp.linear_fc1": {"mlp"},
    "mlp.linear_fc2": {"mlp"},
    "mlp": _FEED_FORWARD,
    "mixer": {"mamba"},
}
_PATH_IN_LAYER = re.compile(r"(?:^|\.)layers\.\d+\.(.+)")
_OUTSIDE_LAYERS = re.compile(
    r"(module\.)*(embedding|rotary_pos_emb|output_layer|decoder\.final_(layer)?norm)(\..+)?"
)


@dataclass(frozen=True)
class GraphPlan:
    """Says which parts of a model the training framework captures in CUDA graphs.

    Args:
        enabled: Whether training uses graphs at all.
        full_iteration: Whether one graph holds the whole forward and backward pass.
        modules: What is captured otherwise: module names, globs, or Megatron's regions (`attn`,
            `mlp`, `moe`, `moe_router`, `moe_preprocess`, `mamba`). Empty means every layer,
            whole. Kept as a sorted tuple.
        whole_layers: Whether a region's graph takes in the rest of its layer, as under
            Megatron's `local` implementation.

    Examples:
        >>> plan = GraphPlan(modules=["blocks.*.ffn"])
        >>> plan.covers("blocks.3.ffn.up"), plan.covers("head")
        (True, False)
    """

    enabled: bool = True
    full_iteration: bool = False
    modules: Collection[str] = ()
    whole_layers: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for flag in ("enabled", "full_iteration", "whole_layers"):
            if not isinstance(value := getattr(self, flag), bool):
                raise TypeError(
                    f"GraphPlan's {flag} must be True or False, not {value!r}. "
                    "Give module names as modules=[...]."
                )
        names = [self.modules] if isinstance(self.modules, str) else list(self.modules)
        if not all(isinstance(name, str) and name for name in names):
            raise TypeError(
                f"GraphPlan's modules must be names, as in model.named_modules(), not {names!r}. "
                "For the whole model, give '*'."
            )
        object.__setattr__(self, "modules", tuple(sorted(set(names))))
        if not self.enabled and (self.full_iteration or names):
            raise ValueError(
                "A GraphPlan with enabled=False captures nothing. "
                "Set enabled=True, or leave out full_iteration and modules."
            )
        if self.full_iteration and names:
            raise ValueError(
                "A full-iteration graph holds every module. "
                f"Give either full_iteration=True or modules={names}."
            )
        if self.whole_layers and REGIONS.isdisjoint(names):
            raise ValueError(
                f"whole_layers widens the regions {sorted(REGIONS)}, and modules={names} has "
                "none of them. Leave it out."
            )

    def covers(self, module_name: str) -> bool:
        """Whether the module of this dotted name may run inside a graph. True when in doubt."""
        if not self.enabled:
            return False
        if self.full_iteration or any(_is_within(module_name, name) for name in self.modules):
            return True
        regions = REGIONS.intersection(self.modules)
        if (self.modules and not regions) or _OUTSIDE_LAYERS.fullmatch(module_name):
            return False
        if not regions or self.whole_layers:
            return True
        return not regions.isdisjoint(_regions_that_may_capture(module_name))


def _is_within(module_name: str, pattern: str) -> bool:
    # Any run of whole components may match, so that a wrapper's prefix hides nothing.
    path, pattern = f".{module_name}.", without_fabric(pattern)
    return f".{pattern}." in path or fnmatchcase(path, f"*.{pattern}.*")


def _regions_that_may_capture(module_name: str) -> Collection[str]:
    if in_layer := _PATH_IN_LAYER.search(module_name):
        for part, regions in _REGIONS_OF_PART.items():
            if f"{in_layer[1]}.".startswith(f"{part}."):
                return regions
    return REGIONS
