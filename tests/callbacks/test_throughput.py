import time
from functools import partial
from itertools import islice
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.callbacks.throughput import timeline
from stepwatch.distributed import devices
from stepwatch.integrations.lightning import LightningAdapter
from stepwatch.integrations.loop import LoopAdapter
from tests.callbacks.test_uneven_data_guard import train_sharded
from tests.support import hosts
from tests.support.jobs import Job, make_batches, make_model, sgd, weighted
from tests.support.ranks import on_ranks


class Clock:
    now = 0.0

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timeline, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


class SlowLoader(hosts.Batches):
    def __init__(self, sizes, wait):
        super().__init__(make_batches(sizes))
        self.wait = wait

    def __iter__(self):
        for batch in self.batches:
            self.wait()
            yield batch


def timed_job(clock, callback, *, work=None, **options):
    """A microbatch of weight 5 takes 1 s to load, and 3 s to compute."""

    def loss(model, batch):
        (work or clock.advance)(3)
        return weighted(model, batch)

    loader = SlowLoader([5] * 8, lambda: clock.advance(1))
    return Job(loader, [sw.MicrobatchLoss(), callback], loss=loss, **options)


class SlowToSave(sw.Callback):
    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def state_dict(self):
        self.clock.advance(1000)
        return {}


def test_rates_leave_out_evaluation_and_checkpoints(host, clock, tmp_path):
    callback = sw.Throughput(flops_per_weight=40, peak_flops=100)
    evaluation = SlowLoader([5] * 2, lambda: clock.advance(100))
    job = timed_job(
        clock, callback, window=2, eval_loader=evaluation, eval_every=4, save=(tmp_path, 1)
    )
    job.callbacks.append(SlowToSave(clock))
    hosts.run(host, job)
    # AutoUnit loads one batch ahead, so its first step loads three and its last step one.
    seconds = [9, 8, 8, 7] if host == "tnt" else [8] * 4
    assert job.column("throughput/steps_per_second") == [1 / s for s in seconds]
    assert job.column("throughput/weight_per_second") == [10 / s for s in seconds]
    assert job.column("throughput/data_wait_share") == [(s - 6) / s for s in seconds]
    assert job.column("throughput/mfu") == [400 / (s * 100) for s in seconds]
    assert job.column("throughput/slowest_rank") == []


def test_lightnings_validation_prefetch_and_bare_weights_are_left_out(clock, tmp_path):
    class Stream:
        def __iter__(self):
            return iter(SlowLoader([5] * 2, lambda: clock.advance(100)))

    class Module(hosts.Automatic):
        def val_dataloader(self):
            clock.advance(10)
            return Stream()

        def on_save_checkpoint(self, checkpoint):
            clock.advance(1000)

    job = timed_job(clock, sw.Throughput())
    adapter = LightningAdapter(job.callbacks, **hosts.adapter_options(job))
    saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=3, save_weights_only=True)
    options = hosts.QUIET_TRAINER | {"enable_checkpointing": True, "val_check_interval": 2}
    pl.Trainer(callbacks=[adapter, saver], max_epochs=1, **options).fit(Module(job), job.loader)
    assert job.column("throughput/steps_per_second") == [1 / 4] * 8
    assert job.column("throughput/data_wait_share") == [1 / 4] * 8


def test_a_units_preparation_for_evaluation_is_left_out(clock, monkeypatch):
    monkeypatch.setattr(hosts.HandWritten, "on_eval_start", lambda *_: clock.advance(400))
    job = timed_job(clock, sw.Throughput(), eval_loader=make_batches([5]), eval_every=2)
    assert hosts.run("tnt-by-hand", job).column("throughput/steps_per_second") == [1 / 4] * 8


def evaluate(loop, clock, *, breaks=False):
    for _ in loop.epoch(range(2), phase="eval"):
        clock.advance(100)
        if breaks:
            break


def save(loop, clock):
    loop.state_dict()
    clock.advance(1000)


@pytest.mark.parametrize(
    ("pause", "steps"),
    [(evaluate, [1, 2, 3]), (partial(evaluate, breaks=True), [1, 3]), (save, [1, 3])],
    ids=["evaluation", "evaluation with a break", "checkpoint"],
)
def test_a_pause_at_the_top_of_the_loop_does_not_take_the_steps_work_with_it(clock, pause, steps):
    job, sink = timed_job(clock, sw.Throughput()), sw.MemorySink()
    optimizer = sgd(job.model)
    with LoopAdapter(job.callbacks, model=job.model, optimizer=optimizer, sinks=[sink]) as loop:
        for step, batch in enumerate(loop.epoch(islice(job.loader, 3)), 1):
            if step == 2:
                pause(loop, clock)
            job.loss(job.model, batch).backward()
            optimizer.step()
    key = "throughput/steps_per_second"
    rates = {row["step"]: row[key] for row in sink.rows if key in row}
    assert rates == dict.fromkeys(steps, 1 / 4)


def test_only_due_steps_are_measured(clock):
    callback = sw.Throughput(every=4, at=[1], flops_per_step=200, peak_flops=100)
    job = hosts.run("loop", timed_job(clock, callback, epochs=2))
    rows = [(row["step"], row["throughput/mfu"]) for row in job.rows if "throughput/mfu" in row]
    assert rows == [(step, 0.5) for step in (1, 4, 8, 12, 16)]


def test_an_asynchronous_device_is_timed_by_its_own_clock(clock, monkeypatch):
    device, read_in = Clock(), []

    class Event:
        def __init__(self, device, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = max(device.now, clock.now)

        def synchronize(self):
            read_in.append(len(launches))
            clock.now = max(clock.now, self.at)

        def elapsed_time(self, end):
            assert end.at <= clock.now
            return 1000 * (end.at - self.at)

    launches = []

    def launch(seconds):
        launches.append(seconds)
        device.now = max(device.now, clock.now) + seconds

    monkeypatch.setattr(devices, "accelerator_of", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: None)
    job = timed_job(clock, sw.Throughput(), work=launch, options={"report_every": 4})
    hosts.run("loop", job)
    # The loader hides behind the device's work, except where a report has drained the queue.
    assert job.column("throughput/steps_per_second") == [1 / 4, 1 / 3, 1 / 3, 1 / 3] * 2
    assert job.column("throughput/data_wait_share") == [1 / 4, 0, 0, 0] * 2
    assert set(read_in) == {4, 8}


LAG = 0.3


def straggle(rank, host, where, *, sharded=False):
    def lag(place):
        time.sleep(LAG * (rank == 1 and place == where))

    def loss(model, batch):
        lag("forward")
        result = weighted(model, batch)
        if result.requires_grad:
            result.register_hook(lambda _: lag("backward"))
        return result

    options = {"loss": loss, "window": 2}
    callbacks = (sw.Throughput, sw.UnevenDataGuard)
    if sharded:
        return train_sharded(rank, host, [6, 6], guards=callbacks, **options)
    model = make_model()
    model.register_buffer("offset", torch.zeros(1))
    loader = SlowLoader([3] * 6, lambda: lag("loader"))
    callbacks = [sw.MicrobatchLoss(), *(kind() for kind in callbacks)]
    return hosts.run(host, Job(loader, callbacks, model, **options)).rows


@pytest.mark.parametrize(
    ("under", "where", "sharded"),
    [
        ("loop", "backward", False),
        ("lightning", "loader", False),
        ("tnt", "forward", False),
        ("loop", "forward", True),
    ],
)
def test_the_straggler_is_found_although_all_steps_take_equally_long(under, where, sharded):
    rows, others = on_ranks(2, straggle, under, where, sharded=sharded)
    assert rows == others
    rows = [row for row in rows if "train/weight" in row][1:]
    assert [row["throughput/slowest_rank"] for row in rows] == [1, 1]
    for row in rows:
        assert row["throughput/steps_per_second"] < 1 / LAG
        assert row["throughput/weight_per_second"] == pytest.approx(
            12 * row["throughput/steps_per_second"]
        )
        assert (row["throughput/data_wait_share"] > 0.4) == (where == "loader")


def save_on_rank_0(rank):
    model, sink = nn.parallel.DistributedDataParallel(make_model()), sw.MemorySink()
    optimizer, callbacks = sgd(model), [sw.MicrobatchLoss(), sw.Throughput(at=2)]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[sink]) as loop:
        for step, batch in enumerate(loop.epoch(make_batches([3, 3])), 1):
            weighted(model, batch).backward()
            optimizer.step()
            if step == 1:
                loop.state_dict()
                time.sleep(2.2 * (rank == 0))
    return sink.rows[1]["throughput/steps_per_second"]


def test_waiting_for_another_ranks_checkpoint_is_left_out():
    assert min(on_ranks(2, save_on_rank_0)) > 1


def test_no_hook_is_left_behind():
    assert on_ranks(2, hooks_after_a_run) == [0, 0]


def hooks_after_a_run(rank):
    job = hosts.run("loop", Job(make_batches([3]), [sw.MicrobatchLoss(), sw.Throughput()]))
    first: nn.Parameter = next(job.model.parameters())
    return len(first._post_accumulate_grad_hooks or ())


@pytest.mark.parametrize(
    "options",
    [
        {"peak_flops": 1},
        {"flops_per_step": 1},
        {"flops_per_step": 1, "flops_per_weight": 1, "peak_flops": 1},
        {"flops_per_step": 1, "peak_flops": 0},
    ],
)
def test_bad_flops_are_refused(options):
    with pytest.raises(ValueError, match="peak_flops"):
        sw.Throughput(**options)
