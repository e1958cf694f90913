"""Megatron Core's CUDA graph settings, of every generation, to and from a `GraphPlan`.

Megatron itself is never imported.
"""

import difflib
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from enum import Enum
from typing import Any

from stepwatch.taps.graph_plan import REGIONS, GraphPlan

__all__ = ["apply_graph_plan", "graph_plan"]

_LOCAL, _ENGINE, _FULL_ITERATION = "local", "transformer_engine", "full_iteration"
_INFERENCE_ONLY = "full_iteration_inference"
_IMPL_OF_FLAG = {"enable_cuda_graph": _LOCAL, "external_cuda_graph": _ENGINE}
_ROUTING = frozenset({"moe_router", "moe_preprocess"})
_FIELDS = (
    *_IMPL_OF_FLAG,
    "cuda_graph_impl",
    "cuda_graph_scope",
    "cuda_graph_modules",
    "inference_cuda_graph_scope",
)

_Settings = dict[str, Any]


def graph_plan(config: object) -> GraphPlan:
    """Read what a Megatron configuration captures in training.

    Args:
        config: A `TransformerConfig`, Megatron's parsed arguments, or a mapping with their keys.

    Raises:
        ValueError: The settings contradict each other, hold an unknown value, or are misspelled.
        TypeError: `config` has none of the graph settings.

    Examples:
        >>> graph_plan({"cuda_graph_impl": "local", "cuda_graph_scope": "full_iteration"}).enabled
        True
    """
    settings = _settings_of(config)
    if not settings:
        raise _no_settings(config)
    return _read(settings)


def apply_graph_plan(plan: GraphPlan, config: object) -> None:
    """Write a plan into a configuration, in place and in that configuration's own spelling.

    Afterwards `graph_plan(config) == plan`. Call it before the model is built.

    Args:
        plan: What to capture. Its `modules` must be Megatron's regions.
        config: As for `graph_plan`.

    Raises:
        ValueError: This generation of Megatron cannot express the plan. Nothing is changed.

    Examples:
        >>> config = {"cuda_graph_impl": "none", "cuda_graph_modules": []}
        >>> apply_graph_plan(GraphPlan(full_iteration=True), config)
        >>> config["cuda_graph_impl"]
        'full_iteration'
    """
    if not isinstance(plan, GraphPlan):
        raise TypeError(f"apply_graph_plan takes a GraphPlan first, not {type(plan).__name__}.")
    settings = _settings_of(config)
    if settings and _read(settings) == plan:
        return
    changes = _express(plan, settings)
    if isinstance(config, MutableMapping):
        config.update(changes)
    else:
        for name, value in _with_enum_members(changes).items():
            setattr(config, name, value)


def _settings_of(config: object) -> _Settings:
    if isinstance(config, Mapping):
        _refuse_misspelled(config)
        _refuse_nested(config)
        return {name: config[name] for name in _FIELDS if name in config}
    _refuse_misspelled(getattr(config, "__dict__", ()))
    if settings := {name: getattr(config, name) for name in _FIELDS if hasattr(config, name)}:
        return settings
    raise _no_settings(config)


def _no_settings(config: object) -> TypeError:
    return TypeError(
        f"This {type(config).__name__} has none of Megatron's graph settings, such as "
        "cuda_graph_impl. Pass the TransformerConfig (model.config), or a mapping of its fields. "
        'For no graphs, give it cuda_graph_impl="none".'
    )


def _refuse_misspelled(keys: Iterable[Any]) -> None:
    for key in keys:
        spelled = str(key).lower().lstrip("-").replace("-", "_")
        nearest = difflib.get_close_matches(spelled, _FIELDS, n=1, cutoff=0.92)
        if nearest and key not in _FIELDS and not spelled.startswith("_"):
            raise ValueError(f"Megatron has no setting {key!r}. Did you mean {nearest[0]!r}?")


def _refuse_nested(config: Mapping[Any, Any]) -> None:
    for key, value in config.items() if config.keys().isdisjoint(_FIELDS) else ():
        if isinstance(value, Mapping) and not value.keys().isdisjoint(_FIELDS):
            raise ValueError(f"Megatron's graph settings are a level down. Pass config[{key!r}].")


def _is_oldest(settings: _Settings) -> bool:
    has_flag = any(flag in settings for flag in _IMPL_OF_FLAG)
    return has_flag and "cuda_graph_impl" not in settings and not _is_new(settings)


def _is_new(settings: _Settings) -> bool:
    return (
        "cuda_graph_modules" in settings
        or "inference_cuda_graph_scope" in settings
        or settings.get("cuda_graph_impl") == _FULL_ITERATION
    )


def _read(settings: _Settings) -> GraphPlan:
    impl, scopes = _impl(settings), _scopes(settings)
    regions = scopes & REGIONS
    inference = _names(settings, "inference_cuda_graph_scope", {"layer", "block"})
    block_inference = _INFERENCE_ONLY in scopes or "block" in inference
    # Only the new generation lets this scope switch graphs on by itself.
    if impl is None and not (_FULL_ITERATION in scopes and _is_new(settings)):
        return GraphPlan(enabled=False)
    if impl == _ENGINE and (_FULL_ITERATION in scopes or block_inference):
        raise _contradiction(settings, "transformer_engine captures layers only. Use local")
    if impl == _FULL_ITERATION or _FULL_ITERATION in scopes:
        if regions or block_inference:
            raise _contradiction(settings, "full_iteration takes no other scope. Keep one of them")
        return GraphPlan(full_iteration=True)
    if block_inference and not regions:
        return GraphPlan(enabled=False)

    if impl == _LOCAL and regions & _ROUTING:
        regions |= _ROUTING  # The local implementation does not tell these two apart.
    if "moe" in regions and regions & _ROUTING:
        raise _contradiction(settings, "moe already holds the router. Keep one of them")
    if "moe_preprocess" in regions and "moe_router" not in regions:
        raise _contradiction(settings, "moe_preprocess needs moe_router. Add it")
    # Local graphs split a layer only at the router, and the oldest ones not even there.
    widened = regions if _is_oldest(settings) else regions - _ROUTING
    return GraphPlan(modules=regions, whole_layers=impl == _LOCAL and bool(widened))


def _impl(settings: _Settings) -> str | None:
    impls = _names(settings, "cuda_graph_impl", {_LOCAL, _ENGINE, _FULL_ITERATION})
    for flag, impl in _IMPL_OF_FLAG.items():
        if settings.get(flag) not in (True, False, None):
            raise ValueError(f"{flag} must be True or False, not {settings[flag]!r}.")
        if settings.get(flag):
            impls.add(impl)
    # Megatron leaves enable_cuda_graph set when it migrates that flag to full_iteration.
    if impls == {_LOCAL, _FULL_ITERATION}:
        return _FULL_ITERATION
    if len(impls) > 1:
        raise _contradiction(settings, "they choose two implementations. Keep one of them")
    return next(iter(impls), None)


def _scopes(settings: _Settings) -> set[str]:
    """The scopes under either field name. None at all means the whole layer."""
    known = {*REGIONS, "full", _FULL_ITERATION, _INFERENCE_ONLY}
    old = _names(settings, "cuda_graph_scope", known)
    new = _names(settings, "cuda_graph_modules", known)
    if old and new not in (old, set(), {"full"}):
        raise _contradiction(settings, "cuda_graph_modules replaces cuda_graph_scope. Set one")
    scopes = old or new
    if "full" in scopes and len(scopes) > 1:
        raise _contradiction(settings, "full is the whole layer. Give it alone, or leave it out")
    return scopes - {"full"}


def _names(settings: _Settings, field: str, known: set[str]) -> set[str]:
    value = settings.get(field)
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    # Members go by name, because each generation numbers them differently.
    text = ",".join(item.name if isinstance(item, Enum) else str(item) for item in items)
    names = {name.strip() for name in text.split(",")} - {"", "none", "None"}
    if unknown := names - known:
        raise ValueError(
            f"{field} has the unknown value {min(unknown)!r}. "
            f"Use these names, or enum members: {', '.join(sorted(known))}."
        )
    return names


def _contradiction(settings: _Settings, reason: str) -> ValueError:
    given = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)
    return ValueError(f"Megatron's graph settings contradict each other ({given}): {reason}.")


def _express(plan: GraphPlan, settings: _Settings) -> _Settings:
    """The changes after which `settings` read as `plan`, keeping the implementation if possible."""
    if foreign := sorted(set(plan.modules) - REGIONS):
        raise ValueError(
            f"Megatron cannot capture {foreign}: it takes regions, not module names. "
            f"Choose from {', '.join(sorted(REGIONS))}."
        )
    if _is_oldest(settings) and set(plan.modules) - {"attn"}:
        raise ValueError(
            f"A Megatron without cuda_graph_impl cannot capture {list(plan.modules)}: its only "
            "region is attn. Capture whole layers, or upgrade Megatron."
        )
    keep_engine = _impl(settings) == _ENGINE and not plan.full_iteration
    for impl in (_ENGINE, _LOCAL) if keep_engine else (_LOCAL, _ENGINE):
        changes = _spell(plan, impl if plan.enabled else "none", settings)
        if _read(settings | changes) == plan:
            return changes
    raise ValueError(
        f"No Megatron setting gives {plan}. whole_layers needs a region other than the router's, "
        "and takes moe_router only together with moe_preprocess."
    )


def _spell(plan: GraphPlan, impl: str, settings: _Settings) -> _Settings:
    scopes = [_FULL_ITERATION] if plan.full_iteration else list(plan.modules)
    if _is_oldest(settings):
        flags = {flag: impl == flag_impl for flag, flag_impl in _IMPL_OF_FLAG.items()}
        return {**flags, "cuda_graph_scope": ",".join(scopes) or "full"}
    cleared: _Settings = dict.fromkeys(_IMPL_OF_FLAG, False)
    if _is_new(settings):
        impl = _FULL_ITERATION if plan.full_iteration else impl
        cleared["cuda_graph_scope"] = None
        cleared["inference_cuda_graph_scope"] = "layer" if impl == _LOCAL else "none"
        changes = {"cuda_graph_impl": impl, "cuda_graph_modules": list(plan.modules)}
    else:
        changes = {"cuda_graph_impl": impl, "cuda_graph_scope": scopes}
    return {name: value for name, value in cleared.items() if name in settings} | changes


def _with_enum_members(changes: _Settings) -> _Settings:
    """A built config holds members: Megatron would silently find no scope in a list of strings."""
    enums = sys.modules.get("megatron.core.transformer.enums")
    converted = dict(changes)
    for field, enum_name in (
        ("cuda_graph_scope", "CudaGraphScope"),
        ("cuda_graph_modules", "CudaGraphModule"),
        ("inference_cuda_graph_scope", "InferenceCudaGraphScope"),
    ):
        enum, value = getattr(enums, enum_name, None), changes.get(field)
        if enum is not None and isinstance(value, list):
            converted[field] = [enum[name] for name in value]
        elif enum is not None and value in enum.__members__:
            converted[field] = enum[value]
    return converted
