"""Where the classes that earlier releases pickled are now."""

import sys
from importlib import import_module
from types import ModuleType

# A module's old name, its new one, and the classes in it that were renamed.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "core.curves": ("curves.instability", {}),
    "core.graph_plan": ("taps.graph_plan", {}),
    "core.setup": ("run.setup", {}),
    "core.watching.selection": ("taps.selection", {}),
    "core.watching.site": ("taps.module_hooks", {"_Inert": "ModuleHook"}),
    "metrics.recipe": ("metrics.plan", {"Recipe": "StatisticPlan"}),
}


class _OldModule(ModuleType):
    """Imports nothing until a pickle asks for a class."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        module, renamed = _MOVED[self.__name__.removeprefix("stepwatch.")]
        return getattr(import_module(f"stepwatch.{module}"), renamed.get(name, name))


sys.modules.update({f"stepwatch.{old}": _OldModule(f"stepwatch.{old}") for old in _MOVED})
