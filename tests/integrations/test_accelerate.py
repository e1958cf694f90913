"""Accelerate's own loop, with prepared loaders. The conformance suite runs the adapter too."""

import copy
import warnings

import pytest
import torch
from accelerate.tracking import GeneralTracker
from torch.utils.data import DataLoader, default_collate

import stepwatch as sw
from stepwatch.graphs.recorded import RecordedGraph
from stepwatch.integrations.accelerate import AccelerateAdapter
from stepwatch.integrations.loop import LoopAdapter
from tests.conformance.test_hooks import RowCount
from tests.support.hosts import adapter_options, run
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    joined,
    make_batches,
    make_model,
    make_rows,
    plain_mean,
    weighted,
)
from tests.support.ranks import on_ranks
from tests.support.wrapped_loops import make_accelerator, own_accelerate_state

SIZES = [2, 30, 5, 11, 7, 0, 4, 9, 1, 6]


@pytest.fixture(autouse=True)
def own_state():
    with own_accelerate_state():
        yield


class Script:
    """The loop of Accelerate's manual. The ranks share the job's batches between them."""

    def __init__(self, job, accelerator=None):
        self.job, self.accelerator = job, accelerator or make_accelerator(job.window, job.scale)
        loader = DataLoader(job.loader, collate_fn=joined)
        prepared = self.accelerator.prepare(job.model, job.optimizer(job.model), loader)
        self.model, self.optimizer, self.loader = prepared

    def adapter(self, **options):
        given = {"accelerator": self.accelerator, "model": self.model, "optimizer": self.optimizer}
        return AccelerateAdapter(self.job.callbacks, **given, **options)

    def train(self, batches, after_batch=lambda: None):
        for batch in batches:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.job.loss(self.model, batch))
                if self.accelerator.sync_gradients:
                    self.clip()
                self.optimizer.step()
                self.optimizer.zero_grad()
            after_batch()

    def clip(self):
        if self.job.clip:
            self.accelerator.clip_grad_norm_(self.model.parameters(), self.job.clip)

    def run(self, loop=None):
        with loop or self.adapter(**adapter_options(self.job)) as loop:
            for _ in range(self.job.epochs):
                self.train(loop.epoch(self.loader))
        return self.job


def _check_joined_batches(rank, ranks):
    def job(window):
        return Job(make_batches(SIZES), window=window, epochs=2, clip=0.5)

    assert_matches(Script(job(3)).run(), big_batch_run(job(3 * ranks)))


def test_a_step_is_that_of_the_joined_batch_also_in_a_short_last_window():
    _check_joined_batches(0, 1)


def test_the_same_on_two_ranks():
    on_ranks(2, _check_joined_batches, 2)


def test_callbacks_see_the_gradients_before_their_values_are_clipped():
    job = Job(make_batches(SIZES[:3]), window=3)
    (expected,), unclipped = big_batch_run(job)
    before, script = copy.deepcopy(job.model), Script(job)
    script.clip = lambda: script.accelerator.clip_grad_value_(job.model.parameters(), 0.01)
    assert script.run().rows[0]["grad/absmax"] == pytest.approx(expected["grad/absmax"])
    models = before, job.model, unclipped
    for old, new, other in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(new, old - 0.1 * other.grad.clamp(-0.01, 0.01))


@pytest.mark.parametrize("host", ["accelerate", "fabric"])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_the_hosts_own_scaler(host, clip):
    batches = make_batches(SIZES[:5], torch.float32)
    job = Job(batches, model=make_model().float(), window=3, scale=256.0, clip=clip)
    reference = big_batch_run(job)
    assert_matches(run(host, job), reference, rel=1e-2)  # As far as float16 goes.


def test_a_plain_mean_is_logged_undivided_and_keeps_accelerates_gradients():
    def job():
        return Job(make_batches(SIZES[:5]), loss=plain_mean, window=3)

    bare, watched = Script(job()), Script(job()).run()
    means = []
    bare.job.loss = lambda *given: means.append(plain_mean(*given)) or means[-1]
    bare.train(bare.loader)
    expected = [torch.stack(window).mean().item() for window in (means[:3], means[3:])]
    assert watched.column("train/loss") == pytest.approx(expected, rel=1e-12)
    assert all(map(torch.equal, watched.model.parameters(), bare.model.parameters()))


def test_host_scaling_logs_the_joined_batchs_loss_and_keeps_them_too():
    def job():
        return Job(make_batches(SIZES[:3]), [sw.MicrobatchLoss("host")], window=3)

    (expected,), _ = big_batch_run(job())
    bare, watched = Script(job()), Script(job()).run()
    bare.train(bare.loader)
    assert watched.column("train/loss") == pytest.approx([expected["train/loss"]], rel=1e-12)
    torch.testing.assert_close(watched.model.state_dict(), bare.model.state_dict())


@pytest.mark.parametrize("loss", [weighted, plain_mean])
def test_several_steps_for_one_item_of_the_loader(loss):
    def job():
        return Job(make_batches([2, 30, 5, 11, 7, 3]), loss=loss, window=2)

    expected, script = Script(job()).run(), Script(job())
    with script.adapter(**adapter_options(script.job)) as loop:
        for batches in loop.epoch([script.job.loader]):
            script.train(batches)
    for key in ("train/loss", "grad/l2"):
        assert script.job.column(key) == pytest.approx(expected.column(key), rel=1e-12)


@pytest.mark.parametrize("loss", [weighted, plain_mean])
def test_a_replayed_backward_pass_logs_its_own_loss(loss, monkeypatch):
    monkeypatch.setattr("stepwatch.integrations.loop.graph_for", lambda _: RecordedGraph())
    expected, script = (Script(Job(make_batches([3] * 8), loss=loss)) for _ in range(2))
    accelerator, model, optimizer = script.accelerator, script.model, script.optimizer
    with script.adapter(**adapter_options(script.job)) as loop:
        step = loop.graphed(lambda batch: accelerator.backward(loss(model, batch)))
        for batch in loop.epoch(script.job.loader):
            step(batch)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert script.job.column("train/loss") == pytest.approx(expected.run().column("train/loss"))


def test_a_recorded_loss_is_logged_in_place_of_the_differentiated_one():
    def loss(model, batch):
        sw.record(loss=7.0)
        return plain_mean(model, batch)

    job = Job(make_batches([2, 3]), loss=loss, window=2)
    assert Script(job).run().column("train/loss") == [7]


def test_a_loss_that_is_still_multiplied_back_is_an_error():
    job = Job(make_batches([2, 3]), loss=lambda *given: weighted(*given) * 2, window=2)
    with pytest.raises(RuntimeError, match="multiplied by 2 "):
        Script(job).run()


def _under_loop_adapter(window, factor):
    job = Job(make_batches(SIZES), loss=lambda *given: weighted(*given) * factor, window=window)
    reference, script = big_batch_run(job), Script(job)
    options = {"model": script.model, "optimizer": script.optimizer, **adapter_options(job)}
    assert_matches(script.run(LoopAdapter(**options)), reference)


@pytest.mark.parametrize("window", [1, 4])
def test_loop_adapter_serves_where_the_division_is_undone(window):
    _under_loop_adapter(window, factor=window)


def test_loop_adapter_names_this_adapter_where_it_is_not():
    with pytest.raises(RuntimeError, match=r"0\.25.*Accelerate's.*AccelerateAdapter"):
        _under_loop_adapter(4, factor=1)


def _check_resumes(rank, folder, ranks):
    """Each run but the first resumes from the checkpoint of the one before."""

    @own_accelerate_state()
    def rows(done):
        callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), RowCount()]
        job = Job(make_batches(SIZES * ranks), callbacks, window=2)
        script, counter = Script(job), iter(range(done + 1, 99))
        accelerator, loop = script.accelerator, script.adapter(**adapter_options(job))
        accelerator.register_for_checkpointing(loop)
        if done:
            accelerator.load_state(folder / str(done))

        def save():
            if (count := next(counter)) == {0: 4, 4: len(SIZES)}.get(done):
                accelerator.save_state(folder / str(count))

        with loop:
            script.train(loop.epoch(accelerator.skip_first_batches(script.loader, done)), save)
            script.train(loop.epoch(script.loader))
        return job.rows

    unbroken = rows(0)
    assert rows(4) == unbroken[2:]
    assert rows(len(SIZES)) == unbroken[5:]


def test_save_state_and_skip_first_batches_resume_the_epoch(tmp_path):
    _check_resumes(0, tmp_path, 1)


def test_they_do_on_two_ranks(tmp_path):
    on_ranks(2, _check_resumes, tmp_path, 2)


def _evaluate_prepared_loaders(rank):
    accelerator, model = make_accelerator(), make_model()

    def evaluate(rows):
        loader, sink = accelerator.prepare(DataLoader(rows, batch_size=2)), sw.MemorySink()
        loop = AccelerateAdapter(accelerator=accelerator, model=model, sinks=[sink])
        with warnings.catch_warnings(record=True) as caught, torch.no_grad(), loop:
            warnings.simplefilter("always")
            for _ in range(2):
                for batch in loop.epoch(loader, "eval"):
                    weighted(model, batch)
        exact = sink.rows[0]["eval/loss"] == pytest.approx(
            plain_mean(model, default_collate(rows)).item()
        )
        return exact, sum("count the repeats" in str(each.message) for each in caught)

    assert evaluate(make_rows(8)) == (True, 0)
    assert evaluate(make_rows(5)) == evaluate(make_rows(6)) == (False, 1)
    accelerator.even_batches = False
    assert evaluate(make_rows(5)) == (True, 0)


def test_an_evaluation_is_exact_or_warns_once_of_its_repeated_rows():
    on_ranks(2, _evaluate_prepared_loaders)


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "own", False, None

    def __init__(self):
        super().__init__()
        self.rows, self.finished = [], False

    def log(self, values, step):
        assert not self.finished
        self.rows.append({"step": step, **values})

    def finish(self):
        self.finished = True


def _tracked_script(**job):
    tracker = Tracker()
    accelerator = make_accelerator(log_with=[tracker])
    accelerator.init_trackers("project")
    return tracker, Script(Job(make_batches(SIZES[:4]), **job), accelerator)


def _check_trackers(rank, ranks):
    expected, _ = big_batch_run(Job(make_batches(SIZES[:4]), window=ranks))
    tracker, script = _tracked_script()
    script.run(script.adapter())
    logged = [row["train/loss"] for row in tracker.rows if "train/loss" in row]
    assert logged == pytest.approx([] if rank else [row["train/loss"] for row in expected])


def test_the_trackers_are_the_default_sinks(capsys):
    _check_trackers(0, 1)
    assert not capsys.readouterr().out
    on_ranks(2, _check_trackers, 2)


def test_sinks_take_their_place():
    tracker, script = _tracked_script()
    assert script.run().rows
    assert tracker.rows == []


def test_a_key_that_the_user_logs_stays_the_users():
    tracker, script = _tracked_script()
    with pytest.warns(UserWarning, match="'train/loss' clashes"), script.adapter() as loop:
        script.train(loop.epoch(script.loader), lambda: script.accelerator.log({"train/loss": -1}))
    assert [row["train/loss"] for row in tracker.rows if "train/loss" in row] == [-1] * 4


def test_end_training_inside_the_block_gets_the_last_rows_out_first():
    tracker, script = _tracked_script()
    with script.adapter() as loop:
        script.train(next(batches) for batches in [loop.epoch(script.loader)] * 2)
        script.accelerator.end_training()
    assert [row["step"] for row in tracker.rows if "grad/l2" in row] == [1, 2]
    assert {"backward", "end_training"}.isdisjoint(vars(script.accelerator))


def test_what_is_refused():
    script = Script(Job(make_batches([2])))
    with pytest.raises(TypeError, match="Accelerator, not a NoneType"):
        AccelerateAdapter(accelerator=None, model=script.model)
