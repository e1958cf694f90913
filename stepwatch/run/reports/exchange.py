"""The way of waiting states from all ranks' devices to every rank's CPU."""

import pickle
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepwatch.distributed.ranks import Ranks, digest
from stepwatch.metrics.accumulator import Partial, Partials

# Of something logged, the same on all ranks. It has one part if any rank may go without it.
Name = tuple[Any, ...]


class RowId(NamedTuple):
    """All ranks finish their rows in the same order."""

    number: int
    step: int


class Part(NamedTuple):
    row: RowId
    name: Name
    key: Hashable
    state: Partial


Merged = dict[RowId, dict[Name, Partials]]
Lacking = dict[RowId, dict[Name, list[int]]]


def to_host(parts: Sequence[Part]) -> list[Part]:
    """Bring all values to the CPU, with one read for each device."""
    by_device = defaultdict(list)
    for part in parts:
        by_device[part.state.values.device].append(part)
    return [
        moved
        for device, local in by_device.items()
        for moved in (local if device.type == "cpu" else _refill(local, _flat(local).cpu()))
    ]


def exchange(parts: list[Part], ranks: Ranks, purpose: str) -> list[list[Part]]:
    """Return each rank's parts, or if they are alike their merger, in at most three collectives."""
    if ranks.size == 1:
        return [parts]
    if not ranks.meet(purpose, digest(_schema(parts)))[0].agreed:
        return [unpack(payload) for payload in ranks.gather(pack(parts), purpose)]

    exchanged = []
    if additive := [part for part in parts if part.state.merge.additive]:
        ranks.all_reduce(totals := _flat(additive))
        exchanged += _refill(additive, totals)
    # Not an all-reduce, even for maxima: gloo's loses NaN.
    if others := [part for part in parts if not part.state.merge.additive]:
        sizes = [part.state.values.numel() for part in others]
        for part, stacked in zip(others, ranks.stack(_flat(others)).split(sizes, 1), strict=True):
            states = stacked.reshape(ranks.size, *part.state.values.shape)
            exchanged.append(_with_values(part, part.state.merge.fold(states)))
    return [exchanged]


def merge(by_rank: Sequence[list[Part]]) -> tuple[Merged, Lacking]:
    """Fold the ranks' states. Also return which ranks lack something that all must log."""
    alike: dict[tuple[RowId, Name, Hashable], list[Partial]] = defaultdict(list)
    for parts in by_rank:
        for row, name, key, state in parts:
            alike[row, name, key].append(state)
    merged: Merged = defaultdict(lambda: defaultdict(dict))
    for (row, name, key), states in alike.items():
        merged[row][name][key] = states[0] if len(states) == 1 else _fold(states)
    lacking: Lacking = defaultdict(dict)
    logged = [{p[:2] for p in parts if len(p.name) > 1} for parts in by_rank if len(by_rank) > 1]
    for row, name in set().union(*logged):
        if ranks := [rank for rank, theirs in enumerate(logged) if (row, name) not in theirs]:
            lacking[row][name] = ranks
    return merged, lacking


def pack(parts: Sequence[Part]) -> bytes:
    return _schema(parts) + _flat(parts).numpy().tobytes()


def unpack(payload: bytes) -> list[Part]:
    schema = pickle.loads(payload)  # Stops at the end of the pickle.
    sizes = [int(np.prod(shape)) for *_, shape in schema]
    flat = np.frombuffer(payload[len(payload) - 8 * sum(sizes) :], dtype=np.float64).copy()
    chunks = zip(schema, torch.from_numpy(flat).split(sizes), strict=True)
    return [
        Part(row, name, key, Partial(rule, values.view(shape), labels))
        for ((row, name, key), rule, labels, shape), values in chunks
    ]


def _schema(parts: Sequence[Part]) -> bytes:
    return pickle.dumps([((*at,), s.merge, s.labels, tuple(s.values.shape)) for *at, s in parts])


def _flat(parts: Sequence[Part]) -> Tensor:
    if not parts:
        return torch.empty(0, dtype=torch.float64, device="cpu")
    return torch.cat([part.state.values.flatten() for part in parts])


def _refill(parts: Sequence[Part], flat: Tensor) -> list[Part]:
    chunks = flat.split([part.state.values.numel() for part in parts])
    return [
        _with_values(part, chunk.view(part.state.values.shape))
        for part, chunk in zip(parts, chunks, strict=True)
    ]


def _with_values(part: Part, values: Tensor) -> Part:
    return part._replace(state=part.state._replace(values=values))


def _fold(partials: list[Partial]) -> Partial:
    rule, _, labels = partials[0]
    if all(state.labels == labels for state in partials):
        return Partial(rule, rule.fold(torch.stack([state.values for state in partials])), labels)
    rows: dict[Any, int] = {}
    for state in partials:
        for label in state.labels or ():
            rows.setdefault(label, len(rows))
    states = rule.identity(len(rows), torch.device("cpu"))
    for state in partials:
        index = [rows[label] for label in state.labels or ()]
        states[index] = rule.fold(torch.stack([states[index], state.values]))
    return Partial(rule, states, tuple(rows))
