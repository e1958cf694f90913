"""Reads from Megatron's attributes and groups which part of the whole model a rank has."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from stepwatch.compat.modules import own_modules, own_parameters
from stepwatch.distributed.names import enclosing, join
from stepwatch.integrations.host import Partition, Portion
from stepwatch.integrations.megatron.activations import activation_layouts
from stepwatch.integrations.megatron.optimizer import runs_of
from stepwatch.integrations.megatron.support import is_a, refusal

_HEAD, _EMBEDDING = "output_layer.weight", "embedding.word_embeddings.weight"
_SPLIT_DIMS = {"ColumnParallelLinear": 0, "RowParallelLinear": 1, "VocabParallelEmbedding": 0}


class Chunks(nn.ModuleList):
    """Chunks as one module, which is in the mode that they are in."""

    @property
    def training(self) -> bool:
        return self[0].training

    @training.setter
    def training(self, _: bool) -> None:
        """`train()` and `eval()` reach the chunks themselves."""


def partition_of(chunks: list[Any], links: list[Any]) -> Partition:
    models, first = list(map(_bare, chunks)), chunks[0]
    modules = _whole_model(models, first.config.pipeline_model_parallel_size > 1)
    runs = {
        p: (run, link.data_parallel_group) for link in links for p, run in runs_of(link).items()
    }
    portions = dict(_portions(modules, runs, first.tp_group))
    activations = activation_layouts(modules, first.config, first.tp_group)
    model = models[0] if len(models) == 1 else Chunks(models)
    return Partition(model, modules, portions, activations, first.dp_cp_group)


def _bare(chunk: Any) -> nn.Module:
    return _bare(chunk.module) if is_a(chunk, "DistributedDataParallel", "Float16Module") else chunk


def _whole_model(models: list[Any], pipelined: bool) -> dict[str, nn.Module]:
    modules: dict[str, nn.Module] = {}
    for model in models:
        for name, module in _walk(model, "", 0):
            # Each stage works out the rotary embedding for itself.
            if name != "rotary_pos_emb" or model.pre_process:
                modules.setdefault(name, module)
    if pipelined:
        stacks = [name for name, module in modules.items() if hasattr(module, "post_process")]
        for name in {around for stack in stacks for around in (stack, *enclosing(stack))}:
            modules[name] = _never_called(modules[name])
    return modules


def _never_called(module: nn.Module) -> nn.Module:
    """A module that spans stages is called on each, with none of the whole model's tensors."""
    container = nn.ModuleDict()
    own_parameters(container).update(own_parameters(module))
    return container


def _walk(module: Any, name: str, first_expert: int) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    first_expert = getattr(module, "local_expert_indices", [first_expert])[0]
    for key, child in own_modules(module).items():
        if key.isdigit() and name.endswith("local_experts"):
            key = str(first_expert + int(key))
        elif key.isdigit() and name.endswith("layers"):
            key = str(getattr(child, "layer_number", int(key) + 1) - 1)
        if child is not None:
            yield from _walk(child, join(name, key), first_expert)


def _portions(
    modules: Mapping[str, Any], runs: Mapping[Tensor, tuple[slice, Any]], tensor_group: Any
) -> Iterator[tuple[Tensor, Portion]]:
    for path, module in modules.items():
        layer = next((modules[n] for n in enclosing(path) if is_a(modules[n], "MoELayer")), None)
        if layer is not None and layer.experts is module and is_a(module, "GroupedMLP"):
            raise refusal("moe_use_legacy_grouped_gemm")
        is_expert = layer is not None and ".experts." in path
        for key, parameter in own_parameters(module).items():
            if parameter is None:
                continue
            portion, name = Portion(), join(path, key)
            group = layer.token_dispatcher.tp_group if layer and is_expert else tensor_group
            if layer and is_expert and is_a(layer.experts, "TEGroupedMLP"):
                portion = Portion(name=_grouped_name(name, layer, group.size()))
            elif group.size() > 1 and (dim := _split_dim(module, key)) is not None:
                portion = Portion(group, dim, getattr(parameter, "partition_stride", 1))
            if getattr(parameter, "shared", False):
                if not name.endswith(_HEAD):
                    raise refusal(f"{name}, a shared parameter that is not the output layer's")
                portion = portion._replace(name=name.removesuffix(_HEAD) + _EMBEDDING, tied=True)
            if parameter in runs:
                portion = portion._replace(run=runs[parameter][0], run_group=runs[parameter][1])
            if portion != Portion():
                yield parameter, portion


def _split_dim(module: Any, key: str) -> int | None:
    parameter = own_parameters(module)[key]
    if getattr(parameter, "tensor_model_parallel", False):
        return max(0, getattr(parameter, "partition_dim", 0))  # Some of Mamba's name none.
    # Megatron marks no attention sinks, and 0.16 only the weights that it has initialized.
    if key == "weight":
        return next((dim for kind, dim in _SPLIT_DIMS.items() if is_a(module, kind)), None)
    return 0 if key == "softmax_offset" else None


def _grouped_name(name: str, layer: Any, tensor_size: int) -> str:
    """Transformer Engine numbers a rank's experts at the ends of its parameters' names."""
    if tensor_size > 1:
        raise refusal("moe_grouped_gemm with expert_tensor_parallel_size above 1")
    if (found := re.fullmatch(r"(.*\.(?:weight|bias))(\d+)", name)) is None:
        raise refusal(f"{name}, a parameter that holds several experts")
    return f"{found[1]}{layer.local_expert_indices[int(found[2])]}"
