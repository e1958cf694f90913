"""Counts on a CPU what would be launches on a GPU, with Triton's interpreter for the kernels.

    def measure():  # at the top of a module
        ...  # warm up, and capture if the step is graphed
        with counting_launches() as launches:
            step()
        return launches

    launches = in_interpreter(measure)
    assert len(launches) <= 10, launches

A CPU has no second memory, so work on tensors that a GPU run keeps on the host counts too.
"""

import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stepwatch.core.capture import Capture
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.metrics.kernels.uploads import Uploader

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_FREE |= {"set_", "resize_", "is_pinned", "is_same_size", "record_stream", "promote_types"}
# How many tensors fit the arguments of one launch: of cat, and of a foreach over so many lists.
_IN_ONE_CAT = 128
_IN_ONE_FOREACH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}

_counts: list[list[str]] = []
_calls: list[tuple[str, Callable[[], object]]] = []


def in_interpreter(function, *arguments):
    """Return `function(*arguments)` from a new process, inside `simulated_gpu()`.

    Triton chooses its interpreter as it is imported. A process takes seconds, so share one.
    """
    root = Path(__file__).parents[2]
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(root)}
    with tempfile.TemporaryDirectory() as folder:
        message = Path(folder, "message")
        message.write_bytes(pickle.dumps(partial(function, *arguments)))
        code = f"import gc; gc.disable(); import {__name__} as m; m._answer({str(message)!r})"
        command = [sys.executable, "-c", code]
        done = subprocess.run(
            command, env=os.environ | variables, cwd=root, capture_output=True, timeout=240
        )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return pickle.loads(message.read_bytes())


def _answer(path):
    with simulated_gpu():
        result = pickle.loads(Path(path).read_bytes())()
    Path(path).write_bytes(pickle.dumps(result))
    os._exit(0)  # To unload torch takes a second.


@cache
def hasten_interpreter():
    """Have it patch Triton's language once a launch. At every call, that is most of its time."""
    from triton.runtime import interpreter

    # It would check each integer operation for overflow, and then drop the assertion.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    patch_language, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def run_anew(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_anew


@contextmanager
def simulated_gpu() -> Iterator[None]:
    """Use Triton's kernel, and have `loop.graphed` record and replay its launches too."""
    from triton.runtime.interpreter import InterpretedFunction

    import stepwatch.loss.triton_ledger
    import stepwatch.metrics.kernels.triton_kernel  # noqa: F401

    assert os.environ.get("TRITON_INTERPRET") == "1", "Call this through in_interpreter()."
    hasten_interpreter()
    run, upload = InterpretedFunction.run, Uploader.__call__

    def run_as_operator(program, *args, **kwargs):
        _launch(f"triton {program.fn.__name__}", partial(run, program, *args, **kwargs))

    def upload_as_operator(uploader, entries):
        with _disable_current_modes():
            table = upload(uploader, entries)
        _launch("upload", lambda: table)
        return table

    stand_ins = {
        "count_dispatch_modes": lambda: 0,  # On a GPU the kernels are fused under any mode.
        "is_capturing": lambda device: Capture.on_cpu,
        "check_kernel": lambda *args: None,  # It takes seconds here, and has tests of its own.
    }
    with ExitStack() as stack:
        for each in (
            patch.dict(os.environ, STEPWATCH_KERNEL="triton"),
            patch("stepwatch.metrics.kernels.choice.check_kernel"),  # The kernels' tests run it.
            patch.object(InterpretedFunction, "run", run_as_operator),
            patch.object(Uploader, "__call__", upload_as_operator),
            patch("stepwatch.integrations.loop.graph_for", lambda device: RecordedGraph()),
        ):
            stack.enter_context(each)
        for name, module in list(sys.modules.items()):
            if name.startswith(("stepwatch.metrics.kernels.", "stepwatch.loss.triton_ledger")):
                for attribute in stand_ins.keys() & vars(module).keys():
                    stack.enter_context(patch.object(module, attribute, stand_ins[attribute]))
        yield


@contextmanager
def counting_launches() -> Iterator[list[str]]:
    """Yield a list that gets the name of each launch. A capture has none, and a replay has all.

    Outside `simulated_gpu()` it counts torch operations, with the portable kernel.
    """
    _counts.append([])
    try:
        with _Operators(_counts[-1]), patch.object(RecordedGraph, "replay", _replay_and_count):
            yield _counts[-1]
    finally:
        _counts.pop()


def _replay_and_count(graph, replay=RecordedGraph.replay):
    with _disable_current_modes():  # which would count the copies that only this graph needs
        for operator, args, *_ in graph._operations:
            _count(_launches_of(operator, args))
        replay(graph)


def _count(names):
    for launches in _counts:
        launches += names


class _Operators(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not Capture.on_cpu:
            self._launches += _launches_of(operator, args)
        return operator(*args, **(kwargs or {}))


def _launches_of(operator, args):
    if operator is torch.ops.aten.lift_fresh.default:
        return ["upload of torch.tensor()"]
    if not hasattr(operator, "overloadpacket") or operator.namespace in ("profiler", "launches"):
        return []
    name = operator.overloadpacket.__name__
    if name in _FREE or operator.is_view or torch.Tag.inplace_view in operator.tags:
        return []
    if name in ("cat", "stack"):
        fused, limit = len({tensor.dtype for tensor in args[0]}) == 1, _IN_ONE_CAT
    elif name.startswith("_foreach_"):
        lists = [a for a in args if isinstance(a, list | tuple) and torch.is_tensor(a[0])]
        fused, limit = _is_fused(name, lists), _IN_ONE_FOREACH[len(lists)]
    else:
        return [name]
    return [name] * (math.ceil(len(args[0]) / limit) if fused else len(args[0]))


def _is_fused(name, lists):
    """Otherwise a foreach falls back to one operation for each tensor."""
    dtypes = [{tensor.dtype for tensor in tensors} for tensors in lists]
    if name != "_foreach_copy_":  # which may convert
        dtypes = [set().union(*dtypes)]
    dense = torch.ops.aten.is_non_overlapping_and_dense
    return all(len(each) == 1 for each in dtypes) and all(
        dense(row[0]) and len({(tensor.shape, tensor.stride()) for tensor in row}) == 1
        for row in zip(*lists, strict=True)
    )


def _launch(name, call):
    """Pass a call through the dispatcher, where a recorded graph keeps it like any operator."""
    _calls.append((name, call))
    torch.ops.launches.call(len(_calls) - 1)
    if not Capture.on_cpu:
        _calls.pop()


def _call(index):
    if not Capture.on_cpu:  # What it wrote by address could not be undone.
        name, call = _calls[index]
        _count([name])
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            call()


_library = torch.library.Library("launches", "DEF")
_library.define("call(int index) -> ()")
_library.impl("call", _call, "CompositeExplicitAutograd")
