"""Calls `patches` when the script imports torch or a host, and not before.

Child processes load this file by its path, so that those with no torch import no more of ours.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

# A module, and the function of `patches` that gets it.
WATCHED = {
    "torch": "torch",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "transformers",
    "torchtnt.framework.train": "tnt",
    "deepspeed.runtime.engine": "deepspeed",
    "stepwatch.integrations.host": "own_setup",
}


def install() -> None:
    if not any(hasattr(finder, "is_stepwatch_finder") for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        for name in WATCHED.keys() & sys.modules.keys():
            _patch(sys.modules[name])


class _Finder:
    is_stepwatch_finder = True

    def __init__(self) -> None:
        self._asking: set[str] = set()  # Another finder of this kind would ask us back.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in WATCHED or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(module)


def _patch(module: ModuleType) -> None:
    if "stepwatch" not in sys.modules:  # The child's own path may not lead to it.
        root = os.path.normpath(os.path.join(__file__, *[os.pardir] * 4))
        spec: Any = PathFinder.find_spec("stepwatch", [root])
        sys.modules["stepwatch"] = package = module_from_spec(spec)
        spec.loader.exec_module(package)
    getattr(import_module("stepwatch.cli.run.patches"), WATCHED[module.__name__])(module)
