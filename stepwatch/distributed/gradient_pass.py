"""The one pass over an update's gradients, which scales them and summarizes them for all."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from stepwatch.compat.tensors import foreach_copy_
from stepwatch.compat.trees import local
from stepwatch.core.capture import Capture
from stepwatch.core.progress import Progress
from stepwatch.core.schedule import Schedule
from stepwatch.distributed.gradient_source import GradientSource, lie_apart
from stepwatch.distributed.gradient_summary import GradientSummary, Groups, Owners
from stepwatch.distributed.inventory import Inventory
from stepwatch.metrics.kernels import Summarizer
from stepwatch.metrics.kernels.choice import fused_kernel_name
from stepwatch.metrics.kernels.columns import divide_rows
from stepwatch.metrics.pieces import as_real

Reader = tuple[Schedule, frozenset[str]]  # When it reads the summary, and which columns.

_MOST_OWNERS = 16  # Which parameters have a gradient may vary, as with experts.


class GradientPass:
    """Keeps the latest summary, which holds as long as `progress.summarized`.

    Attributes:
        shown: A summary from before the gradients were clipped, which all get in place of one.

    Args:
        readers: Those that have declared themselves, so that one pass can serve them all.
    """

    def __init__(
        self, progress: Progress, capture: Capture, inventory: Inventory, readers: Sequence[Reader]
    ) -> None:
        self._progress, self._capture, self._inventory = progress, capture, inventory
        self._readers = readers
        self._kernels: dict[frozenset[str], Summarizer] = {}
        self._blank = Summarizer().new_state(1, capture.device)
        # Only to scale, Triton's kernel beats torch, which takes a launch for each 16-bit tensor.
        self._never: Tensor | None = None
        if fused_kernel_name(capture.device) == "triton":
            self._never = torch.zeros((), dtype=torch.bool, device=capture.device)
        self._listed: object = None
        self._listings: dict[int, _Listing] = {}
        self._latest: GradientSummary | None = None
        self._of: tuple[object, bool] = None, False  # Its listing, and if any had to be laid out.
        self._masked_for: list[Schedule] | None = None
        self.shown: GradientSummary | None = None

    def multiply(self, factor: Tensor) -> bool:
        """Scale all gradients, and return whether there was any."""
        inventory, listing = self._inventory, self._listing()
        if listing.covers_all and ((due := self._due()) or self._never is not None):
            owners, gradients = listing.gradients()
            if lie_apart(gradients) and not self._any_odd():
                summary = self._read(owners, gradients, due, factor)
                if due:
                    self._keep(summary, listing, due, False)
                return True
        return inventory.source.multiply(inventory.parameters, factor)

    def summary(
        self, reader: Reader, reduced: Mapping[Tensor, Tensor], *, shared: bool, alone: bool
    ) -> GradientSummary:
        """Return the summary of the gradients as they are.

        Args:
            reduced: By parameter, what stands in for a gradient that is not laid out like it.
            shared: Whether the caller changes no gradient, and so may take and leave a summary.
            alone: Whether the declared readers have had their turn.
        """
        (schedule, columns), listing, latest = reader, self._listing(), self._latest
        if self.shown and columns <= self.shown.columns and not self._progress.dropped:
            return self.shown
        if (
            shared
            and latest is not None
            and self._progress.summarized
            and self._of == (listing, bool(reduced))
            and columns <= latest.columns
            and (self._masked_for is None or schedule in self._masked_for)
        ):
            return latest
        due = [reader] if alone or not shared else [reader, *self._due()]
        summary = self._read(*listing.gradients(reduced), due)
        if shared:
            self._keep(summary, listing, due, bool(reduced))
        return summary

    def set_aside(self) -> GradientSummary | None:
        """Summarize the gradients ahead of their update, unless that would take other ranks."""
        inventory, listing = self._inventory, self._listing()
        if inventory.unsurveyed or not listing.one_to_one or self._any_odd():
            return None
        return self._read(*listing.gradients(), self._due())

    def show(self, earlier: GradientSummary, clipped: set[Tensor]) -> None:
        """Put what was set aside in place for these parameters, and read the others as they are."""
        owners, values = self._listing().gradients()
        if owners is not earlier.owners or len(clipped) < len(values):
            kept = {s.parameter: r for s, r in zip(earlier.shards, earlier.rows, strict=True) if s}
            earlier = self._read(owners, values, self._due())
            pairs = zip(earlier.shards, earlier.rows, strict=True)
            if own := [
                (row, kept[s.parameter]) for s, row in pairs if s and s.parameter in clipped
            ]:
                foreach_copy_([row for row, _ in own], [before for _, before in own])
        self.shown = earlier

    def _any_odd(self) -> bool:
        return any(map(self._inventory.is_odd, self._inventory.dtensors))

    def _due(self) -> list[Reader]:
        return [reader for reader in self._readers if self._capture.wants(reader[0])]

    def _flags(self, due: list[Reader]) -> list[Tensor]:
        """Return the flags of which a graph needs one to be set, or none if it always reads."""
        flags: list[Any] = [self._capture.flag(schedule) for schedule, _ in due]
        return list(dict.fromkeys(flags)) if all(map(is_not, flags, repeat(None))) else []

    def _read(
        self, owners: Owners, values: list[Tensor], due: list[Reader], scale: Tensor | None = None
    ) -> GradientSummary:
        columns = frozenset().union(*[columns for _, columns in due])
        if (kernel := self._kernels.get(columns)) is None:
            kernel = self._kernels[columns] = Summarizer(columns)
        flags = self._flags(due) if self._capture.in_region else []
        flag = reduce(torch.logical_or, flags) if flags else None
        rows = kernel(values, flag if due else self._never, scale=scale)
        if rows.device != self._capture.device:
            rows = rows.to(self._capture.device)
        if (carried := self._inventory.source.carried_scale()) != 1:
            divide_rows(rows, carried)
        return GradientSummary(rows, columns, owners, kernel, self._blank)

    def _keep(
        self, summary: GradientSummary, listing: "_Listing", due: list[Reader], laid_out: bool
    ) -> None:
        self._latest, self._of, self._progress.summarized = summary, (listing, laid_out), True
        masked = self._capture.in_region and self._flags(due)
        self._masked_for = [schedule for schedule, _ in due] if masked else None

    def _listing(self) -> "_Listing":
        inventory = self._inventory
        if self._listed is not inventory.parameters:
            self._listed, self._listings = inventory.parameters, {}
        if (listing := self._listings.get(id(inventory.updated))) is None:
            listing = self._listings[id(inventory.updated)] = _Listing(inventory)
        return listing


class _Listing:
    """The parameters of one kind of update: all but those that wait for another optimizer's.

    Attributes:
        one_to_one: Whether each of the rank's parameters is in it once, and whole.
        covers_all: Whether to multiply what `gradients` returns is all that the source would do.
    """

    def __init__(self, inventory: Inventory) -> None:
        shards = [shard for shard in inventory.shards if not inventory.waits(shard.parameter)]
        others = [p for p in inventory.unsurveyed if not inventory.waits(p)]
        self._shards = [*shards, *[None] * len(others)]
        self._parameters = [*(shard.parameter for shard in shards), *others]
        counted = {shard: 0 for shard in shards if shard.counts and inventory.trained(shard)}
        self._counted = cache(partial(_of_known_layout, inventory, counted))
        self._owners: dict[tuple[bool, ...], Owners] = {}
        self._all = Owners(tuple(self._shards), self._counted)
        self._whole = all(s.has_all_of_gradient for s in shards) and not any(
            parameter.is_complex() for parameter in self._parameters
        )
        source = inventory.source
        self._read: Callable[[Tensor], Any] = (
            attrgetter("grad") if _inherits(source, "read") else source.read
        )
        each_once = sorted(map(id, self._parameters)) == sorted(map(id, inventory.parameters))
        self.one_to_one = self._whole and each_once
        self.covers_all = self.one_to_one and _inherits(source, "multiply")

    def gradients(
        self, reduced: Mapping[Tensor, Tensor] | None = None
    ) -> tuple[Owners, list[Tensor]]:
        """Return the real values of each shard that has a gradient."""
        found, owners = list(map(self._read, self._parameters)), self._all
        if reduced:
            found = list(map(reduced.get, self._parameters, found))
        kinds = set(map(type, found))
        if type(None) in kinds:
            present = tuple(map(is_not, found, repeat(None)))
            found, owners = list(compress(found, present)), self._owners_of(present)
        if not self._whole:
            pairs = zip(owners.shards, found, strict=True)
            return owners, [as_real(s.own_part(g) if s else local(g)) for s, g in pairs]
        return owners, found if kinds <= {Tensor, type(None)} else list(map(local, found))

    def _owners_of(self, present: tuple[bool, ...]) -> Owners:
        if (owners := self._owners.get(present)) is None:
            if len(self._owners) == _MOST_OWNERS:
                self._owners.popitem()
            shards = tuple(compress(self._shards, present))
            owners = self._owners[present] = Owners(shards, self._counted)
        return owners


def _of_known_layout(inventory: Inventory, counted: Groups) -> Groups:
    """A reader of single rows may do without knowing how all parameters are laid out."""
    inventory.require_known_layout(list(inventory.aliases))
    return counted


def _inherits(source: GradientSource, method: str) -> bool:
    return getattr(getattr(source, method), "__func__", None) is getattr(GradientSource, method)
