"""What a graph would get wrong is an error."""

import gc

import pytest
import torch

import stepwatch as sw
from tests.graphs.training import Training, adam, masked_batches, new_graph
from tests.support.jobs import weighted


def train(training, step=None, after=lambda count: None, **options):
    with training.loop as loop:
        graphed = loop.graphed(step or training.step, **options)
        for count, batch in enumerate(loop.epoch(masked_batches(8, training.device)), 1):
            graphed(batch)
            after(count)


def test_a_callback_is_refused_before_the_capture(device):
    class Reads(sw.Callback):
        def on_gradients_ready(self, state):
            state.log("loss", state.loss.item())

    training = Training(device, [sw.MicrobatchLoss(), Reads()])
    with pytest.raises(RuntimeError, match=r"Reads.on_gradients_ready(.|\n)*state.loss.item\(\)"):
        train(training)
    assert training.python_calls == len(training.column("loss")) == 3


def test_a_failure_in_the_capture_leaves_the_rows_of_the_warm_up(device):
    training = Training(device)

    def step(batch):
        training.step(batch)
        if training.python_calls == 4:
            raise KeyError("mine")

    with pytest.raises(KeyError):
        train(training, step)
    assert training.column("step") == [1, 2, 3]


def test_an_optimizer_that_is_not_capturable(device):
    with pytest.raises(RuntimeError, match=r"Adam counts .* capturable=True"):
        train(Training(device, optimizer=torch.optim.Adam))


def test_a_scaler_needs_a_fused_optimizer(device):
    with pytest.raises(RuntimeError, match="fused=True"):
        train(Training(device, scaler=torch.amp.GradScaler(device.type)))


def test_a_learning_rate_that_the_graph_has_frozen(device):
    training = Training(device)
    scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 6, 0.5)
    with pytest.raises(RuntimeError, match=r"lr has changed from 0\.05 to 0\.025"):
        train(training, after=lambda _: scheduler.step())
    assert len(training.column("train/loss")) == 6


@pytest.mark.parametrize("frozen", [False, True])
def test_a_scheduler_inside_the_graph(device, frozen, request):
    training = Training(device, optimizer=adam(device, torch.tensor(0.1, device=device)))
    scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 100)
    if frozen:
        request.addfinalizer(gc.unfreeze)
        gc.freeze()
    with pytest.raises(RuntimeError, match="StepLR steps inside the graph"):
        train(training, lambda batch: (training.step(batch), scheduler.step()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.optimizer.load_state_dict(t.optimizer.state_dict()), "new state"),
        (lambda t: t.model.head.requires_grad_(False), "frozen or unfrozen"),
    ],
)
def test_a_change_after_the_capture(device, change, message):
    training = Training(device)
    with pytest.raises(RuntimeError, match=message):
        train(training, after=lambda count: count == 5 and change(training))


def test_what_a_step_function_must_hold(device):
    training = Training(device)
    with pytest.raises(RuntimeError, match="one optimizer step at most"):
        train(training, lambda batch: (training.step(batch), training.step(batch)))
    with pytest.raises(RuntimeError, match="must hold a backward pass"):
        train(training, lambda batch: training.model(batch["x"]))
    with pytest.raises(ValueError, match="warmup must be"):
        train(training, warmup=0)
    with pytest.raises(RuntimeError, match=r"inside `for batch"), training.loop as loop:
        loop.graphed(training.step)(masked_batches(1, device)[0])


def test_a_graph_that_ends_the_step_cannot_take_an_earlier_record(device):
    training = Training(device)
    with pytest.raises(RuntimeError, match="came before it"), training.loop as loop:
        graphed = loop.graphed(training.step, warmup=1)
        for batch in loop.epoch(masked_batches(2, device)):
            sw.record(outputs=batch["y"])
            graphed(batch)


@pytest.mark.parametrize("watch_modules", [False, True])
def test_a_capture_that_nobody_announced(device, watch_modules):
    training = Training(device, None if watch_modules else [sw.MicrobatchLoss()])
    with pytest.raises(RuntimeError, match="graph_region"), training.loop as loop:
        for batch in loop.epoch(masked_batches(1, device)):
            training.backward(batch)
            with new_graph(device).capture():
                training.backward(batch)


def test_an_own_capture_that_would_overwrite_accumulated_gradients(device):
    training, graph = Training(device), new_graph(device)
    (batch,) = masked_batches(1, device)
    with pytest.raises(RuntimeError, match="set_to_none=False"), training.loop as loop:
        region = loop.graph_region()
        for index in loop.epoch(range(3)):
            if index == 0:
                with region.warmup(), graph.warmup():
                    training.backward(batch)
                training.update()
                continue
            if index == 1:
                with region.capture(), graph.capture():
                    training.backward(batch)
            with region.replay():
                graph.replay()
    assert training.column("step") == [1]


@pytest.mark.parametrize("first_step", [1, 7])
def test_a_term_beside_the_loss_is_found_in_replays_too(device, first_step):
    training = Training(device, [sw.MicrobatchLoss()])
    coefficient = torch.tensor(float(first_step == 1), device=device)

    def step(batch):
        penalty = coefficient * training.model.head.weight.square().sum()
        (weighted(training.model, batch) + penalty).backward()
        training.update()

    with pytest.raises(RuntimeError, match=f"A term was added .* in step {first_step},"):
        train(training, step, after=lambda count: coefficient.fill_(count + 1 >= first_step))
