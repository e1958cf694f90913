"""The names of sources, and the user's own names for modules, without what wrappers add."""

import difflib
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from stepwatch.compat.modules import FABRIC_NAMES, WRAPPED_NAMES, is_deepspeed_engine, own_modules

PARAMETER_SOURCES = ("param", "grad", "update")
SOURCES = (*PARAMETER_SOURCES, "input", "output", "residual", "output_grad")
OPTIMIZER_STATE = "optimizer."  # With a state's name after it.

_LONG_FORMS = {"parameter": "param", "gradient": "grad", "output_gradient": "output_grad"}
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class NamedModule(NamedTuple):
    name: str
    module: nn.Module
    wrappers: tuple[nn.Module, ...]  # The outermost comes first.

    @property
    def with_wrappers(self) -> tuple[nn.Module, ...]:
        return *self.wrappers, self.module


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    if isinstance(module, _DATA_PARALLEL) or is_deepspeed_engine(module):
        return own_modules(module)["module"]
    found = (own_modules(module).get(attribute) for attribute in WRAPPED_NAMES)
    return next((inner for inner in found if inner is not None), None)


def named_modules(module: nn.Module, name: str = "") -> Iterator[NamedModule]:
    """Walk a model from its root. A module that is registered twice comes twice."""
    wrappers = []
    while (inner := _wrapped_by(module)) is not None:
        wrappers.append(module)
        module = inner
    yield NamedModule(name, module, tuple(wrappers))
    for child_name, child in own_modules(module).items():
        if child is not None:
            yield from named_modules(child, join(name, child_name))


def unwrapped(model: nn.Module) -> nn.Module:
    return next(named_modules(model)).module


def without_fabric(glob: str) -> str:
    """In 0.1.0, names began with the attributes of Fabric's wrapper, and so may a glob."""
    for name in FABRIC_NAMES:
        glob = glob.replace(f"{name}.", "")
    return glob


def in_fabric(entry: NamedModule) -> bool:
    return any(FABRIC_NAMES[0] in own_modules(wrapper) for wrapper in entry.wrappers)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def enclosing(name: str) -> list[str]:
    """Return the names of the modules around `name`, from the root on."""
    parts = name.split(".")
    return [".".join(parts[:size]) for size in range(len(parts))]


def misspelt_source(name: str) -> str | None:
    """Return the built-in source that `name` is a slip for, rather than a name for `observe`."""
    if name in SOURCES or any(map(str.isdigit, name)):
        return None
    word = name.lower().strip()
    for source in SOURCES:
        close = difflib.SequenceMatcher(None, word, source).ratio() > 0.82
        if sorted(word) == sorted(source) or (close and abs(len(word) - len(source)) < 2):
            return source
    return _LONG_FORMS.get(word.removesuffix("s"))


def check_source(source: str) -> None:
    if meant := misspelt_source(source):
        raise ValueError(
            f"There is no source {source!r}. Did you mean {meant!r}? A name for sw.observe "
            f"must differ more from those that are built in: {', '.join(SOURCES)}."
        )


def layer_of(name: str) -> str | None:
    """Return a name's prefix through its last numbered container entry, such as `layers.3`."""
    parts = outside_parametrizations(name).split(".")
    numbered = [index for index, part in enumerate(parts) if part.isdigit()]
    return ".".join(parts[: numbered[-1] + 1]) if numbered else None


def outside_parametrizations(name: str) -> str:
    """Return the module to which a parametrization, such as a weight norm, belongs, or `name`."""
    parts = name.split(".")
    return (
        ".".join(parts[: parts.index("parametrizations")]) if "parametrizations" in parts else name
    )
