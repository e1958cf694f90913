"""What a host knows of a model that it has split over the ranks by its own means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stepwatch.distributed.names import NamedModule, named_modules
from stepwatch.metrics.layouts import Layout


class Portion(NamedTuple):
    """Which elements of the whole model's parameter a rank looks after.

    Attributes:
        group: The ranks whose parameters are equal parts of the whole one along `dim`.
        dim: The dimension that is split.
        stride: The whole is this many blocks along `dim`, and the group splits each of them.
        run: The part of the flattened parameter that this rank updates, if others update the rest.
            The gradient source then gives only that part, flat.
        run_group: Those ranks.
        name: Its name in the whole model, if that is not the one in its module.
        tied: Whether it is a copy of the parameter of that name on another pipeline stage.
        shape: The parameter's, if the host leaves the parameter itself empty.
    """

    group: ProcessGroup | None = None
    dim: int = 0
    stride: int = 1
    run: slice | None = None
    run_group: ProcessGroup | None = None
    name: str | None = None
    tied: bool = False
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Partition:
    """This rank's part of a model. What the user declares comes first.

    Attributes:
        model: What callbacks get as `state.model`.
        modules: By their names in the whole model, parents first, beginning with `""`. By default
            they are those of `model`.
        parameters: Any that is left out is whole.
        activations: By `"<source>:<module>"`, with no globs.
        data_parallel_group: The ranks that see different batches.

    Examples:
        >>> stage = nn.Linear(2, 2)
        >>> partition = Partition(stage, {"": nn.ModuleDict(), "head": stage})
    """

    model: nn.Module
    modules: Mapping[str, nn.Module] | None = None
    parameters: Mapping[Tensor, Portion] = field(default_factory=dict)
    activations: Mapping[str, Layout] = field(default_factory=dict)
    data_parallel_group: ProcessGroup | None = None


def modules_of(model: nn.Module, partition: Partition | None) -> Sequence[NamedModule]:
    if partition is None or partition.modules is None:
        return list(named_modules(model))
    return [NamedModule(name, module, ()) for name, module in partition.modules.items()]
