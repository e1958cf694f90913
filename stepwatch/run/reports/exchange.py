"""The way of waiting states from all ranks' devices to every rank's CPU."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepwatch.distributed.ranks import Ranks, canonical, digest, joined_lists
from stepwatch.metrics.accumulator import Partial
from stepwatch.metrics.reductions import Stack
from stepwatch.run.reports import all_reduce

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


Lacking = dict[tuple[RowId, Name], list[int]]


class Tally(NamedTuple):
    """The merged parts of some ranks, whatever each of them has logged.

    Attributes:
        loggers: How many of them have logged each thing that all must log.
    """

    packed: bytes
    loggers: Counter[tuple[RowId, Name]]

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Tally":
        return cls(_pack(parts), Counter({part[:2] for part in parts if len(part.name) > 1}))

    def parts(self) -> list[Part]:
        return _unpack(self.packed)

    def joined(self, other: "Tally") -> "Tally":
        return Tally(_pack(_merge(self.parts(), other.parts())), self.loggers + other.loggers)

    def uneven(self, size: int) -> set[tuple[RowId, Name]]:
        return {logged for logged, ranks in self.loggers.items() if ranks < size}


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


def exchange(parts: list[Part], ranks: Ranks, purpose: str) -> tuple[list[Part], Lacking]:
    """Merge all ranks' parts. Also return which ranks lack something that all must log."""
    if ranks.size == 1:
        return parts, {}
    if ranks.meet(purpose, digest(canonical(_schema(parts))))[0].agreed:
        states = [part.state for part in parts]
        kinds = {kind for state in states for kind in state.merge.kinds}
        if all(map(all_reduce.can_merge, kinds)):
            return list(map(_with_values, parts, all_reduce.merged(states, ranks))), {}
        if Stack not in kinds:  # Merging keeps the size, so bare values can travel.

            def combine(ours: Tensor, theirs: Tensor) -> Tensor:
                return _flat(_merge(_refill(parts, ours), _refill(parts, theirs)))

            return _refill(parts, ranks.reduce(_flat(parts), combine)), {}

    own = Tally.of(parts)
    tally, lacking = ranks.reduce(own, Tally.joined), {}
    if uneven := tally.uneven(ranks.size):
        lacking = ranks.reduce({at: [ranks.rank] for at in uneven - {*own.loggers}}, joined_lists)
    return tally.parts(), lacking


def _merge(ours: list[Part], theirs: list[Part]) -> list[Part]:
    merged = {part[:3]: part for part in ours}
    for part in theirs:
        known = merged.get(part[:3])
        merged[part[:3]] = part._replace(state=_fold([known.state, part.state])) if known else part
    return list(merged.values())


def _pack(parts: Sequence[Part]) -> bytes:
    return pickle.dumps(_schema(parts)) + _flat(parts).numpy().tobytes()


def _unpack(payload: bytes) -> list[Part]:
    schema = pickle.loads(payload)  # Stops at the end of the pickle.
    sizes = [int(np.prod(shape)) for *_, shape in schema]
    flat = np.frombuffer(payload[len(payload) - 8 * sum(sizes) :], dtype=np.float64).copy()
    chunks = zip(schema, torch.from_numpy(flat).split(sizes), strict=True)
    return [
        Part(row, name, key, Partial(rule, values.view(shape), labels))
        for ((row, name, key), rule, labels, shape), values in chunks
    ]


def _schema(parts: Sequence[Part]) -> list[Any]:
    return [((*at,), s.merge, s.labels, tuple(s.values.shape)) for *at, s in parts]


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
    if Stack in rule.kinds:
        return Partial(rule, torch.cat([state.values for state in partials]))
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
