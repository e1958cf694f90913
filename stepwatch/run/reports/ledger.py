"""Rows that wait for a report, and their way from all ranks' devices to every rank's CPU."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepwatch.distributed.ranks import Ranks
from stepwatch.metrics.grouped import Cell


class Page(NamedTuple):
    """Names a row. All ranks close their pages in the same order."""

    number: int
    step: int


class Part(NamedTuple):
    page: Page
    owner: str
    name: Hashable
    cell: Cell


Merged = dict[Page, dict[str, dict[Hashable, Cell]]]


def to_host(parts: Sequence[Part]) -> list[Part]:
    """Bring all values to the CPU, with one read for each device."""
    by_device = defaultdict(list)
    for part in parts:
        by_device[part.cell.values.device].append(part)
    return [
        moved
        for device, local in by_device.items()
        for moved in (local if device.type == "cpu" else _refill(local, _flat(local).cpu()))
    ]


def exchange(parts: list[Part], ranks: Ranks, purpose: str) -> list[Part]:
    """Return the parts of all ranks, some already added up, in at most three collectives."""
    if ranks.size == 1:
        return parts
    schema = _schema(parts)
    digest = int.from_bytes(hashlib.blake2b(schema, digest_size=7).digest())
    size = len(schema) + 8 * sum(part.cell.values.numel() for part in parts)
    headers = ranks.meet(purpose, digest, size)
    if any(theirs != digest for theirs, _ in headers):
        payloads = ranks.swap_bytes(pack(parts), [size for _, size in headers])
        return [part for payload in payloads for part in unpack(payload)]

    exchanged = []
    if additive := [part for part in parts if part.cell.bundle.additive]:
        ranks.add_up(totals := _flat(additive))
        exchanged += _refill(additive, totals)
    # Not an all-reduce, even for maxima: gloo's loses NaN.
    if others := [part for part in parts if not part.cell.bundle.additive]:
        sizes = [part.cell.values.numel() for part in others]
        for part, stacked in zip(others, ranks.stack(_flat(others)).split(sizes, 1), strict=True):
            states = stacked.reshape(ranks.size, *part.cell.values.shape)
            exchanged.append(_with_values(part, part.cell.bundle.fold(states)))
    return exchanged


def merge(parts: Iterable[Part]) -> Merged:
    """Fold the cells that have one page, owner and name."""
    alike = defaultdict(list)
    for part in parts:
        alike[part.page, part.owner, part.name].append(part.cell)
    merged: Merged = defaultdict(lambda: defaultdict(dict))
    for (page, owner, name), cells in alike.items():
        merged[page][owner][name] = cells[0] if len(cells) == 1 else _fold(cells)
    return merged


def pack(parts: Sequence[Part]) -> bytes:
    return _schema(parts) + _flat(parts).numpy().tobytes()


def unpack(payload: bytes) -> list[Part]:
    schema = pickle.loads(payload)  # Stops at the end of the pickle.
    sizes = [int(np.prod(shape)) for *_, shape in schema]
    flat = np.frombuffer(payload[len(payload) - 8 * sum(sizes) :], dtype=np.float64).copy()
    return [
        Part(page, owner, name, Cell(bundle, values.view(shape), labels))
        for (page, owner, name, bundle, labels, shape), values in zip(
            schema, torch.from_numpy(flat).split(sizes), strict=True
        )
    ]


def _schema(parts: Sequence[Part]) -> bytes:
    return pickle.dumps(
        [
            (page, owner, name, cell.bundle, cell.labels, tuple(cell.values.shape))
            for page, owner, name, cell in parts
        ]
    )


def _flat(parts: Sequence[Part]) -> Tensor:
    if not parts:
        return torch.empty(0, dtype=torch.float64, device="cpu")
    return torch.cat([part.cell.values.flatten() for part in parts])


def _refill(parts: Sequence[Part], flat: Tensor) -> list[Part]:
    chunks = flat.split([part.cell.values.numel() for part in parts])
    return [
        _with_values(part, chunk.view(part.cell.values.shape))
        for part, chunk in zip(parts, chunks, strict=True)
    ]


def _with_values(part: Part, values: Tensor) -> Part:
    return part._replace(cell=part.cell._replace(values=values))


def _fold(cells: list[Cell]) -> Cell:
    bundle, _, labels = cells[0]
    if all(cell.labels == labels for cell in cells):
        return Cell(bundle, bundle.fold(torch.stack([cell.values for cell in cells])), labels)
    rows: dict[Any, int] = {}
    for cell in cells:
        for label in cell.labels or ():
            rows.setdefault(label, len(rows))
    states = bundle.identity(len(rows), torch.device("cpu"))
    for cell in cells:
        index = [rows[label] for label in cell.labels or ()]
        states[index] = bundle.fold(torch.stack([states[index], cell.values]))
    return Cell(bundle, states, tuple(rows))
