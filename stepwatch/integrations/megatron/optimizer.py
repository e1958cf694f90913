"""Megatron's optimizers, which update master copies and shards, in terms of the model's weights."""

from typing import Any

from torch import Tensor

from stepwatch.integrations.host import StandInOptimizer
from stepwatch.integrations.megatron.support import is_a, refusal


class _Chain:
    """The torch optimizers of a chain as one, since they step together."""

    def __init__(self, links: list[Any]) -> None:
        self._links, self.defaults = links, links[0].optimizer.defaults if links else {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for link in self._links for group in link.optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {p: own for link in self._links for p, own in link.optimizer.state.items()}


def stand_in_for(links: list[Any]) -> StandInOptimizer:
    chain: Any = _Chain(links)
    return StandInOptimizer(chain, [group for link in links for group in _by_group(link)])


def runs_of(link: Any) -> dict[Tensor, slice]:
    """Return the part of each flattened parameter that a distributed optimizer updates here."""
    if not is_a(link, "DistributedOptimizer"):
        return {}
    if not hasattr(link, "_get_model_param_range_map"):
        raise refusal("a version that lacks DistributedOptimizer._get_model_param_range_map")
    runs = {p: slice(0, 0) for buffer in link.buffers for p in buffer.params}
    for parameter in link.model_param_gbuf_map:
        own = link._get_model_param_range_map(parameter)["param"]
        runs[parameter] = slice(own.start, own.end)
    return runs


def _by_group(link: Any) -> list[list[Tensor]]:
    if is_a(link, "FP32Optimizer"):
        return [list(group["params"]) for group in link.optimizer.param_groups]
    if is_a(link, "DistributedOptimizer"):
        pairs = zip(link.model_float16_groups, link.model_fp32_groups, strict=True)
    else:
        pairs = zip(link.float16_groups, link.fp32_from_fp32_groups, strict=True)
    groups = [[*halves, *singles] for halves, singles in pairs]
    # Megatron forgets the groups of those that other ranks update. They are trained all the same.
    groups[0] += [parameter for parameter, run in runs_of(link).items() if not run.stop]
    return groups
