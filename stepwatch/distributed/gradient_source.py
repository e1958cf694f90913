"""Where a host keeps its gradients, and how they are scaled in place."""

from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor

from stepwatch.compat.autograd import version_of
from stepwatch.compat.tensors import uncoalesced_values
from stepwatch.compat.trees import local
from stepwatch.metrics.kernels.freed import require_memory
from stepwatch.metrics.kernels.scaling import multiply


def stored_values(gradient: Tensor) -> Tensor:
    """Return the dense, local tensor in which a gradient's values are stored."""
    gradient = local(gradient)
    if gradient.layout is not torch.strided:
        return uncoalesced_values(gradient) if gradient.is_sparse else gradient.values()
    return gradient.detach() if gradient.requires_grad else gradient


def fingerprint(parameter: Tensor) -> tuple[int, int]:
    """Return what changes whenever its gradient does."""
    gradient = parameter.grad
    return (0, 0) if gradient is None else (id(gradient), version_of(gradient))


def any_nonzero(gradients: list[Tensor]) -> Tensor:
    """An empty shard cannot tell, and counts as not zeroed."""
    stored = [stored_values(gradient) for gradient in gradients]
    found = [(values.any() | (values.numel() == 0)).to(stored[0].device) for values in stored]
    return torch.stack(found).any()


class GradientSource:
    """Reads `.grad`. A host that keeps its gradients elsewhere overrides `read`.

    Attributes:
        skips_overflows: Whether the optimizer's step leaves out gradients that are not finite, and
            lowers the loss scale.
        is_exact: Whether the host makes the joined batch's gradient by itself, so that none is
            to be corrected.
        follows_autograd: Whether the gradients are the ranks' mean of what autograd hands to whole
            parameters, wherever they are kept, so that `state.summarize_backward` can read them.
        weighed_injections: The names of the autograd functions that inject a loss of their own,
            and that the host gives the weight of the microbatch.

    Examples:
        >>> class MainGradients(GradientSource):
        ...     def read(self, parameter):
        ...         return getattr(parameter, "main_grad", None)
    """

    skips_overflows = False
    is_exact = False
    follows_autograd = False
    weighed_injections: Collection[str] = ()

    def read(self, parameter: Tensor) -> Tensor | None:
        """Return the gradient itself, not a copy, laid out like the parameter or as its run."""
        return parameter.grad

    def weights(self, parameter: Tensor) -> Tensor:
        """Return the values that the optimizer updates, such as a master copy in float32."""
        return parameter

    def are_final(self) -> bool:
        """Return false while the host will add to the gradients. `gradients_ready` then waits."""
        return True

    def max_norm(self) -> float | None:
        """Return the norm to which the optimizer's own step clips the gradients."""
        return None

    def loss_scale(self) -> Tensor | None:
        """Return what the host multiplies the loss by."""
        return None

    def carried_scale(self) -> float:
        """Return what of the loss scale is still on what `read` gives, at `gradients_ready`."""
        return 1.0

    def unscale(self) -> None:
        """Make `carried_scale` 1 for this update, for a callback that takes whole gradients."""

    def drop(self, parameters: Sequence[Tensor]) -> None:
        """Keep this step's gradients from the optimizer."""
        for parameter in parameters:
            parameter.grad = None
            if (kept := self.read(parameter)) is not None:
                kept.zero_()

    def multiply(self, parameters: Sequence[Tensor], factor: Tensor) -> bool:
        """Multiply all gradients by a float64 scalar, and return whether there was any."""
        stored = [stored_values(grad) for p in parameters if (grad := self.read(p)) is not None]
        if not stored:
            return False
        require_memory(stored)
        if shared := _overlapping(stored):
            # Autograd gives the terms of a sum one buffer, which must not be multiplied for each.
            owners = [parameter for parameter in parameters if parameter.grad is not None]
            for position in shared:
                owners[position].grad = copy = cast(Tensor, owners[position].grad).clone()
                stored[position] = stored_values(copy)
        multiply(stored, factor)
        return True


def lie_apart(tensors: list[Tensor]) -> bool:
    """Whether there are any, and they are plain dense tensors that share no memory."""
    if set(map(type, tensors)) != {Tensor}:
        return False
    try:
        storages = set(map(Tensor.untyped_storage, tensors))
    except RuntimeError:  # One is sparse.
        return False
    return len(storages) == len(tensors) or not _overlapping(tensors)


def _overlapping(tensors: list[Tensor]) -> list[int]:
    """Return the positions of the tensors that begin inside another one."""
    starts, positions, end = list(map(Tensor.data_ptr, tensors)), [], 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if (start := starts[position]) < end:
            positions.append(position)
        elif start:  # An empty tensor has no address.
            end = start + tensors[position].nbytes
    return positions
