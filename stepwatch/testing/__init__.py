"""Checks for your own callbacks, metrics and training runs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__all__ = ["assert_capture_safe"]

if TYPE_CHECKING:
    from stepwatch.testing.capture_safety import assert_capture_safe
else:
    # Loaded at first use, so that pytest loads the plugin without torch.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'stepwatch.testing' has no attribute {name!r}")
        return getattr(_import_module("stepwatch.testing.capture_safety"), name)

    def __dir__() -> list[str]:
        return __all__
