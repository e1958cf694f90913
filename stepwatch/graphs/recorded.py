"""A graph for the CPU that behaves like CUDA's: fixed memory, and no Python in a replay."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from stepwatch.compat.tensors import TorchDispatchMode, storage_id
from stepwatch.compat.trees import map_tensors, tensors_in, tree_leaves
from stepwatch.core.capture import Capture
from stepwatch.graphs.hazards import calling_lines, refusal, watching_for_hazards


class _Operation(NamedTuple):
    operator: Any
    args: Any
    kwargs: Any
    results: list[Tensor | None]  # Where each new tensor among its results has to go.


class RecordedGraph:
    """Records operators as they run, then undoes them, since a CUDA capture runs nothing."""

    def __init__(self) -> None:
        self._operations: list[_Operation] = []

    def warmup(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def capture(self) -> Iterator[None]:
        recorder, random_state = _Recorder(), torch.get_rng_state()
        Capture.on_cpu = True
        try:
            with (
                torch.compiler.set_stance("force_eager"),  # Generated kernels are no operators.
                recorder,
                watching_for_hazards(torch.device("cpu"), _refuse),
            ):
                yield
        finally:
            Capture.on_cpu = False
            recorder.undo()
            torch.set_rng_state(random_state)
        self._operations = recorder.operations

    def replay(self) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, places in self._operations:
                results = _finished(operator(*args, **kwargs))
                for place, result in zip(places, tensors_in(results), strict=True):
                    if place is not None:
                        place.copy_(result)

    def free(self) -> None:
        self._operations = []


def _refuse(cause: str) -> None:
    raise refusal("The step", cause, calling_lines())


def _finished(results: Any) -> Any:
    for leaf in () if isinstance(results, Tensor) else tree_leaves(results):
        if isinstance(leaf, torch.ScriptObject) and hasattr(leaf, "wait"):  # A collective.
            leaf.wait()
    return results


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        # Each storage with its earlier bytes, or with None if the capture made it.
        self._storages: dict[int, tuple[UntypedStorage, UntypedStorage | None]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:  # Host data, which each replay starts from.
            self.operations.append(_Operation(Tensor.clone, (args[0].clone(),), {}, [args[0].data]))
        if func.namespace == "profiler" or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        # Not only what the schema says is written: batch norm's keeps quiet about its statistics.
        inputs = {storage_id(t): t.untyped_storage() for t in tensors_in((args, kwargs))}
        for key in inputs.keys() - self._storages.keys():
            self._storages[key] = inputs[key], inputs[key].clone()
        results = _finished(func(*args, **kwargs))
        places = [None if storage_id(t) in inputs else t.data for t in tensors_in(results)]
        for place in places:
            if place is not None:
                self._storages[storage_id(place)] = place.untyped_storage(), None
        args, kwargs = map_tensors(lambda tensor: tensor.data, (args, kwargs))
        self.operations.append(_Operation(func, args, kwargs, places))
        return results

    def undo(self) -> None:
        for storage, earlier in self._storages.values():
            if earlier is None:
                # NaN, where CUDA leaves whatever was there.
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).fill_(255)
            elif earlier.nbytes() == storage.nbytes():
                storage.copy_(earlier)
