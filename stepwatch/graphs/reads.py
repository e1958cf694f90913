"""The Python values that a hook read in the capture, which the graph holds as constants."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric, MetricCollection

from stepwatch.core.errors import CaptureError
from stepwatch.graphs import attributes


class Reads:
    """What one hook reads of its callback, the model and the optimizers' settings."""

    def __init__(
        self, callback: object, hook: str, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        self._callback, self._hook = callback, hook
        self._roots = {"self": callback, **attributes.modules_by_path(model)}
        self._roots |= {f"state.optimizers[{i}]": each for i, each in enumerate(optimizers)}
        self._watched: dict[int, object] = {}
        self._read: set[tuple[int, str]] = set()
        self._mentioned = attributes.names_used(callback, hook)
        self._captured: attributes.Snapshot = {}
        self._made_by_the_step: set[str] = set()

    @contextmanager
    def recording(self, state: attributes.Snapshot) -> Iterator[None]:
        """Note the attributes that the block reads from the objects in `state`."""
        holders = [holder for entry in state.values() for holder, _ in entry.holders]
        holders += self._roots.values()
        with ExitStack() as spies:
            spied = set()
            for kind in {type(holder) for holder in holders}:
                with suppress(TypeError):  # A type that is written in C.
                    spies.enter_context(self._spying_on(kind))
                    spied.add(kind)
            self._watched |= {id(holder): holder for holder in holders if type(holder) in spied}
            yield

    def freeze(self, older: Iterable[attributes.Entry]) -> None:
        """Keep the values. `older` is from before the capture: newer tensors are the graph's."""
        known = {id(entry.value) for entry in older}
        self._roots = {
            path: root
            for path, root in self._roots.items()
            if root is self._callback or attributes.snapshot(root, self._was_read, path)
        }
        self._captured = attributes.snapshots(self._roots, self._was_read)
        self._made_by_the_step = {
            path
            for path, entry in self._captured.items()
            if isinstance(entry.value, Tensor) and id(entry.value) not in known
        }

    def check(self) -> None:
        now = attributes.snapshots(self._roots, self._was_read)
        for path, entry in attributes.changes(self._captured, now):
            if path not in self._made_by_the_step:
                lines = attributes.lines_touching(entry, self._callback, self._hook)
                raise CaptureError(
                    f"{type(self._callback).__name__}.{self._hook} was captured with {path}, which "
                    "has since been given another value that replays do not see. Keep it in one "
                    "tensor, and change that in place, with zero_ or copy_."
                    + "".join(map(str, lines))
                )

    def held(self) -> dict[str, Any]:
        """Return the values that the graph holds, by path."""
        name = type(self._callback).__name__
        return {f"{name}'s {path}": entry.value for path, entry in self._captured.items()}

    def _was_read(self, holder: object, name: str) -> bool:
        # The run puts a metric's captured states back itself.
        if isinstance(holder, Metric | MetricCollection) or attributes.is_torchs(holder, name):
            return False
        if isinstance(holder, Optimizer) and name != "param_groups":
            return False
        if id(holder) in self._watched:
            return (id(holder), name) in self._read
        return name in self._mentioned  # A dict does not tell which keys are looked up.

    def _spying_on(self, kind: Any) -> AbstractContextManager[Any]:
        look_up = kind.__getattribute__

        def spy(holder: object, name: str) -> Any:
            self._read.add((id(holder), name))
            return look_up(holder, name)

        return patch.object(kind, "__getattribute__", spy)
