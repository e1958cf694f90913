"""Merging rows into a state with torch's operations."""

from collections.abc import Callable

import torch
from torch import Tensor

from stepwatch.compat.tensors import no_dispatch_modes, no_torch_function
from stepwatch.metrics.kernels.columns import fold_rows, join_rows


def owners_of(groups: tuple[int, ...], size: int, device: torch.device) -> Tensor:
    """Return where a state's rows go, and then the new ones. Those left out go to a spare row."""
    owners = [*range(size), *(size if group < 0 else group for group in groups)]
    if torch.compiler.is_compiling():
        return torch.tensor(owners, device=device)
    # No upload on a CPU, where a recording may be the first to miss the fused kernel.
    with no_torch_function(), no_dispatch_modes():
        on_host = torch.tensor(owners, device="cpu")
    return on_host if device.type == "cpu" else on_host.to(device)


def merge_rows(
    state: Tensor,
    rows: Tensor,
    groups: tuple[int, ...],
    due: Tensor | None,
    find_owners: Callable[[tuple[int, ...], int, torch.device], Tensor] = owners_of,
) -> None:
    """Merge `rows[i]` into row `groups[i]` of `state`, unless that is -1 or `due` is false."""
    size, first = len(state), groups[0]
    if groups.count(first) < len(groups):
        owners = find_owners(groups, size, state.device)
        merged = fold_rows(torch.cat([state, rows]), owners, size + 1)[:size]
    elif first >= 0:
        state = state[first : first + 1]
        merged = join_rows(torch.cat([state, rows]))
    else:
        return
    state.copy_(merged if due is None else torch.where(due, merged, state))
