"""A run that replays a graph has the rows and the weights of one that does not."""

import copy
from collections import Counter, UserDict
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torchmetrics import MeanSquaredError

import stepwatch as sw
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.integrations.loop import LoopAdapter
from tests.graphs.training import (
    Net,
    Training,
    adam,
    assert_same,
    assert_same_rows,
    masked_batches,
    new_graph,
    no_waiting,
    watchers,
)
from tests.support.jobs import Job, assert_matches, big_batch_run, plain_mean, weighted
from tests.support.launches import counting_launches


def compare(make, drive, calls=4):
    """Drive one training with `loop.graphed` and one without. Python must run `calls` times."""
    eager, graphed = make(), make()
    for training, wrap in ((eager, lambda function: function), (graphed, graphed.loop.graphed)):
        with training.loop:
            drive(training, wrap)
    assert_same(graphed, eager)
    assert graphed.python_calls == calls < eager.python_calls
    return graphed


def whole_steps(training, wrap, epochs=1, count=10):
    step = wrap(training.step)
    for epoch in range(epochs):
        for batch in training.loop.epoch(masked_batches(count, training.device, seed=epoch)):
            with no_waiting(training.device, training.python_calls >= 4):
                step(batch)


class Jumps(sw.Statistic):
    """Has no degree, so output gradients have to wait for the step's weight."""

    def reduce(self, x):
        return (sw.Sum(x.abs().log1p()),)

    def finish(self, total):
        return total


def all_watchers():
    return [*watchers(), sw.TensorStats("output_grad", Jumps(), name="waits", every=2)]


def test_replays_log_their_own_losses_and_the_capture_adds_no_row(device):
    training = Training(device, [sw.MicrobatchLoss()], model=nn.Linear(1, 1))

    def step(value):
        loss = sw.weighted_loss(0 * training.model.bias.sum() + value)
        loss.backward()
        training.update()
        return loss

    values = torch.tensor([9.0, 1.0, 2.0, 6.0], device=device)
    with training.loop as loop:
        graphed = loop.graphed(step, warmup=1)
        returned = [graphed(value) for value in loop.epoch(values)]
    assert training.column("train/loss") == [9, 1, 2, 6]
    assert training.column("train/epoch_loss") == [4.5]
    assert torch.equal(torch.stack(returned), values)


def test_every_source_and_schedule(device):
    compare(lambda: Training(device, all_watchers()), lambda *a: whole_steps(*a, epochs=2, count=6))


def test_a_hundred_steps_read_nothing_between_reports(device):
    """The recorded graph refuses a read in its capture, and CUDA's sync debug mode in a replay."""
    training = Training(device, [sw.MicrobatchLoss(), sw.GradientStats(every=5)])
    with training.loop as loop:
        whole_steps(training, loop.graphed, count=100)
    assert len(training.column("train/loss")) == 100
    assert len(training.column("grad/l2")) == 20


@pytest.mark.parametrize("inside", [False, True], ids=["across calls", "inside one call"])
def test_accumulation_gives_the_joined_batch(device, inside):
    job = Job(masked_batches(18), window=3)
    rows, model = big_batch_run(job)
    training = Training(device, [sw.MicrobatchLoss(), sw.GradientStats()], model=job.model)
    optimizer = job.optimizer(job.model)
    sink = sw.MemorySink()

    def backward(microbatches):
        for batch in microbatches:
            weighted(job.model, batch).backward()
        if inside:
            optimizer.step()
            optimizer.zero_grad()

    size = 3 if inside else 1
    items = [job.loader[start : start + size] for start in range(0, 18, size)]
    with LoopAdapter(
        training.callbacks, model=job.model, optimizer=optimizer, sinks=[sink]
    ) as loop:
        graphed = loop.graphed(backward)
        for count, item in enumerate(loop.epoch(items), 1):
            graphed(item)
            if not inside and count % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
    job.rows = sink.rows
    assert_matches(job, (rows, model.to(device)))


@pytest.mark.parametrize("calls_an_item", [1, 2])
def test_forward_and_backward_only(device, calls_an_item):
    def drive(training, wrap):
        backward, batches = wrap(training.backward), masked_batches(14, device)
        for index, batch in enumerate(training.loop.epoch(batches)):
            for each in (batch, batches[index - 1])[:calls_an_item]:
                with no_waiting(device, training.python_calls >= 4):
                    backward(each)
            if index % 3 == 2 or index == 13:
                training.update()

    compare(lambda: Training(device, all_watchers()), drive)


def test_one_graph_accumulates_and_another_steps(device):
    def drive(training, wrap):
        graphs = wrap(training.backward), wrap(training.step)
        for index, batch in enumerate(training.loop.epoch(masked_batches(14, device))):
            graphs[index % 2](batch)

    compare(lambda: Training(device), drive, calls=8)


@pytest.mark.parametrize("earlier", ["replayed", "eager", "zeroed"])
@pytest.mark.parametrize("graphed", ["backward", "step"])
def test_gradients_that_first_meet_a_graph_after_its_capture(device, graphed, earlier):
    def drive(training, wrap):
        function, backward = wrap(getattr(training, graphed)), training.backward
        if earlier == "replayed":
            backward = function if graphed == "backward" else wrap(backward)
        for index, batch in enumerate(training.loop.epoch(masked_batches(18, device))):
            if index in (6, 15) and earlier != "zeroed":
                backward(batch)
                continue
            for parameter in training.model.parameters() if index in (6, 15) else ():
                parameter.grad = torch.zeros_like(parameter)
            function(batch)
            if graphed == "backward":
                training.update()

    ungraphed = earlier == "eager" or (earlier, graphed) == ("replayed", "step")
    compare(lambda: Training(device), drive, calls=8 + 2 * ungraphed)


@pytest.mark.parametrize("graphed", ["backward", "step"])
def test_a_graph_adds_no_launch_for_each_gradient(graphed, monkeypatch):
    monkeypatch.setattr("stepwatch.integrations.loop.graph_for", lambda _: RecordedGraph())

    def launches_of_a_step(depth, graphs):
        training = Training(torch.device("cpu"), [], model=Net(depth))
        with training.loop as loop:
            function = getattr(training, graphed)
            function = loop.graphed(function, warmup=2) if graphs else function
            for batch in loop.epoch(masked_batches(4)):
                with counting_launches() as launches:
                    function(batch)
                if graphed == "backward":
                    training.update()
        return Counter(launches)

    shallow, deep = (launches_of_a_step(n, True) - launches_of_a_step(n, False) for n in (1, 3))
    assert shallow == deep
    assert shallow["copy_"] >= 3  # The batch.
    assert not shallow["_foreach_zero_"]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("first", [True, False])
def test_any_way_to_zero_the_gradients(device, first, set_to_none):
    def drive(training, wrap):
        def step(batch):
            if first:
                training.optimizer.zero_grad(set_to_none)
            training.calls.append(None)
            loss = plain_mean(training.model, batch)
            sw.record(loss=loss)
            loss.backward()
            training.optimizer.step()
            if not first:
                training.optimizer.zero_grad(set_to_none)

        step = wrap(step)
        for batch in training.loop.epoch(masked_batches(7, device)):
            step(batch)

    compare(lambda: Training(device, [sw.MicrobatchLoss(), sw.GradientStats()]), drive)


class Error(sw.Callback):
    def __init__(self, reset_by_hand=False, **schedule):
        super().__init__(**schedule)
        self.error, self.reset_by_hand = MeanSquaredError(), reset_by_hand

    def on_train_start(self, state):
        self.sum = torch.zeros((), dtype=torch.float64, device=self.error.device)

    def on_microbatch_end(self, state):
        self.error.update(state.batch["x"][:, 0], state.batch["y"])
        self.sum += state.loss
        state.log(f"{state.phase}/double", state.outputs["double"], state.weight)

    def on_train_step_end(self, state):
        state.log("after", state.outputs["double"] + state.loss + state.batch["y"].sum())

    def on_epoch_end(self, state):
        state.log(f"{state.phase}/sum", self.sum.clone())
        if self.reset_by_hand:
            state.log(f"{state.phase}/error", self.error.compute())
            self.error.reset()
        else:
            state.log(f"{state.phase}/error", self.error)


@pytest.mark.parametrize("options", [{}, {"reset_by_hand": True}, {"every": 4}, {"at": [2, 13]}])
def test_a_users_callback(device, options):
    def make():
        return Training(device, [sw.MicrobatchLoss(), Error(**options)])

    compare(make, lambda *args: whole_steps(*args, epochs=3, count=5))


def test_another_shape_and_an_evaluation_between_replays(device):
    def drive(training, wrap):
        step, batches = wrap(training.step), masked_batches(11, device)
        for index in (5, 8):
            batches[index] = {key: tensor[:4] for key, tensor in batches[index].items()}
        for index, batch in enumerate(training.loop.epoch(batches)):
            step(batch)
            for held_out in training.loop.epoch(batches[:2], "eval") if index in (1, 6) else ():
                with torch.no_grad():
                    sw.record(outputs={"double": weighted(training.model, held_out)})

    with pytest.warns(UserWarning, match="other shapes") as warned:
        compare(lambda: Training(device, [*watchers(), Error()]), drive, calls=6)
    assert len(warned) == 1


def test_checkpoint_and_resume(device):
    def train(batches, graphed, saved=None):
        training = Training(device, [*watchers(), Error()], adam(device))
        parts = training.model, training.optimizer, training.loop
        for part, state in zip(parts, saved or (), strict=False):
            part.load_state_dict(state)
        with training.loop as loop:
            step = loop.graphed(training.step, warmup=2) if graphed else training.step
            for index, batch in enumerate(loop.epoch(batches)):
                step(batch)
                if index == 4:
                    saved = copy.deepcopy([part.state_dict() for part in parts])
        for row in training.rows:
            row.pop("train/sum", None)  # Not in the callback's state_dict.
        return training, saved

    batches = masked_batches(11, device)
    (eager, _), (graphed, saved) = train(batches, False), train(batches, True)
    assert_same(graphed, eager)
    assert_same_rows(train(batches[5:], True, saved)[0].rows, eager.rows[5:])


@pytest.mark.parametrize("inside", ["step", "gradients_ready", "backward"])
def test_a_scaler_that_overflows_and_grows(device, inside):
    def make():
        scaler = torch.amp.GradScaler(device.type, init_scale=4.0, growth_interval=2)
        callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), sw.TensorStats("output_grad", "l2")]
        return Training(device, callbacks, adam(device), scaler, Net().float())

    def drive(training, wrap):
        def until_ready(batch):
            training.backward(batch)
            sw.gradients_ready()

        first = wrap(getattr(training, inside, until_ready))
        batches = [{k: t.float() for k, t in b.items()} for b in masked_batches(10, device)]
        batches[6]["y"][0] = torch.inf
        for batch in training.loop.epoch(batches):
            first(batch | {"mask": batch["mask"].bool()})
            if inside != "step":
                training.update()

    graphed = compare(make, drive)
    assert [bool(count) for count in graphed.column("grad/nonfinite")].count(True) == 1


def test_a_schedule_moves_a_tensor_learning_rate(device):
    def drive(training, wrap):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.5)
        step = wrap(training.step)
        for batch in training.loop.epoch(masked_batches(8, device)):
            step(batch)
            scheduler.step()

    compare(lambda: Training(device, None, adam(device, torch.tensor(0.1, device=device))), drive)


@pytest.mark.parametrize("kind", ["dataclass", "UserDict"])
def test_batches_of_other_kinds(device, kind):
    @dataclass
    class Wrapped:
        data: dict

    def drive(training, wrap):
        step = wrap(lambda *, batch: training.step(batch.data))
        for batch in training.loop.epoch(masked_batches(6, device)):
            step(batch=Wrapped(batch) if kind == "dataclass" else UserDict(batch))

    compare(lambda: Training(device, [sw.MicrobatchLoss(), Error()]), drive)


def test_an_argument_that_the_step_changes_in_place(device):
    training = Training(device, [sw.MicrobatchLoss()])
    total = torch.zeros((), dtype=torch.float64, device=device)
    with training.loop as loop:
        step = loop.graphed(lambda batch, total: total.add_(training.step(batch).detach()))
        for batch in loop.epoch(masked_batches(6, device)):
            step(batch, total)
    assert total.item() == pytest.approx(sum(training.column("train/loss")))


def test_buffers_and_random_numbers_advance_once_a_step(device):
    def make():
        noise = nn.Dropout(0.3 if device.type == "cpu" else 0.0)
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), noise, Net())
        torch.manual_seed(5)
        nn.init.normal_(model[0].weight)
        return Training(device, [sw.MicrobatchLoss()], model=model.double())

    def drive(training, wrap):
        torch.manual_seed(3)
        whole_steps(training, wrap, count=6)

    compare(make, drive)


@pytest.mark.parametrize("window", [1, 3], ids=["whole step", "accumulating"])
def test_a_capture_of_ones_own(device, window):
    eager, own = (Training(device, [*watchers(), Error()]) for _ in range(2))
    batches = masked_batches(12, device)
    with eager.loop as loop:
        for count, batch in enumerate(loop.epoch(batches), 1):
            eager.backward(batch)
            if count % window == 0:
                eager.update()

    body, graph = own.step if window == 1 else own.backward, new_graph(device)
    static = copy.deepcopy(batches[0])
    with own.loop as loop:
        region = loop.graph_region()
        for count, batch in enumerate(loop.epoch(batches), 1):
            torch._foreach_copy_(list(static.values()), list(batch.values()))
            if count <= 4:
                with region.warmup(), graph.warmup():
                    body(static)
            else:
                if count == 5:
                    with region.capture(static), graph.capture():
                        body(static)
                with no_waiting(device), region.replay():
                    graph.replay()
            if window > 1 and count % window == 0:
                own.update()
    assert_same(own, eager)


def test_one_graphed_function_serves_two_runs(device):
    eager, graphed = Training(device), Training(device)
    for training, step in ((eager, eager.step), (graphed, graphed.loop.graphed(graphed.step))):
        for _ in range(2):
            with training.loop as loop:
                for batch in loop.epoch(masked_batches(6, device)):
                    step(batch)
    assert_same(graphed, eager)


def test_without_cuda_it_runs_eagerly_and_says_so():
    cpu = torch.device("cpu")
    eager, graphed = Training(cpu), Training(cpu)
    with eager.loop:
        whole_steps(eager, lambda step: step)
    with pytest.warns(UserWarning, match="runs eagerly") as warned, graphed.loop:
        whole_steps(graphed, graphed.loop.graphed)
    assert [warning.filename for warning in warned] == [__file__]
    assert_same(graphed, eager)


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
def test_reduce_overhead():
    def rows(loss):
        model, sink = Net().cuda(), sw.MemorySink()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        with LoopAdapter(watchers(), model=model, optimizer=optimizer, sinks=[sink]) as loop:
            for batch in loop.epoch(masked_batches(8, "cuda")):
                loss(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        return sink.rows

    assert_same_rows(rows(torch.compile(weighted, mode="reduce-overhead")), rows(weighted), 1e-7)
