"""The one exchange, at a run's start, in which ranks tell each other what they hold and watch."""

from collections import defaultdict
from collections.abc import Sequence

from stepwatch.core.errors import RankMismatchError, name_ranks
from stepwatch.core.state import RankGroup
from stepwatch.distributed.holdings import Holding, Portion
from stepwatch.distributed.names import NamedModule

Classes = dict[str, frozenset[str]]


def class_name(kind: type) -> str:
    # Spawned processes know the main script under another name.
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def survey(
    ranks: RankGroup, modules: list[NamedModule], holdings: list[Holding], settings: frozenset[str]
) -> tuple[Sequence[list[Portion]], Classes]:
    """Return each rank's portions, and the classes of all ranks' modules."""
    kinds = {type(entry.module) for entry in modules}
    lineages = {kind: frozenset(map(class_name, kind.__mro__)) for kind in kinds}
    classes = {entry.name: lineages[type(entry.module)] for entry in modules}
    own = settings, [holding.portion for holding in holdings], classes
    watched, portions, theirs = zip(*ranks.gather(own, "the start of the run"), strict=True)
    require_agreement(watched)
    return portions, {name: lineage for each in theirs for name, lineage in each.items()}


def require_agreement(watched: Sequence[frozenset[str]]) -> None:
    having = defaultdict(list)
    for rank, items in enumerate(watched):
        for item in items:
            having[item].append(rank)
    odd = {item: ranks for item, ranks in sorted(having.items()) if len(ranks) < len(watched)}
    if odd:
        shown = list(odd.items())[:12]
        lines = "".join(f"\n  only on {name_ranks(ranks)}: {item}" for item, ranks in shown)
        raise RankMismatchError(
            f"The ranks disagree about what to watch. Give them all the same callbacks.{lines}",
            step=0,
            differences=odd,
        )
