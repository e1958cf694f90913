"""Models and loops that call their modules in unusual ways."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.support.loops import train, warned, watch
from tests.support.ranks import on_ranks
from tests.support.statistics import assert_row, expected_row, traced

ONES = torch.ones(3, 4)


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    if request.param == "eager":
        yield lambda function: function
        return
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # They forbid retain_graph.
        yield partial(torch.compile, backend="aot_eager", fullgraph=True)
    torch.compiler.reset()


def linears(count=1):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


def backward_passes(model, counts, forward=None):
    def backward(count):
        output = (forward or model)(ONES)
        torch.autograd.grad(output.sum(), model[0].bias, retain_graph=True)  # It does not count.
        for _ in range(count):
            output.sum().backward(retain_graph=True)

    rows, messages = warned(train, model, [watch("output_grad", ["rms"])], backward, counts)
    return [row.get("output_grad/rms") for row in rows], messages


def test_a_step_with_several_backward_passes_through_one_output_is_left_out(prepare):
    model = linears()
    values, (message,) = backward_passes(model, [2, 1, 3], prepare(lambda x: model(x)))
    assert values == [None, pytest.approx(1), None]
    assert "several backward passes" in message


def _two_passes_on_one_rank(rank):
    return backward_passes(linears(), [1 + rank, 1])[0]


def test_it_is_left_out_on_every_rank():
    first, second = on_ranks(2, _two_passes_on_one_rank)
    assert first[0] is None
    assert second[0] is None
    assert first[1] > 0


def test_a_backward_pass_for_each_call_counts_them_all(prepare):
    model = linears()
    forward = prepare(lambda x: model(x))

    def backward(_):
        for _ in range(3):
            forward(ONES).sum().backward()

    (row,) = train(model, [watch("output_grad", ["l2"])], backward)
    assert row["output_grad/l2"] == pytest.approx(6)


def test_the_input_does_not_depend_on_the_order_of_keywords(prepare):
    class Conditioned(nn.Linear):
        def forward(self, x, condition):
            return x + 2 + 0 * self.bias

    model = nn.Sequential(Conditioned(4, 4))
    forward = prepare(lambda x: model[0](condition=100 * x, x=x))
    callbacks = [watch(source, ["mean"]) for source in ("input", "residual")]
    (row,) = train(model, callbacks, lambda _: forward(ONES).sum().backward())
    assert (row["input/mean"], row["residual/mean"]) == (1, 2)


@pytest.mark.parametrize(
    ("match", "by", "count"),
    [(nn.Tanh, "tensor", 1), ("3", "all", 1), (nn.Tanh, "all", 0), (nn.Linear, "tensor", 0)],
)
def test_a_module_with_names_in_several_groups_warns_once(match, by, count):
    shared = nn.Tanh()
    model = nn.Sequential(nn.Linear(4, 4), shared, nn.Linear(4, 4), shared)
    callbacks = [watch(source, ["l2"], match=match, by=by) for source in ("input", "output")]
    _, messages = warned(train, model, callbacks, lambda _: model(ONES).sum().backward())
    assert [each.startswith("1 and 3 are one module") for each in messages] == [True] * count


class Observing(nn.Linear):
    def forward(self, x):
        sw.observe("seen", x)
        return super().forward(x)


@pytest.mark.parametrize("no_grad", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_inside_a_microbatch_does_not_count(prepare, no_grad):
    model = nn.Sequential(Observing(4, 4))
    forward = prepare(lambda x: model(x))

    def evaluate():
        model.eval()
        with no_grad():
            forward(100 * ONES)
        model.train()

    def backward(_):
        evaluate()
        forward(ONES).sum().backward()
        evaluate()

    (row,) = train(model, [watch("input", ["mean"]), watch("seen", ["mean"])], backward)
    assert (row["input/mean"], row["seen/mean"]) == (1, 1)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("how", ["frozen", "reentrant"])
def test_a_part_of_the_training_without_gradients_counts(how, training):
    model = linears(2).train(training)
    expected = model[0](ONES).norm().item()
    frozen, reentrant = torch.no_grad()(model[0]), partial(checkpoint, model[0], use_reentrant=True)
    first = frozen if how == "frozen" else reentrant

    def backward(_):
        model[1](first(ONES.clone().requires_grad_())).sum().backward()

    (row,) = train(model, [watch("output", ["l2"])], backward)
    assert row["output/l2/0"] == pytest.approx(expected)


def test_calls_inside_a_transform_are_passed_over(prepare):
    def trained(callbacks):
        torch.manual_seed(0)
        model = nn.Sequential(Observing(4, 4), nn.Tanh())
        jacobian = torch.func.vmap(torch.func.jacrev(lambda x: model(x)))
        loss = prepare(lambda x: jacobian(100 * x).square().sum() + model(x).sum())
        return model, *warned(train, model, callbacks, lambda _: loss(ONES).backward(), [0, 1])

    sources = ("input", "output", "residual", "output_grad", "seen")
    model, rows, (message,) = trained([watch(source, ["l2", "std"]) for source in sources])
    assert "torch.func" in message
    for key in ("input/l2/0", "seen/l2", "output_grad/l2/1"):
        assert rows[1][key] == pytest.approx(12**0.5)
    torch.testing.assert_close(model.state_dict(), trained([])[0].state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_input_that_is_handed_on_inside_a_checkpoint_counts_once(reentrant):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Dropout(0.0), nn.Linear(4, 4)))
    _, seen = traced(model, ["1.0", "1.1"], lambda model: model(ONES).square().sum())

    def backward(_):
        checkpoint(model[1], model[0](ONES), use_reentrant=reentrant).square().sum().backward()

    (row,) = train(model, [watch("output_grad", ["l2"], match="1.*")], backward)
    assert_row(row, expected_row("output_grad", seen["output_grad"], ["l2"]))


class ChannelsLast(nn.Linear):
    def forward(self, x):
        return (x.mT * self.bias[:, None]).mT  # A view of a tensor that is not contiguous.


@pytest.mark.parametrize("kind", [nn.Linear, ChannelsLast])
def test_a_view_that_is_used_and_then_changed_in_place(prepare, kind):
    model, (x, before, after) = nn.Sequential(kind(4, 4)), torch.randn(3, 2, 3, 4)

    @prepare
    def loss(x):
        output = model(x)
        return (output * before).sum() + (output.mul_(2) * after).sum()

    (row,) = train(model, [watch("output_grad")], lambda _: loss(x).backward())
    assert_row(row, expected_row("output_grad", {"0": before + 2 * after}), rel=1e-6)


class Routing(Observing):
    def forward(self, x):
        sw.observe("router/scores", x.softmax(-1)[None])
        return super().forward(x)


@pytest.mark.parametrize(
    ("items", "complete"),
    [
        (["ffs" * 3, "ffs"], [1, 4]),
        (["fef", "s", "ffs"], [2]),
        (["ffsp", "f", "fsp"], [1, 2]),
    ],
    ids=["several steps", "an evaluation between", "a prediction after the step"],
)
def test_a_step_with_a_forward_pass_that_went_unseen_is_left_out(items, complete):
    model, sink = nn.Sequential(Routing(4, 4)), sw.MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sources = ("input", "output_grad", "seen")
    callbacks = [*(sw.TensorStats(source, "l2") for source in sources), sw.RouterStats(1)]
    loop = LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink])
    actions = {
        "f": lambda: model(ONES).sum().backward(),
        "s": lambda: (optimizer.step(), optimizer.zero_grad()),
        "e": lambda: [model(x) for x in loop.epoch([ONES], "eval")],
        "p": lambda: model(ONES),
    }

    def run():
        with loop:
            for item in loop.epoch(items):
                for letter in item:
                    actions[letter]()

    _, messages = warned(run)
    assert len(messages) == (complete != [1, 2])
    assert all("within one item" in message for message in messages)
    rows = [row for row in sink.rows if len(row) > 1]
    assert [row["step"] for row in rows] == complete
    for row in rows:
        assert [row[f"{source}/l2"] for source in sources] == pytest.approx([24**0.5] * 3)
        assert "router/balance_loss" in row
