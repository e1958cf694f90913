"""Every statistic from its definition, in NumPy and float64, with nothing of stepwatch."""

import copy
import math
from collections import defaultdict

import numpy as np
import torch

ELEMENTWISE = {
    "l2": np.linalg.norm,
    "rms": lambda x: np.sqrt(np.mean(x**2)),
    "mean": np.mean,
    "absmean": lambda x: np.abs(x).mean(),
    "std": np.std,
    "min": np.min,
    "max": np.max,
    "absmax": lambda x: np.abs(x).max(),
    "kurtosis": lambda x: np.mean((x - x.mean()) ** 4) / x.var() ** 2 if x.var() else None,
    "zero_fraction": lambda x: np.mean(x == 0),
    "nonfinite": lambda x: np.sum(~np.isfinite(x)),
    "underflow_fraction": lambda x: np.mean((x != 0) & (np.abs(x) < 2**-9)),
    "median": np.median,  # Ours is exact up to the size of its sample.
}


def _entropies(matrix):
    if matrix.shape[1] == 1:
        return np.empty(0)
    logs = matrix - np.logaddexp.reduce(matrix, axis=1, keepdims=True)
    return -(np.exp(logs) * logs).sum(1) / np.log(matrix.shape[1])


AVERAGED = {
    "mean_row_l2": lambda matrix: np.linalg.norm(matrix, axis=1),
    "mean_column_l2": lambda matrix: np.linalg.norm(matrix, axis=0),
    "entropy": _entropies,
}
STATISTICS = [*ELEMENTWISE, *AVERAGED]


def statistics_of(tensors, names=STATISTICS):
    """Return the values of several whole tensors together, without those that cannot be had."""
    arrays = [np.atleast_1d(t.detach().double().numpy()) for t in tensors if t.numel()]
    if not arrays:
        return {}
    flat = np.concatenate([array.ravel() for array in arrays])
    values = {name: function(flat) for name, function in ELEMENTWISE.items() if name in names}
    for name in AVERAGED.keys() & names:
        matrices = (array.reshape(-1, array.shape[-1]) for array in arrays)
        each = np.concatenate(list(map(AVERAGED[name], matrices)))
        values[name] = each.mean() if len(each) else None
    return {name: float(values[name]) for name in names if values[name] is not None}


def expected_row(source, tensors, names=STATISTICS, *, by_tensor=True):
    """`tensors` maps a name to a tensor, or to a list of those that share it."""
    lists = {name: each if isinstance(each, list) else [each] for name, each in tensors.items()}
    groups = {f"/{name}": each for name, each in lists.items() if by_tensor}
    groups[""] = [tensor for each in lists.values() for tensor in each]
    return {
        f"{source}/{statistic}{group}": value
        for group, members in groups.items()
        for statistic, value in statistics_of(members, names).items()
    }


def assert_row(row, expected, rel=1e-8):
    """The row has these keys and values, and no others of the same sources."""
    sources = {key.split("/")[0] for key in expected}
    found = {key: value for key, value in row.items() if key.split("/")[0] in sources}
    assert expected and found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())
    for key, value in expected.items():
        assert math.isclose(found[key], value, rel_tol=rel, abs_tol=1e-13), (key, found[key], value)


def traced(model, names, loss_of):
    """Run a copy of the model once. Return it, and by source what the named modules saw."""
    model, seen = copy.deepcopy(model), defaultdict(lambda: defaultdict(list))
    for name in names:

        def note(module, args, output, name=name):
            seen["input"][name].append(args[0].detach())
            seen["output"][name].append(output.detach())
            if output.shape == args[0].shape:
                seen["residual"][name].append(output.detach().double() - args[0].detach().double())
            output.register_hook(seen["output_grad"][name].append)

        model.get_submodule(name).register_forward_hook(note)
    loss_of(model).backward()
    return model, {
        source: {name: torch.cat(calls) for name, calls in by_module.items()}
        for source, by_module in seen.items()
    }
