"""Saves the microbatches of a bad step."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stepwatch.compat.trees import local
from stepwatch.run.reports.reporter import headline


def save_batches(batches: list[Any], path: Path) -> str | None:
    """Return the path, or warn and return `None`: a failure here must not hide the NaN."""
    try:
        # A copy, since saving a slice of a dataset would save all of it.
        copies = tree_map_only(Tensor, lambda t: local(t).detach().to("cpu", copy=True), batches)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(copies, path)
    except Exception as error:
        warnings.warn(f"NonFiniteGuard could not save {path}: {headline(error)}", stacklevel=2)
        return None
    return str(path)
