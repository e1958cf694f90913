"""Tensors inside an unmodified model: what is seen, how often, and at what cost to the training."""

import copy
import gc
import warnings
from collections import Counter
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import stepwatch as sw
from tests.support.hosts import run
from tests.support.jobs import Job, joined, make_batches, plain_mean, weighted
from tests.support.loops import train, watch
from tests.support.statistics import STATISTICS, assert_row, expected_row, traced

MODULE_SOURCES = ("input", "output", "residual", "output_grad")


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.linear(x).tanh()
        sw.observe("hidden", hidden)
        return x + self.dropout(hidden)


class Stack(nn.Module):
    def __init__(self, call=lambda block, x: block(x), order=(0, 1), dropout=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.call, self.order = call, order
        self.first = nn.Linear(4, 4)
        self.layers = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(4, 1)
        self.double()

    def forward(self, x):
        x = self.first(x)
        for index in self.order:
            x = self.call(self.layers[index], x)
        return self.head(x)


def everything(**schedule):
    return [watch(source, **schedule) for source in (*MODULE_SOURCES, "hidden", "param", "update")]


def one_step(model, callbacks, x=None):
    x = make_batches([5])[0]["x"] if x is None else x
    return train(model, callbacks, lambda _: model(x).square().sum().backward())[0]


def test_a_step_is_all_its_microbatches_and_no_evaluation(host):
    batches, prefix = make_batches([2, 7, 3]), "net." * host.startswith("lightning")
    names = ["first", "layers.0", "layers.1", "head"]
    _, seen = traced(Stack(), names, lambda model: plain_mean(model, joined(batches)))
    del seen["residual"]["first"]  # By default it is taken of the layers alone.
    callbacks = [watch(source, by=lambda name: name.removeprefix(prefix)) for source in seen]
    job = Job(batches, [sw.MicrobatchLoss(), *callbacks], Stack(), window=3)
    # Under manual optimization Lightning zeroes the gradients before it evaluates.
    job.eval_loader, job.eval_every = make_batches([4]), 3 if host == "lightning-manual" else 2
    (row,) = [row for row in run(host, job).rows if "output/l2" in row]
    for source, tensors in seen.items():
        assert_row(row, expected_row(source, tensors))


@pytest.mark.parametrize("stats", [["l2"], ["l2", "entropy"]])
def test_output_grad_is_free_of_the_loss_scale(stats):
    x = torch.tensor([[3.0, 4.0]])
    job = Job(
        [x, x],
        [sw.MicrobatchLoss(), sw.TensorStats("output_grad", stats)],
        nn.Sequential(nn.Linear(2, 2)),
        loss=lambda model, x: sw.weighted_loss((model(x) * x).sum(), 4),
        window=2,
        scale=1024.0,
    )
    assert run("loop", job).column("output_grad/l2") == [pytest.approx(50**0.5 / 8)]


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
CHECKPOINTING = {
    "none": lambda block, x: block(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
    "wrapper": lambda block, x: block(x),
}


@pytest.mark.parametrize("order", [(0, 1), (0, 0, 1)], ids=["once", "twice"])
@pytest.mark.parametrize("mode", CHECKPOINTING)
def test_recomputation_is_not_counted_and_a_second_call_is(mode, order):
    model, x = Stack(CHECKPOINTING[mode], order), make_batches([5])[0]["x"]
    names = [f"layers.{n}{inner}" for n in (0, 1) for inner in ("", ".linear")]
    _, seen = traced(Stack(order=order), names, lambda model: model(x).square().sum())
    seen["hidden"] = {name: seen["output"][f"{name}.linear"].tanh() for name in names[::2]}
    if mode == "wrapper":
        model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
    row = one_step(model, [watch(source, match="layers.*[01r]") for source in seen])
    for source, tensors in seen.items():
        assert_row(row, expected_row(source, tensors))


@pytest.mark.parametrize("mode", ["none", "reentrant", "selective"])
def test_watching_changes_no_bit_of_the_training(mode):
    def trained(callbacks):
        model = Stack(CHECKPOINTING[mode], dropout=0.3).float()
        job = Job(make_batches([2, 7, 3, 1], torch.float32), callbacks, model, window=2)
        job.optimizer = lambda model: torch.optim.Adam(model.parameters())
        run("loop", job)
        return [*model.parameters(), torch.get_rng_state()], job

    unwatched, _ = trained([sw.MicrobatchLoss()])
    watched, job = trained([sw.MicrobatchLoss(), watch("grad"), *everything()])
    assert len(job.column("output_grad/median")) == 2
    assert all(map(torch.equal, watched, unwatched))


@pytest.mark.parametrize("mode", ["none", "non-reentrant"])
def test_no_activation_outlives_its_microbatch(mode):
    model, storages = Stack(CHECKPOINTING[mode]), []

    def note(tensor):
        storages.append(StorageWeakRef(tensor.untyped_storage()))

    def note_output(module, args, output):
        note(output)
        output.register_hook(note)

    for module in model.modules():
        module.register_forward_hook(note_output)

    def backward(batch):
        model(batch["x"]).square().sum().backward()
        assert storages and all(storage.expired() for storage in storages)

    gc.disable()  # A cycle would hold memory until the collector happens to run.
    try:
        train(model, everything(), backward, make_batches([3, 4]), window=2)
    finally:
        gc.enable()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


def operations_by_step(callbacks):
    model, marks = Stack(), []
    model.order, model.layers = (0,), model.layers[:1]

    def backward(batch):
        marks.append(len(operations.seen))
        model(batch["x"]).square().sum().backward()

    with Operations() as operations:
        train(model, callbacks, backward, make_batches([3] * 4))
    return [Counter(operations.seen[a:b]) for a, b in pairwise(marks)]


def test_a_step_that_is_not_due_does_no_tensor_work():
    unwatched = operations_by_step([])
    watched = operations_by_step([watch("grad", every=2), *everything(every=2)])
    assert watched[::2] == unwatched[::2]
    assert watched[1] != unwatched[1]


def test_a_step_that_is_due_reads_nothing_from_the_device():
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    for operations in operations_by_step([watch("grad"), *everything()]):
        assert operations and not [op for op in operations if reads & {*op.tags}]


class Packed(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack, self.weight = pack, nn.Parameter(torch.tensor(2.0))

    def forward(self, ids, *, x):
        self.result = x * self.weight
        return self.pack(self.result)


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: (y, y + 1),
        lambda y: (None, [y.long(), y]),
        lambda y: {"loss": y.sum(), "logits": y},
    ],
    ids=["tuple", "nested", "dict"],
)
def test_the_first_float_tensor_of_a_container_is_watched(pack):
    model, x = nn.ModuleDict({"packed": Packed(pack)}), torch.tensor([3.0, 4.0])

    def backward(_):
        model["packed"](torch.arange(2), x=x)
        (model["packed"].result * 3 * x).sum().backward()

    (row,) = train(model, [sw.TensorStats(source, "l2") for source in MODULE_SOURCES], backward)
    assert row == {"input/l2": 5, "output/l2": 10, "residual/l2": 5, "output_grad/l2": 15}


@pytest.mark.parametrize("shape", [(5, 4), (2, 3, 4)])
def test_a_relu_in_place_after_a_watched_linear(shape):
    x, layers = torch.randn(shape), [nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)]
    model = nn.Sequential(*layers)
    _, seen = traced(model, "012", lambda model: model(x).square().sum())
    model[1].inplace = True
    row = one_step(model, [watch(source) for source in seen], x)
    for source, tensors in seen.items():
        assert_row(row, expected_row(source, tensors))


def test_a_copy_of_the_model_is_not_watched_and_no_hook_stays():
    model, x = Stack(), make_batches([5])[0]["x"]
    expected = one_step(Stack(), [watch("output")])

    def backward(_):
        copy.deepcopy(model)(x * 100)
        model(x).square().sum().backward()

    assert train(model, [watch("output")], backward) == [expected]
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_padding_is_left_out_whatever_it_holds():
    scores, mask = torch.randn(2, 3, 4), torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    scores[~mask] = torch.nan

    def forward(_):
        sw.observe("scores", scores, mask)
        sw.observe("scores", scores, torch.zeros(2))
        sw.observe("padding", scores, torch.zeros(2, 3, 4))

    (row,) = train(nn.Linear(1, 1), [watch("scores"), watch("padding")], forward)
    assert row == pytest.approx(expected_row("scores", {"": scores[mask]}, by_tensor=False))


def test_the_overall_value_does_not_depend_on_the_grouping():
    overall = one_step(Stack(), [watch("hidden", by="all")])
    by_layer = one_step(Stack(), [watch("hidden", by="layer")])
    assert len(by_layer) == 3 * len(overall) == 3 * len(STATISTICS)
    assert {key: by_layer[key] for key in overall} == pytest.approx(overall)


def test_observe_is_nothing_when_nobody_watches():
    x = torch.ones(2)
    with Operations() as operations:
        sw.observe("hidden", x)
    assert not operations.seen


def test_a_name_that_is_never_observed_warns_once():
    with pytest.warns(UserWarning, match=r"saw no tensor.*sw.observe\('hiden'") as caught:
        run("loop", Job(make_batches([2, 2]), [sw.MicrobatchLoss(), watch("hiden")], Stack()))
    assert len(caught) == 1


def test_a_value_that_cannot_be_had_is_left_out_with_no_alarm():
    with warnings.catch_warnings(action="error"):
        callbacks = [sw.TensorStats("flat", ["kurtosis", "entropy"])]
        rows = train(nn.Linear(1, 1), callbacks, lambda _: sw.observe("flat", torch.ones(3, 1)))
    assert rows == [{}]


def test_rows_are_the_same_when_the_run_is_ready_for_graphs():
    def rows(**options):
        callbacks = [sw.MicrobatchLoss(), watch("grad", every=2), *everything(every=2)]
        job = Job(make_batches([3] * 4), callbacks, Stack(), options=options)
        return run("loop", job).rows

    for armed, eager in zip(rows(graphs=sw.GraphPlan(full_iteration=True)), rows(), strict=True):
        assert armed.keys() == eager.keys()
        assert_row(armed, eager)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("stats", [["l2", "max", "mean_column_l2"], STATISTICS])
def test_output_grad_forgets_a_microbatch_whose_gradients_were_thrown_away(stats, set_to_none):
    model, batches = Stack(), make_batches([7, 2])
    _, seen = traced(model, ["head"], lambda model: plain_mean(model, batches[1]))

    def backward(batch):
        model.zero_grad(set_to_none)
        weighted(model, batch).backward()

    callbacks = [sw.MicrobatchLoss(), watch("output_grad", stats, match="head")]
    (row,) = train(model, callbacks, backward, batches, window=2)
    assert_row(row, expected_row("output_grad", seen["output_grad"], stats))


def _with_holes(padded):
    starts, lengths = torch.tensor([0, 1]), torch.tensor([2, 1])
    return torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize(
    "nest",
    [
        _with_holes,
        lambda x: torch.nested.nested_tensor([x[0], x[1, :1]], layout=torch.jagged),
        lambda x: torch.nested.nested_tensor([x[0], x[1, :1]], layout=torch.jagged).chunk(2, -1)[1],
        lambda x: torch.nested.nested_tensor([x[0], x[1, :1]]),
        lambda x: torch.nested.nested_tensor([x[0], x[1, :1]]).chunk(2, -1)[1],
    ],
    ids=["holes", "jagged", "jagged chunk", "strided", "strided chunk"],
)
def test_a_nested_tensor_counts_only_its_own_elements(nest):
    model, nested = nn.Linear(1, 1), nest(torch.randn(2, 3, 4))

    def backward(_):
        sw.observe("nested", nested)
        model(torch.ones(1)).sum().backward()

    (row,) = train(model, [sw.TensorStats("nested", ["mean", "l2"])], backward)
    own = torch.cat(nested.unbind()).double()
    assert row == pytest.approx({"nested/mean": own.mean().item(), "nested/l2": own.norm().item()})
