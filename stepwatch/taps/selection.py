"""What `match=` selects, and how `by=` groups it. Every rank works this out for all ranks."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from torch import nn

from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.names import NamedModule, enclosing, layer_of, outside_parametrizations
from stepwatch.distributed.survey import class_name

# A YAML parser tries the types in order, so text comes last: an import path would pass for a glob.
Match = type[nn.Module] | str | None
By = Literal["all", "layer", "tensor"] | Callable[[str], str | None]

_NEVER_CALLED = {
    class_name(kind) for kind in (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
}
# It uses its child's weights without calling the child.
_ATTENTION = class_name(nn.MultiheadAttention)


@dataclass(frozen=True)
class Selection:
    match: Match
    by: By

    def __post_init__(self) -> None:
        is_class = isinstance(self.match, type) and issubclass(self.match, nn.Module)
        if not (self.match is None or isinstance(self.match, str) or is_class):
            raise TypeError(
                f"match must be a glob over names or a module class, not {self.match!r}."
            )
        if not callable(self.by) and self.by not in ("all", "layer", "tensor"):
            raise ValueError(
                f"by must be 'all', 'layer', 'tensor' or a function of the name, not {self.by!r}."
            )

    def __str__(self) -> str:
        # Not a callable's repr, whose address differs between ranks.
        match, by = (
            getattr(each, "__name__", type(each).__name__) if callable(each) else each
            for each in (self.match, self.by)
        )
        return f"match={match!r}, by={by!r}"

    def parameters(self, inventory: Inventory) -> dict[str, str | None]:
        """Return the selected parameters' names, each with its group."""
        chosen = [
            name
            for name, aliases in inventory.aliases.items()
            if any(self.matches(inventory, alias, within=True) for alias in aliases)
        ]
        self._require(chosen, "parameter", inventory.aliases)
        return {name: self.group(name, _owner(name) or name) for name in chosen}

    def modules(self, inventory: Inventory, *, layers_only: bool = False) -> dict[str, str | None]:
        """The same for modules. By default they are the layers, and the leaves outside them."""
        names = callable_modules(inventory)
        if self.match is None:
            chosen = _outermost_layers_and_other_leaves(names)
            if layers_only:
                chosen = [name for name in chosen if layer_of(name)] or chosen
        else:
            chosen = [name for name in names if self.matches(inventory, name, within=False)]
            chosen = [name for name in chosen if name] or chosen
        self._require(chosen, "module that is called", names)
        return {name: self.group(name, name) for name in chosen}

    def observers(self, inventory: Inventory) -> dict[str, str | None]:
        """Return the modules from inside which `observe` counts, each with its group."""
        names = callable_modules(inventory)
        chosen = [name for name in names if self.matches(inventory, name, within=True)]
        self._require(chosen, "module that is called", names)
        return {name: self.group(name, name) for name in chosen}

    def group(self, name: str, owner: str) -> str | None:
        if not name or self.by == "all":
            return None
        if callable(self.by):
            group = self.by(name)
            return None if group is None else str(group)
        return name if self.by == "tensor" else layer_of(name) or owner

    def matches(self, inventory: Inventory, name: str, *, within: bool) -> bool:
        """With `within`, it is enough that a module around `name` matches."""
        if self.match is None:
            return True
        around = enclosing(name) if within else []
        if isinstance(self.match, str):
            return any(each and fnmatchcase(each, self.match) for each in (name, *around))
        wanted = class_name(self.match)
        return any(wanted in inventory.classes.get(each, ()) for each in (name, *around))

    def _require(self, chosen: list[str], what: str, names: Iterable[str]) -> None:
        if not chosen:
            match = getattr(self.match, "__name__", self.match)
            nearest = difflib.get_close_matches(str(match), list(filter(None, names)), 4, cutoff=0)
            raise ValueError(
                f"match={match!r} matches no {what}. A glob must cover the whole name, as in "
                f"'*.attention.*'. Some names are: {', '.join(nearest) or '(none)'}."
            )


def _owner(parameter: str) -> str:
    return outside_parametrizations(parameter.rpartition(".")[0])


def callable_modules(inventory: Inventory) -> list[str]:
    classes = inventory.classes
    return [
        name
        for name, kinds in classes.items()
        if not kinds & _NEVER_CALLED
        and outside_parametrizations(name) == name  # Those give weights, not activations.
        and not (
            name and _ATTENTION in classes[name.rpartition(".")[0]] and name.endswith("out_proj")
        )
    ]


def local_modules(inventory: Inventory, names: Iterable[str]) -> list[NamedModule]:
    """Return this rank's modules of these names. One that has two of them comes once."""
    wanted = set(names)
    entries = [entry for entry in inventory.modules if entry.name in wanted]
    return list({id(entry.module): entry for entry in reversed(entries)}.values())[::-1]


def group_borders(inventory: Inventory, groups: dict[str, str | None]) -> list[NamedModule]:
    """Return this rank's modules on entering which an `observe` call changes group or layout."""
    names = set(callable_modules(inventory))
    unselected = object()

    def caller(name: str) -> str:
        parent = name.rpartition(".")[0]
        return parent if parent in names or not parent else caller(parent)

    borders = {n for n in names if groups.get(n, unselected) != groups.get(caller(n), unselected)}
    return local_modules(inventory, borders | (inventory.singled_out & names))


def _outermost_layers_and_other_leaves(names: list[str]) -> list[str]:
    parents = {""} if len(names) > 1 else set()
    for name in names:
        parents.update(enclosing(name)[1:])
    chosen: list[str] = []
    for name in names:
        inside_chosen = bool(chosen) and any(name.startswith(f"{other}.") for other in chosen)
        if not inside_chosen and (name.rpartition(".")[2].isdigit() or name not in parents):
            chosen.append(name)
    return chosen
