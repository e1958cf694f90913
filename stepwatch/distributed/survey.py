"""The one exchange, at a run's start, in which ranks tell each other what they hold and watch."""

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from stepwatch.core.errors import RankMismatchError, name_ranks
from stepwatch.distributed.holdings import Claim, find_holdings
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.names import named_modules
from stepwatch.distributed.topology import Topology, infer_topology, wrapper_ranks

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class _Answer(NamedTuple):
    watched: frozenset[str]
    claims: list[Claim]
    modules: dict[str, frozenset[str]]


def class_name(kind: type) -> str:
    # Spawned processes know the main script under another name.
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def survey(run: "Run") -> tuple[Inventory, Topology]:
    settings, rank = run.settings, run.ranks.rank
    modules = list(named_modules(run.setup.model))
    holdings = find_holdings(modules, run.setup.optimizers, settings.layouts, rank)
    lineages: dict[type, frozenset[str]] = {}
    for kind in {type(entry.module) for entry in modules}:
        lineages[kind] = frozenset(map(class_name, kind.__mro__))
    watched = {f"{name}({c._settings()})" for name, c in run.dispatcher.built_ins.items()}
    own = _Answer(
        frozenset({*watched, f"report_every={settings.report_every}"}),
        [holding.claim for holding in holdings],
        {entry.name: lineages[type(entry.module)] for entry in modules},
    )
    answers = run.ranks.gather("the start of the run", own)
    require_agreement([answer.watched for answer in answers])

    claims = [answer.claims for answer in answers]
    classes = {name: kinds for answer in answers for name, kinds in answer.modules.items()}
    inventory = Inventory(run, modules, holdings, claims, classes)
    data_ranks = wrapper_ranks(modules, settings.data_parallel_group, run.ranks.size)
    return inventory, infer_topology(rank, claims, holdings, data_ranks)


def require_agreement(watched: list[frozenset[str]]) -> None:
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
