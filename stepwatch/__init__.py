"""Trainer callbacks for PyTorch: exact losses and statistics, and guards that fail fast."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

from stepwatch import _moved as _moved

if TYPE_CHECKING:
    from stepwatch._public import *
else:
    # Loaded at first use, so that the command line starts without torch.
    def __getattr__(name: str) -> object:
        if name.isidentifier() and _find_spec(f"stepwatch.{name}"):
            return _import_module(f"stepwatch.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = vars(_import_module("stepwatch._public"))
            # pytest adds names such as "@py_builtins" to the modules of a plugin's package.
            names = sorted(each for each in public if each[0].isalpha())
            globals().update({each: public[each] for each in names}, __all__=names)
        if name not in globals():
            raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "metrics", "testing"]
