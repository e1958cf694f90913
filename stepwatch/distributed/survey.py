"""The exchange, at a run's start, in which ranks tell each other what they hold and watch.

Ranks that say the same compare only a hash of it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stepwatch.core.errors import RankMismatchError, name_ranks
from stepwatch.core.state import RankGroup
from stepwatch.distributed.holdings import Holding, Naming
from stepwatch.distributed.names import NamedModule
from stepwatch.distributed.ranks import canonical, digest
from stepwatch.distributed.schemes import Scheme

Classes = dict[str, frozenset[str]]

_PURPOSE = "the start of the run"


class Variant(NamedTuple):
    """Ranks that hold the same parameters in the same way, such as those of a pipeline stage."""

    ranks: Sequence[int]
    namings: list[Naming]
    schemes: list[Scheme]


def class_name(kind: type) -> str:
    # Spawned processes know the main script under another name.
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def survey(
    ranks: RankGroup,
    modules: Sequence[NamedModule],
    holdings: list[Holding],
    settings: Iterable[str],
) -> tuple[list[Variant], Classes]:
    """Return what the ranks hold, and the classes of all ranks' modules."""
    require_agreement(ranks, settings, _PURPOSE)
    kinds = {type(entry.module) for entry in modules}
    by_kind = {kind: tuple(map(class_name, kind.__mro__)) for kind in kinds}
    lineages = {entry.name: by_kind[type(entry.module)] for entry in modules}
    namings = [holding.naming for holding in holdings]
    # Apart from the schemes, so that names travel once even where each rank has its own scheme.
    named = [theirs for theirs, _ in ranks.distinct((namings, lineages), _PURPOSE)]
    by_digest = {digest(canonical(theirs)): theirs for theirs, _ in named}
    own = digest(canonical(namings)), [holding.scheme for holding in holdings]
    variants = [
        Variant(holders, by_digest[key], schemes)
        for (key, schemes), holders in ranks.distinct(own, _PURPOSE)
    ]
    every = {name: lineage for _, theirs in named for name, lineage in theirs.items()}
    sets = {lineage: frozenset(lineage) for lineage in set(every.values())}
    return variants, {name: sets[lineage] for name, lineage in every.items()}


def require_agreement(ranks: RankGroup, watched: Iterable[str], purpose: str) -> None:
    """Raise on all ranks unless they all watch the same."""
    answers = ranks.distinct(sorted(set(watched)), purpose)
    if len(answers) == 1:
        return
    common = set.intersection(*(set(items) for items, _ in answers))
    having: dict[str, list[int]] = defaultdict(list)
    for items, holders in answers:
        for item in set(items) - common:
            having[item] += holders
    odd = {item: sorted(holders) for item, holders in sorted(having.items())}
    shown = list(odd.items())[:12]
    lines = "".join(f"\n  only on {name_ranks(holders)}: {item}" for item, holders in shown)
    raise RankMismatchError(
        f"The ranks disagree about what to watch. Give them all the same callbacks.{lines}",
        step=0,
        differences=odd,
    )
