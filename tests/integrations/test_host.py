"""The host interface. `tests/conformance` runs a whole trainer that is written on it."""

import ast
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from stepwatch.integrations.host import GradientSource, Host
from tests.support import custom_host
from tests.support.jobs import Job, assert_matches, big_batch_run, make_batches, weighted
from tests.support.own_callbacks import Skips

SCALE = 64.0


def test_a_new_host_takes_under_sixty_lines_of_public_names():
    source = Path(custom_host.__file__).read_text()
    nodes = list(ast.walk(ast.parse(source)))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert len(source.splitlines()) < 60
    assert [name for name in imported if "stepwatch" in name] == ["stepwatch.integrations.host"]
    assert not [n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr.startswith("_")]


class MainGradients(GradientSource):
    def read(self, parameter):
        return parameter.main_grad

    def loss_scale(self):
        return torch.tensor(SCALE)


def fit_with_main_gradients(job, *, in_backward=True):
    """As Megatron does: add each gradient to a buffer, and step from that."""
    parameters, sink = list(job.model.parameters()), sw.MemorySink()
    host, optimizer, job.rows = (
        Host(job.callbacks, sinks=[sink]),
        job.optimizer(job.model),
        sink.rows,
    )

    def move(parameter):
        parameter.main_grad += parameter.grad
        parameter.grad = None

    for parameter in parameters:
        parameter.main_grad = torch.zeros_like(parameter)
        if in_backward:
            parameter.register_post_accumulate_grad_hook(move)
    host.start(job.model, [optimizer], gradients=MainGradients())
    for count, batch in enumerate(host.batches(job.loader), 1):
        (host.weigh(weighted(job.model, batch), job.window) * SCALE / job.window).backward()
        for parameter in () if in_backward else parameters:
            move(parameter)
        if count % job.window == 0:
            for parameter in parameters:
                parameter.main_grad /= SCALE
            host.gradients_ready()
            with torch.no_grad():
                for parameter in parameters:
                    parameter -= 0.1 * parameter.main_grad
                    parameter.main_grad.zero_()
    host.finish()
    return job


@pytest.mark.parametrize("in_backward", [True, False])
def test_gradients_are_read_and_scaled_where_the_source_says(in_backward):
    job = Job(make_batches([2, 7, 3, 0, 5, 1]), window=2)
    reference = big_batch_run(job)
    assert_matches(fit_with_main_gradients(job, in_backward=in_backward), reference)


def test_a_skipped_step_is_dropped_where_the_source_says():
    batches = make_batches([2, 7, 3])
    _, expected = big_batch_run(Job(batches[::2]))
    job = fit_with_main_gradients(Job(batches, [sw.MicrobatchLoss(), Skips(step=2)]))
    torch.testing.assert_close(job.model.state_dict(), expected.state_dict())


def test_the_sources_loss_scale_is_taken_out_of_output_gradients():
    def run(fit):
        callbacks = [sw.MicrobatchLoss(), sw.TensorStats("output_grad", ["l2"], match="2")]
        return fit(Job(make_batches([2, 7]), callbacks, window=2))

    job = run(fit_with_main_gradients)
    # The gradient of a mean of squares is 2 * error / count.
    (loss,) = job.column("train/loss")
    assert job.column("output_grad/l2") == pytest.approx([2 * (loss / 9) ** 0.5])


def test_calls_outside_a_run_say_so():
    with pytest.raises(RuntimeError, match="has not begun, or is over"):
        Host().begin_microbatch(None)


@pytest.fixture
def started():
    model, host = torch.nn.Linear(1, 1), Host(sinks=[])
    host.start(model, [torch.optim.SGD(model.parameters())])
    yield host, model
    host.fail(RuntimeError())


def test_an_unknown_phase_and_a_batch_outside_a_pass_are_refused(started):
    host, _ = started
    with pytest.raises(ValueError, match="not 'val'"):
        host.begin_pass("val")
    with pytest.raises(RuntimeError, match="between begin_pass"):
        host.begin_microbatch(None)


def test_a_backward_pass_that_goes_around_weigh_is_refused(started):
    host, model = started
    host.begin_pass("train")
    host.begin_microbatch(None)
    loss = sw.weighted_loss(model(torch.ones(3, 1)).sum(), 3)
    host.weigh(loss)
    loss.backward()
    with pytest.raises(RuntimeError, match=r"what host.weigh\(\) returned"):
        host.gradients_ready()
