"""Notices watched modules whose hooks are skipped by compiled code or by a graph.

A module that is simply not called must raise no alarm. So a silent one counts as skipped only if
such code could be the cause, its parameters got gradients, and its neighbours are silent too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stepwatch.compat.modules import is_compiled, own_modules, was_traced
from stepwatch.compat.ops import compiled_code, compiler_config
from stepwatch.core.errors import CaptureError, listed
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.names import NamedModule, enclosing
from stepwatch.taps.delivery import Delivery
from stepwatch.taps.site import Site

_COMPILED = (
    "code that was compiled before the run began ignores hooks that are added later. Call "
    "torch.compiler.reset() before the run, or make the first call inside it"
)
_GRAPHED = (
    "a CUDA graph replays no hooks that it did not capture. Capture it inside the run, with "
    "graphs=sw.GraphPlan(modules=[...]) or loop.graphed(), or watch only what is outside it"
)

_guarded_code = WeakIdKeyDictionary()
_settings: list[bool] = []  # The user's, once for each run. Runs may end in any order.


@contextmanager
def compiler_minding_hooks() -> Iterator[None]:
    """Have code that is compiled from now on check for hooks, which by default it does not."""
    earlier = {id(code): code for code in compiled_code()}
    config = compiler_config()
    _settings.append(_settings[0] if _settings else config.skip_nnmodule_hook_guards)
    config.skip_nnmodule_hook_guards = False
    try:
        yield
    finally:
        config.skip_nnmodule_hook_guards = _settings.pop() and not _settings
        for code in compiled_code():  # Not through a dict: compiled code may be unhashable.
            if id(code) not in earlier:
                _guarded_code[code] = True


@dataclass
class _Suspect:
    """`border` is the compiled or graphed module around the site, if one is known."""

    site: Site
    cause: str
    border: str
    has_parameters: bool
    got_gradient: bool = False


class Skips:
    """Keeps an eye on the sites that compiled code or a graph could skip."""

    def __init__(self, delivery: Delivery, inventory: Inventory, sites: dict[str, Site]) -> None:
        self._delivery, self._inventory, self._sites = delivery, inventory, sites
        self._suspects: list[_Suspect] = []
        self._unguarded_code = any(code not in _guarded_code for code in compiled_code())
        self._first_step = True

    def add(self, site: Site, cleanup: ExitStack) -> None:
        around = [self._modules[name] for name in _outwards(site.name)]
        owner = next((e.module for e in around if _trained(e.module)), None)
        if owner is None or not (found := self._cause(around, owner)):
            return
        suspect = _Suspect(site, *found, has_parameters=owner is around[0].module)
        self._suspects.append(suspect)
        witnesses = _trained(owner)
        for parameter in dict.fromkeys([witnesses[0], witnesses[-1]]):
            cleanup.enter_context(parameter.register_hook(partial(self._note, suspect)))

    def check(self) -> None:
        """Judge the step whose gradients have just become ready."""
        if not (self._suspects or self._first_step):
            return
        skipped = [suspect for suspect in self._suspects if self._is_skipped(suspect)]
        if skipped and not self._delivery.missed_calls():
            raise _error([suspect.site.name for suspect in skipped], skipped[0].cause)
        if self._first_step and self._sites and self._came_from_nowhere():
            raise _error(list(self._sites), _GRAPHED)
        unheard = self._delivery.observers_never_called() if self._first_step else []
        if unheard and any(_is_graphed(entry.module) for entry in self._modules.values()):
            raise _error([f"sw.observe({name!r})" for name in unheard], _GRAPHED)
        self._first_step = False
        for suspect in self._suspects:
            suspect.got_gradient = False

    @cached_property
    def _modules(self) -> dict[str, NamedModule]:
        return {entry.name: entry for entry in self._inventory.modules}

    @cached_property
    def _traced_kinds(self) -> set[type]:
        """Return the classes of blocks that the compiler has seen: equal ones share its code."""
        modules = (entry.module for entry in self._modules.values())
        return {type(module) for module in modules if own_modules(module) and was_traced(module)}

    def _cause(self, around: list[NamedModule], owner: nn.Module) -> tuple[str, str] | None:
        plan = self._delivery.plan
        for entry in around[1:]:
            if _is_graphed(entry.module):
                return _GRAPHED, entry.name
        traced = (type(entry.module) in self._traced_kinds for entry in around)
        if self._unguarded_code and (was_traced(owner) or any(traced)):
            borders = (e.name for e in around[1:] if is_compiled(e.module, e.wrappers))
            return _COMPILED, next(borders, "")
        if plan is not None and plan.covers(around[0].name):
            return _GRAPHED, ""
        return None

    def _note(self, suspect: _Suspect, gradient: Tensor | None) -> None:
        suspect.got_gradient |= gradient is not None and self._delivery.progress.measuring

    def _is_skipped(self, suspect: _Suspect) -> bool:
        site = suspect.site
        if not suspect.got_gradient or self._heard(site):
            return False
        if site.last_step is not None and suspect.has_parameters:
            return True  # It has fallen silent.
        for name in _outwards(site.name)[1:]:
            inside = [s for s in self._sites.values() if name in _outwards(s.name)[1:]]
            if any(map(self._heard, inside)):
                return False
            if len(inside) > 1 or name == suspect.border:
                break
        return site.last_step is None

    def _heard(self, site: Site) -> bool:
        return site.captured or site.last_step == self._delivery.progress.steps

    def _came_from_nowhere(self) -> bool:
        """Whether there are gradients, though neither a forward nor a backward pass was seen."""
        saw_backward = self._delivery.progress.last_backward != -1
        if saw_backward or any(map(self._heard, self._sites.values())):
            return False
        return any(parameter.grad is not None for parameter in self._inventory.parameters)


def _error(names: list[str], cause: str) -> CaptureError:
    shown = listed([name or "the model" for name in names], most=4)
    return CaptureError(f"Watching {shown} saw no call in a step that gave gradients: {cause}.")


def _outwards(name: str) -> list[str]:
    return [name, *reversed(enclosing(name))] if name else [""]


def _trained(module: nn.Module) -> list[Tensor]:
    return [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]


def _is_graphed(module: nn.Module) -> bool:
    """`make_graphed_callables` replaces a module's `forward`, in torch and Transformer Engine."""
    return "make_graphed" in getattr(vars(module).get("forward"), "__qualname__", "")
