import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.router_reference import assert_close
from tests.support.routers import TOP_K, Model, expected_row, frozen, make_batch, split, train


@pytest.mark.parametrize("graphs", [None, sw.GraphPlan()], ids=["eager", "armed"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compilation_with_fullgraph(graphs):
    torch._dynamo.reset()
    model = torch.compile(Model(), fullgraph=True, backend="aot_eager")
    steps = [split(make_batch(seed=seed), 4) for seed in range(4)]
    rows = train(model, steps, sw.RouterStats(TOP_K, every=2), graphs=graphs)
    for row, seed in zip(rows, (1, 3), strict=True):
        assert_close(row, expected_row(Model(), make_batch(seed=seed)))


class Tape(TorchDispatchMode):
    """Records operations, and replays them with no Python of ours, as a CUDA graph would."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        result = func(*args, **kwargs or {})
        self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        fresh = {}
        for func, args, kwargs, result in self.operations:
            args, kwargs = tree_map(lambda leaf: fresh.get(id(leaf), leaf), (args, kwargs))
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            fresh.update((id(old), new) for old, new in pairs)


class NoHostData(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in ("item", "tolist", "numpy", "cpu", "__bool__", "tensor")
        return func(*args, **kwargs or {})


def test_a_forward_pass_recorded_in_a_step_that_is_not_due_replays_exactly():
    model, sink, tape = Model(), sw.MemorySink(), Tape()
    optimizer, static = frozen(model), make_batch()
    callbacks, options = [sw.RouterStats(TOP_K, every=3)], {"graphs": sw.GraphPlan()}
    batches = [make_batch((step, 0, 3, 1, 2, 0, 5, 6), seed=step) for step in range(1, 7)]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink], **options) as loop:
        for step, batch in enumerate(loop.epoch(batches), 1):
            with torch.no_grad():
                torch._foreach_copy_(static, batch)
                if step == 1:
                    model(*static)
                elif step == 2:
                    with NoHostData(), tape:
                        model(*static)
                else:
                    tape.replay()
            sw.gradients_ready()
            optimizer.step()
    assert [row["step"] for row in sink.rows] == [3, 6]
    for row in sink.rows:
        assert_close(row, expected_row(Model(), batches[row["step"] - 1]))


def test_a_step_that_is_not_due_does_no_tensor_work():
    def operations(callback):
        model, tape = Model(), Tape()

        def forward(*batch):
            with tape:
                return model(*batch)

        train(model, [[make_batch()]], callback, forward=forward)
        return [func for func, *_ in tape.operations]

    assert operations(sw.RouterStats(TOP_K, every=2)) == operations(sw.EmptyDataloaderGuard())
